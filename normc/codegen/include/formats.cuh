// The dtypes. Data stays packed in 32-bit words until an element is used.

//: Double
using Double = double;

//: UInt8
using UInt8 = unsigned char;

//: Int32
using Int32 = int;

//: Int64
using Int64 = long long;

//: Half
struct Half { unsigned short bits; };

//: BFloat16
struct BFloat16 { unsigned short bits; };

//: Bool
struct Bool { unsigned char bits; };

//: Int8
struct Int8 { signed char bits; };

//: Float8E4M3
struct Float8E4M3 { unsigned char bits; };

//: Float8E5M2
struct Float8E5M2 { unsigned char bits; };

//: byte_at
__device__ __forceinline__ unsigned byte_at(const unsigned* words, int j) { return words[j / 4] >> 8 * (j % 4) & 0xff; }

//: unpack
// Element j of packed words, as the type that arithmetic uses. The first argument gives their dtype.
__device__ __forceinline__ float unpack(float, const unsigned* words, int j) { return __uint_as_float(words[j]); }
#if USES(Double)
__device__ __forceinline__ double unpack(double, const unsigned* words, int j) {
  return __longlong_as_double((unsigned long long)words[2 * j + 1] << 32 | words[2 * j]);
}
#endif
#if USES(UInt8)
__device__ __forceinline__ long long unpack(UInt8, const unsigned* words, int j) { return byte_at(words, j); }
#endif
#if USES(Int32)
__device__ __forceinline__ long long unpack(Int32, const unsigned* words, int j) { return int(words[j]); }
#endif
#if USES(Int64)
__device__ __forceinline__ Int64 unpack(Int64, const unsigned* words, int j) { return (unsigned long long)words[2 * j + 1] << 32 | words[2 * j]; }
#endif
#if USES(Half)
__device__ __forceinline__ float unpack(Half, const unsigned* words, int j) {
  return half_to_float(words[j / 2] >> 16 * (j % 2));
}
#endif
#if USES(BFloat16)
__device__ __forceinline__ float unpack(BFloat16, const unsigned* words, int j) {
  return __uint_as_float(j % 2 ? words[j / 2] & 0xffff0000 : words[j / 2] << 16);
}
#endif
#if USES(Bool)
__device__ __forceinline__ bool unpack(Bool, const unsigned* words, int j) { return byte_at(words, j) != 0; }
#endif
#if USES(Int8)
__device__ __forceinline__ float unpack(Int8, const unsigned* words, int j) { return (signed char)byte_at(words, j); }
#endif
#if USES(Float8E4M3)
__device__ __forceinline__ float unpack(Float8E4M3, const unsigned* words, int j) {
  const unsigned byte = byte_at(words, j);
  return (byte & 0x7f) == 0x7f ? not_a_number() : 256 * half_to_float((byte & 0x80) << 8 | (byte & 0x7f) << 7);
}
#endif
#if USES(Float8E5M2)
__device__ __forceinline__ float unpack(Float8E5M2, const unsigned* words, int j) {
  return half_to_float(byte_at(words, j) << 8);
}
#endif

//: encode_float8
// Rounds to nearest even and saturates, for chips before sm_89.
template <int MANTISSA, int BIAS> __device__ unsigned encode_float8(float x, float largest) {
  constexpr int DROPPED = 23 - MANTISSA;
  const float size = fmin(fabs(x), largest);
  const unsigned bits = __float_as_uint(size), top = __float_as_uint(x) >> 24 & 0x80;
  if (x != x) return 0x7f;
  if (bits < (128 - BIAS) << 23) return top | unsigned(rint(size * (1 << (BIAS - 1 + MANTISSA))));
  return top | (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
}

//: encode_int8
__device__ __forceinline__ unsigned encode_int8(float x) { return x == x ? int(fmin(fmax(x, -128.0f), 127.0f)) & 0xff : 0; }

//: encode_e2m1
// The code rises by 2 a unit up to 2, by 1 up to 4, and by a half up to 6. Adding 2^23 rounds it.
__device__ __forceinline__ unsigned encode_e2m1(float x) {
  const float a = fabs(x);
  const float code = fmin(fmin(fma(a, 2.0f, 0x1p23f), a + (0x1p23f + 2)), fmin(fma(a, 0.5f, 0x1p23f + 4), 0x1p23f + 7));
  return (__float_as_uint(code) & 7) | (__float_as_uint(x) >> 28 & 8);
}

//: e2m1_pair
// Blackwell has the instruction, on a target with a suffix such as sm_100a. CUDA 12.8 has only the FEAT macros.
__device__ __forceinline__ long long e2m1_pair(float low, float high) {
  low = low == low ? low : 1.5f, high = high == high ? high : 1.5f;  // the format has no NaN
  #if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
  unsigned pair;
  asm("{ .reg .b8 byte; cvt.rn.satfinite.e2m1x2.f32 byte, %1, %2; cvt.u32.u8 %0, byte; }" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
  #else
  return encode_e2m1(low) | encode_e2m1(high) << 4;
  #endif
}

//: e8m0_above
// The byte of the least power of two that is at least |x|. It saturates, and NaN is 255.
__device__ __forceinline__ long long e8m0_above(float x) {
  #if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000 || defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
  unsigned short pair;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(fabs(x)));
  return pair & 0xff;
  #else
  const unsigned bits = __float_as_uint(fmin(fabs(x), 0x1p127f));
  return x != x ? 255 : bits <= 0x400000 ? 0 : (bits + 0x7fffff) >> 23;
  #endif
}

//: pack_bytes
// Two values, rounded to a dtype of one byte.
#if USES(Bool)
__device__ __forceinline__ unsigned pack_bytes(Bool, bool low, bool high) { return low | high << 8; }
#endif
#if USES(UInt8)
__device__ __forceinline__ unsigned pack_bytes(UInt8, long long low, long long high) { return UInt8(low) | UInt8(high) << 8; }
#endif
#if USES(Int8)
__device__ __forceinline__ unsigned pack_bytes(Int8, float low, float high) {
  return encode_int8(low) | encode_int8(high) << 8;
}
#endif
#if USES(Float8E4M3)
__device__ __forceinline__ unsigned pack_bytes(Float8E4M3, float low, float high) {
  #if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
  #else
  return encode_float8<3, 7>(low, 448) | encode_float8<3, 7>(high, 448) << 8;
  #endif
}
#endif
#if USES(Float8E5M2)
__device__ __forceinline__ unsigned pack_bytes(Float8E5M2, float low, float high) {
  #if __CUDA_ARCH__ >= 890
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  #else
  const unsigned pair = encode_float8<2, 15>(low, 57344) | encode_float8<2, 15>(high, 57344) << 8;
  #endif
  // An infinity has saturated, and its code is the next one up.
  return pair + (fabs(low) == infinity()) + ((fabs(high) == infinity()) << 8);
}
#endif

//: pack
// Word w of the values `v`, rounded to the dtype of the first argument.
template <int N> __device__ __forceinline__ unsigned pack(float, const float (&v)[N], int w) { return __float_as_uint(v[w]); }
#if USES(Double)
template <int N> __device__ __forceinline__ unsigned pack(double, const double (&v)[N], int w) {
  return __double_as_longlong(v[w / 2]) >> 32 * (w % 2);
}
#endif
#if USES(Int32)
template <int N> __device__ __forceinline__ unsigned pack(Int32, const long long (&v)[N], int w) { return v[w]; }
#endif
#if USES(Int64)
template <int N> __device__ __forceinline__ unsigned pack(Int64, const Int64 (&v)[N], int w) { return v[w / 2] >> 32 * (w % 2); }
#endif
#if USES(Half)
template <int N> __device__ __forceinline__ unsigned pack(Half, const float (&v)[N], int w) {
  return pack_half2(v[2 * w], v[(2 * w + 1) % N]);
}
#endif
#if USES(BFloat16)
template <int N> __device__ __forceinline__ unsigned pack(BFloat16, const float (&v)[N], int w) {
  return pack_bfloat2(v[2 * w], v[(2 * w + 1) % N]);
}
#endif
#if USES(Bool, UInt8, Int8, Float8E4M3, Float8E5M2)
template <class T, class Value, int N> __device__ __forceinline__ unsigned pack(T dtype, const Value (&v)[N], int w) {
  return pack_bytes(dtype, v[4 * w], v[(4 * w + 1) % N]) | pack_bytes(dtype, v[(4 * w + 2) % N], v[(4 * w + 3) % N]) << 16;
}
#endif

//: round_to
template <class T> __device__ __forceinline__ float round_to(float x) {
  const float values[] = {x};
  const unsigned word = pack(T(), values, 0);
  return unpack(T(), &word, 0);
}

//: bitcast
template <class From, class To, class Value> __device__ __forceinline__ auto bitcast(Value x) -> decltype(unpack(To(), nullptr, 0)) {
  const Value values[] = {x};
  const unsigned words[] = {pack(From(), values, 0), pack(From(), values, sizeof(From) / 8)};
  return unpack(To(), words, 0);
}

//: wrapped
template <class T> __device__ __forceinline__ long long wrapped(long long x) { return T(x); }

//: saturated
// A float as the integer type T: truncated, held within T's range, and 0 for NaN.
template <class T, class Float> __device__ __forceinline__ long long saturated(Float x) {
  constexpr bool SIGNED = T(-1) < 1;
  constexpr long long MOST = ~0ull >> (64 + SIGNED - 8 * sizeof(T)), LEAST = SIGNED ? -MOST - 1 : 0;
  return x != x ? 0 : x >= Float(MOST) ? MOST : x <= Float(LEAST) ? LEAST : T(x);
}
