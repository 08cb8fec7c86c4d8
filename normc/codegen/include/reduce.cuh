// Reductions. A thread adds its elements to an accumulator and takes an aggregate from it: the results of
// one or more reductions. Aggregates then merge in a fixed order, so the same inputs give the same bits.
// The constructors are written out because NVRTC 13.0 can fail to emit implicit ones.

//: Sum
template <class T> struct Sum {
#if USES(Moments)
  enum { HAS_MOMENTS = false };
#endif
  T value;
  __device__ Sum(T value = 0) : value(value) {}
  __device__ void add(T x) { value += x; }
  __device__ void merge(const Sum& other) { value += other.value; }
};

//: Max
template <class T> struct Max {
#if USES(Moments)
  enum { HAS_MOMENTS = false };
#endif
  T value;
  __device__ Max(T value = -infinity()) : value(value) {}
  __device__ void add(T x) { value = max_nan(value, x); }
  __device__ void merge(const Max& other) { add(other.value); }
};

//: Moments
// The count, mean and sum of squared deviations (m2) of some values.
template <class T> struct Moments {
  enum { HAS_MOMENTS = true };
  T count, mean, m2;
  __device__ Moments(T count = 0, T mean = 0, T m2 = 0) : count(count), mean(mean), m2(m2) {}
  __device__ void merge(const Moments& other);
  __device__ void center(const Moments& pivot);
  __device__ void pool(const Moments& other);
  __device__ bool settle(const Moments& pivot);
};
// The merge of Chan, Golub and LeVeque.
template <class T> __device__ __forceinline__ void Moments<T>::merge(const Moments& other) {
  const T share = count == 0 ? 1 : other.count * fast_rcp(count + other.count), delta = other.mean - mean;
  mean = fma(delta, share, mean);
  m2 = fma(delta * (count * share), delta, m2 + other.m2);
  count += other.count;
}
// Many merge faster if they are centered on a pivot, pooled and settled. Meanwhile `mean` and `m2`
// hold sums about the pivot's mean.
template <class T> __device__ __forceinline__ void Moments<T>::center(const Moments& pivot) {
  const T delta = mean - pivot.mean;
  mean = fma(count, delta, T(0));  // a product might contract with one lane's sum and not another's
  m2 = fma(mean, delta, m2);
}
template <class T> __device__ __forceinline__ void Moments<T>::pool(const Moments& other) {
  count += other.count, mean += other.mean, m2 += other.m2;
}
// Tells whether the pivot was so far off as to cost three bits.
template <class T> __device__ __forceinline__ bool Moments<T>::settle(const Moments& pivot) {
  const T delta = mean * fast_rcp(max_nan(count, T(1))), squares = m2;
  m2 = max_nan(fma(-delta, mean, m2), T(0));
  mean = pivot.mean + delta;
  return !(squares - m2 <= 7 * m2);
}

//: Shifted
// Sums a short run of values as differences from the first, so that a large mean cancels exactly.
template <class T> struct Shifted {
  T pivot = 0, sum = 0, squares = 0;
  __device__ void add(T x, bool first);
  __device__ Moments<T> moments(int count) const;
};
template <class T> __device__ __forceinline__ void Shifted<T>::add(T x, bool first) {
  if (first) pivot = x;
  sum += x - pivot;
  squares = fma(x - pivot, x - pivot, squares);
}
template <class T> __device__ __forceinline__ Moments<T> Shifted<T>::moments(int count) const {
  const T offset = sum * fast_rcp(T(max(count, 1)));
  return {T(count), pivot + offset, max_nan(fma(-offset, sum, squares), T(0))};
}

//: Selected
// As `Shifted`, for only the values that are wanted. The others may be anything.
template <class T> struct Selected {
  Shifted<T> sums;
  T count = 0;
  __device__ void add(bool wanted, T x);
  __device__ Moments<T> moments() const { return count > 0 ? sums.moments(int(count)) : Moments<T>(); }
};
template <class T> __device__ __forceinline__ void Selected<T>::add(bool wanted, T x) {
  if (count == 0) sums.pivot = x;
  if (wanted) sums.add(x, false), count += 1;
}

//: map_words
// A copy of a struct with each 32-bit word w replaced by change(word, w).
template <class T, class F> __device__ __forceinline__ T map_words(T value, F change) {
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int w = 0; w < int(sizeof(T) / 4); ++w) words[w] = change(words[w], w);
  memcpy(&value, words, sizeof(T));
  return value;
}

//: butterfly
// Gives each WIDTH neighbouring threads of a warp the same bits.
template <int WIDTH, class T> __device__ __forceinline__ T butterfly(T aggregate) {
#pragma unroll
  for (int distance = 1; distance < WIDTH; distance *= 2) {
    const T other = map_words(aggregate, [=](unsigned word, int) { return __shfl_xor_sync(~0u, word, distance); });
#if USES(Moments)
    if constexpr (T::HAS_MOMENTS) aggregate.pool(other); else  // they have been centered
#endif
    aggregate.merge(other);
  }
  return aggregate;
}

//: segment_max
// The largest of the SIZE neighbouring elements of a row among which is element j of this vector.
// If they are more than one vector, the next lanes have the rest, and the whole warp must take part.
template <int SIZE, class T, int N> __device__ __forceinline__ T segment_max(const T (&values)[N], int j) {
  constexpr int OWN = SIZE < N ? SIZE : N;
  Max<T> largest(values[j / OWN * OWN]);
#pragma unroll
  for (int k = 1; k < OWN; ++k) largest.add(values[j / OWN * OWN + k]);
  return butterfly<SIZE / OWN>(largest).value;
}

//: reduce_moments
// `about(pivot)` is this thread's aggregate, centered. If the pivot turns out to be an outlier, the
// result takes its place for a second round. The warp's other teams then get the same bits again.
template <int WIDTH, class T, class F> __device__ __forceinline__ T reduce_moments(T pivot, F about) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    T aggregate = butterfly<WIDTH>(about(pivot));
    const bool outlier = aggregate.settle(pivot);
    if (round || !__any_sync(~0u, outlier)) return aggregate;
    if (outlier) pivot = aggregate;
  }
}

//: warp_all_reduce
// Merges the aggregates of each WIDTH neighbouring threads of a warp, and gives all of them the result.
template <int WIDTH, class T> __device__ __forceinline__ T warp_all_reduce(T aggregate) {
#if USES(Moments)
  if constexpr (T::HAS_MOMENTS && WIDTH > 1) {
    const T first = map_words(aggregate, [](unsigned word, int) { return __shfl_sync(~0u, word, threadIdx.x % 32 / WIDTH * WIDTH); });
    return reduce_moments<WIDTH>(first, [=](const T& pivot) {
      T own = aggregate;
      own.center(pivot);
      return own;
    });
  } else
#endif
  return butterfly<WIDTH>(aggregate);
}

//: team_reduce
// Merges item(0) to item(count - 1), where count <= MOST, for each TEAM neighbouring threads.
template <int TEAM, int MOST, class F> __device__ __forceinline__ auto team_reduce(int count, F item) {
  using T = decltype(item(0));
  if constexpr (TEAM >= 2 * MOST) {
    return team_reduce<TEAM / 2, MOST>(count, item);
#if USES(Moments)
  } else if constexpr (T::HAS_MOMENTS && 1 < MOST && MOST <= 64) {
    return reduce_moments<TEAM>(item(0), [=](const T& pivot) {
      T own;
#pragma unroll 8
      for (int first = 0; first < MOST; first += TEAM) {
        const int k = first + threadIdx.x % TEAM;
        T other = item(min(k, count - 1));  // loads under a condition would wait for each other
        other.center(pivot);
        if (k < count) own.pool(other);
      }
      return own;
    });
#endif
  } else {
    T aggregate;
#pragma unroll 4
    for (int first = 0; first < count; first += TEAM)
      if (const int k = first + threadIdx.x % TEAM; k < count) aggregate.merge(item(k));
    return warp_all_reduce<TEAM>(aggregate);
  }
}

//: block_all_reduce
// For a row that takes WARPS whole warps. `table` has a place for each warp of the block.
template <int WARPS, class T> __device__ __forceinline__ T block_all_reduce(T aggregate, T* table, int slot) {
  aggregate = warp_all_reduce<32>(aggregate);
  if (threadIdx.x % 32 == 0) table[threadIdx.x / 32] = aggregate;
  __syncthreads();
  return team_reduce<32, WARPS>(WARPS, [=](int k) { return table[slot * WARPS + k]; });
}

//: column_all_reduce
// Thread l * ACROSS + c has lane l's aggregates for channels c * N to c * N + N - 1. The team of each
// channel (`slot`) gets its merged aggregate. The padding keeps the reads off each other's banks.
// If the table is the held data's place (REUSED), registers keep that data meanwhile.
template <int THREADS, int ACROSS, int LANES, int TEAM, bool REUSED, class T, int N>
__device__ __forceinline__ T column_all_reduce(const T (&each)[N], void* memory, int slot) {
  T* table = (T*)memory;
  struct Raw { unsigned word[sizeof(T) / 4]; } kept[N];
  if (REUSED) __syncthreads();
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (REUSED) kept[j] = ((Raw*)table)[j * (THREADS + 4) + threadIdx.x];
    table[j * (THREADS + 4) + threadIdx.x] = each[j];
  }
  __syncthreads();
  const T* column = table + slot % N * (THREADS + 4) + slot / N;
  const T merged = team_reduce<TEAM, LANES>(LANES, [=](int lane) { return column[lane * ACROSS]; });
  if (REUSED) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < N; ++j) ((Raw*)table)[j * (THREADS + 4) + threadIdx.x] = kept[j];
  }
  return merged;
}

//: cluster_all_reduce
// `peers` has a table of the rows' aggregates for each of the cluster's at most MOST `parts`. A block
// fills in its own, and copies it to the others. Remote stores are slow, so each takes 16 bytes.
template <int THREADS, int ROWS, int MOST, int TEAM, class T> __device__ __forceinline__ T cluster_all_reduce(
    T aggregate, Words<16>* peers, unsigned long long* barrier, int phase, int parts, int rank, int slot, bool leader) {
  constexpr int PIECES = (ROWS * sizeof(T) + 15) / 16;
  Words<16>* own = peers + rank * PIECES;
  if (leader) ((T*)own)[slot] = aggregate;
  __syncthreads();
  for (int k = threadIdx.x; k < (parts - 1) * PIECES; k += THREADS) {
    const Words<16> piece = own[k % PIECES];
    const int peer = rank + 1 + k / PIECES;
    store_remote(own + k % PIECES, piece.word, barrier, peer < parts ? peer : peer - parts);
  }
  mbarrier_wait(barrier, (parts - 1) * PIECES * 16, phase);
  return team_reduce<TEAM, MOST>(parts, [=](int part) { return ((const T*)(peers + part * PIECES))[slot]; });
}

//: group_all_reduce
// Merges the aggregates of each SIZE rows whose `place`s are consecutive, and gives every row its group's.
// A TEAM takes each group, unless a column's OWN team is large enough to save the second barrier.
template <int ROWS, int SIZE, int TEAM, int OWN, class T>
__device__ __forceinline__ T group_all_reduce(T aggregate, T* table, int place, bool leader) {
  if (leader) table[place] = aggregate;
  __syncthreads();
  const int group = SIZE <= OWN ? place / SIZE : min(int(threadIdx.x / TEAM), ROWS / SIZE - 1);
  aggregate = team_reduce<SIZE <= OWN ? OWN : TEAM, SIZE>(SIZE, [=](int k) { return table[group * SIZE + k]; });
  if (SIZE <= OWN) return aggregate;
  if (threadIdx.x == group * TEAM) table[ROWS + group] = aggregate;
  __syncthreads();
  return table[ROWS + place / SIZE];
}

//: merge_partials
// Merges the partial results item(row, 0) to item(row, count - 1), which an earlier kernel left.
// They are the same for each SIZE rows, so a TEAM takes each of the GROUPS that the tile touches.
template <int GROUPS, int SIZE, int TEAM, int MOST, class T, class Index, class F>
__device__ __forceinline__ T merge_partials(int count, T* table, Index first, Index row, Index rows, F item) {
  const int group = min(int(threadIdx.x / TEAM), GROUPS - 1);
  const Index own = SIZE == 1 ? row : min((first / SIZE + group) * SIZE, rows - 1);
  const T aggregate = team_reduce<TEAM, MOST>(count, [=](int k) { return item(own, k); });
  if (SIZE == 1) return aggregate;
  if (threadIdx.x == group * TEAM) table[group] = aggregate;
  __syncthreads();
  return table[row / SIZE - first / SIZE];
}
