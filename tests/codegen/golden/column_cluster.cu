// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("column").threads(64).rows(40).vectorize(8).hold("shared").cluster(4).unroll(4).resident(1).persistent(False)
// 20 blocks of 64 threads in clusters of 4, 18112 bytes of shared memory each
extern "C" __global__ void __launch_bounds__(64, 1) body_column(
    const BFloat16* x,
    const float* weight,
    const float* bias,
    BFloat16* out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 64, ROWS = 40, LANES = 12, VECTOR = 8, UNROLL = 4;
  const Index rows = 40, length = 384;
  const Index tiles = (rows + ROWS - 1) / ROWS, parts = 4, batches = 2;
  struct Totals {
    enum { CENTERS = true };
    Moments<float> moments;
    __device__ void merge(const Totals& other) { moments.merge(other.moments); }
    __device__ void center(const Totals& other) { moments.center(other.moments); }
    __device__ void pool(const Totals& other) { moments.pool(other.moments); }
    __device__ bool settle(const Totals& other) { return moments.settle(other.moments); }
  };
  struct GroupTotals {
    enum { CENTERS = true };
    Moments<float> moments2;
    __device__ void merge(const GroupTotals& other) { moments2.merge(other.moments2); }
    __device__ void center(const GroupTotals& other) { moments2.center(other.moments2); }
    __device__ void pool(const GroupTotals& other) { moments2.pool(other.moments2); }
    __device__ bool settle(const GroupTotals& other) { return moments2.settle(other.moments2); }
  };

  constexpr int ACROSS = ROWS / VECTOR, STEP = LANES, SPAN = LANES * UNROLL, TEAM = 1;
  const int lane = threadIdx.x / ACROSS, across = threadIdx.x % ACROSS * VECTOR;
  // Between passes, a team of threads works on each channel's scalars.
  const int slot = min(int(threadIdx.x / TEAM), ROWS - 1);
  const bool leader = threadIdx.x == slot * TEAM;
  const Index block = blockIdx.x;
  const Index part = block % parts, set = block / parts;
  const auto x_shelf = [](int k) {
    return (BFloat16*)(shared_memory() + 9920) + k * 512 + threadIdx.x * VECTOR;
  };
  const auto signals = (unsigned long long*)(shared_memory() + 6528);
  if (threadIdx.x < 4) open_mailbox(signals + threadIdx.x);
  cluster_arrive();
  await_previous_kernel();  // the caller's, which may write anything
  const Index outer = set / tiles, tile = set % tiles;
  const Index channel = tile * ROWS + across, row = tile * ROWS + slot;
  const bool live = lane < LANES;
  const Index first = part * SPAN + lane;
  const BFloat16* x_start = x + outer * 15360;
  BFloat16* out_start = out + outer * 15360;
  #pragma unroll 1
  for (Index batch = 0; batch < batches; ++batch) {
    const Index start = first + batch * parts * SPAN;
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live)) continue;
      stage<VECTOR>(x_shelf(batch * UNROLL + i), x_start + (at * 40 + channel));
    }
    commit_copies();
  }
  const float weight_value = fetch(weight + row)[0];
  const float bias_value = fetch(bias + row)[0];
  cluster_wait();  // every mailbox is open

  Totals totals, totals_each[VECTOR];
  {
    Shifted<float> moments[VECTOR];
    int count = 0;
    #pragma unroll 1
    for (Index batch = 0; batch < batches; ++batch) {
      const Index start = first + batch * parts * SPAN;
      wait_for_all_but(batches - 1 - batch);
      Vec<BFloat16, VECTOR> x_data[UNROLL];
      #pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        const Index at = start + i * STEP;
        if (!(live)) continue;
        x_data[i] = load<VECTOR>(x_shelf(batch * UNROLL + i));
        #pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
          moments[j].add(x_data[i][j], i == 0 && count == 0);
        }
        count += 1;
      }
    }
    #pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
      totals_each[j] = {moments[j].moments(count)};
    }
  }
  totals = down_columns<THREADS, ACROSS, LANES, TEAM, false>(
      totals_each, (Totals*)(shared_memory()), slot);
  totals = across_cluster<THREADS, ROWS, 4, TEAM>(
      totals, (Chunk<16>*)(shared_memory() + 6560), int(parts), int(blockIdx.x % parts), signals + 0, slot, leader, 0);
  const auto group_totals = across_group<ROWS, 10, 16, TEAM>(
      GroupTotals{{384.0f, totals.moments.mean, totals.moments.m2}}, (GroupTotals*)(shared_memory() + 8480), slot, leader);

  const float var = quotient(group_totals.moments2.m2, 3840.0f, 1.0f / 3840.0f);
  const float rstd = inverse_std(var + eps);
  const float scale = rstd * weight_value;
  if (leader) {
    ((float*)(shared_memory() + 9440))[slot] = bias_value;
    ((float*)(shared_memory() + 9600))[slot] = group_totals.moments2.mean;
    ((float*)(shared_memory() + 9760))[slot] = scale;
  }
  __syncthreads();
  const auto bias_of = load<VECTOR>((float*)(shared_memory() + 9440) + across);
  const auto mean_of = load<VECTOR>((float*)(shared_memory() + 9600) + across);
  const auto scale_of = load<VECTOR>((float*)(shared_memory() + 9760) + across);
  {
    #pragma unroll 1
    for (Index batch = 0; batch < batches; ++batch) {
      const Index start = first + batch * parts * SPAN;
      Vec<BFloat16, VECTOR> x_data[UNROLL];
      #pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        const Index at = start + i * STEP;
        if (!(live)) continue;
        x_data[i] = load<VECTOR>(x_shelf(batch * UNROLL + i));
        float out_values[VECTOR];
        #pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
          const float centered = x_data[i][j] - mean_of[j];
          out_values[j] = silu(centered * scale_of[j] + bias_of[j]);
        }
        store(out_start + (at * 40 + channel), out_values);
      }
    }
  }
}
