// (x: bfloat16, weight: float32, bias: float32) -> (out: bfloat16)
// mean, var, add, inverse_std, normalize, mul, add, silu, cast
// Schedule().template("column").threads(64).rows(40).vectorize(8).hold("shared").cluster(4).unroll(4).resident(1).persistent(False)
// Launch 20 blocks of 64 threads in clusters of 4, with 18176 bytes of dynamic shared memory each.
extern "C" __global__ void __launch_bounds__(64, 1) body_column(
    const BFloat16* x,
    const float* weight,
    const float* bias,
    BFloat16* out,
    float eps) {
  using Index = int;
  constexpr int THREADS = 64;
  constexpr int ROWS = 40;  // in a tile, which a block works on at once
  constexpr int LANES = 12;  // threads along each row
  constexpr int VECTOR = 8;  // elements in one load
  constexpr int UNROLL = 4;  // vectors of each operand that a thread has in flight
  const Index rows = 40;
  const Index tiles = (rows + ROWS - 1) / ROWS;
  const Index parts = 4;  // blocks that share a row
  const Index chunks = 2;  // of UNROLL vectors, for each thread

  struct Held {  // a vector of each operand for each thread, which alone writes and reads it
    BFloat16 x_data[THREADS][VECTOR];
  };
  struct Shared {
    alignas(16) Moments<float> exchange[544];
    alignas(16) unsigned long long barriers[4];
    alignas(16) Words<16> peers[120];
    alignas(16) Moments<float> groups[80];
    alignas(16) float scalars[40];
    alignas(16) float scalars2[40];
    alignas(16) float scalars3[40];
    alignas(128) Held held[2 * UNROLL];
  };
  Shared& shared = *(Shared*)shared_memory();

  // Find this thread's share of the data.
  constexpr int ACROSS = ROWS / VECTOR;  // threads across a tile
  constexpr int STEP = LANES;  // from one of a thread's vectors to its next
  constexpr int SPAN = LANES * UNROLL;
  constexpr int TEAM = 1;  // threads that work out one channel's scalars between passes
  const int lane = threadIdx.x / ACROSS;
  const int across = threadIdx.x % ACROSS * VECTOR;
  const int slot = min(int(threadIdx.x / TEAM), ROWS - 1);  // its team's channel of the tile
  const bool leader = threadIdx.x == slot * TEAM;
  const Index block = blockIdx.x;
  const Index part = block % parts;
  const Index job = block / parts;
  if (threadIdx.x < 4) mbarrier_init(shared.barriers + threadIdx.x);
  cluster_arrive();
  await_previous_kernel();  // the caller's, which may write anything
  const Index outer = job / tiles;
  const Index tile = job % tiles;
  const Index channel = tile * ROWS + across;
  const Index row = tile * ROWS + slot;
  const bool live = lane < LANES;
  const Index first = part * SPAN + lane;
  const BFloat16* x_start = x + outer * 15360;
  BFloat16* out_start = out + outer * 15360;

  // Start copying x into shared memory.
  #pragma unroll 1
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Index start = first + chunk * parts * SPAN;
    #pragma unroll
    for (int i = 0; i < UNROLL; ++i) {
      const Index at = start + i * STEP;
      if (!(live)) continue;
      copy_to_shared<VECTOR>(shared.held[chunk * UNROLL + i].x_data[threadIdx.x], x_start + (at * 40 + channel));
    }
    commit_copies();
  }
  const float weight_value = load_now(weight + row)[0];
  const float bias_value = load_now(bias + row)[0];
  cluster_wait();  // every block's barriers are ready

  // Pass 1: reduce moments along the row.
  Moments<float> moments, moments_each[VECTOR];
  {
    Shifted<float> running_moments[VECTOR];
    int count = 0;
    #pragma unroll 1
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      wait_for_all_but(chunks - 1 - chunk);
      Vec<BFloat16, VECTOR> x_data[UNROLL];
      #pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        if (!(live)) continue;
        x_data[i] = load<VECTOR>(shared.held[chunk * UNROLL + i].x_data[threadIdx.x]);
        #pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
          running_moments[j].add(x_data[i][j], i == 0 && count == 0);
        }
        count += 1;
      }
    }
    #pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
      moments_each[j] = running_moments[j].moments(count);
    }
  }

  // All-reduce: every thread of a row gets its moments.
  moments = column_all_reduce<THREADS, ACROSS, LANES, TEAM, false>(moments_each, shared.exchange, slot);
  moments = cluster_all_reduce<THREADS, ROWS, 4, TEAM>(
      moments, shared.peers, shared.barriers + 0, 0,
      int(parts), int(blockIdx.x % parts), slot, leader);

  // All-reduce over each group of 10 rows.
  const auto moments2 = group_all_reduce<ROWS, 10, 16, TEAM>(
      Moments<float>{384.0f, moments.mean, moments.m2}, shared.groups, slot, leader);

  // Work out what is the same along a row.
  const float var = quotient(moments2.m2, 3840.0f, 1.0f / 3840.0f);
  const float rstd = inverse_std(var + eps);
  const float scale = rstd * weight_value;
  // Hand each channel's scalars from its team to the threads that hold its data.
  if (leader) {
    shared.scalars[slot] = {bias_value};
    shared.scalars2[slot] = {moments2.mean};
    shared.scalars3[slot] = {scale};
  }
  __syncthreads();
  const auto bias_of = load<VECTOR>(shared.scalars + across);
  const auto mean_of = load<VECTOR>(shared.scalars2 + across);
  const auto scale_of = load<VECTOR>(shared.scalars3 + across);

  // Pass 2: write out.
  {
    #pragma unroll 1
    for (Index chunk = 0; chunk < chunks; ++chunk) {
      const Index start = first + chunk * parts * SPAN;
      Vec<BFloat16, VECTOR> x_data[UNROLL];
      #pragma unroll
      for (int i = 0; i < UNROLL; ++i) {
        const Index at = start + i * STEP;
        if (!(live)) continue;
        x_data[i] = load<VECTOR>(shared.held[chunk * UNROLL + i].x_data[threadIdx.x]);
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
