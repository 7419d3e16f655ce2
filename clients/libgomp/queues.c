/* OpenACC's asynchronous queues. Each is a thread that does the synchronous operations in order. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

/* Programs reuse an upload's source as soon as the call returns, since CUDA copies it by then. So
 * it is copied here too, up to this much for a queue; beyond that the call waits its turn. */
enum { MOST_HELD = 64 << 20 };

struct queue {
  struct queue *next;
  struct device *device;
  struct crew *crew;
  struct line line;
  bool failed; /* libgomp hears of it at the next wait */
  size_t held;
  struct step *downloads; /* that have not ended; under the device's lock */
};

enum action { UPLOAD, DOWNLOAD, COPY, REGION, CALLBACK, AWAIT };

struct step {
  struct task task;
  struct turn turn; /* if it gives the device work */
  struct queue *queue, *other;
  struct step *next_download, **download_link;
  enum action action;
  uint64_t target, source, size, ticket;
  void *owned;
  struct region region;
  void (*callback)(void *);
};

static bool has_failed(struct queue *queue) {
  return __atomic_load_n(&queue->failed, __ATOMIC_RELAXED);
}

static bool uses_device(const struct step *step) {
  return step->action != CALLBACK && step->action != AWAIT;
}

static bool run_in_turn(struct step *step) {
  /* The daemon sets a kernel's first launch aside while it prepares it, and doesn't say when that
   * is over. So such a launch keeps its turn until it ends. */
  if (__atomic_exchange_n(&step->region.kernel->was_queued, true, __ATOMIC_RELAXED))
    step->region.turn = &step->turn;
  return run_acc_region(&step->region, step->owned, step->size);
}

static bool await_other(const struct step *step) {
  if (!crew_has_redeemed(step->other->crew, step->ticket)) {
    line_stall(&step->queue->line, true);
    crew_await(step->other->crew, step->ticket);
    line_stall(&step->queue->line, false);
  }
  return !has_failed(step->other);
}

static bool perform(struct step *step) {
  struct device *device = step->queue->device;
  if (uses_device(step)) turn_await(&step->turn);
  /* Small copies to and from the host never overlap each other, so they keep their turn. */
  bool is_large = (step->action == UPLOAD || step->action == DOWNLOAD) && step->size > SMALL_COPY;
  if (is_large || step->action == COPY) turn_pass(&step->turn, true);
  switch (step->action) {
  case UPLOAD:
    return device_write(device, step->target, (void *)step->source, step->size);
  case DOWNLOAD:
    return device_read(device, (void *)step->target, step->source, step->size);
  case COPY:
    return device_copy(device, step->target, step->source, step->size);
  case REGION:
    return run_in_turn(step);
  case CALLBACK:
    step->callback((void *)step->source);
    return true;
  case AWAIT:
    return await_other(step);
  }
  return false;
}

static void run_step(struct task *task) {
  struct step *step = (struct step *)task;
  struct queue *queue = step->queue;
  if (!has_failed(queue) && !perform(step))
    __atomic_store_n(&queue->failed, true, __ATOMIC_RELAXED);
  if (uses_device(step)) turn_pass(&step->turn, false);
  if (step->action == UPLOAD && step->owned)
    __atomic_sub_fetch(&queue->held, step->size, __ATOMIC_RELAXED);
  if (step->action == DOWNLOAD) {
    pthread_mutex_lock(&queue->device->lock);
    *step->download_link = step->next_download;
    if (step->next_download) step->next_download->download_link = step->download_link;
    pthread_mutex_unlock(&queue->device->lock);
  }
  free(step->owned);
  free(step);
}

static bool enqueue(struct queue *queue, struct step model) {
  struct step *step = zeroed(1, sizeof *step);
  *step = model;
  step->task.run = run_step;
  step->queue = queue;
  /* Also so that two host threads' steps reach the queue's thread in the order of their turns. */
  pthread_mutex_lock(&queue->device->lock);
  if (step->action == DOWNLOAD) {
    step->download_link = &queue->downloads;
    step->next_download = queue->downloads;
    if (step->next_download) step->next_download->download_link = &step->next_download;
    queue->downloads = step;
  }
  if (uses_device(step)) turn_take(&queue->line, &step->turn);
  crew_add(queue->crew, &step->task);
  pthread_mutex_unlock(&queue->device->lock);
  return true;
}

void queue_region(struct queue *queue, const struct region *region, uint64_t *table, size_t size) {
  enqueue(queue, (struct step){.action = REGION, .region = *region, .owned = table, .size = size});
}

static bool drain(struct queue *queue) {
  crew_await(queue->crew, crew_ticket(queue->crew));
  return !has_failed(queue);
}

bool queues_drain(struct device *device) {
  /* Queues are only added at the front, and are removed only as the device closes. */
  struct queue *queue = __atomic_load_n(&device->queues, __ATOMIC_ACQUIRE);
  if (!queue || on_crew_thread() || is_abandoned()) return true;
  bool ok = true;
  for (; queue; queue = queue->next) ok &= drain(queue);
  if (!ok) abandon();
  return ok;
}

ENTRY struct queue *GOMP_OFFLOAD_openacc_async_construct(int index) {
  struct device *device = device_at(index);
  struct queue *queue = zeroed(1, sizeof *queue);
  pthread_mutex_lock(&device->lock);
  *queue = (struct queue){.next = device->queues, .device = device, .crew = crew_new(1)};
  line_open(&device->turns, &queue->line);
  __atomic_store_n(&device->queues, queue, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&device->lock);
  return queue;
}

ENTRY bool GOMP_OFFLOAD_openacc_async_destruct(struct queue *queue) {
  struct device *device = queue->device;
  if (is_abandoned() || on_crew_thread()) return true;
  /* All of them, because another may be waiting for this one. */
  if (!queues_drain(device)) return false;
  pthread_mutex_lock(&device->lock);
  struct queue **link = &device->queues;
  while (*link != queue) link = &(*link)->next;
  __atomic_store_n(link, queue->next, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&device->lock);
  crew_free(queue->crew);
  line_close(&queue->line);
  free(queue);
  return true;
}

ENTRY int GOMP_OFFLOAD_openacc_async_test(struct queue *queue) {
  bool idle = crew_is_idle(queue->crew);
  /* libgomp would take an error code for "done". */
  if (idle && has_failed(queue)) exit_now("an asynchronous queue has failed");
  return idle;
}

ENTRY bool GOMP_OFFLOAD_openacc_async_synchronize(struct queue *queue) {
  if (!is_abandoned() && drain(queue)) return true;
  abandon();
  return false;
}

ENTRY bool GOMP_OFFLOAD_openacc_async_serialize(struct queue *first, struct queue *then) {
  return first == then ||
         enqueue(then, (struct step){
                           .action = AWAIT, .other = first, .ticket = crew_ticket(first->crew)});
}

ENTRY void GOMP_OFFLOAD_openacc_async_queue_callback(struct queue *queue, void (*callback)(void *),
                                                     void *data) {
  enqueue(queue,
          (struct step){.action = CALLBACK, .callback = callback, .source = (uintptr_t)data});
}

/* Whether an earlier download has yet to fill some of this host memory. */
static bool is_awaited(struct device *device, uintptr_t host, size_t size) {
  bool awaited = false;
  pthread_mutex_lock(&device->lock);
  for (struct queue *queue = device->queues; queue && !awaited; queue = queue->next)
    for (struct step *step = queue->downloads; step && !awaited; step = step->next_download)
      awaited = step->target < host + size && host < step->target + step->size;
  pthread_mutex_unlock(&device->lock);
  return awaited;
}

ENTRY bool GOMP_OFFLOAD_openacc_async_host2dev(int index, void *target, const void *source,
                                               size_t size, struct queue *queue) {
  struct step step = {
      .action = UPLOAD, .target = (uintptr_t)target, .source = (uintptr_t)source, .size = size};
  if (!size) return true;
  if (is_awaited(device_at(index), step.source, size)) return enqueue(queue, step);
  if (__atomic_load_n(&queue->held, __ATOMIC_RELAXED) + size <= MOST_HELD)
    step.owned = malloc(size);
  if (!step.owned) return enqueue(queue, step) && drain(queue);
  __atomic_add_fetch(&queue->held, size, __ATOMIC_RELAXED);
  parallel_copy(step.owned, source, size);
  step.source = (uintptr_t)step.owned;
  return enqueue(queue, step);
}

ENTRY bool GOMP_OFFLOAD_openacc_async_dev2host(int index, void *target, const void *source,
                                               size_t size, struct queue *queue) {
  (void)index;
  return enqueue(queue, (struct step){.action = DOWNLOAD,
                                      .target = (uintptr_t)target,
                                      .source = (uintptr_t)source,
                                      .size = size});
}

ENTRY bool GOMP_OFFLOAD_openacc_async_dev2dev(int index, void *target, const void *source,
                                              size_t size, struct queue *queue) {
  (void)index;
  return enqueue(queue, (struct step){.action = COPY,
                                      .target = (uintptr_t)target,
                                      .source = (uintptr_t)source,
                                      .size = size});
}
