/* The CPU: threads for the pool in the object file, and the table of launches that it reads. */

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

typedef void Code(void **arguments, int64_t task, void *scratch);

typedef struct {
  Code *code;
  int64_t tasks;
} Kernel;

/* A feature of the processor: on x86 a bit of CPUID, and on Arm one of HWCAP. */
typedef struct {
  uint32_t leaf, subleaf, word, bit;
  const char *message;
} Need;

typedef struct {
  Code *code;
  void **arguments;
  int64_t tasks;
} Launch;

typedef struct {
  Instance *instance;
  char *scratch;
  pthread_t thread;
} Worker;

struct INSTANCE {
  Common common;
  _Alignas(ALIGNMENT) char board[BOARD_BYTES];
  char *blocks[BLOCKS];
  void *arguments[ARGUMENTS + 1];
  Launch launches[STEPS + 1];
  Worker workers[THREADS]; /* the first is the caller */
  int threads, core;
  pid_t process; /* after a fork, the child has none of the threads */
  pthread_mutex_t mutex;
  pthread_cond_t bell;
  uint64_t rings;
  bool is_closed;
};

static const Kernel kernels[KERNELS + 1];
static const Need needs[NEEDS + 1];

void POOL_RUN(void *board, void *scratch, const Launch *launches, int64_t count, int64_t times,
              int64_t threads);
void POOL_WORK(void *board, void *scratch, int64_t thread, int64_t patience);

static bool has(const Need *need) {
#if defined(__x86_64__)
  unsigned words[4], saved = 0, high;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  /* The system must also save the registers of AVX, and those of AVX-512. */
  if (need->leaf == 1 && need->bit == 28 && (saved & 0x06) != 0x06) return false;
  if (need->leaf == 7 && need->word == 1 && need->bit == 16 && (saved & 0xe6) != 0xe6) return false;
  return __get_cpuid_count(need->leaf, need->subleaf, words, words + 1, words + 2, words + 3) &&
         words[need->word] >> need->bit & 1;
#elif defined(__linux__)
  return getauxval(AT_HWCAP) >> need->bit & 1;
#else
  return !need->leaf;
#endif
}

static snuggrad_status check_machine(const snuggrad_options *options) {
  if (options->threads < 0 || options->threads > THREADS)
    return failure(SNUGGRAD_BAD_ARGUMENT, "`threads` is more than the export was compiled for.");
  for (const Need *need = needs; need->message; need++)
    if (!has(need)) return failure(SNUGGRAD_UNSUPPORTED, need->message);
  return success;
}

static int64_t usable_cores(void) {
#ifdef __linux__
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

static void *serve(void *given) {
  Worker *worker = given;
  Instance *self = worker->instance;
  for (uint64_t heard = 0;;) {
    pthread_mutex_lock(&self->mutex);
    while (heard == self->rings) pthread_cond_wait(&self->bell, &self->mutex);
    heard = self->rings;
    bool is_closed = self->is_closed;
    pthread_mutex_unlock(&self->mutex);
    if (is_closed) return NULL;
    POOL_WORK(self->board, worker->scratch, worker - self->workers, PATIENCE);
  }
}

static void ring(Instance *self, bool is_closed) {
  pthread_mutex_lock(&self->mutex);
  self->rings++;
  self->is_closed = is_closed;
  pthread_mutex_unlock(&self->mutex);
  pthread_cond_broadcast(&self->bell);
}

/* When no core is idle, Linux wakes a thread on the core of its waker, and may leave it there. */
static void keep_apart(MAYBE_UNUSED Instance *self) {
#ifdef __GLIBC__
  cpu_set_t others;
  int core = sched_getcpu();
  if (core < 0 || core == self->core || sched_getaffinity(0, sizeof others, &others)) return;
  self->core = core;
  if (CPU_COUNT(&others) > 1) CPU_CLR(core, &others);
  for (int n = 1; n < self->threads; n++)
    pthread_setaffinity_np(self->workers[n].thread, sizeof others, &others);
#endif
}

static void put(Instance *self, uint32_t block, const void *data, size_t bytes) {
  if (is_well(self) && bytes) memcpy(self->blocks[block], data, bytes);
}

static void get(Instance *self, uint32_t block, size_t offset, void *data, size_t bytes) {
  if (is_well(self) && bytes) memcpy(data, self->blocks[block] + offset, bytes);
}

static void clear(Instance *self, uint32_t block) {
  memset(self->blocks[block], 0, blocks[block].bytes);
}

static void open_device(Instance *self, const snuggrad_options *options, const char *weights) {
  char *memory = (char *)self + INSTANCE_BYTES;
  for (uint32_t n = 0; n < BLOCKS; n++) {
    const Block *block = &blocks[n];
    if (block->kind == WEIGHT) self->blocks[n] = (char *)weights + block->stored_at;
    else if (block->kind != ARGUMENT) self->blocks[n] = memory + block->at;
    if (block->kind == STATE && block->stored_at)
      put(self, n, weights + block->stored_at, block->bytes);
    else if (block->kind == STATE && options->arena) clear(self, n); /* our own is zeros already */
  }
  for (const Step *step = steps; step < steps + STEPS; step++) {
    const Kernel *kernel = &kernels[step->kernel];
    self->launches[step - steps] =
        (Launch){kernel->code, self->arguments + step->first_argument, kernel->tasks};
  }
  self->process = getpid();
  pthread_mutex_init(&self->mutex, NULL);
  pthread_cond_init(&self->bell, NULL);
  sigset_t all, before; /* the program's signals are for its own threads */
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int64_t wanted = options->threads ? options->threads : minimum_of(usable_cores(), THREADS);
  for (self->core = -1; !self->threads || self->threads < wanted; self->threads++) {
    Worker *worker = &self->workers[self->threads];
    worker->instance = self;
    worker->scratch = memory + BLOCK_BYTES + self->threads * SCRATCH_BYTES;
    if (self->threads && pthread_create(&worker->thread, NULL, serve, worker)) {
      fail(self, SNUGGRAD_NO_MEMORY, "The system gives no more threads. Set `threads` lower.");
      break;
    }
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void close_device(Instance *self) {
  if (getpid() != self->process) return;
  ring(self, true);
  for (int n = 1; n < self->threads; n++) pthread_join(self->workers[n].thread, NULL);
  pthread_cond_destroy(&self->bell);
  pthread_mutex_destroy(&self->mutex);
}

/* Kernels work on the caller's memory, so there is nothing to copy. */
static void attach(Instance *self, const Buffer *buffer) {
  self->blocks[buffer->block] = buffer->data;
}

static void detach(MAYBE_UNUSED Instance *self, MAYBE_UNUSED const Buffer *buffer) {}

static void finish(MAYBE_UNUSED Instance *self) {}

static void bind_steps(Instance *self, uint32_t first, uint32_t count, const int64_t *shifts) {
  if (self->threads > 1 && getpid() != self->process) self->threads = 1;
  for (uint32_t n = steps[first].first_argument; n < steps[first + count].first_argument; n++) {
    const Argument *argument = &arguments[n];
    int64_t offset = argument->offset + shifts[argument->shift];
    self->arguments[n] = (void *)((uintptr_t)self->blocks[argument->block] + (uintptr_t)offset);
  }
}

MAYBE_UNUSED static void launch(Instance *self, uint32_t first, uint32_t count, int64_t times) {
  if (!is_well(self)) return;
  const Launch *launches = self->launches + first;
  bool is_shared = false;
  for (uint32_t n = 0; n < count && !is_shared; n++) is_shared = launches[n].tasks > 1;
  if (is_shared && self->threads > 1) {
    keep_apart(self);
    ring(self, false);
  }
  POOL_RUN(self->board, self->workers[0].scratch, launches, count, times, self->threads);
}
