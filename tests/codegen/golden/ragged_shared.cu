// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("row").threads(128).rows(2).vectorize(8).hold("shared").cluster(1).split(1).unroll(4).resident(1).persistent(False)
// Launch 11 blocks of 128 threads, with 8320 bytes of dynamic shared memory each.
extern "C" __global__ void __launch_bounds__(128, 1) body_row(
    const BFloat16* __restrict__ x,
    const float* __restrict__ weight,
    const float* __restrict__ bias,
    BFloat16* __restrict__ out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 128;
  constexpr int ROWS = 2;  // in a tile, which a block works on at once
  constexpr int LANES = 64;  // threads along each row
  constexpr int VECTOR = 8;  // elements in one load
  constexpr int UNROLL = 4;  // vectors of each operand that a thread has in flight
  const Index rows = 21;
  const Index length = 1003;  // of a row

  struct Held {  // a vector of each operand for each thread, which alone writes and reads it
    BFloat16 x_data[THREADS][VECTOR];
  };
  struct Shared {
    alignas(16) Moments<float> warps[4];
    alignas(128) Held held[UNROLL];
  };
  Shared& shared = *(Shared*)shared_memory();

  // Find this thread's share of the data.
  constexpr int STEP = LANES * VECTOR;  // from one of a thread's vectors to its next
  const int lane = threadIdx.x % LANES;
  const int slot = threadIdx.x / LANES;  // its row of the tile
  const Index job = blockIdx.x;
  const Index part = 0;
  const Index tile = job;
  const Index row = min(tile * ROWS + slot, rows - 1);
  const bool live = tile * ROWS + slot < rows;
  // Vectors cover head to end. The elements on either side go to one thread each.
  const Index head = min(Index(-(row * 1003) & 7), length);
  const Index end = head + (length - head) / VECTOR * VECTOR;
  const Index edge = lane < head ? lane : lane - head + end;
  const bool has_edge = part == 0 && edge < length;
  Index start = head + lane * VECTOR;
  const BFloat16* x_start = x + row * 1003;
  BFloat16* out_start = out + row * 1003;

  // Start copying x into shared memory.
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(live && at + VECTOR <= length)) continue;
    copy_to_shared<VECTOR>(shared.held[i].x_data[threadIdx.x], x_start + at);
  }
  commit_copies();
  auto x_edge = has_edge && live ? load_now(x_start + edge) : Vec<BFloat16, 1>();
  auto weight_edge = has_edge && live ? load(weight + edge) : Vec<float, 1>();
  auto bias_edge = has_edge && live ? load(bias + edge) : Vec<float, 1>();

  // Pass 1: reduce moments along the row.
  Moments<float> moments;
  {
    Shifted<float> running_moments;
    int count = 0;
    wait_copies<0>();
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live && at + VECTOR <= length)) continue;
      x_data[i] = load<VECTOR>(shared.held[i].x_data[threadIdx.x]);
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        running_moments.add(x_data[i][j], i == 0 && j == 0 && count == 0);
      }
      count += VECTOR;
    }
    if (has_edge && live) {
      running_moments.add(x_edge[0], count == 0);
      count += 1;
    }
    moments = running_moments.moments(count);
  }

  // All-reduce: every thread of a row gets its moments.
  moments = block_all_reduce<LANES / 32>(moments, shared.warps, slot);

  // Work out what is the same along a row.
  const float var = quotient(moments.m2, 1003.0f, 1.0f / 1003.0f);
  const float rstd = inverse_std(var + eps);

  // Pass 2: write out.
  {
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live && at + VECTOR <= length)) continue;
      x_data[i] = load<VECTOR>(shared.held[i].x_data[threadIdx.x]);
      const auto weight_data = load_shifted<VECTOR>(weight + at);
      const auto bias_data = load_shifted<VECTOR>(bias + at);
      float out_values[VECTOR];
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const float centered = x_data[i][j] - moments.mean;
        const float xhat = centered * rstd;
        out_values[j] = silu(xhat * weight_data[j] + bias_data[j]);
      }
      store(out_start + at, out_values);
    }
    if (has_edge && live) {
      const float centered2 = x_edge[0] - moments.mean;
      const float xhat2 = centered2 * rstd;
      store_one(out_start + edge, silu(xhat2 * weight_edge[0] + bias_edge[0]));
    }
  }
}
