// Elementwise functions. The float versions use the special function unit where it is accurate.

//: infinity
__device__ __forceinline__ float infinity() { return __uint_as_float(0x7f800000); }

//: not_a_number
__device__ __forceinline__ float not_a_number() { return __uint_as_float(0x7fffffff); }

//: max_nan
#if USES(double, Double)
__device__ __forceinline__ double max_nan(double a, double b) { return a > b || a != a ? a : b; }
#endif

//: min_nan
#if USES(double, Double)
__device__ __forceinline__ double min_nan(double a, double b) { return a < b || a != a ? a : b; }
#endif

//: fast_rcp
#if USES(double, Double)
__device__ __forceinline__ double fast_rcp(double x) { return 1 / x; }
#endif

//: one_over
// For a count of elements. A division would also call a routine for extreme values.
__device__ __forceinline__ float one_over(float count) {
  const float rough = fast_rcp(count);
  return fma(fma(-count, rough, 1.0f), rough, rough);
}

//: fast_exp
__device__ __forceinline__ float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
#if USES(double, Double)
__device__ __forceinline__ double fast_exp(double x) { return exp(x); }
#endif

//: square
template <class T> __device__ __forceinline__ T square(T x) { return x * x; }

//: inverse_std
// An overflowed variance gives NaN, not a row of zeros.
template <class T> __device__ __forceinline__ T inverse_std(T variance) {
  return rsqrt(variance == infinity() ? not_a_number() : variance);
}

//: nan_if_infinite
__device__ __forceinline__ float nan_if_infinite(float x) { return fma(x, 0.0f, x); }

//: prescale
// Scaling both sides of a division by this makes the divisor positive and its reciprocal normal.
template <class T> __device__ __forceinline__ T prescale(T divisor) {
  const T large = sizeof(T) == 4 ? 0x1p64 : 0x1p512, small = 1 / large;
  return copysign(fabs(divisor) < small ? large : fabs(divisor) > large ? small : T(1), divisor);
}

//: quotient
// a / b from a shared 1 / (b * power). One Newton step makes it round as the division would.
template <class T> __device__ __forceinline__ T quotient(T a, T b, T inverse, T power = 1) {
  a *= power, b *= power;
  const T rough = a * inverse, refined = fma(-fma(rough, b, -a), inverse, rough);
  return refined == refined ? refined : rough;
}

//: finite_quotient
// A quotient that is NaN rather than infinite, which saves the test.
__device__ __forceinline__ float finite_quotient(float a, float b, float inverse, float power = 1) {
  a *= power, b = fmin(b * power, 0x1p127f);  // so that a / infinity is still zero
  const float rough = a * inverse;
  return fma(-fma(rough, b, -a), inverse, rough);
}

//: floor_modulo
template <class T> __device__ __forceinline__ T floor_modulo(T a, T b) {
  const T rest = fmod(a, b);
  return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

//: floor_divide
template <class T> __device__ __forceinline__ T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  return b == 0 ? a / b : rint((a - rest) / b) - T(rest != 0 && (rest < 0) != (b < 0));
}

//: relu
template <class T> __device__ __forceinline__ T relu(T x) { return max_nan(x, T(0)); }

//: leaky_relu
template <class T> __device__ __forceinline__ T leaky_relu(T x, T slope) { return x > 0 ? x : x * slope; }

//: elu
template <class T> __device__ __forceinline__ T elu(T x, T alpha) { return x > 0 ? x : alpha * expm1(x); }

//: sigmoid
// The quarters keep fast_rcp from flushing a subnormal result to zero.
template <class T> __device__ __forceinline__ T sigmoid(T x) {
  return T(0.25) * fast_rcp(fma(fast_exp(-x), T(0.25), T(0.25)));
}

//: silu
template <class T> __device__ __forceinline__ T silu(T x) { return x * sigmoid(x); }

//: softplus
template <class T> __device__ __forceinline__ T softplus(T x) { return x > 20 ? x : log1p(exp(x)); }

//: mish
// tanh(log(1 + e)) is n / (n + 2), where n = e (e + 2). As a square, e can be subnormal.
template <class T> __device__ __forceinline__ T mish(T x) {
  const T e = square(fast_exp(x / 2)), n = e * (e + 2);
  return x > 20 ? x : x * n * fast_rcp(n + 2);
}

//: normal_cdf
// The tail is t 2^(p(t) - x^2 / (2 ln 2)), with p a minimax fit. Unlike 1 + erf, it keeps its
// relative accuracy far below zero.
__device__ __forceinline__ float normal_cdf(float x) {
  const float t = fast_rcp(fma(fabs(x), 0.35f, 1.0f));
  float p = fma(0.0906322288f, t, -0.700600695f);
  p = fma(fma(fma(p, t, 1.96263929f), t, -2.45354175f), t, 1.19675158f);
  p = fma(fma(fma(p, t, -0.325298245f), t, 0.636755548f), t, 1.43251417f);
  const float tail = t * fast_exp2(fma(x * -0.72134752f, x, fma(p, t, -2.83985245f)));
  return x > 0 ? 1 - tail : tail;
}
#if USES(double, Double)
__device__ __forceinline__ double normal_cdf(double x) { return erfc(x * -0.7071067811865476) / 2; }
#endif

//: gelu
template <class T> __device__ __forceinline__ T gelu(T x) { return x * normal_cdf(x); }

//: gelu_tanh
template <class T> __device__ __forceinline__ T gelu_tanh(T x) {
  return x * sigmoid(x * (T(1.5957691216057308) + T(0.07135481627260025) * x * x));
}

//: sign
template <class T> __device__ __forceinline__ T sign(T x) { return (x > 0) - (x < 0); }

//: relu6
template <class T> __device__ __forceinline__ T relu6(T x) { return min_nan(relu(x), T(6)); }

//: hardswish
template <class T> __device__ __forceinline__ T hardswish(T x) { return x * (relu6(x + 3) * T(1.0 / 6)); }

//: magnitude
__device__ __forceinline__ long long magnitude(long long x) { return x < 0 ? 0ull - x : x; }

//: whole_modulo
// It takes the sign of b. As in NumPy, dividing by zero gives zero.
__device__ __forceinline__ long long whole_modulo(long long a, long long b) {
  const long long rest = b == 0 || b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

//: whole_divide
__device__ __forceinline__ long long whole_divide(long long a, long long b) {
  return b == 0 ? 0 : b == -1 ? (long long)(0ull - a) : a / b - (a % b && (a < 0) != (b < 0));
}

//: shift_left
__device__ __forceinline__ long long shift_left(long long x, unsigned long long count) { return count < 64 ? (unsigned long long)x << count : 0; }

//: shift_right
__device__ __forceinline__ long long shift_right(long long x, unsigned long long count) { return x >> (count < 64 ? count : 63); }

//: least
__device__ __forceinline__ long long least(long long a, long long b) { return a < b ? a : b; }

//: greatest
__device__ __forceinline__ long long greatest(long long a, long long b) { return a > b ? a : b; }
