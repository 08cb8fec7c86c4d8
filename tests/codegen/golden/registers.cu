// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("row").threads(64).rows(1).vectorize(8).hold("registers").cluster(1).split(1).unroll(4).resident(1)
// Launch 21 blocks of 64 threads, with 32 bytes of dynamic shared memory each.
extern "C" __global__ void __launch_bounds__(64, 1) body_row(
    const BFloat16* x,
    const float* weight,
    const float* bias,
    BFloat16* out,
    float eps) {
  using Index = int;
  constexpr int ROWS = 1;  // in a tile, which a block works on at once
  constexpr int LANES = 64;  // threads along each row
  constexpr int VECTOR = 8;  // elements in one load
  constexpr int UNROLL = 4;  // vectors of each operand that a thread has in flight
  const Index length = 1024;  // of a row

  struct Shared {
    alignas(16) Moments<float> warps[2];
  };
  Shared& shared = *(Shared*)shared_memory();

  // Find this thread's share of the data.
  constexpr int STEP = LANES * VECTOR;  // from one of a thread's vectors to its next
  const int lane = threadIdx.x % LANES;
  const int slot = threadIdx.x / LANES;  // its row of the tile
  const Index job = blockIdx.x;
  await_previous_kernel();  // the caller's, which may write anything
  const Index tile = job;
  const Index row = tile * ROWS + slot;
  Index start = lane * VECTOR;
  const BFloat16* x_start = x + row * 1024;
  BFloat16* out_start = out + row * 1024;

  // Load x into registers.
  Vec<BFloat16, VECTOR> x_data[UNROLL];
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(at < length)) continue;
    x_data[i] = load_now<VECTOR>(x_start + at);
  }
  __syncwarp();  // no load may sink below here
  Vec<float, VECTOR> weight_data[UNROLL];
  Vec<float, VECTOR> bias_data[UNROLL];
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(at < length)) continue;
    weight_data[i] = load_now<VECTOR>(weight + at);
    bias_data[i] = load_now<VECTOR>(bias + at);
  }
  __syncwarp();  // no load may sink below here

  // Pass 1: reduce moments along the row.
  Moments<float> moments;
  {
    Shifted<float> running_moments;
    int count = 0;
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(at < length)) continue;
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        running_moments.add(x_data[i][j], i == 0 && j == 0 && count == 0);
      }
      count += VECTOR;
    }
    moments = running_moments.moments(count);
  }

  // All-reduce: every thread of a row gets its moments.
  moments = block_all_reduce<LANES / 32>(moments, shared.warps, slot);

  // Work out what is the same along a row.
  const float var = quotient(moments.m2, 1024.0f, 1.0f / 1024.0f);
  const float rstd = inverse_std(var + eps);

  // Pass 2: write out.
  {
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(at < length)) continue;
      keep_packed(x_data[i]);
      float out_values[VECTOR];
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const float centered = x_data[i][j] - moments.mean;
        const float xhat = centered * rstd;
        const float v = silu(xhat * weight_data[i][j] + bias_data[i][j]);
        out_values[j] = v;
      }
      store(out_start + at, out_values);
    }
  }
}
