// The dtypes. Data stays packed in 32-bit words until an element is used.

//: Format
// `read` gives element j of packed words, and `word` packs word w of an array of values.
template <class T> struct Format;

template <> struct Format<float> {
  __device__ static float read(const unsigned* words, int j) { return __uint_as_float(words[j]); }
  template <int N> __device__ static unsigned word(const float (&v)[N], int w) { return __float_as_uint(v[w]); }
};

//: Double
using Double = double;
template <> struct Format<double> {
  __device__ static double read(const unsigned* words, int j) {
    return __longlong_as_double((unsigned long long)words[2 * j + 1] << 32 | words[2 * j]);
  }
  template <int N> __device__ static unsigned word(const double (&v)[N], int w) {
    return __double_as_longlong(v[w / 2]) >> 32 * (w % 2);
  }
};

//: Half
struct Half { unsigned short bits; };
template <> struct Format<Half> {
  __device__ static float read(const unsigned* words, int j) { return half_to_float(words[j / 2] >> 16 * (j % 2)); }
  template <int N> __device__ static unsigned word(const float (&v)[N], int w) {
    return pack_half2(v[2 * w], v[(2 * w + 1) % N]);
  }
};

//: BFloat16
struct BFloat16 { unsigned short bits; };
template <> struct Format<BFloat16> {
  __device__ static float read(const unsigned* words, int j) {
    return __uint_as_float(j % 2 ? words[j / 2] & 0xffff0000 : words[j / 2] << 16);
  }
  template <int N> __device__ static unsigned word(const float (&v)[N], int w) {
    return pack_bfloat2(v[2 * w], v[(2 * w + 1) % N]);
  }
};

//: ByteFormat
// For a one-byte type T that decodes one element and encodes two.
template <class T, class Value> struct ByteFormat {
  __device__ static Value read(const unsigned* words, int j) { return T::decode(words[j / 4] >> 8 * (j % 4) & 0xff); }
  template <int N> __device__ static unsigned word(const Value (&v)[N], int w) {
    return T::encode(v[4 * w], v[(4 * w + 1) % N]) | T::encode(v[(4 * w + 2) % N], v[(4 * w + 3) % N]) << 16;
  }
};

//: Bool
struct Bool {
  unsigned char bits;
  __device__ static bool decode(unsigned byte) { return byte != 0; }
  __device__ static unsigned encode(bool low, bool high) { return low | high << 8; }
};
template <> struct Format<Bool> : ByteFormat<Bool, bool> {};

//: Int8
struct Int8 {
  signed char bits;
  __device__ static float decode(unsigned byte) { return (signed char)byte; }
  __device__ static unsigned saturate(float x) { return x == x ? int(fmin(fmax(x, -128.0f), 127.0f)) & 0xff : 0; }
  __device__ static unsigned encode(float low, float high) { return saturate(low) | saturate(high) << 8; }
};
template <> struct Format<Int8> : ByteFormat<Int8, float> {};

//: encode_float8
// Rounds to nearest even and saturates, for chips before sm_89.
template <int MANTISSA, int BIAS> __device__ unsigned encode_float8(float x, float largest) {
  constexpr int DROPPED = 23 - MANTISSA;
  const float size = fmin(fabs(x), largest);
  const unsigned bits = __float_as_uint(size), sign = __float_as_uint(x) >> 24 & 0x80;
  if (x != x) return 0x7f;
  if (bits < (128 - BIAS) << 23) return sign | unsigned(rint(size * (1 << (BIAS - 1 + MANTISSA))));
  return sign | (bits - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
}

//: Float8E4M3
struct Float8E4M3 {
  unsigned char bits;
  __device__ static float decode(unsigned byte) {
    return (byte & 0x7f) == 0x7f ? not_a_number() : 256 * half_to_float((byte & 0x80) << 8 | (byte & 0x7f) << 7);
  }
  __device__ static unsigned encode(float low, float high) {
    low = fma(low, 0.0f, low), high = fma(high, 0.0f, high);  // an infinity becomes NaN
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return encode_float8<3, 7>(low, 448) | encode_float8<3, 7>(high, 448) << 8;
#endif
  }
};
template <> struct Format<Float8E4M3> : ByteFormat<Float8E4M3, float> {};

//: Float8E5M2
struct Float8E5M2 {
  unsigned char bits;
  __device__ static float decode(unsigned byte) { return half_to_float(byte << 8); }
  __device__ static unsigned encode(float low, float high) {
#if __CUDA_ARCH__ >= 890
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
#else
    const unsigned pair = encode_float8<2, 15>(low, 57344) | encode_float8<2, 15>(high, 57344) << 8;
#endif
    // An infinity has saturated, and its code is the next one up.
    return pair + (fabs(low) == infinity()) + ((fabs(high) == infinity()) << 8);
  }
};
template <> struct Format<Float8E5M2> : ByteFormat<Float8E5M2, float> {};

//: round_to
template <class T> __device__ __forceinline__ float round_to(float x) {
  const float values[] = {x};
  const unsigned word = Format<T>::word(values, 0);
  return Format<T>::read(&word, 0);
}
