// The dtypes. Data stays packed in 32-bit words until an element is used.

//: Double
using Double = double;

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

//: pack_bytes
// Two values, rounded to a dtype of one byte.
#if USES(Bool)
__device__ __forceinline__ unsigned pack_bytes(Bool, bool low, bool high) { return low | high << 8; }
#endif
#if USES(Int8)
__device__ __forceinline__ unsigned pack_bytes(Int8, float low, float high) {
  return encode_int8(low) | encode_int8(high) << 8;
}
#endif
#if USES(Float8E4M3)
__device__ __forceinline__ unsigned pack_bytes(Float8E4M3, float low, float high) {
  low = fma(low, 0.0f, low), high = fma(high, 0.0f, high);  // an infinity becomes NaN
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
#if USES(Bool, Int8, Float8E4M3, Float8E5M2)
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

//: wrapped
template <class T> __device__ __forceinline__ long long wrapped(long long x) { return T(x); }

//: saturated
// A float as the integer type T: truncated, held within T's range, and 0 for NaN.
template <class T, class Float> __device__ __forceinline__ long long saturated(Float x) {
  constexpr long long MOST = ~0ull >> (65 - 8 * sizeof(T));
  return x != x ? 0 : x >= Float(MOST) ? MOST : x <= -Float(MOST) - 1 ? -MOST - 1 : (long long)x;
}
