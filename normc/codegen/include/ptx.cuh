// Every helper that holds PTX. The emulator has a host twin of each.
// Where sm_75 lacks an instruction, the helper gives the same bits without it.

//: shared_memory
__device__ __forceinline__ unsigned char* shared_memory() {
  extern __shared__ __align__(128) unsigned char dynamic_shared[];
  return dynamic_shared;
}

//: half_to_float
__device__ __forceinline__ float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

//: pack_half2
__device__ __forceinline__ unsigned pack_half2(float low, float high) {
  unsigned word;
  #if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  #else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 h, %1; cvt.rn.f16.f32 l, %2; mov.b32 %0, {l, h}; }" : "=r"(word) : "f"(high), "f"(low));
  #endif
  return word;
}

//: pack_bfloat2
__device__ __forceinline__ unsigned pack_bfloat2(float low, float high) {
  #if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
  #else
  const auto rounded = [](float x) { return x != x ? 0x7fff0000 : __float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1); };
  return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
  #endif
}

//: fast_exp2
__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

//: fast_rcp
__device__ __forceinline__ float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

//: max_nan
// Unlike fmaxf, it does not hide a NaN.
__device__ __forceinline__ float max_nan(float a, float b) {
  #if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
  #else
  return a != a || b != b ? __uint_as_float(0x7fffffff) : fmaxf(a, b);
  #endif
}

//: min_nan
__device__ __forceinline__ float min_nan(float a, float b) {
  #if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
  #else
  return a != a || b != b ? __uint_as_float(0x7fffffff) : fminf(a, b);
  #endif
}

//: opaque
// Adds a zero that the compiler cannot see to be one: the grid has one dimension.
__device__ __forceinline__ unsigned opaque(unsigned word) {
  asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(blockIdx.y));
  return word;
}

//: load_in_order
// The compiler would move a plain load down to its use, and so wait for one load after another.
template <int BYTES> __device__ __forceinline__ void load_in_order(unsigned* w, const void* global) {
  if constexpr (BYTES == 16)
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(global));
  else if constexpr (BYTES == 8)
    asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(global));
  else if constexpr (BYTES == 4)
    asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[0]) : "l"(global));
  else if constexpr (BYTES == 2)
    asm volatile("ld.global.u16 %0, [%1];" : "=r"(w[0]) : "l"(global));
  else
    asm volatile("ld.global.u8 %0, [%1];" : "=r"(w[0]) : "l"(global));
}

//: store_in_order
// The compiler would gather plain stores at the end, and hold all their values until then.
template <int BYTES> __device__ __forceinline__ void store_in_order(void* global, const unsigned* w) {
  if constexpr (BYTES == 16)
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(global), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  else
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(global), "r"(w[0]), "r"(w[1]));
}

//: copy_async
// Before sm_80 the copy passes through registers, and so has ended when this returns.
template <int BYTES> __device__ __forceinline__ void copy_async(void* shared, const void* global) {
  #if __CUDA_ARCH__ >= 800
  const unsigned to = __cvta_generic_to_shared(shared);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES)
                 : "memory");
  #else
  struct alignas(BYTES) Piece { unsigned word[BYTES / 4]; };
  *(Piece*)shared = *(const Piece*)global;
  #endif
}

//: commit_copies
__device__ __forceinline__ void commit_copies() {
  #if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
  #endif
}

//: wait_copies
template <int PENDING> __device__ __forceinline__ void wait_copies() {
  #if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
  #else
  asm volatile("" ::: "memory");
  #endif
}

//: sleep_cycles
__device__ __forceinline__ void sleep_cycles(int cycles) {
  for (const long long start = clock64(); clock64() - start < cycles;) __nanosleep(50);
}

//: prefetch
__device__ __forceinline__ void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

//: cluster_arrive
__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

//: cluster_wait
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

//: mbarrier_init
// A barrier in shared memory that counts the bytes that have come.
__device__ __forceinline__ void mbarrier_init(unsigned long long* barrier) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;" ::"r"(at) : "memory");
}

//: store_remote
// Copies 16 bytes to `place` in the shared memory of the cluster's block `rank`, with no fence.
__device__ __forceinline__ void store_remote(void* place, const unsigned* w, unsigned long long* barrier, int rank) {
  unsigned to = __cvta_generic_to_shared(place), at = __cvta_generic_to_shared(barrier);
  asm("mapa.shared::cluster.u32 %0, %0, %2; mapa.shared::cluster.u32 %1, %1, %2;" : "+r"(to), "+r"(at) : "r"(rank));
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%2, %3, %4, %5}, [%1];"
               ::"r"(to), "r"(at), "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]) : "memory");
}

//: mbarrier_wait
// Waits for the barrier's phase number `phase`, in which `bytes` bytes come.
// The fence covers only shared memory: a wait that acquired all memory would empty the L1.
// Compilers before CUDA 12.8 have only that wait.
__device__ __forceinline__ void mbarrier_wait(unsigned long long* barrier, int bytes, int phase) {
  const unsigned at = __cvta_generic_to_shared(barrier);
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  unsigned done;
  #if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                  : "=r"(done) : "r"(at), "r"(phase % 2) : "memory");
  while (!done);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
  #else
  do asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                  : "=r"(done) : "r"(at), "r"(phase % 2) : "memory");
  while (!done);
  #endif
}

//: gang_signal
__device__ __forceinline__ void gang_signal(unsigned* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

//: gang_wait
// Whether the counter has reached `target`. A patient wait lasts about as long as a large tile takes.
__device__ __forceinline__ bool gang_wait(const unsigned* counter, unsigned target, bool patient) {
  const unsigned start = clock();
  unsigned seen;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  while (seen < target && patient && unsigned(clock()) - start < 50000);
  return seen >= target;
}

//: await_previous_kernel
__device__ __forceinline__ void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

//: release_next_kernel
// Lets the next kernel start. It sees this one's results once its await_previous_kernel returns.
__device__ __forceinline__ void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
