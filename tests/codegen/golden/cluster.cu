// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("row").threads(32).rows(2).vectorize(8).hold("shared").cluster(2).unroll(4).resident(1).persistent(False)
// Launch 22 blocks of 32 threads in clusters of 2, with 2176 bytes of dynamic shared memory each.
extern "C" __global__ void __launch_bounds__(32, 1) body_row(
    const BFloat16* __restrict__ x,
    const float* __restrict__ weight,
    const float* __restrict__ bias,
    BFloat16* __restrict__ out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 32;
  constexpr int ROWS = 2;  // in a tile, which a block works on at once
  constexpr int LANES = 16;  // threads along each row
  constexpr int VECTOR = 8;  // elements in one load
  constexpr int UNROLL = 4;  // vectors of each operand that a thread has in flight
  const Index rows = 21;
  const Index parts = 2;  // blocks that share a row

  struct Held {  // a vector of each operand for each thread, which alone writes and reads it
    BFloat16 x_data[THREADS][VECTOR];
  };
  struct Shared {
    alignas(16) unsigned long long barriers[4];
    alignas(16) Words<16> peers[4];
    alignas(128) Held held[UNROLL];
  };
  Shared& shared = *(Shared*)shared_memory();

  // Find this thread's share of the data.
  constexpr int STEP = LANES * VECTOR;  // from one of a thread's vectors to its next
  constexpr int SPAN = STEP * UNROLL;
  constexpr int TEAM = LANES < 32 ? LANES : 32;  // threads that merge results by shuffles
  const int lane = threadIdx.x % LANES;
  const int slot = threadIdx.x / LANES;  // its row of the tile
  const bool leader = threadIdx.x == slot * LANES;
  const Index block = blockIdx.x;
  const Index part = block % parts;
  const Index job = block / parts;
  if (threadIdx.x < 4) mbarrier_init(shared.barriers + threadIdx.x);
  cluster_arrive();
  const Index tile = job;
  const Index row = min(tile * ROWS + slot, rows - 1);
  const bool live = tile * ROWS + slot < rows;
  Index start = part * SPAN + lane * VECTOR;
  const BFloat16* x_start = x + row * 1024;
  BFloat16* out_start = out + row * 1024;

  // Start copying x into shared memory.
  #pragma unroll
  for (int i = 0; i < UNROLL; ++i) {
    const Index at = start + i * STEP;
    if (!(live)) continue;
    copy_to_shared<VECTOR>(shared.held[i].x_data[threadIdx.x], x_start + at);
  }
  commit_copies();
  cluster_wait();  // every block's barriers are ready

  // Pass 1: reduce moments along the row.
  Moments<float> moments;
  {
    Shifted<float> running_moments;
    int count = 0;
    wait_copies<0>();
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      if (!(live)) continue;
      x_data[i] = load<VECTOR>(shared.held[i].x_data[threadIdx.x]);
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        running_moments.add(x_data[i][j], i == 0 && j == 0 && count == 0);
      }
      count += VECTOR;
    }
    moments = running_moments.moments(count);
  }

  // All-reduce: every thread of a row gets its moments.
  moments = warp_all_reduce<LANES>(moments);
  moments = cluster_all_reduce<THREADS, ROWS, 2, TEAM>(
      moments, shared.peers, shared.barriers + 0, 0,
      int(parts), int(blockIdx.x % parts), slot, leader);

  // Work out what is the same along a row.
  const float var = quotient(moments.m2, 1024.0f, 1.0f / 1024.0f);
  const float rstd = inverse_std(var + eps);

  // Pass 2: write out.
  {
    Vec<BFloat16, VECTOR> x_data[UNROLL];
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live)) continue;
      x_data[i] = load<VECTOR>(shared.held[i].x_data[threadIdx.x]);
      const auto weight_data = load<VECTOR>(weight + at);
      const auto bias_data = load<VECTOR>(bias + at);
      float out_values[VECTOR];
      #pragma unroll
      for (int j = 0; j < VECTOR; ++j) {
        const float centered = x_data[i][j] - moments.mean;
        const float xhat = centered * rstd;
        out_values[j] = silu(xhat * weight_data[j] + bias_data[j]);
      }
      store(out_start + at, out_values);
    }
  }
}
