#include "executor.h"

#include <errno.h>

#include "events.h"
#include "job.h"
#include "order.h"
#include "plan.h"
#include "poller.h"
#include "ready.h"
#include "replies.h"
#include "requests.h"
#include "resources.h"
#include "scheduler.h"

enum {
  /* Read from one ring before the others get a turn. */
  REQUESTS_PER_STEP = 16,
  /* Python looks this often at jobs that take this long, for faults and time-outs. */
  PATROL_NS = 2000000,
  SPIN_BETWEEN_JOBS_NS = 300000,
  /* A device can't wake a sleeper, so a nap is short beside the time that has already gone by. */
  NAPS_PER_WAIT = 100,
  SHORTEST_NAP_NS = 25000,
  NAP_WITH_BACKLOG_NS = 20000000,
};

struct executor *executor_new(const struct hooks *hooks, void *owner, struct status_page *status,
                              struct bytes device, int link, int64_t spin_ns) {
  struct executor *executor = allocate_zeroed(sizeof *executor);
  executor->hooks = hooks;
  executor->owner = owner;
  executor->status = status;
  executor->device = blob_new(device.data, device.size);
  executor->spin_ns = spin_ns;
  executor->controls.gate_open = true;
  list_init(&executor->woken);
  list_init(&executor->backlogged);
  list_init(&executor->free_slots);
  list_init(&executor->busy_slots);
  list_init(&executor->borrowed_slots);
  ready_init(&executor->express);
  ready_init(&executor->kernels);
  int error = poller_open(&executor->poller, link);
  if (!error) return executor;
  executor_free(executor);
  errno = error;
  return NULL;
}

static void free_slots(struct link *slots) {
  LIST_FOR_EACH(each, slots) {
    events_close(&OWNER(each, struct slot, link)->events, false);
    free(OWNER(each, struct slot, link));
  }
}

static void free_connection(struct executor *executor, struct connection *connection) {
  TABLE_FOR_EACH(struct job, job, &connection->jobs) {
    ready_remove(job);
    plan_discard(executor, job);
    job_free(executor, job);
  }
  table_clear(&connection->jobs);
  poller_remove(&executor->poller, connection);
  backlog_clear(connection);
  order_clear(connection);
  resources_clear(connection);
  free(connection);
}

void executor_free(struct executor *executor) {
  TABLE_FOR_EACH(struct connection, connection, &executor->connections)
    free_connection(executor, connection);
  table_clear(&executor->connections);
  free_slots(&executor->free_slots);
  free_slots(&executor->busy_slots);
  free_slots(&executor->borrowed_slots);
  plan_free_spares(executor);
  poller_close(&executor->poller);
  job_free_spares(executor);
  free(executor->step_arguments.items);
  free(executor->device);
  free(executor);
}

void executor_add_slot(struct executor *executor, struct stream *stream, uint64_t scratch) {
  struct slot *slot = allocate_zeroed(sizeof *slot);
  slot->number = executor->slot_count++;
  slot->stream = stream;
  slot->log = &executor->status->logs[slot->number];
  slot->scratch = scratch;
  list_init(&slot->jobs);
  list_init(&slot->link);
  list_move(&slot->link, &executor->free_slots);
  executor->free_count++;
}

/* Connections. */

struct connection *executor_connect(struct executor *executor, uint64_t id, uint32_t window,
                                    uint32_t account) {
  struct connection *connection = allocate_zeroed(sizeof *connection);
  connection->id = id;
  connection->window = window;
  connection->account = &executor->status->accounts[account % STATUS_ACCOUNTS];
  connection->by_socket = (struct transport){.connection = connection};
  connection->by_ring = (struct transport){.connection = connection, .is_ring = true};
  list_init(&connection->polling);
  list_init(&connection->backlog);
  list_init(&connection->backlogged);
  list_init(&connection->turns);
  table_put(&executor->connections, id, connection);
  return connection;
}

int executor_add_ring(struct executor *executor, struct connection *connection, void *memory,
                      int wake_socket, struct wake_page *wake_page) {
  if (connection->has_ring || connection->closed) return EEXIST;
  ring_init(&connection->ring, memory, false, wake_socket);
  executor->poller.wake_page = wake_page;
  int error = poller_add(&executor->poller, connection);
  connection->has_ring = !error;
  return error;
}

void executor_close(struct executor *executor, struct connection *connection) {
  connection->closed = true;
  poller_remove(&executor->poller, connection);
  /* The client may read this from its ring before it sees that the socket has closed. */
  TABLE_FOR_EACH(struct job, job, &connection->jobs)
    job_fail(executor, job, error_new("daemon_unavailable", "its client's connection has closed"));
}

bool executor_disconnect(struct executor *executor, struct connection *connection) {
  if (connection->jobs.count) return false;
  table_remove(&executor->connections, connection->id);
  free_connection(executor, connection);
  return true;
}

/* Requests, and Python's answers. */

static void expel(struct executor *executor, struct connection *connection, struct error *error) {
  poller_remove(&executor->poller, connection);
  struct bytes reason = {(const unsigned char *)error->message, strlen(error->message)};
  executor->hooks->report_misuse(executor, connection, reason);
  free(error);
}

void executor_relay(struct executor *executor, struct connection *connection, struct bytes message,
                    struct bytes inline_data, bool nested) {
  executor->now_ns = executor->last_news_ns = spin_now();
  struct error *error =
      request_take(executor, connection, message, &(struct relayed){inline_data, nested});
  if (error) expel(executor, connection, error);
}

void executor_resume(struct executor *executor, struct job *job, struct error *error) {
  if (job->state != JOB_UNPROVIDED) free(error);
  else if (error) job_refuse(executor, job, error);
  else job_wake(executor, job);
}

void executor_resume_copied(struct executor *executor, struct job *job) {
  if (job->state == JOB_UNPROVIDED) job->submit.launch.description.copies.count = 0;
  executor_resume(executor, job, NULL);
}

void executor_grant(struct executor *executor, struct job *job, uint64_t scratch) {
  if (job->state != JOB_WANTS_SCRATCH) return;
  job->scratch = scratch;
  job_wake(executor, job);
}

/* True if there were any. A client that has left replies unread gets no more until it reads
 * them. */
static bool read_requests(struct executor *executor, struct connection *connection) {
  struct error *error = NULL;
  int count = 0;
  /* The requests are in the cache of the client's core. So that their lines are not awaited one
   * after another, the head is read once, and all that lies before it is asked for together. */
  uint32_t head = ring_head(&connection->ring);
  ring_prefetch(&connection->ring, head, REQUESTS_PER_STEP * RING_USUAL_MESSAGE);
  for (; count < REQUESTS_PER_STEP && !error && list_empty(&connection->backlog); count++) {
    int32_t size = ring_next_before(&connection->ring, head);
    if (size == RING_EMPTY) break;
    if (size == RING_CORRUPT) {
      error = error_new("protocol", "the ring was overwritten");
    } else {
      ring_take(&connection->ring, executor->incoming, (uint32_t)size);
      error = request_take(executor, connection, (struct bytes){executor->incoming, (size_t)size},
                           NULL);
    }
  }
  if (error) expel(executor, connection, error);
  return count && !error;
}

static void read_rings(struct executor *executor) {
  struct poller *poller = &executor->poller;
  /* A ring that is used goes to the back of the list, and must not be met there again. */
  struct link *each = poller->polled.next;
  for (size_t left = poller->polled_count; left; left--) {
    struct connection *connection = OWNER(each, struct connection, polling);
    each = each->next;
    if (read_requests(executor, connection)) poller_note_use(poller, connection);
  }
}

/* The loop. */

bool executor_step(struct executor *executor) {
  if (executor->halted) return false;
  executor->now_ns = spin_now();
  executor->news = executor->has_started_job = false;
  scheduler_collect(executor);
  LIST_FOR_EACH(each, &executor->backlogged)
    backlog_retry(executor, OWNER(each, struct connection, backlogged));
  poller_gather(executor);
  read_rings(executor);
  scheduler_dispatch(executor);
  poller_trim(&executor->poller);
  if (executor->news) executor->last_news_ns = executor->now_ns;
  return executor->news;
}

bool executor_active_before(const struct executor *executor, int64_t time_ns) {
  LIST_FOR_EACH(each, &executor->busy_slots)
    if (OWNER(each, struct slot, link)->active_ns <= time_ns) return true;
  return false;
}

size_t executor_count_commands(const struct executor *executor, uint64_t except) {
  size_t count = 0;
  TABLE_FOR_EACH(struct connection, connection, &executor->connections)
    if (!connection->closed && connection->id != except) count += connection->command_count;
  return count;
}

bool executor_watch(struct executor *executor, struct stream *stream, uint32_t fence) {
  uint32_t index = 0;
  while (index < executor->watch_count && executor->watches[index].stream != stream) index++;
  if (index == MOST_WATCHES) return false;
  executor->watches[index] = (struct watch){stream, fence};
  executor->watch_count = MAX(executor->watch_count, index + 1);
  return true;
}

static bool python_is_due(struct executor *executor) {
  int64_t doorbell = __atomic_load_n(&executor->status->words[STATUS_DOORBELL], __ATOMIC_ACQUIRE);
  for (uint32_t index = executor->watch_count; index--;) {
    struct watch *watch = &executor->watches[index];
    if (!fence_passed(watch->stream->table->query(watch->stream), watch->fence)) continue;
    *watch = executor->watches[--executor->watch_count];
    executor->attention = true;
  }
  if (doorbell != executor->doorbell_seen) {
    executor->doorbell_seen = doorbell;
    executor->attention = true;
  }
  if (executor->attention) executor->last_news_ns = executor->now_ns;
  return executor->attention || executor->halted || executor->now_ns >= executor->return_ns ||
         (executor->now_ns - executor->returned_ns >= PATROL_NS &&
          executor_active_before(executor, executor->now_ns - PATROL_NS));
}

static bool step_or_return(void *subject) {
  struct executor *executor = subject;
  if (executor_step(executor))
    executor->return_ns = MIN(executor->return_ns, executor->now_ns + executor->after_news_ns);
  executor->must_return = python_is_due(executor);
  return executor->news || executor->must_return;
}

static void nap(struct executor *executor, bool device_is_busy) {
  int64_t now_ns = spin_now(), limit_ns = executor->return_ns - now_ns;
  if (device_is_busy || executor->express.count || executor->kernels.count) {
    int64_t fraction_ns = (now_ns - executor->last_news_ns) / NAPS_PER_WAIT;
    limit_ns = MIN(limit_ns, MIN(MAX(fraction_ns, SHORTEST_NAP_NS), PATROL_NS));
  } else if (!list_empty(&executor->backlogged)) {
    limit_ns = MIN(limit_ns, NAP_WITH_BACKLOG_NS);
  }
  if (limit_ns > 0) poller_sleep(executor, limit_ns);
}

void executor_run(struct executor *executor, int64_t until_ns, int64_t after_news_ns) {
  executor->return_ns = until_ns;
  executor->after_news_ns = after_news_ns;
  for (executor->must_return = false; !executor->must_return;) {
    if (step_or_return(executor)) continue;
    bool device_is_busy = !list_empty(&executor->busy_slots) || executor->watch_count;
    int64_t patience_ns = device_is_busy ? executor->spin_ns : SPIN_BETWEEN_JOBS_NS;
    int64_t budget_ns = executor->last_news_ns + patience_ns - executor->now_ns;
    if (budget_ns <= 0 ||
        spin_until(&executor->spin_history, step_or_return, executor, budget_ns) != SPIN_READY)
      nap(executor, device_is_busy);
  }
  executor->attention = false;
  executor->returned_ns = executor->now_ns;
}
