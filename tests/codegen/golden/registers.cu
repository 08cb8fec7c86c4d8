// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("row").threads(64).rows(1).vectorize(8).hold("registers").cluster(1).split(1).unroll(4).resident(1)
// 21 blocks of 64 threads, 32 bytes of shared memory each
extern "C" __global__ void __launch_bounds__(64, 1) body_row(
    const BFloat16* x,
    const float* weight,
    const float* bias,
    BFloat16* out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 64, ROWS = 1, LANES = 64, VECTOR = 8, UNROLL = 4;
  const Index rows = 21, length = 1024;
  const Index tiles = (rows + ROWS - 1) / ROWS, parts = 1;
  struct Totals {
    enum { CENTERS = true };
    Moments<float> moments;
    __device__ void merge(const Totals& other) { moments.merge(other.moments); }
    __device__ void center(const Totals& other) { moments.center(other.moments); }
    __device__ void pool(const Totals& other) { moments.pool(other.moments); }
    __device__ bool settle(const Totals& other) { return moments.settle(other.moments); }
  };

  constexpr int STEP = LANES * VECTOR, SPAN = STEP * UNROLL, TEAM = LANES < 32 ? LANES : 32;
  const int lane = threadIdx.x % LANES, slot = threadIdx.x / LANES;
  const bool leader = threadIdx.x == slot * LANES;
  const Index block = blockIdx.x;
  const Index part = block % parts, set = block / parts;
  await_previous_kernel();  // the caller's, which may write anything
  const Index outer = 0, tile = set;
  const Index row = tile * ROWS + slot;
  Index start = part * SPAN + lane * VECTOR;
  const BFloat16* x_start = x + row * 1024;
  BFloat16* out_start = out + row * 1024;
  Vec<BFloat16, VECTOR> x_data[UNROLL];
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(at < length)) continue;
    x_data[i] = fetch<VECTOR>(x_start + at);
  }
  __syncwarp();  // no load may sink below here
  Vec<float, VECTOR> weight_data[UNROLL];
  Vec<float, VECTOR> bias_data[UNROLL];
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(at < length)) continue;
    weight_data[i] = fetch<VECTOR>(weight + at);
    bias_data[i] = fetch<VECTOR>(bias + at);
  }
  __syncwarp();  // no load may sink below here

  Totals totals;
  {
    Shifted<float> moments;
    int count = 0;
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(at < length)) continue;
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        moments.add(x_data[i][j], i == 0 && j == 0 && count == 0);
      }
      count += VECTOR;
    }
    totals = {moments.moments(count)};
  }
  totals = across_warps<LANES / 32>(totals, (Totals*)(shared_memory()), slot);

  const float var = quotient(totals.moments.m2, 1024.0f, 1.0f / 1024.0f);
  const float rstd = inverse_std(var + eps);
  {
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(at < length)) continue;
      keep_packed(x_data[i]);
      float out_values[VECTOR];
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const float centered = x_data[i][j] - totals.moments.mean;
        const float xhat = centered * rstd;
        const float v = silu(xhat * weight_data[i][j] + bias_data[i][j]);
        out_values[j] = v;
      }
      store(out_start + at, out_values);
    }
  }
}
