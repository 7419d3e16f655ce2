/* A launch and its mark, made at once or handed to a second thread.
 *
 * The two driver calls take 7 us, which is more than the worker's loop needs for all the rest of a
 * job. So a worker with many small kernels to start doubles its rate by not making them itself.
 * A bound launch is for callers that are not Python at all. */
#include "launcher.h"

#include <pthread.h>
#include <semaphore.h>

#include "spin.h"

/* More than there are streams, each of which has one launch pending at most. */
enum { QUEUE = 64, AWAKE_NS = 200000 };

struct slot { /* one for each stream */
  void *stream, *flag, **extra;
  int status; /* of a call that failed too late for its caller to be told */
  uint32_t mark;
  struct launch launch;
};

struct copy {
  void *target, *source;
  size_t size;
};

struct bound { /* a launch with parameters and copies of its own, for one stream */
  struct launch launch;
  char *params;
  struct chain *chain;
  struct slot *slot;
  const struct copy *uploads, *downloads;
  size_t upload_count, download_count;
};

static struct {
  int (*launch)(const struct config *, void *, void **, void **);
  int (*write_value)(void *, void *, uint32_t, unsigned);
  int (*upload)(void *, void *, size_t, void *);
  int (*download)(void *, void *, size_t, void *);
  int (*synchronize)(void *);
  int (*set_context)(void *);
  void *context;
} driver;

enum state { ABSENT, ASLEEP, RESTING, AWAKE };

static struct slot *queue[QUEUE];
static _Alignas(64) uint32_t posted;
static _Alignas(64) uint32_t taken;
static _Alignas(64) enum state state;
static sem_t alarm_clock;

static int run(struct slot *slot) {
  int status = driver.launch(&slot->launch.config, slot->launch.function, NULL, slot->extra);
  if (status) return status;
  /* The kernel may be running by now, so this failure must not pass for a refused launch. */
  status = driver.write_value(slot->stream, slot->flag, slot->mark, 0);
  if (status) __atomic_store_n(&slot->status, status, __ATOMIC_RELEASE);
  return 0;
}

static bool has_work(void *unused) {
  (void)unused;
  return __atomic_load_n(&posted, __ATOMIC_SEQ_CST) != __atomic_load_n(&taken, __ATOMIC_RELAXED);
}

/* Either thread may take a launch, so that none is left behind as this one falls asleep. */
static void run_posted(void) {
  uint32_t next = __atomic_load_n(&taken, __ATOMIC_RELAXED);
  while (next != __atomic_load_n(&posted, __ATOMIC_SEQ_CST)) {
    struct slot *slot = __atomic_load_n(&queue[next % QUEUE], __ATOMIC_RELAXED);
    if (!__atomic_compare_exchange_n(&taken, &next, next + 1, false, __ATOMIC_ACQ_REL,
                                     __ATOMIC_RELAXED))
      continue;
    int status = run(slot);
    if (status) __atomic_store_n(&slot->status, status, __ATOMIC_RELEASE);
    next++;
  }
}

static void *serve(void *unused) {
  struct spin_history history = {0};
  if (driver.set_context(driver.context)) return unused;
  for (;;) {
    __atomic_store_n(&state, ASLEEP, __ATOMIC_SEQ_CST);
    while (sem_wait(&alarm_clock)) continue;
    __atomic_store_n(&state, AWAKE, __ATOMIC_SEQ_CST);
    while (spin_until(&history, has_work, NULL, AWAKE_NS) == SPIN_READY) run_posted();
    __atomic_store_n(&state, RESTING, __ATOMIC_SEQ_CST);
    run_posted();
    /* With no core to spare, waking it again at once would only add to the crowd. */
    struct timespec until = {history.rest_until / 1000000000, history.rest_until % 1000000000};
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
  }
}

/* If the thread isn't wanted or can't be made, every launch is made at once. */
EXPORT void launcher_start(void *launch, void *write_value, void *upload, void *download,
                           void *synchronize, void *set_context, void *context, int with_thread) {
  driver.launch = launch;
  driver.write_value = write_value;
  driver.upload = upload;
  driver.download = download;
  driver.synchronize = synchronize;
  driver.set_context = set_context;
  driver.context = context;
  pthread_t thread;
  if (with_thread && !sem_init(&alarm_clock, 0, 0) && !pthread_create(&thread, NULL, serve, NULL))
    pthread_detach(thread);
}

EXPORT int launcher_repeat(struct slot *slot, const struct launch *launch, uint32_t mark,
                           int may_defer) {
  slot->launch = *launch;
  slot->launch.config.stream = slot->stream;
  slot->mark = mark;
  enum state seen = may_defer ? __atomic_load_n(&state, __ATOMIC_RELAXED) : ABSENT;
  if (seen == ASLEEP && __atomic_compare_exchange_n(&state, &seen, RESTING, false,
                                                    __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    sem_post(&alarm_clock);
  if (seen != AWAKE) return run(slot);
  __atomic_store_n(&queue[posted % QUEUE], slot, __ATOMIC_RELAXED);
  __atomic_store_n(&posted, posted + 1, __ATOMIC_SEQ_CST);
  if (__atomic_load_n(&state, __ATOMIC_SEQ_CST) != AWAKE) run_posted();
  return 0;
}

static int launch_plainly(const struct launch *launch, char *params, size_t size) {
  return driver.launch(&launch->config, launch->function, NULL, EXTRA(params, size));
}

EXPORT int launcher_start_chain(struct chain *chain, const struct launch *launch, char *params,
                                int quiet) {
  int status = graph_start(chain, launch, params, quiet);
  if (status != NO_GRAPH) return status;
  status = 0;
  for (size_t run = 0; !status && run < chain->runs; run++)
    status = launch_plainly(launch, params + run * chain->size, chain->size);
  return status;
}

EXPORT int launcher_start_bound(const struct bound *bound, int quiet) {
  struct slot *slot = bound->slot;
  /* Copies are left out of graphs, where those of 16 KiB were already slower than on a stream. */
  if (!bound->upload_count && !bound->download_count) {
    int status = graph_start(bound->chain, &bound->launch, bound->params, quiet);
    if (status != NO_GRAPH) return status;
  }
  const struct copy *in = bound->uploads, *out = bound->downloads;
  int status = 0;
  for (; !status && in < bound->uploads + bound->upload_count; in++)
    status = driver.upload(in->target, in->source, in->size, slot->stream);
  if (!status) status = launch_plainly(&bound->launch, bound->params, bound->chain->size);
  if (status) {
    /* The job will be tried on another stream, and these uploads must not land after it. */
    if (bound->upload_count) driver.synchronize(slot->stream);
    return status;
  }
  for (; !status && out < bound->downloads + bound->download_count; out++)
    status = driver.download(out->target, out->source, out->size, slot->stream);
  if (!status) status = driver.write_value(slot->stream, slot->flag, BOUND_MARK, 0);
  if (status) __atomic_store_n(&slot->status, status, __ATOMIC_RELEASE);
  return 0;
}
