// Reductions. A thread adds its elements to an accumulator and takes a total from it. Totals then
// merge in a fixed order, so the same inputs give the same bits.
// The constructors are written out because NVRTC 13.0 can fail to emit implicit ones.

//: Sum
template <class T> struct Sum {
  T value;
  __device__ Sum(T value = 0) : value(value) {}
  __device__ void add(T x) { value += x; }
  __device__ void merge(const Sum& other) { value += other.value; }
};

//: Max
template <class T> struct Max {
  T value;
  __device__ Max(T value = -infinity()) : value(value) {}
  __device__ void add(T x) { value = max_nan(value, x); }
  __device__ void merge(const Max& other) { add(other.value); }
};

//: Moments
// m2 is the sum of squared deviations from the mean. The merge is that of Chan, Golub and LeVeque.
// Many merge faster if they are centered on a pivot, pooled and settled. Meanwhile `mean` and `m2`
// hold sums about the pivot's mean. `settle` tells whether that was so far off as to cost three bits.
template <class T> struct Moments {
  T count, mean, m2;
  __device__ Moments(T count = 0, T mean = 0, T m2 = 0) : count(count), mean(mean), m2(m2) {}
  __device__ void merge(const Moments& other) {
    const T share = count == 0 ? 1 : other.count * fast_rcp(count + other.count), delta = other.mean - mean;
    mean = fma(delta, share, mean);
    m2 = fma(delta * (count * share), delta, m2 + other.m2);
    count += other.count;
  }
  __device__ void center(const Moments& pivot) {
    const T delta = mean - pivot.mean;
    mean = fma(count, delta, T(0));  // a product might contract with one lane's sum and not another's
    m2 = fma(mean, delta, m2);
  }
  __device__ void pool(const Moments& other) { count += other.count, mean += other.mean, m2 += other.m2; }
  __device__ bool settle(const Moments& pivot) {
    const T delta = mean * fast_rcp(max_nan(count, T(1))), squares = m2;
    m2 = max_nan(fma(-delta, mean, m2), T(0));
    mean = pivot.mean + delta;
    return !(squares - m2 <= 7 * m2);
  }
};

//: Shifted
// Sums a short run of values as differences from the first, so that a large mean cancels exactly.
template <class T> struct Shifted {
  T pivot = 0, sum = 0, squares = 0;
  __device__ void add(T x, bool first) {
    if (first) pivot = x;
    sum += x - pivot;
    squares = fma(x - pivot, x - pivot, squares);
  }
  __device__ Moments<T> moments(int count) const {
    const T offset = sum * fast_rcp(T(max(count, 1)));
    return {T(count), pivot + offset, max_nan(fma(-offset, sum, squares), T(0))};
  }
};

//: by_words
// A copy of a struct with each 32-bit word w replaced by change(word, w).
template <class T, class F> __device__ __forceinline__ T by_words(T value, F change) {
  unsigned words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int w = 0; w < int(sizeof(T) / 4); ++w) words[w] = change(words[w], w);
  memcpy(&value, words, sizeof(T));
  return value;
}

//: butterfly
// Gives each WIDTH neighbouring threads of a warp the same bits. Moments must have been centered.
template <int WIDTH, class T> __device__ __forceinline__ T butterfly(T totals) {
#pragma unroll
  for (int distance = 1; distance < WIDTH; distance *= 2) {
    const T other = by_words(totals, [=](unsigned word, int) { return __shfl_xor_sync(~0u, word, distance); });
    if constexpr (T::CENTERS) totals.pool(other); else totals.merge(other);
  }
  return totals;
}

//: pooled
// `about(pivot)` is this thread's totals, centered. If the pivot turns out to be an outlier, the
// result takes its place for a second round. The warp's other teams then get the same bits again.
template <int WIDTH, class T, class F> __device__ __forceinline__ T pooled(T pivot, F about) {
#pragma unroll 1
  for (int round = 0;; ++round) {
    T totals = butterfly<WIDTH>(about(pivot));
    const bool outlier = totals.settle(pivot);
    if (round || !__any_sync(~0u, outlier)) return totals;
    if (outlier) pivot = totals;
  }
}

//: across_lanes
// Merges the totals of each WIDTH neighbouring threads of a warp, and gives all of them the result.
template <int WIDTH, class T> __device__ __forceinline__ T across_lanes(T totals) {
  if constexpr (T::CENTERS && WIDTH > 1) {
    const T first = by_words(totals, [](unsigned word, int) { return __shfl_sync(~0u, word, threadIdx.x % 32 / WIDTH * WIDTH); });
    return pooled<WIDTH>(first, [=](const T& pivot) {
      T own = totals;
      own.center(pivot);
      return own;
    });
  } else {
    return butterfly<WIDTH>(totals);
  }
}

//: merge_all
// Merges item(0) to item(count - 1), where count <= MOST, for each TEAM neighbouring threads.
template <int TEAM, int MOST, class F> __device__ __forceinline__ auto merge_all(int count, F item) {
  using T = decltype(item(0));
  if constexpr (TEAM >= 2 * MOST) {
    return merge_all<TEAM / 2, MOST>(count, item);
  } else if constexpr (T::CENTERS && 1 < MOST && MOST <= 64) {
    return pooled<TEAM>(item(0), [=](const T& pivot) {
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
  } else {
    T totals;
#pragma unroll 4
    for (int first = 0; first < count; first += TEAM)
      if (const int k = first + threadIdx.x % TEAM; k < count) totals.merge(item(k));
    return across_lanes<TEAM>(totals);
  }
}

//: across_warps
// For a row that takes WARPS whole warps. `table` has a place for each warp of the block.
template <int WARPS, class T> __device__ __forceinline__ T across_warps(T totals, T* table, int slot) {
  totals = across_lanes<32>(totals);
  if (threadIdx.x % 32 == 0) table[threadIdx.x / 32] = totals;
  __syncthreads();
  return merge_all<32, WARPS>(WARPS, [=](int k) { return table[slot * WARPS + k]; });
}

//: down_columns
// Thread l * ACROSS + c has lane l's totals for channels c * N to c * N + N - 1. The team of each
// channel (`slot`) gets its merged totals. The padding keeps the reads off each other's banks.
// If the table is BORROWED from the held data, registers keep that data meanwhile.
template <int THREADS, int ACROSS, int LANES, int TEAM, bool BORROWED, class T, int N>
__device__ __forceinline__ T down_columns(const T (&totals)[N], T* table, int slot) {
  struct Words { unsigned word[sizeof(T) / 4]; } kept[N];
  if (BORROWED) __syncthreads();
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (BORROWED) kept[j] = ((Words*)table)[j * (THREADS + 4) + threadIdx.x];
    table[j * (THREADS + 4) + threadIdx.x] = totals[j];
  }
  __syncthreads();
  const T* column = table + slot % N * (THREADS + 4) + slot / N;
  const T merged = merge_all<TEAM, LANES>(LANES, [=](int lane) { return column[lane * ACROSS]; });
  if (BORROWED) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < N; ++j) ((Words*)table)[j * (THREADS + 4) + threadIdx.x] = kept[j];
  }
  return merged;
}

//: across_cluster
// `mailbox` has a table of the rows' totals for each block. A block fills in its own, and posts it
// to the others. Posts are slow, so each takes 16 bytes. The cluster has at most MOST `parts`.
template <int THREADS, int ROWS, int MOST, int TEAM, class T> __device__ __forceinline__ T across_cluster(
    T totals, Chunk<16>* mailbox, int parts, int rank, unsigned long long* signal, int slot, bool leader, int delivery) {
  constexpr int CHUNKS = (ROWS * sizeof(T) + 15) / 16;
  Chunk<16>* own = mailbox + rank * CHUNKS;
  if (leader) ((T*)own)[slot] = totals;
  __syncthreads();
  for (int k = threadIdx.x; k < (parts - 1) * CHUNKS; k += THREADS) {
    const Chunk<16> chunk = own[k % CHUNKS];
    const int peer = rank + 1 + k / CHUNKS;
    post(own + k % CHUNKS, chunk.word, signal, peer < parts ? peer : peer - parts);
  }
  await_mail(signal, (parts - 1) * CHUNKS * 16, delivery);
  return merge_all<TEAM, MOST>(parts, [=](int part) { return ((const T*)(mailbox + part * CHUNKS))[slot]; });
}

//: Gang
// Blocks that share a row and merge their totals through global memory. They need not all be
// resident: the parts of all rows are handed out in order by ticket, so a block waits only for blocks
// that have started. If its row still has tickets left after a while, a waiting block takes one more.
// It then runs its parts in turn up to each reduction, by the same code, and so to the same bits.
template <class Index, int REDUCTIONS, bool ENDS_IN_REDUCTION> struct Gang {
  static constexpr int LINE = 32;
  struct Tickets {  // this block's, in shared memory
    Index oldest, newest, next;
    int merged;  // the reductions that are complete
    bool goes_on;
  };
  unsigned* counters;  // zeros at first: a line to count the tickets, and one for each row's arrivals
  unsigned* partials;
  int* gaps;  // from each ticket to the next one that its block holds
  Tickets* own;
  int words, parts;  // `words` is the room for one reduction of one row

  __device__ unsigned long long* issued() const { return (unsigned long long*)counters; }

  __device__ Index first_ticket() const {
    if (threadIdx.x == 0) own->oldest = own->newest = atomicAdd(issued(), 1), own->merged = 0;
    __syncthreads();
    return own->oldest;
  }

  // The ticket whose part to run next, or -1 when the block has finished.
  __device__ Index next_ticket() const { return own->next; }

  __device__ bool take_another(Index job) const {
    for (unsigned long long ticket = own->newest + 1, seen; ticket < (job + 1) * parts; ticket = seen) {
      if ((seen = atomicCAS(issued(), ticket, ticket + 1)) != ticket) continue;
      gaps[own->newest] = ticket - own->newest;
      own->next = own->newest = ticket;
      return true;
    }
    return false;
  }

  // Whether the block goes on with this part, or leaves it for the next. One thread calls this.
  __device__ __forceinline__ bool arrive(int reduction, Index ticket, Index job) const {
    const bool has_earlier = ticket != own->oldest, has_later = ticket != own->newest;
    own->next = has_later ? ticket + gaps[ticket] : -1;
    if (reduction < own->merged) return true;
    unsigned* arrivals = counters + (job + 1) * LINE;
    gang_signal(arrivals);
    if (has_later) return false;
    for (bool patient = !has_earlier; !gang_wait(arrivals, (reduction + 1) * parts, patient); patient = true)
      if (take_another(job)) return false;
    ++own->merged;
    if (!has_earlier || (ENDS_IN_REDUCTION && own->merged == REDUCTIONS)) return true;
    own->next = own->oldest;
    return false;
  }

  // Makes this part's `totals` the whole row's, unless it returns false.
  template <int REDUCTION, int TEAM, class T>
  __device__ __forceinline__ bool across(T& totals, Index ticket, Index job, int slot, bool leader) const {
    T* row = (T*)(partials + (job * REDUCTIONS + REDUCTION) * words) + slot * parts;
    if (leader) row[ticket - job * parts] = totals;
    __syncthreads();
    if (threadIdx.x == 0) own->goes_on = arrive(REDUCTION, ticket, job);
    __syncthreads();
    if (!own->goes_on) return false;
    totals = merge_all<TEAM, 1024>(parts, [=](int k) {
      return by_words(T(), [=](unsigned, int w) { return load_coherent((unsigned*)(row + k) + w); });
    });
    return true;
  }
};

//: across_group
// Merges the totals of each SIZE rows whose `place`s are consecutive, and gives every row its group's.
// A TEAM takes each group, unless a column's OWN team is large enough to save the second barrier.
template <int ROWS, int SIZE, int TEAM, int OWN, class T>
__device__ __forceinline__ T across_group(T totals, T* table, int place, bool leader) {
  if (leader) table[place] = totals;
  __syncthreads();
  const int group = SIZE <= OWN ? place / SIZE : min(int(threadIdx.x / TEAM), ROWS / SIZE - 1);
  totals = merge_all<SIZE <= OWN ? OWN : TEAM, SIZE>(SIZE, [=](int k) { return table[group * SIZE + k]; });
  if (SIZE <= OWN) return totals;
  if (threadIdx.x == group * TEAM) table[ROWS + group] = totals;
  __syncthreads();
  return table[ROWS + place / SIZE];
}

//: collect
// Merges the partial results item(row, 0) to item(row, count - 1), which an earlier kernel left.
// They are the same for each SIZE rows, so a TEAM takes each of the GROUPS that the tile touches.
template <int GROUPS, int SIZE, int TEAM, int MOST, class T, class Index, class F>
__device__ __forceinline__ T collect(int count, T* table, Index first, Index row, Index rows, F item) {
  const int group = min(int(threadIdx.x / TEAM), GROUPS - 1);
  const Index own = SIZE == 1 ? row : min((first / SIZE + group) * SIZE, rows - 1);
  const T totals = merge_all<TEAM, MOST>(count, [=](int k) { return item(own, k); });
  if (SIZE == 1) return totals;
  if (threadIdx.x == group * TEAM) table[group] = totals;
  __syncthreads();
  return table[row / SIZE - first / SIZE];
}
