// CUDA's vocabulary for a host compiler, and host twins of the device helpers that hold PTX.
// Every emulated kernel parses this file, so it includes nothing.

#define NORMC_EMULATOR 1

namespace normc_emulator {

struct Index { unsigned x; };
union Word { long long integer; double real; };  // one kernel argument

// What a kernel sees of the scheduler: the running thread, and the calls that may suspend it.
struct Runtime {
  Index thread, block, threads, blocks;
  unsigned char* shared;
  void (*sync_block)(int line);
  void (*sync_warp)();
  unsigned (*shuffle)(unsigned value, int lane);
  void (*cluster_arrive)();
  void (*cluster_wait)();
  void* (*cluster_peer)(const void* shared, int rank);
  void (*wait_until)(const unsigned* counter, unsigned target, bool may_give_up);
  void (*copy_async)(void* shared, const void* global, int bytes);
  void (*commit_copies)();
  void (*wait_copies)(int pending);
  void (*fail)(const char* format, ...);
};

static const Runtime* runtime;

template <class T> constexpr char code_of(T*) { return 'P'; }
template <class T> constexpr char code_of(T) {
  return T(0.5) ? (sizeof(T) == 4 ? 'f' : 'd') : sizeof(T) == 4 ? 'i' : sizeof(T) == 8 ? 'q' : '?';
}

// A GPU copies arguments as bytes, so a conversion that C++ would make silently is a bug.
template <char CODE> struct Argument {
  Word word;
  template <class T> operator T() const {
    static_assert(code_of(T()) == CODE, "Code.params does not match the kernel's parameters");
    if constexpr (CODE == 'f' || CODE == 'd') return (T)word.real;
    else return (T)word.integer;
  }
};

template <class To, class From> inline To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

inline float flush(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0.0f : x; }

inline unsigned half_bits(float x) {
  unsigned bits = bit_cast<unsigned>(x), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
  if (x != x) return 0x7fff;
  if (size >= 0x477ff000) return sign | 0x7c00;  // 65520 and above round to infinity
  if (size < 0x38800000) return sign | (unsigned)__builtin_rintf(__builtin_fabsf(x) * 0x1p24f);
  return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
}

inline unsigned bfloat_bits(float x) {
  unsigned bits = bit_cast<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace normc_emulator

#ifndef NORMC_SCHEDULER

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define memcpy __builtin_memcpy

#define NORMC_RUNTIME (*::normc_emulator::runtime)
#define threadIdx NORMC_RUNTIME.thread
#define blockIdx NORMC_RUNTIME.block
#define blockDim NORMC_RUNTIME.threads
#define gridDim NORMC_RUNTIME.blocks
#define __syncthreads() NORMC_RUNTIME.sync_block(__LINE__)

inline void __trap() { NORMC_RUNTIME.fail("an index is out of range"); }
inline void __syncwarp() { NORMC_RUNTIME.sync_warp(); }
inline unsigned __shfl_sync(unsigned, unsigned v, int lane) {
  return NORMC_RUNTIME.shuffle(v, lane);
}
inline unsigned __shfl_xor_sync(unsigned, unsigned v, int lane_mask) {
  return NORMC_RUNTIME.shuffle(v, threadIdx.x ^ lane_mask);
}
inline bool __any_sync(unsigned mask, bool any) {
  for (int distance = 1; distance < 32; distance *= 2) any |= __shfl_xor_sync(mask, any, distance);
  return any;
}

inline float __uint_as_float(unsigned x) { return normc_emulator::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return normc_emulator::bit_cast<unsigned>(x); }
inline double __longlong_as_double(long long x) { return normc_emulator::bit_cast<double>(x); }
inline long long __double_as_longlong(double x) { return normc_emulator::bit_cast<long long>(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __funnelshift_r(unsigned lo, unsigned hi, unsigned shift) {
  return ((unsigned long long)hi << 32 | lo) >> (shift & 31);
}

#define NORMC_MIN_MAX(T) \
  inline T min(T a, T b) { return a < b ? a : b; } \
  inline T max(T a, T b) { return a > b ? a : b; }
NORMC_MIN_MAX(int) NORMC_MIN_MAX(unsigned) NORMC_MIN_MAX(long long)

#define NORMC_MATH(name, PARAMETERS, ...) \
  static inline double name PARAMETERS(double) { return __builtin_##name(__VA_ARGS__); } \
  static inline float name PARAMETERS(float) { return __builtin_##name##f(__VA_ARGS__); } \
  static inline float name##f PARAMETERS(float) { return __builtin_##name##f(__VA_ARGS__); }
#define NORMC_X(T) (T x)
#define NORMC_XY(T) (T x, T y)
#define NORMC_XYZ(T) (T x, T y, T z)
#define NORMC_UNARY(name) NORMC_MATH(name, NORMC_X, x)
#define NORMC_BINARY(name) NORMC_MATH(name, NORMC_XY, x, y)
NORMC_UNARY(fabs) NORMC_UNARY(exp) NORMC_UNARY(log) NORMC_UNARY(log1p) NORMC_UNARY(expm1)
NORMC_UNARY(sqrt) NORMC_UNARY(tanh) NORMC_UNARY(erf) NORMC_UNARY(erfc) NORMC_UNARY(rint)
NORMC_UNARY(sin) NORMC_UNARY(cos) NORMC_UNARY(exp2) NORMC_UNARY(log2) NORMC_UNARY(ceil)
NORMC_UNARY(trunc) NORMC_UNARY(floor) NORMC_BINARY(pow) NORMC_BINARY(fmin) NORMC_BINARY(fmax)
NORMC_BINARY(copysign) NORMC_BINARY(fmod) NORMC_MATH(fma, NORMC_XYZ, x, y, z)
// Only users' ops call these.
NORMC_UNARY(acos) NORMC_UNARY(acosh) NORMC_UNARY(asin) NORMC_UNARY(asinh) NORMC_UNARY(atan)
NORMC_UNARY(atanh) NORMC_UNARY(cbrt) NORMC_UNARY(cosh) NORMC_UNARY(lgamma) NORMC_UNARY(log10)
NORMC_UNARY(round) NORMC_UNARY(sinh) NORMC_UNARY(tan) NORMC_UNARY(tgamma) NORMC_BINARY(atan2)
NORMC_BINARY(hypot)
static inline double rsqrt(double x) { return 1 / __builtin_sqrt(x); }
static inline float rsqrt(float x) { return 1 / __builtin_sqrt(x); }
template <class T> bool isnan(T x) { return x != x; }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }

inline float half_to_float(unsigned short bits) {
  unsigned sign = (bits & 0x8000u) << 16, size = bits & 0x7fff;
  if (size < 0x400) return __uint_as_float(sign | __float_as_uint(size * 0x1p-24f));
  return __uint_as_float(sign | ((size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000)));
}
inline unsigned pack_half2(float lo, float hi) {
  return normc_emulator::half_bits(lo) | normc_emulator::half_bits(hi) << 16;
}
inline unsigned pack_bfloat2(float lo, float hi) {
  return normc_emulator::bfloat_bits(lo) | normc_emulator::bfloat_bits(hi) << 16;
}
inline float fast_exp2(float x) { return normc_emulator::flush(__builtin_exp2f(x)); }
inline float fast_rcp(float x) { return normc_emulator::flush(1 / normc_emulator::flush(x)); }
inline float max_nan(float a, float b) { return a > b || a != a ? a : b; }
inline float min_nan(float a, float b) { return a < b || a != a ? a : b; }

inline void sleep_cycles(int) {}
inline void prefetch(const void*) {}
inline unsigned opaque(unsigned word) { return word; }
template <int BYTES> void load_in_order(unsigned* words, const void* global) {
  if ((unsigned long long)global % BYTES) NORMC_RUNTIME.fail("misaligned load of %d bytes", BYTES);
  words[0] = 0;
  for (int b = 0; b < BYTES; ++b) ((char*)words)[b] = ((const char*)global)[b];
}
template <int BYTES> void store_in_order(void* global, const unsigned* words) {
  if ((unsigned long long)global % BYTES) NORMC_RUNTIME.fail("misaligned store of %d bytes", BYTES);
  for (int w = 0; w < BYTES / 4; ++w) ((unsigned*)global)[w] = words[w];
}

inline unsigned char* shared_memory() { return NORMC_RUNTIME.shared; }

template <int BYTES> void copy_async(void* shared, const void* global) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
  NORMC_RUNTIME.copy_async(shared, global, BYTES);
}
inline void commit_copies() { NORMC_RUNTIME.commit_copies(); }
template <int PENDING> void wait_copies() { NORMC_RUNTIME.wait_copies(PENDING); }

inline void cluster_arrive() { NORMC_RUNTIME.cluster_arrive(); }
inline void cluster_wait() { NORMC_RUNTIME.cluster_wait(); }
template <class T> T* cluster_peer(T* shared_pointer, int rank) {
  return (T*)NORMC_RUNTIME.cluster_peer(shared_pointer, rank);
}

// Only one fiber runs at a time, so plain accesses are atomic and ordered.
inline void mbarrier_init(unsigned long long* barrier) { *barrier = 0; }
inline void store_remote(void* place, const unsigned* words, unsigned long long* barrier, int rank) {
  store_in_order<16>(cluster_peer(place, rank), words);
  *cluster_peer(barrier, rank) += 16;
}
inline void mbarrier_wait(unsigned long long* barrier, int bytes, int phase) {
  NORMC_RUNTIME.wait_until((unsigned*)barrier, bytes * (phase + 1), false);
}
inline void gang_signal(unsigned* counter) { ++*counter; }
inline bool gang_wait(const unsigned* counter, unsigned target, bool patient) {
  if (patient) NORMC_RUNTIME.wait_until(counter, target, true);
  return *counter >= target;
}
inline unsigned long long atomicAdd(unsigned long long* at, int step) { return (*at += step) - step; }
inline unsigned long long atomicCAS(unsigned long long* at, unsigned long long old, unsigned long long value) {
  return *at == old ? (*at = value, old) : *at;
}

inline void await_previous_kernel() {}
inline void release_next_kernel() {}

#ifndef NORMC_SANITIZE
// -fsanitize=alignment calls this. A misaligned access faults on a GPU, so it is always an error.
extern "C" void __ubsan_handle_type_mismatch_v1(void* site, void*) {
  struct Site { const char* file; unsigned line; };
  NORMC_RUNTIME.fail("misaligned access at line %u", ((Site*)site)->line);
}
#endif

#endif  // NORMC_SCHEDULER
