// Runs a call's launches in order, each cut into shares for several threads.
//
// An OpenMP runtime that is in the process has threads spinning already, so they are used rather
// than competed with. Without one, and after a fork, which OpenMP does not survive, a pool is used.

#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>

namespace {

using Index = long long;

struct Launch {
  bool (*entry)(const Index* words, Index share, Index shares);
  const Index* words;
  Index shares;
  bool* in_range;
  fenv_t mode;  // the caller's rounding and flushing of denormals, which each thread has its own of

  void run(Index share) const {
    fenv_t own;
    fegetenv(&own), fesetenv(&mode);
    if (!entry(words, share, shares)) __atomic_store_n(in_range, false, __ATOMIC_RELAXED);
    fesetenv(&own);
  }
};

struct Pool {
  pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake = PTHREAD_COND_INITIALIZER, done = PTHREAD_COND_INITIALIZER;
  const Launch* launch = nullptr;
  Index next = 0, unfinished = 0, workers = 0;

  // With the lock held. The caller joins in, so a late or missing worker costs only its help.
  void drain() {
    while (launch && next < launch->shares) {
      const Launch own = *launch;
      const Index share = next++;
      pthread_mutex_unlock(&lock);
      own.run(share);
      pthread_mutex_lock(&lock);
      if (--unfinished == 0) pthread_cond_signal(&done);
    }
  }

  static void* serve(void* pointer) {
    Pool& pool = *(Pool*)pointer;
    for (pthread_mutex_lock(&pool.lock);; pthread_cond_wait(&pool.wake, &pool.lock)) pool.drain();
  }

  // False if another caller has the pool, and so the cores.
  bool run(const Launch& wanted) {
    pthread_mutex_lock(&lock);
    const bool free = !launch;
    if (free) {
      for (pthread_t worker; workers + 1 < wanted.shares && !pthread_create(&worker, nullptr, serve, this);) ++workers;
      launch = &wanted, next = 0, unfinished = wanted.shares;
      pthread_cond_broadcast(&wake);
      for (drain(); unfinished;) pthread_cond_wait(&done, &lock);
      launch = nullptr;
    }
    pthread_mutex_unlock(&lock);
    return free;
  }
} pool;

const int registered = pthread_atfork(nullptr, nullptr, [] { pool = Pool(); });

bool run_in_openmp(const Launch& launch, unsigned threads) {
  static void* found;  // looked for until it is there, since PyTorch may be imported later
  void* parallel = __atomic_load_n(&found, __ATOMIC_RELAXED);
  if (!parallel && !(parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel"))) return false;
  __atomic_store_n(&found, parallel, __ATOMIC_RELAXED);
  static const auto number = (int (*)())dlsym(RTLD_DEFAULT, "omp_get_thread_num");
  static const auto team = (int (*)())dlsym(RTLD_DEFAULT, "omp_get_num_threads");
  void (*const work)(const Launch*) = [](const Launch* own) {
    for (Index share = number(); share < own->shares; share += team()) own->run(share);
  };
  // The team is always the whole one: libgomp ends the threads that a smaller team leaves out.
  ((void (*)(decltype(work), const Launch*, unsigned, unsigned))parallel)(work, &launch, threads, 0);
  return true;
}

}  // namespace

// `plan` has the number of launches, and for each its entry, most shares and number of arguments,
// then each argument's kind (0 number, 1 pointer, 2 float), slot and addend.
// `call` has the threads, whether the process was forked, the number of floats, those, and pointers.
// It stops, and returns false, after a launch that met an index out of range.
extern "C" bool normc_run(const Index* plan, const Index* call) {
  const Index threads = call[0], forked = call[1], *floats = call + 3, *pointers = floats + call[2];
  bool in_range = true;
  for (Index left = *plan++; left && in_range; --left) {
    const Index count = plan[2];
    Index words[count];
    Launch launch = {(decltype(Launch::entry))plan[0], words, plan[1] < threads ? plan[1] : threads, &in_range};
    plan += 3;
    for (Index i = 0; i < count; ++i, plan += 3) words[i] = plan[2] + (plan[0] ? (plan[0] == 1 ? pointers : floats)[plan[1]] : 0);
    if (launch.shares > 1) fegetenv(&launch.mode);
    const bool shared = launch.shares > 1 && ((!forked && run_in_openmp(launch, threads)) || pool.run(launch));
    if (!shared) in_range = launch.entry(words, 0, 1);
  }
  return in_range;
}
