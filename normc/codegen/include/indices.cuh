// Bounds, indices that are looked up, and random numbers.

//: within
template <class T, class U> __device__ __forceinline__ bool within(T position, U size) { return position >= 0 && position < size; }

//: checked
// A negative index counts from the end if it WRAPS. One that is out of range stops the kernel.
template <bool WRAPS> __device__ __forceinline__ long long checked(long long index, long long size) {
  if (index < (WRAPS ? -size : 0) || index >= size) __trap();
  return index < 0 ? index + size : index;
}

//: is_slot
// A negative slot is skipped. One that is too large stops the kernel.
__device__ __forceinline__ bool is_slot(long long slot, long long size) {
  if (slot >= size) __trap();
  return slot >= 0;
}

//: RandomBits
struct RandomBits { unsigned long long low, high; };

//: random_bits
// Philox4x32-10 gives 16 bits each to eight positions. These start with those of `position`.
__device__ __forceinline__ RandomBits random_bits(unsigned long long seed, unsigned stream, unsigned long long position) {
  unsigned a = position >> 3, b = position >> 35, c = stream, d = 0;
#pragma unroll
  for (unsigned step = 0; step < 10; ++step) {
    const unsigned long long first = a * 0xD2511F53ull, second = c * 0xCD9E8D57ull;
    a = unsigned(second >> 32) ^ b ^ (unsigned(seed) + step * 0x9E3779B9u), b = second;
    c = unsigned(first >> 32) ^ d ^ (unsigned(seed >> 32) + step * 0xBB67AE85u), d = first;
  }
  const unsigned long long low = (unsigned long long)b << 32 | a, high = (unsigned long long)d << 32 | c;
  return {(position & 4 ? high : low) >> 16 * (position & 3), high};
}

//: uniform
// The number j of `bits`, from 0 to below 1. At 128, a float's last bit is worth 2^-16.
__device__ __forceinline__ float uniform(RandomBits bits, int j) {
  return __uint_as_float(0x43000000 | (unsigned((j < 4 ? bits.low : bits.high) >> 16 * (j % 4)) & 0xffff)) - 128.0f;
}
