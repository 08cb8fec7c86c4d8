// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("row").threads(128).rows(2).vectorize(8).hold("shared").cluster(1).split(1).unroll(4).resident(1).persistent(False)
// 11 blocks of 128 threads, 8240 bytes of shared memory each
extern "C" __global__ void __launch_bounds__(128, 1) body_row(
    const BFloat16* __restrict__ x,
    const float* __restrict__ weight,
    const float* __restrict__ bias,
    BFloat16* __restrict__ out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 128, ROWS = 2, LANES = 64, VECTOR = 8, UNROLL = 4;
  const Index rows = 21, length = 1003;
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
  const auto x_shelf = [](int k) {
    return (BFloat16*)(shared_memory() + 48) + k * 1024 + threadIdx.x * VECTOR;
  };
  const Index outer = 0, tile = set;
  const Index row = min(tile * ROWS + slot, rows - 1);
  const bool live = tile * ROWS + slot < rows;
  // Vectors cover head to end. The elements on either side go to one thread each.
  const Index head = min(Index(-(row * 1003) & 7), length);
  const Index end = head + (length - head) / VECTOR * VECTOR, edge = lane < head ? lane : lane - head + end;
  const bool has_edge = part == 0 && edge < length;
  Index start = head + part * SPAN + lane * VECTOR;
  const BFloat16* x_start = x + row * 1003;
  BFloat16* out_start = out + row * 1003;
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(live && at + VECTOR <= length)) continue;
    stage<VECTOR>(x_shelf(i), x_start + at);
  }
  commit_copies();
  auto x_edge = has_edge && live ? fetch(x_start + edge) : Vec<BFloat16, 1>();
  auto weight_edge = has_edge && live ? load(weight + edge) : Vec<float, 1>();
  auto bias_edge = has_edge && live ? load(bias + edge) : Vec<float, 1>();

  Totals totals;
  {
    Shifted<float> moments;
    int count = 0;
    wait_copies<0>();
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live && at + VECTOR <= length)) continue;
      x_data[i] = load<VECTOR>(x_shelf(i));
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        moments.add(x_data[i][j], i == 0 && j == 0 && count == 0);
      }
      count += VECTOR;
    }
    if (has_edge && live) {
      moments.add(x_edge[0], count == 0);
      count += 1;
    }
    totals = {moments.moments(count)};
  }
  totals = across_warps<LANES / 32>(totals, (Totals*)(shared_memory()), slot);

  const float var = quotient(totals.moments.m2, 1003.0f, 1.0f / 1003.0f);
  const float rstd = inverse_std(var + eps);
  {
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live && at + VECTOR <= length)) continue;
      x_data[i] = load<VECTOR>(x_shelf(i));
      const auto weight_data = load_shifted<VECTOR>(weight + at);
      const auto bias_data = load_shifted<VECTOR>(bias + at);
      float out_values[VECTOR];
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const float centered = x_data[i][j] - totals.moments.mean;
        const float xhat = centered * rstd;
        out_values[j] = silu(xhat * weight_data[j] + bias_data[j]);
      }
      store(out_start + at, out_values);
    }
    if (has_edge && live) {
      const float centered2 = x_edge[0] - totals.moments.mean;
      const float xhat2 = centered2 * rstd;
      store_one(out_start + edge, silu(xhat2 * weight_edge[0] + bias_edge[0]));
    }
  }
}
