// An all-reduce through global memory, among blocks that need not all be resident.
//
// The parts of all rows are handed out in order by ticket, so a block waits only for blocks that have
// started. If its row still has tickets left after a while, a waiting block takes one more. It then
// runs its parts in turn up to each reduction, by the same code, and so to the same bits.

//: Tickets
// The parts of one row that a block has taken. It has one, unless too few blocks are running.
template <class Index> struct Tickets {
  Index oldest, newest, next;  // `next` is the one to run after this, or -1
  int merged;                  // the reductions that are complete
  bool goes_on;
};

//: Gang
// Blocks that share a row, and merge their results through global memory.
template <class Index> struct Gang {
  static constexpr int LINE = 32;
  unsigned* counters;  // zeros at first: a line to count the tickets, and one for each row's arrivals
  unsigned* partials;
  int* gaps;  // from each ticket to the next one that its block holds
  Tickets<Index>* own;
  int words, parts, reductions;  // `words` is the room for one reduction of one row
  bool ends_in_reduction;
};

//: first_ticket
template <class Index> __device__ __forceinline__ Index first_ticket(const Gang<Index>& gang) {
  if (threadIdx.x == 0) {
    gang.own->oldest = gang.own->newest = atomicAdd((unsigned long long*)gang.counters, 1);
    gang.own->merged = 0;
  }
  __syncthreads();
  return gang.own->oldest;
}

//: another_ticket
// Takes one more of the row's tickets, if any is left.
template <class Index> __device__ __forceinline__ bool another_ticket(const Gang<Index>& gang, Index job) {
  Tickets<Index>& own = *gang.own;
  for (unsigned long long ticket = own.newest + 1, seen; ticket < (job + 1) * gang.parts; ticket = seen) {
    if ((seen = atomicCAS((unsigned long long*)gang.counters, ticket, ticket + 1)) != ticket) continue;
    gang.gaps[own.newest] = ticket - own.newest;
    own.next = own.newest = ticket;
    return true;
  }
  return false;
}

//: gang_arrive
// Whether the block goes on with this part, or leaves it for the next. One thread calls this.
template <class Index>
__device__ __forceinline__ bool gang_arrive(const Gang<Index>& gang, int reduction, Index ticket, Index job) {
  Tickets<Index>& own = *gang.own;
  const bool has_earlier = ticket != own.oldest, has_later = ticket != own.newest;
  own.next = has_later ? ticket + gang.gaps[ticket] : -1;
  if (reduction < own.merged) return true;
  unsigned* arrivals = gang.counters + (job + 1) * gang.LINE;
  gang_signal(arrivals);
  if (has_later) return false;
  for (bool patient = !has_earlier; !gang_wait(arrivals, (reduction + 1) * gang.parts, patient); patient = true)
    if (another_ticket(gang, job)) return false;
  ++own.merged;
  if (!has_earlier || (gang.ends_in_reduction && own.merged == gang.reductions)) return true;
  own.next = own.oldest;
  return false;
}

//: Padded
// A part's results, which one instruction loads.
template <class T> struct alignas(16) Padded { unsigned word[(sizeof(T) + 15) / 16 * 4]; };

//: gang_all_reduce
// Makes this part's `aggregate` the whole row's. It returns false if the block must first run another
// part: a block that has waited too long takes over those that no block has started.
template <int ROWS, int TEAM, class T, class Index> __device__ __forceinline__ bool gang_all_reduce(
    T& aggregate, const Gang<Index>& gang, int reduction, Index ticket, Index job, int slot, bool leader) {
  // What a warp loads lies together: one row's parts, or else a few parts of neighbouring rows.
  constexpr int STRIDE = TEAM == 32 ? 1 : ROWS, BATCH = sizeof(T) <= 16 ? 4 : 2;
  Padded<T>* row = (Padded<T>*)(gang.partials + (job * gang.reductions + reduction) * gang.words);
  row += slot * (TEAM == 32 ? gang.parts : 1);
  if (leader) {
    Padded<T> own = {};
    memcpy(&own, &aggregate, sizeof(T));
    row[(ticket - job * gang.parts) * STRIDE] = own;
  }
  __syncthreads();
  if (threadIdx.x == 0) gang.own->goes_on = gang_arrive(gang, reduction, ticket, job);
  __syncthreads();
  if (!gang.own->goes_on) return false;
  aggregate = T();
#pragma unroll 2
  for (int first = threadIdx.x % TEAM; first < gang.parts; first += BATCH * TEAM) {
    Padded<T> others[BATCH];  // loads under a condition would wait for each other
#pragma unroll
    for (int k = 0; k < BATCH; ++k) others[k] = row[min(first + k * TEAM, gang.parts - 1) * STRIDE];
#pragma unroll
    for (int k = 0; k < BATCH; ++k) {
      T other;
      memcpy(&other, others + k, sizeof(T));
      if (first + k * TEAM < gang.parts) aggregate.merge(other);
    }
  }
  aggregate = warp_all_reduce<TEAM>(aggregate);
  return true;
}
