// Bounds, indices that are looked up, and random numbers.

//: ramp
INLINE inline Longs ramp(Index first, Index step) { return first + convert<Longs>(lane_numbers()) * step; }

//: by_lane
template <class F> INLINE inline Longs by_lane(F value) {
  Longs values;
  for (int j = 0; j < WIDTH; ++j) values[j] = value(j);
  return values;
}

//: within
INLINE inline bool within(Index position, Index size) { return position >= 0 && position < size; }
INLINE inline Bools within(Longs positions, Index size) { return convert<Bools>(positions >= 0 && positions < size); }

//: contained
// Whether all of `count` positions from `first` lie from 0 to below `size`.
INLINE inline bool contained(Index first, int count, Index size) { return first >= 0 && first + count <= size; }

//: overlaps
INLINE inline bool overlaps(Index first, int count, Index size) { return first + count > 0 && first < size; }

//: checked
// A negative index counts from the end if it WRAPS. One that is out of range reads row 0, and the call fails.
template <bool WRAPS> INLINE inline Index checked(Index index, Index size, bool& in_range) {
  if (index < (WRAPS ? -size : 0) || index >= size) return in_range = false;
  return index < 0 ? index + size : index;
}

//: is_slot
// A negative slot is skipped. So is one that is too large, and then the call fails.
INLINE inline bool is_slot(Index slot, Index size, bool& in_range) {
  if (slot >= size) return in_range = false;
  return slot >= 0;
}

//: uniform
// Numbers from 0 to below 1. Philox4x32-10 gives 16 bits each to eight positions.
inline Floats uniform(Longs seeds, unsigned stream, Longs positions) {
  const unsigned long long seed = seeds[0];
  unsigned words[4] = {};
  Words bits;
  for (int j = 0; j < WIDTH; ++j) {
    const unsigned long long position = positions[j];
    if (j == 0 || positions[j] >> 3 != positions[j - 1] >> 3) {
      unsigned a = position >> 3, b = position >> 35, c = stream, d = 0;
#pragma GCC unroll 10
      for (unsigned step = 0; step < 10; ++step) {
        const unsigned long long first = a * 0xD2511F53ull, second = c * 0xCD9E8D57ull;
        a = unsigned(second >> 32) ^ b ^ (unsigned(seed) + step * 0x9E3779B9u), b = second;
        c = unsigned(first >> 32) ^ d ^ (unsigned(seed >> 32) + step * 0xBB67AE85u), d = first;
      }
      words[0] = a, words[1] = b, words[2] = c, words[3] = d;
    }
    bits[j] = words[position / 2 % 4] >> 16 * (position % 2) & 0xffff;
  }
  return convert<Floats>(Bools(bits)) * 0x1p-16f;
}
