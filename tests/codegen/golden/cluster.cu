// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("row").threads(32).rows(2).vectorize(8).hold("shared").cluster(2).unroll(4).resident(1).persistent(False)
// 22 blocks of 32 threads in clusters of 2, 2144 bytes of shared memory each
extern "C" __global__ void __launch_bounds__(32, 1) body_row(
    const BFloat16* __restrict__ x,
    const float* __restrict__ weight,
    const float* __restrict__ bias,
    BFloat16* __restrict__ out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 32, ROWS = 2, LANES = 16, VECTOR = 8, UNROLL = 4;
  const Index rows = 21, length = 1024;
  const Index tiles = (rows + ROWS - 1) / ROWS, parts = 2;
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
  const auto x_shelf = [](int k) {
    return (BFloat16*)(shared_memory() + 96) + k * 256 + threadIdx.x * VECTOR;
  };
  const auto signals = (unsigned long long*)(shared_memory());
  if (threadIdx.x < 4) open_mailbox(signals + threadIdx.x);
  cluster_arrive();
  const Index outer = 0, tile = set;
  const Index row = min(tile * ROWS + slot, rows - 1);
  const bool live = tile * ROWS + slot < rows;
  Index start = part * SPAN + lane * VECTOR;
  const BFloat16* x_start = x + row * 1024;
  BFloat16* out_start = out + row * 1024;
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(live)) continue;
    stage<VECTOR>(x_shelf(i), x_start + at);
  }
  commit_copies();
  cluster_wait();  // every mailbox is open

  Totals totals;
  {
    Shifted<float> moments;
    int count = 0;
    wait_copies<0>();
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live)) continue;
      x_data[i] = load<VECTOR>(x_shelf(i));
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        moments.add(x_data[i][j], i == 0 && j == 0 && count == 0);
      }
      count += VECTOR;
    }
    totals = {moments.moments(count)};
  }
  totals = across_lanes<LANES>(totals);
  totals = across_cluster<THREADS, ROWS, 2, TEAM>(
      totals, (Chunk<16>*)(shared_memory() + 32), int(parts), int(blockIdx.x % parts), signals + 0, slot, leader, 0);

  const float var = quotient(totals.moments.m2, 1024.0f, 1.0f / 1024.0f);
  const float rstd = inverse_std(var + eps);
  {
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live)) continue;
      x_data[i] = load<VECTOR>(x_shelf(i));
      const auto weight_data = load<VECTOR>(weight + at);
      const auto bias_data = load<VECTOR>(bias + at);
      float out_values[VECTOR];
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const float centered = x_data[i][j] - totals.moments.mean;
        const float xhat = centered * rstd;
        out_values[j] = silu(xhat * weight_data[j] + bias_data[j]);
      }
      store(out_start + at, out_values);
    }
  }
}
