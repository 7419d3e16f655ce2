/* A stream is a queue of operations and a thread that carries them out in order. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "pool.h"
#include "runtime.h"
#include "spinner.h"

enum {
  CACHE_LINE = 64,
  /* One huge page: long enough to repay waking a helper, and first touched by one thread only. */
  COPY_SHARE = 2 << 20,
  /* More threads than this add little memory bandwidth. */
  MAX_COPIERS = 8,
};

struct transfer {
  char *target;
  const char *source; /* unused by CLEAR */
  size_t size;
  atomic_size_t taken;
};

struct operation {
  struct operation *next;
  enum { COPY, CLEAR, LAUNCH, MARK } kind;
  union {
    struct transfer transfer;
    struct offload_grid grid;
  };
  char params[];
};

struct offload_stream {
  /* The worker polls this, so it has a cache line to itself. */
  _Alignas(CACHE_LINE) atomic_uint flag;
  _Alignas(CACHE_LINE) pthread_mutex_t lock;
  pthread_cond_t wake;
  struct operation *head, **tail;
  atomic_uint pending;
  atomic_int error;
  unsigned cores;
  bool started;
};

static uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

static void transfer_shares(void *argument) {
  struct operation *operation = argument;
  struct transfer *transfer = &operation->transfer;
  for (;;) {
    size_t at = atomic_fetch_add_explicit(&transfer->taken, COPY_SHARE, memory_order_relaxed);
    if (at >= transfer->size) return;
    size_t size = smaller(COPY_SHARE, transfer->size - at);
    if (operation->kind == COPY)
      memcpy(transfer->target + at, transfer->source + at, size);
    else
      memset(transfer->target + at, 0, size);
  }
}

static void run_transfer(struct offload_stream *stream, struct operation *operation) {
  struct transfer *transfer = &operation->transfer;
  uintptr_t target = (uintptr_t)transfer->target, source = (uintptr_t)transfer->source;
  if (operation->kind == COPY && smaller(target - source, source - target) < transfer->size) {
    memmove(transfer->target, transfer->source, transfer->size);
    return;
  }
  uint64_t threads = smaller(transfer->size / COPY_SHARE, smaller(stream->cores, MAX_COPIERS));
  offload_pool_share(transfer_shares, operation, threads > 1 ? threads - 1 : 0);
}

static void run_grid_shares(void *grid) { offload_grid_run(grid); }

static void run_launch(struct offload_stream *stream, struct offload_grid *grid) {
  uint64_t teams = (uint64_t)grid->teams[0] * grid->teams[1] * grid->teams[2];
  grid->runners = smaller(teams, stream->cores);
  offload_pool_share(run_grid_shares, grid, grid->runners - 1);
  if (grid->error) stream->error = grid->error;
}

static void run_operation(struct offload_stream *stream, struct operation *operation) {
  switch (operation->kind) {
  case COPY:
  case CLEAR:
    run_transfer(stream, operation);
    break;
  case LAUNCH:
    run_launch(stream, &operation->grid);
    break;
  case MARK:
    atomic_fetch_add_explicit(&stream->flag, 1, memory_order_release);
    break;
  }
}

static struct operation *take_all(struct offload_stream *stream, struct spinner *spinner) {
  spinner_wait(spinner, &stream->pending, false);
  pthread_mutex_lock(&stream->lock);
  while (!stream->head) pthread_cond_wait(&stream->wake, &stream->lock);
  struct operation *operations = stream->head;
  stream->head = NULL;
  stream->tail = &stream->head;
  atomic_store_explicit(&stream->pending, 0, memory_order_relaxed);
  pthread_mutex_unlock(&stream->lock);
  return operations;
}

static void *run_stream(void *argument) {
  struct offload_stream *stream = argument;
  pthread_setname_np(pthread_self(), "offload-stream");
  struct spinner spinner = {0};
  for (;;) {
    struct operation *operation = take_all(stream, &spinner);
    while (operation) {
      struct operation *next = operation->next;
      if (!stream->error) run_operation(stream, operation);
      free(operation);
      operation = next;
    }
  }
  return NULL;
}

static struct operation *new_operation(int kind, size_t params_room) {
  struct operation *operation = calloc(1, sizeof *operation + params_room);
  if (operation) operation->kind = kind;
  return operation;
}

static int enqueue(struct offload_stream *stream, struct operation *operation) {
  if (!operation) return ENOMEM;
  if (!stream->started) {
    int error = offload_start_thread(run_stream, stream);
    if (error) {
      free(operation);
      return error;
    }
    stream->started = true;
  }
  pthread_mutex_lock(&stream->lock);
  *stream->tail = operation;
  stream->tail = &operation->next;
  atomic_store_explicit(&stream->pending, 1, memory_order_relaxed);
  pthread_mutex_unlock(&stream->lock);
  pthread_cond_signal(&stream->wake);
  return 0;
}

static int enqueue_transfer(struct offload_stream *stream, int kind, void *target,
                            const void *source, size_t size) {
  struct operation *operation = new_operation(kind, 0);
  if (operation)
    operation->transfer = (struct transfer){.target = target, .source = source, .size = size};
  return enqueue(stream, operation);
}

struct offload_stream *offload_stream_create(unsigned cores) {
  struct offload_stream *stream = aligned_alloc(CACHE_LINE, sizeof *stream);
  if (!stream) return NULL;
  *stream = (struct offload_stream){.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
                                    .wake = PTHREAD_COND_INITIALIZER,
                                    .tail = &stream->head,
                                    .cores = cores};
  return stream;
}

const void *offload_stream_flag(struct offload_stream *stream) { return &stream->flag; }

int offload_stream_error(struct offload_stream *stream) { return stream->error; }

int offload_stream_copy(struct offload_stream *stream, void *target, const void *source,
                        size_t size) {
  return enqueue_transfer(stream, COPY, target, source, size);
}

int offload_stream_clear(struct offload_stream *stream, void *target, size_t size) {
  return enqueue_transfer(stream, CLEAR, target, NULL, size);
}

int offload_stream_launch(struct offload_stream *stream, const struct offload_launch *launch,
                          const void *params, size_t size, void *channel) {
  size_t wanted = launch->kernel->params_size;
  struct operation *operation = new_operation(LAUNCH, wanted + OFFLOAD_PARAMS_ALIGN);
  if (!operation) return ENOMEM;
  char *aligned = operation->params + -(uintptr_t)operation->params % OFFLOAD_PARAMS_ALIGN;
  /* The two sizes may differ by the padding after the last parameter. */
  memcpy(aligned, params, smaller(size, wanted));
  struct offload_grid *grid = &operation->grid;
  grid->kernel = launch->kernel;
  grid->params = aligned;
  grid->channel = channel;
  memcpy(grid->teams, launch->teams, sizeof grid->teams);
  memcpy(grid->threads, launch->threads, sizeof grid->threads);
  return enqueue(stream, operation);
}

int offload_stream_mark(struct offload_stream *stream) {
  return enqueue(stream, new_operation(MARK, 0));
}
