// Vectors of WIDTH lanes, in the extensions that GCC and Clang share: memory access and dtypes.
// Assembly stands in where they have no spelling for an instruction, since immintrin.h alone takes
// longer to compile than a kernel. WIDTH and INLINE are defined at the top of a kernel's file.

//: Index
template <class T> struct VectorOf { typedef T Type __attribute__((vector_size(WIDTH * sizeof(T)))); };
template <class T> using Vector = typename VectorOf<T>::Type;
using Index = long long;
using Double = double;
using Floats = Vector<float>;
using Doubles = Vector<double>;
using Int64 = long long;
using Longs = Vector<long long>;
using Words = Vector<unsigned>;
using Bools = Vector<int>;  // a lane is all ones or all zeros

INLINE inline Index min(Index a, Index b) { return a < b ? a : b; }

//: convert
template <class V, class U> INLINE inline V convert(U x) { return __builtin_convertvector(x, V); }

//: splat
template <class T> INLINE inline Vector<T> splat(T x) { return x - Vector<T>{}; }

//: choose
template <class V> INLINE inline V choose(Bools c, V a, V b) { return convert<decltype(a < b)>(c) ? a : b; }

//: lane_numbers
template <int... N> INLINE inline Bools lane_numbers() {
  if constexpr (sizeof...(N) == WIDTH) return Bools{N...};
  else return lane_numbers<N..., sizeof...(N)>();
}

//: Lane
template <class V> using Lane = decltype(+V{}[0]);

//: cell
// A table holds one value for each row of a tile.
template <class V> INLINE inline Lane<V>& cell(V* table, int slot) { return ((Lane<V>*)table)[slot]; }

//: Format
// `Raw` is an element in memory.
template <class T> struct Format {
  using Raw = T;
  INLINE static Vector<T> decode(Vector<T> raw) { return raw; }
  INLINE static Vector<T> encode(Vector<T> x) { return x; }
};
template <class T> using Packed = Vector<typename Format<T>::Raw>;

//: Decoded
template <class T> using Decoded = decltype(Format<T>::decode(Packed<T>{}));

//: Narrow
// A float with fewer bits. Encoding rounds to nearest even, and takes finite sizes up to `limit`.
// Infinity takes the code `infinite`.
template <int EXPONENT, int MANTISSA> struct Narrow {
  static constexpr unsigned DROPPED = 23 - MANTISSA, SIGN = 1 << (EXPONENT + MANTISSA);
  static constexpr unsigned REBIAS = (128 - (1 << (EXPONENT - 1))) << 23, NORMAL = REBIAS + (1 << 23);
  // Codes from `special` up are infinity or NaN.
  static Floats widen(Words code, unsigned special) {
    const Words size = code & (SIGN - 1), moved = (size << DROPPED) + REBIAS;
    const Words tiny = Words(Floats(moved + (1 << 23)) - Floats(splat(NORMAL)));
    return Floats((size >= special ? moved | 0x7f800000 : moved < NORMAL ? tiny : moved) | (code & SIGN) << (31 - EXPONENT - MANTISSA));
  }
  static Words shorten(Floats x, float limit, unsigned infinite) {
    const Words bits = Words(x) & 0x7fffffff, size = Floats(bits) > limit ? Words(splat(limit)) : bits;
    const Words magic = splat(NORMAL + (DROPPED << 23)), tiny = Words(Floats(size) + Floats(magic)) - magic;
    const Words usual = (size - REBIAS + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
    const Words code = x != x ? splat(SIGN - 1) : bits == 0x7f800000 ? splat(infinite) : size < NORMAL ? tiny : usual;
    return code == SIGN - 1 ? code : code | (Words(x) >> 31) * SIGN;  // as on a GPU, a NaN has no sign
  }
};

//: Half
struct Half { unsigned short bits; };
template <> struct Format<Half> {
  using Raw = unsigned short;
#if __F16C__ && WIDTH >= 8
  INLINE static Floats decode(Vector<Raw> raw) { Floats x; asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(raw)); return x; }
  INLINE static Vector<Raw> encode(Floats x) { Vector<Raw> raw; asm("vcvtps2ph $0, %1, %0" : "=v"(raw) : "v"(x)); return raw; }
#elif __aarch64__ && WIDTH == 4
  INLINE static Floats decode(Vector<Raw> raw) { Floats x; asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(raw)); return x; }
  INLINE static Vector<Raw> encode(Floats x) { Vector<Raw> raw; asm("fcvtn %0.4h, %1.4s" : "=w"(raw) : "w"(x)); return raw; }
#else
  static Floats decode(Vector<Raw> raw) { return Narrow<5, 10>::widen(convert<Words>(raw), 0x7c00); }
  static Vector<Raw> encode(Floats x) { return convert<Vector<Raw>>(Narrow<5, 10>::shorten(x, 65536, 0x7c00)); }
#endif
};

//: BFloat16
struct BFloat16 { unsigned short bits; };
template <> struct Format<BFloat16> {
  using Raw = unsigned short;
  INLINE static Floats decode(Vector<Raw> raw) {
#if __AVX512BW__ && WIDTH == 16 && !__clang__
    Floats x;
    asm("vpermw %g1, %2, %0%{%3%}%{z%}" : "=v"(x) : "v"(raw), "v"(lane_numbers() << 16), "Yk"(0xaaaaaaaa));
    return x;
#elif __AVX2__ && WIDTH >= 8
    Words wide;
    asm("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(raw));
    return Floats(wide << 16);
#else
    return Floats(convert<Words>(raw) << 16);
#endif
  }
  INLINE static Vector<Raw> encode(Floats x) {
#if __AVX512BF16__ && WIDTH == 16
    unsigned short subnormal;  // which the instruction would flush to zero
    Vector<Raw> raw;
    asm("vfpclassps $32, %2, %0; vcvtneps2bf16 %2, %1" : "=k"(subnormal), "=v"(raw) : "v"(x));
    if (__builtin_expect(!subnormal, 1)) return raw;
#endif
    return convert<Vector<Raw>>(nearest(x) >> 16);
  }
  INLINE static Floats rounded(Floats x) {
#if __AVX512BF16__ && WIDTH == 16
    return decode(encode(x));
#else
    return Floats(nearest(x) & 0xffff0000);
#endif
  }
  // The upper half of each word is x, rounded to nearest even.
  INLINE static Words nearest(Floats x) {
    const Words bits = Words(x);
    return x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  }
};

//: Float8E4M3
struct Float8E4M3 { unsigned char bits; };
template <> struct Format<Float8E4M3> {
  using Raw = unsigned char;
  static Floats decode(Vector<Raw> raw) { return Narrow<4, 3>::widen(convert<Words>(raw), 0x7f); }
  static Vector<Raw> encode(Floats x) { return convert<Vector<Raw>>(Narrow<4, 3>::shorten(x, 448, 0x7e)); }
};

//: Float8E5M2
struct Float8E5M2 { unsigned char bits; };
template <> struct Format<Float8E5M2> {
  using Raw = unsigned char;
  static Floats decode(Vector<Raw> raw) { return Narrow<5, 2>::widen(convert<Words>(raw), 0x7c); }
  static Vector<Raw> encode(Floats x) { return convert<Vector<Raw>>(Narrow<5, 2>::shorten(x, 57344, 0x7c)); }
};

//: Int8
struct Int8 { signed char bits; };
template <> struct Format<Int8> {
  using Raw = signed char;
  static Floats decode(Vector<Raw> raw) { return convert<Floats>(convert<Bools>(raw)); }
  static Vector<Raw> encode(Floats x) { return convert<Vector<Raw>>(convert<Bools>(x < -128 ? -128.0f : x > 127 ? 127.0f : x == x ? x : 0)); }
};

//: UInt8
using UInt8 = unsigned char;
template <> struct Format<UInt8> {
  using Raw = unsigned char;
  INLINE static Longs decode(Vector<Raw> raw) { return convert<Longs>(convert<Bools>(raw)); }
  INLINE static Vector<Raw> encode(Longs x) { return convert<Vector<Raw>>(convert<Bools>(x)); }
};

//: Int32
using Int32 = int;
template <> struct Format<Int32> {
  using Raw = int;
  INLINE static Longs decode(Vector<Raw> raw) { return convert<Longs>(raw); }
  INLINE static Vector<Raw> encode(Longs x) { return convert<Vector<Raw>>(x); }
};

//: Bool
struct Bool { unsigned char bits; };
template <> struct Format<Bool> {
  using Raw = unsigned char;
  static Bools decode(Vector<Raw> raw) { return convert<Bools>(raw) != 0; }
  static Vector<Raw> encode(Bools x) { return convert<Vector<Raw>>(x & 1); }
};

//: round_to
template <class T, class V> INLINE inline V round_to(V x) { return Format<T>::decode(Format<T>::encode(x)); }
#if USES(BFloat16)
template <> INLINE inline Floats round_to<BFloat16>(Floats x) { return Format<BFloat16>::rounded(x); }
#endif

//: bitcast
template <class From, class To, class V> INLINE inline Decoded<To> bitcast(V x) { return Format<To>::decode(Packed<To>(Format<From>::encode(x))); }

//: load
// The first `count` lanes. The memory past them is not touched.
template <class T> INLINE inline Decoded<T> load(const T* from, int count) {
  Packed<T> raw = {};
  if (__builtin_constant_p(count) && count == WIDTH) __builtin_memcpy(&raw, from, sizeof raw);
#if __AVX512BW__
  else if constexpr (sizeof raw >= 16 && sizeof raw <= 64)
    asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(raw) : "m"(*(const char(*)[sizeof raw])from), "Yk"(~0ull >> (64 - count * sizeof(T))));
#endif
  else if (count == WIDTH) __builtin_memcpy(&raw, from, sizeof raw);
  else { Packed<T> part = {}; __builtin_memcpy(&part, from, count * sizeof(T)); raw = part; }
  return Format<T>::decode(raw);
}

//: store
template <class T, class V> INLINE inline void store(T* to, int count, V x) {
  const Packed<T> raw = Format<T>::encode(x);
  if (__builtin_constant_p(count) && count == WIDTH) __builtin_memcpy(to, &raw, sizeof raw);
#if __AVX512BW__
  else if constexpr (sizeof raw >= 16 && sizeof raw <= 64)
    asm("vmovdqu8 %1, %0%{%2%}" : "+m"(*(char(*)[sizeof raw])to) : "v"(raw), "Yk"(~0ull >> (64 - count * sizeof(T))));
#endif
  else if (count == WIDTH) __builtin_memcpy(to, &raw, sizeof raw);
  else { const Packed<T> part = raw; __builtin_memcpy(to, &part, count * sizeof(T)); }
}

//: prefetch
template <class T> INLINE inline void prefetch(const T* near, Index ahead) { __builtin_prefetch((void*)((Index)near + ahead * sizeof(T))); }

//: broadcast
template <class T> INLINE inline Decoded<T> broadcast(const T* from) { return Format<T>::decode(splat(*(const typename Format<T>::Raw*)from)); }

//: gather
// Lane j is at from[place(j)], or is zero unless exists(j).
template <class T, class F, class... G> INLINE inline Decoded<T> gather(const T* from, int count, F place, G... exists) {
  alignas(Packed<T>) T lanes[WIDTH] = {};
  for (int j = 0; j < count; ++j)
    if ((exists(j) && ...)) lanes[j] = from[place(j)];
  return load(lanes, WIDTH);
}

//: reversed
// Each run of PERIOD lanes, backwards.
template <int PERIOD, class V> INLINE inline V reversed(V x) {
  V y = x;
#pragma GCC unroll 16
  for (int j = 0; j < WIDTH; ++j) y[j] = x[j ^ (PERIOD - 1)];
  return y;
}

//: repeated
// Loads `count` lanes, with each element in PERIOD of them.
template <int PERIOD, class T> INLINE inline Decoded<T> repeated(const T* from, int count) {
  typedef typename Format<T>::Raw Few __attribute__((vector_size(WIDTH / PERIOD * sizeof(T))));
  Few few = {};
  __builtin_memcpy(&few, from, count / PERIOD * sizeof(T));
  Packed<T> raw = {};
#pragma GCC unroll 16
  for (int j = 0; j < WIDTH; ++j) raw[j] = few[j / PERIOD];
  return Format<T>::decode(raw);
}

//: scatter
template <class T, class F, class V, class... G> INLINE inline void scatter(T* to, int count, F place, V x, G... exists) {
  alignas(Packed<T>) T lanes[WIDTH];
  store(lanes, WIDTH, x);
  for (int j = 0; j < count; ++j)
    if ((exists(j) && ...)) to[place(j)] = lanes[j];
}

//: store_one
template <class T, class U> INLINE inline void store_one(T* to, U x) { *(typename Format<T>::Raw*)to = Format<T>::encode(splat(x))[0]; }
