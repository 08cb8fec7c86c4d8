// The emulator's scheduler: runs a launch's threads as fibers. Built once, after emulator.h.
// One launch runs at a time, which backend.py sees to.

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

using namespace normc_emulator;

#ifdef NORMC_SANITIZE
extern "C" void __asan_poison_memory_region(const void* start, size_t bytes);
extern "C" void __asan_unpoison_memory_region(const void* start, size_t bytes);
constexpr size_t GUARD_BYTES = 0;
#else
#define __asan_poison_memory_region(start, bytes)
#define __asan_unpoison_memory_region(start, bytes)
constexpr size_t GUARD_BYTES = 4096;  // after shared memory, to notice writes past its end
#endif

constexpr size_t STACK_BYTES = 256 * 1024 + 320;  // off a power of two, to spread over cache sets

#if defined(__x86_64__) && defined(__ELF__) && !defined(NORMC_UCONTEXT)
// swapcontext makes a system call for the signal mask, which makes it ten times as slow as this.
using Context = void*;
extern "C" void normc_switch(Context* from, Context* to);
asm(R"(.pushsection .text; .globl normc_switch; .hidden normc_switch; normc_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax; jmp *%rax
  .popsection)");
static void prepare(Context* context, char* stack, void (*start)()) {
  void** top = (void**)(stack + STACK_BYTES);
  top[-1] = nullptr;  // ends stack traces
  top[-2] = (void*)start;
  *context = top - 8;
}
#else
#include <ucontext.h>
using Context = ucontext_t;
static void normc_switch(Context* from, Context* to) { swapcontext(from, to); }
static void prepare(Context* context, char* stack, void (*start)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = STACK_BYTES;
  makecontext(context, start, 0);
}
#endif

namespace {

constexpr int GARBAGE = 0xff;  // NaN in every floating-point format
enum Order { FORWARD, REVERSE, RANDOM };

struct Launch { long long blocks, threads, shared, cluster, together, order; };
struct Barrier { unsigned live, arrived, phase; int site; };
struct Warp { Barrier barrier; struct { unsigned value, phase; } lanes[2][32]; };
struct Block { Barrier barrier, cluster; Warp warps[32]; unsigned char* shared; bool started; };
struct Copy { void* to; char data[16]; int bytes, group; };
struct Fiber {
  Context context;
  Block* block;
  unsigned thread;
  bool done;
  const unsigned* counter;  // if set, the fiber sleeps until this reaches `target`
  unsigned target;
  const char* waits_at;
  bool may_give_up;  // once nothing else can run
  unsigned cluster_phase;  // what cluster_wait will wait for; 0 until cluster_arrive
  Copy* copies;
  int copy_count, copy_groups;
};

Launch launch;
void (*kernel)(const Runtime*, const Word*);
const Word* arguments;
Block* blocks;  // those that run together
Fiber *fibers, *current;
char* stacks;  // kept between launches, since fresh pages are slow
size_t stack_count;
Context scheduler;
unsigned random_state;
char error[400];
extern Runtime state;

// Stops the launch. Called on a fiber, it does not return.
void fail(const char* format, ...) {
  int start = snprintf(error, 60, "block %u, thread %u: ", state.block.x, state.thread.x);
  va_list values;
  va_start(values, format);
  vsnprintf(error + start, sizeof error - start, format, values);
  va_end(values);
  if (current) normc_switch(&current->context, &scheduler);
}

void sleep_until(const unsigned* counter, unsigned target, const char* place) {
  current->counter = counter, current->target = target, current->waits_at = place;
  if (*counter < target) normc_switch(&current->context, &scheduler);
}

void wait_until(const unsigned* counter, unsigned target, bool may_give_up) {
  current->may_give_up = may_give_up;
  sleep_until(counter, target, may_give_up ? "gang_wait" : "mbarrier_wait");
  current->may_give_up = false;
}

void release_if_full(Barrier& barrier) {
  if (barrier.arrived == barrier.live) barrier.arrived = 0, ++barrier.phase;
}

// Returns the phase that the barrier enters once everyone has arrived.
unsigned arrive(Barrier& barrier, int site) {
  unsigned next = barrier.phase + 1;
  barrier.site = site, ++barrier.arrived;
  release_if_full(barrier);
  return next;
}

// Yields even as the last to arrive, so that the chosen order decides who goes on first.
void arrive_and_wait(Barrier& barrier, int site, const char* place) {
  current->counter = &barrier.phase, current->waits_at = place;
  current->target = arrive(barrier, site);
  normc_switch(&current->context, &scheduler);
}

void sync_block(int line) {
  Barrier& barrier = current->block->barrier;
  if (barrier.arrived && barrier.site != line)
    fail("mismatched barriers: __syncthreads at lines %d and %d", barrier.site, line);
  arrive_and_wait(barrier, line, "__syncthreads");
}

Warp& own_warp() { return current->block->warps[current->thread / 32]; }

void sync_lanes(bool shuffles) {
  Barrier& barrier = own_warp().barrier;
  if (barrier.arrived && barrier.site != shuffles)
    fail("mismatched barriers: a shuffle and __syncwarp");
  arrive_and_wait(barrier, shuffles, shuffles ? "a shuffle" : "__syncwarp");
}

unsigned shuffle(unsigned value, int lane) {
  unsigned phase = own_warp().barrier.phase + 1;
  auto* lanes = own_warp().lanes[phase % 2];  // a lane may be one shuffle ahead of its readers
  lanes[current->thread % 32] = {value, phase};
  sync_lanes(true);
  return lanes[lane & 31].phase == phase ? lanes[lane & 31].value : ~0u;  // that lane has exited
}

Block* own_cluster() { return current->block - state.block.x % launch.cluster; }

void cluster_arrive() {
  if (current->cluster_phase) fail("mismatched barriers: cluster_arrive twice without a wait");
  current->cluster_phase = arrive(own_cluster()->cluster, 0);
}

void cluster_wait() {
  if (!current->cluster_phase) fail("mismatched barriers: cluster_wait without cluster_arrive");
  sleep_until(&own_cluster()->cluster.phase, current->cluster_phase, "cluster_wait");
  current->cluster_phase = 0;
}

long long shared_offset(const void* pointer, int bytes, const char* caller) {
  long long offset = (const unsigned char*)pointer - state.shared;
  if (offset < 0 || offset + bytes > launch.shared) fail("%s outside shared memory", caller);
  return offset;
}

void* cluster_peer(const void* shared, int rank) {
  if (rank < 0 || rank >= launch.cluster) fail("cluster_peer: no block has rank %d", rank);
  return own_cluster()[rank].shared + shared_offset(shared, 0, "cluster_peer");
}

void copy_async(void* shared, const void* global, int bytes) {
  if (((size_t)shared | (size_t)global) % bytes) fail("misaligned copy_async of %d bytes", bytes);
  shared_offset(shared, bytes, "copy_async");
  if (current->copy_count % 16 == 0)
    current->copies = (Copy*)realloc(current->copies, (current->copy_count + 16) * sizeof(Copy));
  Copy& copy = current->copies[current->copy_count++] = {shared, {}, bytes, current->copy_groups};
  memcpy(copy.data, global, bytes);
  memset(shared, GARBAGE, bytes);  // until the wait, neither the old nor the new data is safe
}

void wait_copies(int pending) {
  Copy *copy = current->copies, *end = copy + current->copy_count;
  for (; copy < end && copy->group < current->copy_groups - pending; ++copy)
    memcpy(copy->to, copy->data, copy->bytes);
  current->copy_count = end - copy;
  if (copy < end) memmove(current->copies, copy, (end - copy) * sizeof(Copy));
}

Runtime state = {
    {}, {}, {}, {}, nullptr, sync_block, [] { sync_lanes(false); }, shuffle,
    cluster_arrive, cluster_wait, cluster_peer,
    wait_until, copy_async, [] { ++current->copy_groups; }, wait_copies, fail};

void run_thread() {
  Block& block = *current->block;
  // What a peer wrote before this block started is lost, as it may be on a GPU.
  if (!block.started) memset(block.shared, GARBAGE, launch.shared), block.started = true;
  kernel(&state, arguments);
  Barrier& cluster = own_cluster()->cluster;
  if (current->cluster_phase > cluster.phase) --cluster.arrived;
  Barrier* barriers[] = {&own_warp().barrier, &block.barrier, &cluster};
  for (Barrier* barrier : barriers) --barrier->live, release_if_full(*barrier);
  if (!block.barrier.live) {
    memset(block.shared, GARBAGE, launch.shared);
    __asan_poison_memory_region(block.shared, launch.shared);
  }
  current->done = true;
  normc_switch(&current->context, &scheduler);
}

// Calls `step` on 0 to count - 1, in the launch's order. Returns whether any step made progress.
template <class Step> bool visit(unsigned count, Step step) {
  unsigned start = 0;
  bool backwards = launch.order == REVERSE, progress = false;
  if (launch.order == RANDOM) {
    random_state = random_state * 1664525 + 1013904223;
    start = (random_state >> 8) % count, backwards = random_state >> 31;
  }
  for (unsigned i = start; i < start + count && !*error; ++i) {
    unsigned index = i < count ? i : i - count;
    progress |= step(backwards ? count - 1 - index : index);
  }
  return progress;
}

// Warps and blocks each run as far ahead as their barriers allow, which is what exposes races.
template <class Step> bool exhaust(unsigned count, Step step) {
  bool progress = false;
  while (visit(count, step)) progress = true;
  return progress;
}

bool resume(Fiber& fiber, unsigned block) {
  if (fiber.done || (fiber.counter && *fiber.counter < fiber.target)) return false;
  state.thread.x = fiber.thread, state.block.x = block, state.shared = fiber.block->shared;
  normc_switch(&scheduler, &(current = &fiber)->context);
  current = nullptr;
  return true;
}

// Ends a bounded wait. It is progress unless the fiber only comes back to the same one.
bool time_out(Fiber& fiber, unsigned block) {
  if (!fiber.may_give_up) return false;
  const unsigned* counter = fiber.counter;
  fiber.counter = nullptr;
  resume(fiber, block);
  return fiber.counter != counter;
}

void run_together(unsigned first, unsigned count) {
  const unsigned threads = launch.threads;
  for (unsigned b = 0; b < count; ++b) {
    Block& block = blocks[b];
    block = {{threads}, {threads * (unsigned)launch.cluster}, {}, block.shared};
    __asan_unpoison_memory_region(block.shared, launch.shared);
    memset(block.shared, GARBAGE, launch.shared + GUARD_BYTES);
    for (unsigned t = 0, f = b * threads; t < threads; ++t, ++f) {
      Copy* copies = fibers[f].copies;
      fibers[f] = {{}, &block, t}, fibers[f].copies = copies;
      ++block.warps[t / 32].barrier.live;
      prepare(&fibers[f].context, stacks + f * STACK_BYTES, run_thread);
    }
  }
  exhaust(1, [&](unsigned) {
    exhaust(count, [&](unsigned b) {
      return exhaust(threads / 32, [&](unsigned warp) {
        Fiber* lanes = fibers + b * threads + warp * 32;
        return exhaust(32, [&](unsigned lane) { return resume(lanes[lane], first + b); });
      });
    });
    return visit(count * threads, [&](unsigned f) { return time_out(fibers[f], first + f / threads); });
  });
  for (unsigned f = 0; f < count * threads && !*error; ++f) {
    state.block.x = first + f / threads, state.thread.x = f % threads;
    if (!fibers[f].done) fail("deadlock at %s", fibers[f].waits_at);
  }
#ifndef NORMC_SANITIZE
  for (unsigned b = 0; b < count && !*error; ++b) {
    const unsigned char* shared = blocks[b].shared;
    if (*shared != GARBAGE || memcmp(shared, shared + 1, launch.shared + GUARD_BYTES - 1))
      snprintf(error, sizeof error, "block %u: shared memory was written past its end, "
               "or after the block had exited", first + b);
  }
#endif
}

bool reserve_stacks(size_t count) {
  if (count <= stack_count) return true;
  void* memory = mmap(nullptr, count * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return false;
#ifdef MADV_NOHUGEPAGE
  madvise(memory, count * STACK_BYTES, MADV_NOHUGEPAGE);  // a fiber touches only a page or two
#endif
  if (stacks) munmap(stacks, stack_count * STACK_BYTES);
  stacks = (char*)memory, stack_count = count;
  return true;
}

}  // namespace

// Returns what went wrong, or an empty string.
extern "C" __attribute__((visibility("default")))
const char* normc_launch(decltype(kernel) entry, const Launch* shape, const Word* words) {
  launch = *shape, kernel = entry, arguments = words, random_state = 1, *error = 0;
  state.threads.x = launch.threads, state.blocks.x = launch.blocks;
  const size_t together = launch.together, count = together * launch.threads;
  blocks = (Block*)calloc(together, sizeof(Block));
  fibers = (Fiber*)calloc(count, sizeof(Fiber));
  bool allocated = blocks && fibers && reserve_stacks(count);
  for (size_t b = 0; b < together && allocated; ++b)
    allocated = !posix_memalign((void**)&blocks[b].shared, 128, launch.shared + GUARD_BYTES);
  if (!allocated) snprintf(error, sizeof error, "no memory for %zu threads at once", count);
  visit((launch.blocks + together - 1) / together, [&](unsigned i) {
    const size_t first = i * together, left = launch.blocks - first;
    run_together(first, left < together ? left : together);
    return true;
  });
  // Abandoned fibers leave their stack frames marked.
  if (*error && allocated) __asan_unpoison_memory_region(stacks, count * STACK_BYTES);
  for (size_t f = 0; fibers && f < count; ++f) free(fibers[f].copies);
  for (size_t b = 0; blocks && b < together; ++b) free(blocks[b].shared);
  free(fibers), free(blocks);
  return error;
}
