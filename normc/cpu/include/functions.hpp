// Elementwise functions of vectors. Doubles go through the C library, lane by lane.

//: infinity
inline float infinity() { return __builtin_inff(); }

//: not_a_number
inline float not_a_number() { return __builtin_nanf(""); }

//: each_lane
namespace libm {
extern "C" double exp(double), expm1(double), log(double), log1p(double), tanh(double), erf(double), erfc(double),
    sin(double), cos(double), exp2(double), log2(double), sqrt(double), rint(double), pow(double, double), fmod(double, double);
}
template <class F, class V, class... More> V each_lane(F function, V x, More... more) {
  for (int j = 0; j < WIDTH; ++j) x[j] = function(x[j], more[j]...);
  return x;
}

//: polynomial
// The coefficients start at the constant one.
template <class... More> INLINE inline Floats polynomial(Floats x, float first, More... more) {
  if constexpr (sizeof...(more)) return first + x * polynomial(x, more...);
  else return splat(first);
}

//: copysign
template <class V> INLINE inline V copysign(V size, V sign) {
  using Bits = decltype(size < sign);
  return V((Bits(size) & ~Bits(-V{})) | (Bits(sign) & Bits(-V{})));
}

//: fabs
template <class V> INLINE inline V fabs(V x) { return copysign(x, V{}); }

//: max_nan
template <class V> INLINE inline V max_nan(V a, V b) { return a != a ? a : a > b ? a : b; }

//: min_nan
template <class V> INLINE inline V min_nan(V a, V b) { return a != a ? a : a < b ? a : b; }

//: square
template <class V> INLINE inline V square(V x) { return x * x; }

//: sqrt
inline Doubles sqrt(Doubles x) { return each_lane(libm::sqrt, x); }
INLINE inline Floats sqrt(Floats x) {
#if __AVX__
  asm("vsqrtps %1, %0" : "=v"(x) : "v"(x));
#elif __aarch64__ && WIDTH == 4
  asm("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x));
#else
  for (int j = 0; j < WIDTH; ++j) x[j] = __builtin_sqrtf(x[j]);
#endif
  return x;
}

//: rsqrt
template <class V> INLINE inline V rsqrt(V x) { return 1 / sqrt(x); }

//: inverse_std
// An overflowed variance gives NaN, not a row of zeros.
template <class V> INLINE inline V inverse_std(V variance) { return rsqrt(variance) + variance * 0; }

//: nan_if_infinite
INLINE inline Floats nan_if_infinite(Floats x) { return x * 0 + x; }

//: prescale
// Vectors divide without a reciprocal, so any divisor will do.
template <class V> INLINE inline V prescale(V) { return V{} + 1; }

//: rint
inline Doubles rint(Doubles x) { return each_lane(libm::rint, x); }
INLINE inline Floats rint(Floats x) { return fabs(x) < 0x1p23f ? copysign(fabs(x) + 0x1p23f - 0x1p23f, x) : x; }

//: pow
template <class V> V pow(V a, V b) { return each_lane(libm::pow, a, b); }

//: floor_modulo
template <class V> V floor_modulo(V a, V b) {
  const V rest = each_lane(libm::fmod, a, b);
  return rest == 0 ? copysign(V{}, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

//: floor_divide
template <class V> V floor_divide(V a, V b) {
  const V rest = each_lane(libm::fmod, a, b), whole = rint((a - rest) / b);
  return b == 0 ? a / b : rest != 0 && (rest < 0) != (b < 0) ? whole - 1 : whole;
}

//: exp_slope
// (exp(x) - 1) / x, for |x| <= ln(2) / 2.
INLINE inline Floats exp_slope(Floats x) {
  return polynomial(x, 1.0f, 0.49999994f, 0.16666521f, 0.04166839f, 0.00836871f, 0.0013814613f);
}

//: exp
inline Doubles exp(Doubles x) { return each_lane(libm::exp, x); }
INLINE inline Floats exp(Floats x) {
#if __AVX__
  asm("vmaxps %0, %1, %0; vminps %0, %2, %0" : "+&v"(x) : "v"(splat(-104.0f)), "v"(splat(89.0f)));
#else
  x = x < -104 ? -104.0f : x > 89 ? 89.0f : x;
#endif
  const Floats biased = x * 1.44269504f + 0x1.8p23f, n = biased - 0x1.8p23f;
  const Floats rest = x - n * 0.693359375f + n * 2.12194440e-4f, near = 1 + rest * exp_slope(rest);
#if __AVX512F__ && WIDTH == 16
  asm("vscalefps %2, %1, %0" : "=v"(x) : "v"(near), "v"(n));
  return x;
#else
  // 2^n is applied in halves, so that the result can overflow or be subnormal.
  const Words twice = Words(biased) + 254, half = twice >> 1;
  return near * Floats(half << 23) * Floats((twice - half) << 23);
#endif
}

//: expm1
inline Doubles expm1(Doubles x) { return each_lane(libm::expm1, x); }
INLINE inline Floats expm1(Floats x) { return fabs(x) < 0.34f ? x * exp_slope(x) : exp(x) - 1; }

//: log
inline Doubles log(Doubles x) { return each_lane(libm::log, x); }
inline Floats log(Floats x) {
  // x = 2^n m with m near 1, and log(m) = 2 atanh(s).
  const Bools tiny = x < 0x1p-126f, bits = Bools(tiny ? x * 0x1p24f : x) - 0x3f3504f3;
  const Floats n = convert<Floats>((bits >> 23) - (tiny & 24)), m = Floats((bits & 0x7fffff) + 0x3f3504f3), s = (m - 1) / (m + 1);
  const Floats y = n * 0.69314718f + s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return x < 0 ? not_a_number() : x == 0 ? -infinity() : x < infinity() ? y : x;
}

//: log1p
inline Doubles log1p(Doubles x) { return each_lane(libm::log1p, x); }
inline Floats log1p(Floats x) { return 1 + x == 1 || x == infinity() ? x : log(1 + x) * (x / (1 + x - 1)); }

//: tanh
inline Doubles tanh(Doubles x) { return each_lane(libm::tanh, x); }
INLINE inline Floats tanh(Floats x) {
  const Floats e = expm1(-2 * fabs(x));
  return copysign(e / (e + 2), x);
}

//: normal_cdf
// The tail is t exp(p(t) - x^2 / 2), with p a minimax fit, so it keeps its relative accuracy.
inline Doubles normal_cdf(Doubles x) { return each_lane(libm::erfc, x * -0.7071067811865476) / 2; }
INLINE inline Floats normal_cdf(Floats x) {
  const Floats t = 1 / (1 + 0.35f * fabs(x));
  const Floats p = polynomial(t, -2.83985245f, 1.43251417f, 0.636755548f, -0.325298245f, 1.19675158f, -2.45354175f, 1.96263929f, -0.700600695f, 0.0906322288f);
  const Floats tail = t * exp(0.69314718f * p - 0.5f * x * x);
  return x > 0 ? 1 - tail : tail;
}

//: erf
inline Doubles erf(Doubles x) { return each_lane(libm::erf, x); }
inline Floats erf(Floats x) {
  const Floats series = x * polynomial(x * x, 1.12837917f, -0.376126389f, 0.112837917f, -0.0268661706f, 0.00522397763f, -0.000854832702f, 0.000120553330f);
  return fabs(x) < 0.6f ? series : copysign(1 - 2 * normal_cdf(-1.41421356f * fabs(x)), x);
}

//: relu
template <class V> INLINE inline V relu(V x) { return x <= 0 ? V{} : x; }

//: leaky_relu
template <class V> INLINE inline V leaky_relu(V x, V slope) { return x > 0 ? x : x * slope; }

//: elu
template <class V> INLINE inline V elu(V x, V alpha) { return x > 0 ? x : alpha * expm1(x); }

//: sigmoid
template <class V> INLINE inline V sigmoid(V x) { return 1 / (1 + exp(-x)); }

//: silu
template <class V> INLINE inline V silu(V x) { return x / (1 + exp(-x)); }

//: softplus
template <class V> V softplus(V x) { return x > 20 ? x : log1p(exp(x)); }

//: mish
// tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2).
template <class V> INLINE inline V mish(V x) {
  const V e = exp(x), n = e * (e + 2);
  return x > 20 ? x : x * n / (n + 2);
}

//: gelu
template <class V> INLINE inline V gelu(V x) { return x * normal_cdf(x); }

//: gelu_tanh
template <class V> INLINE inline V gelu_tanh(V x) {
  using T = Lane<V>;
  return x / (1 + exp(x * (T(-1.5957691216057308) - T(0.07135481627260025) * x * x)));
}

//: floor
template <class V> INLINE inline V floor(V x) { return rint(x) > x ? rint(x) - 1 : rint(x); }

//: ceil
template <class V> INLINE inline V ceil(V x) { return -floor(-x); }

//: sign
template <class V> INLINE inline V sign(V x) { return x > 0 ? V{} + 1 : x < 0 ? V{} - 1 : V{}; }

//: sin
template <class V> V sin(V x) { return each_lane(libm::sin, x); }

//: cos
template <class V> V cos(V x) { return each_lane(libm::cos, x); }

//: exp2
template <class V> V exp2(V x) { return each_lane(libm::exp2, x); }

//: log2
template <class V> V log2(V x) { return each_lane(libm::log2, x); }

//: relu6
template <class V> INLINE inline V relu6(V x) { return x > 6 ? V{} + 6 : relu(x); }

//: hardswish
template <class V> INLINE inline V hardswish(V x) { return x * (relu6(x + 3) * Lane<V>(1.0 / 6)); }

//: least
INLINE inline Longs least(Longs a, Longs b) { return a < b ? a : b; }

//: greatest
INLINE inline Longs greatest(Longs a, Longs b) { return a > b ? a : b; }

//: magnitude
INLINE inline Longs magnitude(Longs x) { return x < 0 ? -x : x; }

//: whole_modulo
// It takes the sign of b. As in NumPy, dividing by zero gives zero.
inline Longs whole_modulo(Longs a, Longs b) {
  const Longs rest = a % (b == 0 || b == -1 ? Longs{} + 1 : b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

//: whole_divide
inline Longs whole_divide(Longs a, Longs b) {
  const Longs safe = b == 0 || b == -1 ? Longs{} + 1 : b, whole = a / safe;
  return b == 0 ? b : b == -1 ? -a : a % safe != 0 && (a < 0) != (b < 0) ? whole - 1 : whole;
}

//: saturated
// Floats as the integer type T: truncated, held within T's range, and 0 for NaN.
template <class T, class V> Longs saturated(V x) {
  constexpr bool SIGNED = T(-1) < 1;
  constexpr Int64 MOST = ~0ull >> (64 + SIGNED - 8 * sizeof(T)), LEAST = SIGNED ? -MOST - 1 : 0;
  Longs whole;
  for (int j = 0; j < WIDTH; ++j) whole[j] = x[j] != x[j] ? 0 : x[j] >= double(MOST) ? MOST : x[j] <= double(LEAST) ? LEAST : Int64(x[j]);
  return whole;
}

//: shift_left
INLINE inline Longs shift_left(Longs x, Longs count) {
  return count >= 0 && count < 64 ? Longs(Vector<unsigned long long>(x) << Vector<unsigned long long>(count & 63)) : 0;
}

//: shift_right
INLINE inline Longs shift_right(Longs x, Longs count) { return x >> (count >= 0 && count < 64 ? count : 63); }

//: encode_e2m1
// The code rises by 2 a unit up to 2, by 1 up to 4, and by a half up to 6. Adding 2^23 rounds it.
INLINE inline Bools encode_e2m1(Floats x) {
  const Floats a = fabs(x);
  const Floats code = a < 2 ? a * 2 + 0x1p23f : a < 4 ? a + (0x1p23f + 2) : a < 6 ? a * 0.5f + (0x1p23f + 4) : 0x1p23f + 7;
  return x == x ? (Bools(code) & 7) | (Bools(x) >> 28 & 8) : 3;
}

//: e2m1_pair
INLINE inline Longs e2m1_pair(Floats low, Floats high) { return convert<Longs>(encode_e2m1(low) | encode_e2m1(high) << 4); }

//: e8m0_above
// The byte of the least power of two that is at least |x|. It saturates, and NaN is 255.
INLINE inline Longs e8m0_above(Floats x) {
  const Bools bits = Bools(fabs(x) < 0x1p127f ? fabs(x) : 0x1p127f);
  return convert<Longs>(x != x ? 255 : bits <= 0x400000 ? 0 : (bits + 0x7fffff) >> 23);
}
