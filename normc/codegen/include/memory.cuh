// Loads and stores of vectors.

//: Divisor
// Divides by a size in three instructions, where a division takes twenty. The host works out
// `inverse`, which is 2^62 / size rounded up. It is exact for dividends below 2^31.
struct Divisor {
  unsigned size, shift, factor;
  __device__ Divisor(int size, long long inverse)
      : size(size), shift(32 - __clz(size - 1)), factor(((inverse - 1) >> (31 - shift)) + 1) {}
  friend __device__ int operator/(unsigned n, Divisor d) { return __umulhi(2 * n, d.factor) >> d.shift; }
  friend __device__ int operator%(unsigned n, Divisor d) { return n - n / d * d.size; }
};

//: Words
// What one instruction moves.
template <int BYTES> struct alignas(BYTES) Words { unsigned word[BYTES / 4]; };
template <> struct Words<2> { unsigned short word[1]; };
template <> struct Words<1> { unsigned char word[1]; };

//: Vec
// N packed elements of type T, in registers.
template <class T, int N> struct Vec {
  static constexpr int BYTES = sizeof(T) * N, WORDS = (BYTES + 3) / 4;
  static constexpr int PIECE = BYTES < 16 ? BYTES : 16, PIECE_WORDS = (PIECE + 3) / 4;
  unsigned word[WORDS];
  __device__ auto operator[](int j) const { return unpack(T(), word, j); }
};

//: load
template <int N = 1, class T> __device__ __forceinline__ Vec<T, N> load(const T* from) {
  using V = Vec<T, N>;
  V vector;
#pragma unroll
  for (int c = 0; c < V::BYTES / V::PIECE; ++c) {
    const Words<V::PIECE> piece = ((const Words<V::PIECE>*)from)[c];
#pragma unroll
    for (int w = 0; w < V::PIECE_WORDS; ++w) vector.word[c * V::PIECE_WORDS + w] = piece.word[w];
  }
  return vector;
}

//: load_now
// A load from global memory that starts where it stands.
template <int N = 1, class T> __device__ __forceinline__ Vec<T, N> load_now(const T* from) {
  using V = Vec<T, N>;
  V vector;
#pragma unroll
  for (int at = 0; at < V::BYTES; at += V::PIECE) load_in_order<V::PIECE>(vector.word + at / 4, (const char*)from + at);
  return vector;
}

//: store_packed
template <class T, int N> __device__ __forceinline__ void store_packed(T* to, const Vec<T, N>& vector) {
  using V = Vec<T, N>;
#pragma unroll
  for (int c = 0; c < V::BYTES / V::PIECE; ++c) {
    Words<V::PIECE> piece;
#pragma unroll
    for (int w = 0; w < V::PIECE_WORDS; ++w) piece.word[w] = vector.word[c * V::PIECE_WORDS + w];
    ((Words<V::PIECE>*)to)[c] = piece;
  }
}

//: store
// Rounds values to T, and writes them to global memory.
template <class T, class Value, int N> __device__ __forceinline__ void store(T* to, const Value (&values)[N]) {
  using V = Vec<T, N>;
  V vector;
#pragma unroll
  for (int w = 0; w < V::WORDS; ++w) vector.word[w] = pack(T(), values, w);
  if constexpr (V::BYTES < 8) {
    store_packed(to, vector);
  } else {
#pragma unroll
    for (int at = 0; at < V::BYTES; at += V::PIECE) store_in_order<V::PIECE>((char*)to + at, vector.word + at / 4);
  }
}

//: store_one
template <class T, class Value> __device__ __forceinline__ void store_one(T* to, Value value) {
  const Value values[] = {value};
  store(to, values);
}

//: gather
// A vector whose element j is at from[offset(j)], or is zero unless exists(j).
template <int N, class T, class F, class... G> __device__ __forceinline__ Vec<T, N> gather(const T* from, F offset, G... exists) {
  Vec<T, N> vector = {};
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (!(exists(j) && ...)) continue;
    const Vec<T, 1> element = load(from + offset(j));
#pragma unroll
    for (int w = 0; w < Vec<T, 1>::WORDS; ++w)
      vector.word[j * sizeof(T) / 4 + w] |= element.word[w] << 8 * (j * sizeof(T) % 4);
  }
  return vector;
}

//: scatter
template <class T, class Value, int N, class F, class... G>
__device__ __forceinline__ void scatter(T* to, const Value (&values)[N], F offset, G... exists) {
#pragma unroll
  for (int j = 0; j < N; ++j)
    if ((exists(j) && ...)) store_one(to + offset(j), values[j]);
}

//: shuffle
// A vector whose element j is from[source(j)].
template <int N, class T, int M, class F> __device__ __forceinline__ Vec<T, N> shuffle(Vec<T, M> from, F source) {
  constexpr int BYTES = sizeof(T), WORDS = (BYTES + 3) / 4;
  constexpr unsigned MASK = ~0u >> (BYTES < 4 ? 32 - 8 * BYTES : 0);
  Vec<T, N> vector = {};
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const int old = source(j) * BYTES, own = j * BYTES;
#pragma unroll
    for (int w = 0; w < WORDS; ++w) vector.word[own / 4 + w] |= (from.word[old / 4 + w] >> 8 * (old % 4) & MASK) << 8 * (own % 4);
  }
  return vector;
}

//: load_shifted
// An unaligned vector, cut from the aligned pairs of words that it lies in. Those never cross into
// another page, but they do take in bytes that a sanitizer would object to.
template <int N, class T> __device__ __forceinline__ Vec<T, N> load_shifted(const T* from) {
  using V = Vec<T, N>;
#ifndef NORMC_SANITIZE
  if constexpr (V::BYTES >= 8) {
    const int shift = (unsigned long long)from % 8;
    const auto pairs = (const Words<8>*)((const char*)from - shift);
    unsigned words[V::WORDS + 2];
#pragma unroll
    for (int p = 0; p <= V::WORDS / 2; ++p) {
      const Words<8> pair = pairs[p == V::WORDS / 2 && !shift ? 0 : p];
      words[2 * p] = pair.word[0], words[2 * p + 1] = pair.word[1];
    }
#pragma unroll
    for (int w = 0; w <= V::WORDS; ++w) words[w] = shift & 4 ? words[w + 1] : words[w];
    V vector;
#pragma unroll
    for (int w = 0; w < V::WORDS; ++w)
      vector.word[w] = sizeof(T) < 4 ? __funnelshift_r(words[w], words[w + 1], 8 * shift) : words[w];
    return vector;
  }
#endif
  return gather<N>(from, [](int j) { return j; });
}

//: keep_packed
// Hides that a vector is unchanged. Otherwise the compiler keeps what an earlier pass worked out
// from it, which takes several times the registers.
template <class T, int N> __device__ __forceinline__ void keep_packed(Vec<T, N>& vector) {
#pragma unroll
  for (unsigned& word : vector.word) word = opaque(word);
}

//: arrived
// Waits here for the vector's load.
template <class T, int N> __device__ __forceinline__ Vec<T, N> arrived(Vec<T, N> vector) {
  keep_packed(vector);
  return vector;
}

//: copy_to_shared
// Starts a vector on its way to shared memory, without passing through registers.
template <int N, class T> __device__ __forceinline__ void copy_to_shared(T* shared, const T* global) {
  using V = Vec<T, N>;
  if constexpr (V::BYTES < 4) {
    store_packed(shared, load<N>(global));
  } else {
#pragma unroll
    for (int at = 0; at < V::BYTES; at += V::PIECE) copy_async<V::PIECE>((char*)shared + at, (const char*)global + at);
  }
}

//: wait_for_all_but
// Waits until at most `pending` of the committed copies are still on their way.
template <int MOST = 7> __device__ __forceinline__ void wait_for_all_but(int pending) {
  if (MOST == 0 || pending >= MOST) wait_copies<MOST>();
  else if constexpr (MOST > 0) wait_for_all_but<MOST - 1>(pending);
}
