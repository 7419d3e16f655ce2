#include "wait.h"

#include "replies.h"
#include "spin.h"

enum {
  /* A client that never sleeps must still hear of `reroute`, without a system call for each job. */
  READS_PER_SOCKET_CHECK = 256,
  FOLLOWER_SPIN_NS = 200000,
  /* The supervisor's answers take long, and it may need this core to give them. */
  SOCKET_SPIN_NS = 100000,
};

static _Thread_local struct spin_history history;

/* What a thread looks at while it spins, and so does not hold the lock. */
struct watch {
  offload_client *client;
  uint64_t changes;
  bool socket_ready;
  size_t queue_count;
  struct watched_queue {
    const struct ring *ring;
    unsigned number;
    offload_position wanted;
  } *queues;
};

int64_t deadline_after(int64_t timeout_ns) {
  return timeout_ns < 0 || timeout_ns > INT64_MAX / 2 ? OFFLOAD_FOREVER : spin_now() + timeout_ns;
}

static bool has_changed(void *subject) {
  struct watch *watch = subject;
  return __atomic_load_n(&watch->client->changes, __ATOMIC_RELAXED) != watch->changes;
}

static bool has_news(void *subject) {
  struct watch *watch = subject;
  offload_client *client = watch->client;
  for (const struct watched_queue *each = watch->queues; each < watch->queues + watch->queue_count;
       each++)
    if (ring_finished(each->ring, each->number) >= each->wanted) return true;
  if (__atomic_load_n(&client->pending.socket_requests, __ATOMIC_RELAXED))
    watch->socket_ready = transport_socket_is_ready(&client->transport);
  return watch->socket_ready || transport_ring_is_ready(&client->transport) || has_changed(watch);
}

static int64_t time_left(int64_t deadline, int64_t most) {
  if (deadline == OFFLOAD_FOREVER) return most;
  int64_t left = deadline - spin_now();
  return left < 0 ? 0 : left < most ? left : most;
}

static struct timespec as_timespec(int64_t ns) {
  return (struct timespec){ns / 1000000000, ns % 1000000000};
}

static bool spin(struct watch *watch, bool (*ready)(void *), int64_t deadline, int64_t most) {
  offload_client *client = watch->client;
  int64_t budget = time_left(deadline, client->spin_ns < most ? client->spin_ns : most);
  if (budget <= 0) return false;
  pthread_mutex_unlock(&client->lock);
  bool found = spin_until(&history, ready, watch, budget) == SPIN_READY;
  pthread_mutex_lock(&client->lock);
  return found || has_changed(watch);
}

static bool spin_as_leader(struct watch *watch, int64_t deadline) {
  offload_client *client = watch->client;
  bool uses_a_ring = client->pending.jobs > client->pending.socket_jobs;
  for (struct channel *channel = client->transport.channels; channel; channel = channel->next)
    ring_prefetch_next(&channel->ring);
  EACH_QUEUE(queue, &client->commands) {
    if (!queue->channel) continue;
    uses_a_ring = true;
    if (queue->wanted > queue->finished)
      watch->queues[watch->queue_count++] =
          (struct watched_queue){&queue->channel->ring, queue->number, queue->wanted};
  }
  return spin(watch, has_news, deadline, uses_a_ring ? INT64_MAX : SOCKET_SPIN_NS);
}

static void sleep_as_leader(struct watch *watch, int64_t deadline) {
  offload_client *client = watch->client;
  struct timespec left = as_timespec(time_left(deadline, INT64_MAX));
  client->sleeping = true;
  watch->socket_ready = transport_sleep(&client->transport, &client->lock,
                                        deadline == OFFLOAD_FOREVER ? NULL : &left);
  client->sleeping = false;
}

static bool lead(offload_client *client, int64_t deadline, enum wait_mode mode) {
  struct watched_queue queues[RING_QUEUES];
  struct watch watch = {.client = client, .changes = client->changes, .queues = queues};
  client->reading = true;
  bool spins = mode & WAIT_SPIN && !client->transport.socket.outbox;
  bool found = spins && spin_as_leader(&watch, deadline);
  if (!found && mode & WAIT_SLEEP) sleep_as_leader(&watch, deadline);

  read_rings(client);
  if (watch.socket_ready || ++client->reads_since_socket == READS_PER_SOCKET_CHECK) {
    client->reads_since_socket = 0;
    read_socket(client);
  }
  connection_flush(client);
  client->reading = false;
  announce_change(client);
  return found || mode & WAIT_SLEEP;
}

static bool follow(offload_client *client, int64_t deadline, enum wait_mode mode) {
  struct watch watch = {.client = client, .changes = client->changes};
  if (mode & WAIT_SPIN && spin(&watch, has_changed, deadline, FOLLOWER_SPIN_NS)) return true;
  if (!(mode & WAIT_SLEEP)) return false;
  struct timespec until = as_timespec(deadline);
  client->followers++;
  if (deadline == OFFLOAD_FOREVER) pthread_cond_wait(&client->changed, &client->lock);
  else if (time_left(deadline, 1)) pthread_cond_timedwait(&client->changed, &client->lock, &until);
  client->followers--;
  return true;
}

bool await_news(offload_client *client, int64_t deadline, enum wait_mode mode) {
  if (client->reading || client->broken) return follow(client, deadline, mode);
  return lead(client, deadline, mode);
}

void await_frames_sent(offload_client *client) {
  const struct frame_socket *socket = &client->transport.socket;
  uint64_t last = socket->frames_queued;
  connection_flush(client);
  while (socket->frames_sent < last && !client->broken)
    await_news(client, OFFLOAD_FOREVER, WAIT_SPIN_THEN_SLEEP);
}
