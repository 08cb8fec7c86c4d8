// Reductions. Each lane of an accumulator takes a chunk of values with `add`, and `flush` then
// moves them into its result. `across` combines the lanes. The order is fixed, and so are the bits.

//: padded
template <class V> INLINE inline V padded(V x, int count, V rest) {
  return __builtin_constant_p(count) && count == WIDTH ? x : choose(lane_numbers() < count, x, rest);
}
template <class V> INLINE inline V padded(V x, int count) { return padded(x, count, V{}); }

//: butterfly
template <int DISTANCE, class V, class F> INLINE inline V butterfly(V x, F combine) {
#if __clang__
  V other;
  for (int j = 0; j < WIDTH; ++j) other[j] = x[j ^ DISTANCE];
#else
  const V other = __builtin_shuffle(x, convert<decltype(x < x)>(lane_numbers() ^ DISTANCE));
#endif
  if constexpr (DISTANCE > 1) return butterfly<DISTANCE / 2>(combine(x, other), combine);
  else return combine(x, other);
}

//: lane_sum
template <class V> INLINE inline V lane_sum(V x) { return butterfly<WIDTH / 2>(x, [](V a, V b) INLINE { return a + b; }); }

//: Chains
// Two running sums that take turns, so that an addition need not wait for the one before.
template <class V> struct Chains {
  V older = {}, newer = {};
  INLINE void add(V x) { const V sum = older + x; older = newer, newer = sum; }
  INLINE V take() { const V sum = older + newer; older = newer = V{}; return sum; }
};

//: Sum
template <class V> struct Sum {
  V value = {};
  Chains<V> chunk;
  INLINE void seed(int, V) {}
  INLINE void add(int lanes, V x) { chunk.add(padded(x, lanes)); }
  INLINE void flush(int) { value += chunk.take(); }
  INLINE void finish() {}
  INLINE void across() { value = lane_sum(value); }
};

//: Max
template <class V> struct Max {
  V value = V{} - infinity();
  INLINE void seed(int, V) {}
  INLINE void add(int lanes, V x) { value = max_nan(padded(x, lanes, value), value); }
  INLINE void flush(int) {}
  INLINE void finish() {}
  INLINE void across() { value = butterfly<WIDTH / 2>(value, max_nan<V>); }
};

//: Moments
// Values are summed as differences from `mean`, so a large mean cancels exactly. It starts as the
// first value and moves after each chunk. `drift` is the sum of the differences that its rounding
// leaves, and `m2` that of their squares.
template <class V> struct Moments {
  using T = Lane<V>;
  V count = {}, mean = {}, drift = {}, m2 = {};
  Chains<V> sums, squares;
  INLINE void seed(int lanes, V x) { mean = padded(x, lanes, splat(x[0])); }
  INLINE void add(int lanes, V x) {
    const V difference = padded(x - mean, lanes);
    sums.add(difference), squares.add(difference * difference);
    if (lanes < WIDTH) count -= padded(V{}, lanes, V{} + 1);
  }
  INLINE V gain(V shift) { return shift * (count * shift - 2 * drift); }  // of m2, if mean moves
  INLINE void flush(int steps) {
    count += T(steps), drift += sums.take();
    const V moved = mean + drift * (1 / (count > 1 ? count : 1)), shift = moved - mean;
    m2 += squares.take() + gain(shift), drift -= count * shift, mean = moved;
  }
  INLINE void finish() { m2 = m2 < 0 ? V{} : m2; }
  INLINE void across() {
    const V all = lane_sum(count), first = splat(mean[0]);
    const V moved = first + lane_sum(count * (mean - first) + drift) / (all > 1 ? all : 1);
    m2 = lane_sum(m2 + gain(moved - mean)), count = all, mean = moved;
  }
};

//: Merged
// The moments of groups, each given by its own. A lane starts from the first group that is not empty.
template <class V> struct Merged : Moments<V> {
  INLINE void add(int lanes, V count, V mean, V m2) {
    this->mean = this->count > 0 ? this->mean : padded(mean, lanes);
    const V difference = mean - this->mean;
    this->count += padded(count, lanes), this->sums.add(padded(count * difference, lanes));
    this->squares.add(padded(m2 + count * difference * difference, lanes));
  }
  INLINE void flush(int) { Moments<V>::flush(0); }
  INLINE void across() {
    int lane = 0;
    while (lane < WIDTH - 1 && this->count[lane] == 0) ++lane;
    this->mean = this->count > 0 ? this->mean : splat(this->mean[lane]);
    Moments<V>::across();
  }
};

//: Selected
// The moments of only the values that are wanted. The others may be anything.
template <class V> struct Selected : Merged<V> {
  INLINE void add(int lanes, Bools wanted, V x) {
    wanted = padded(wanted, lanes);
    this->mean = this->count > 0 ? this->mean : choose(wanted, x, V{});
    const V difference = choose(wanted, x - this->mean, V{});
    this->count += choose(wanted, V{} + 1, V{});
    this->sums.add(difference), this->squares.add(difference * difference);
  }
};

//: reduce_group
// Reduces the SIZE rows member(0), member(1), ... of the tables. `CONSECUTIVE` rows are moved as
// whole vectors, for which a table has one to spare.
template <class Accumulator, int SIZE, bool CONSECUTIVE, class F, class... V> INLINE inline Accumulator reduce_group(F member, V*... tables) {
  Accumulator result;
  for (int k = 0; k < SIZE; k += WIDTH) {
    const int count = min(WIDTH, SIZE - k);
    const auto read = [&](auto* table) INLINE {
      return CONSECUTIVE ? load(&cell(table, member(k)), WIDTH) : gather(&cell(table, 0), count, [&](int j) { return member(k + j); });
    };
    if constexpr (sizeof...(tables) == 1) if (k == 0) result.seed(count, read(tables)...);
    result.add(count, read(tables)...);
  }
  result.flush((SIZE + WIDTH - 1) / WIDTH), result.across(), result.finish();
  return result;
}

//: fill_group
// Gives a group's result to its rows. What spills over is overwritten by the groups that follow.
template <int SIZE, bool CONSECUTIVE, class F, class V> INLINE inline void fill_group(F member, V* table, V result) {
  for (int k = 0; k < SIZE; k += CONSECUTIVE ? WIDTH : 1)
    if (CONSECUTIVE) store(&cell(table, member(k)), WIDTH, result);
    else cell(table, member(k)) = result[0];
}
