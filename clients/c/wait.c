/* Waiting. One of the waiting threads leads: it spins on the rings, then sleeps in poll(), and
 * reads for everyone. The others follow a counter of changes. */
#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "internal.h"
#include "spin.h"

enum {
  /* A client that never sleeps must still hear of `reroute`, without a system call for each job. */
  READS_PER_SOCKET_CHECK = 256,
  FOLLOWER_SPIN_NS = 200000,
  /* The supervisor's answers take long, and it may need this core to give them. */
  SOCKET_SPIN_NS = 100000,
};

static _Thread_local struct spin_history history;

struct watch {
  offload_client *client;
  uint64_t changes;
  bool socket_ready;
};

void announce_change(offload_client *client) {
  __atomic_store_n(&client->changes, client->changes + 1, __ATOMIC_RELAXED);
  if (client->followers) pthread_cond_broadcast(&client->changed);
  if (client->polling) eventfd_write(client->wakeup, 1);
}

static bool has_changed(void *subject) {
  struct watch *watch = subject;
  return __atomic_load_n(&watch->client->changes, __ATOMIC_RELAXED) != watch->changes;
}

static bool a_ring_is_ready(offload_client *client) {
  for (struct carrier *carrier = client->carriers; carrier; carrier = carrier->next)
    if (ring_ready(&carrier->ring)) return true;
  return false;
}

static bool has_news(void *subject) {
  struct watch *watch = subject;
  if (__atomic_load_n(&watch->client->socket_requests, __ATOMIC_RELAXED)) {
    struct pollfd socket = {watch->client->socket, POLLIN, 0};
    watch->socket_ready = poll(&socket, 1, 0) > 0;
  }
  return watch->socket_ready || a_ring_is_ready(watch->client) || has_changed(watch);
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
  pthread_mutex_unlock(&client->lock);
  bool found = budget > 0 && spin_until(&history, ready, watch, budget) == SPIN_READY;
  pthread_mutex_lock(&client->lock);
  return found || has_changed(watch);
}

static void sleep_in_poll(struct watch *watch, int64_t deadline) {
  offload_client *client = watch->client;
  struct timespec left = as_timespec(time_left(deadline, INT64_MAX));
  bool sleeps = left.tv_sec || left.tv_nsec;
  size_t count = 2;
  for (struct carrier *carrier = client->carriers; carrier; carrier = carrier->next) count++;
  struct pollfd watched[count], *bell = watched + 2;
  watched[0] = (struct pollfd){client->socket, POLLIN | (client->outbox ? POLLOUT : 0), 0};
  watched[1] = (struct pollfd){client->wakeup, POLLIN, 0};
  for (struct carrier *carrier = client->carriers; carrier; carrier = carrier->next) {
    *bell++ = (struct pollfd){carrier->hung_up ? -1 : carrier->ring.bell, POLLIN, 0};
    if (sleeps) ring_arm(&carrier->ring, true);
  }
  if (!a_ring_is_ready(client)) {
    client->polling = true;
    pthread_mutex_unlock(&client->lock);
    ppoll(watched, count, deadline == OFFLOAD_FOREVER ? NULL : &left, NULL);
    pthread_mutex_lock(&client->lock);
    client->polling = false;
  }

  eventfd_t wakeups;
  char chimes[64];
  watch->socket_ready = watched[0].revents & ~POLLOUT;
  if (watched[1].revents) eventfd_read(client->wakeup, &wakeups);
  bell = watched + 2;
  for (struct carrier *carrier = client->carriers; carrier; carrier = carrier->next, bell++) {
    if (sleeps) ring_arm(&carrier->ring, false);
    if (!bell->revents) continue;
    ssize_t size = recv(bell->fd, chimes, sizeof chimes, MSG_DONTWAIT);
    carrier->hung_up = !size || (size < 0 && errno != EAGAIN && errno != EINTR);
  }
}

static void lead(offload_client *client, int64_t deadline, int64_t most_spin) {
  struct watch watch = {client, client->changes, false};
  if (client->unanswered == client->socket_jobs && most_spin) most_spin = SOCKET_SPIN_NS;
  client->reading = true;
  if (client->outbox || !spin(&watch, has_news, deadline, most_spin))
    sleep_in_poll(&watch, deadline);

  for (struct carrier *carrier = client->carriers; carrier; carrier = carrier->next)
    read_ring(client, carrier);
  if (watch.socket_ready || ++client->reads_since_socket == READS_PER_SOCKET_CHECK) {
    client->reads_since_socket = 0;
    socket_receive(client);
  }
  socket_flush(client);
  client->reading = false;
  announce_change(client);
}

static void follow(offload_client *client, int64_t deadline, int64_t most_spin) {
  struct watch watch = {client, client->changes, false};
  if (spin(&watch, has_changed, deadline, most_spin)) return;
  struct timespec until = as_timespec(deadline);
  client->followers++;
  if (deadline == OFFLOAD_FOREVER) pthread_cond_wait(&client->changed, &client->lock);
  else if (time_left(deadline, 1)) pthread_cond_timedwait(&client->changed, &client->lock, &until);
  client->followers--;
}

static void handle_event(offload_client *client, struct request *job, struct packed event,
                         struct packer *reply) {
  struct bytes data = get_bytes(event, "data");
  bool is_text = bytes_are(get_bytes(event, "kind"), "text");
  pthread_mutex_unlock(&client->lock);
  if (job->on_event) {
    job->on_event(job->context, is_text, data.data, data.size);
  } else if (is_text) {
    fwrite(data.data, 1, data.size, stdout);
    fflush(stdout);
  }
  pthread_mutex_lock(&client->lock);

  job->credit += data.size + EVENT_OVERHEAD;
  if (job->credit < EVENT_WINDOW / 2) return;
  struct fields credit = pack_map(reply);
  put_text(credit, "op", "credit");
  put_uint(credit, "job", job->id);
  put_uint(credit, "size", job->credit);
  job->credit = 0;
}

/* The daemon would close the connection over text that isn't UTF-8, so such bytes become '?'. */
static void put_reason(struct fields answer, const char *reason) {
  unsigned char text[1 << 12];
  size_t size = strnlen(reason, sizeof text);
  memcpy(text, reason, size);
  for (size_t at = 0, length; at < size; at += length) {
    unsigned char lead = text[at];
    length = lead < 0x80 ? 1 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    /* These bounds on the second byte leave out surrogates, and forms too long or too large. */
    unsigned char least = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned char most = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    bool valid = lead < 0x80 || (lead >= 0xc2 && lead <= 0xf4 && at + length <= size);
    for (size_t i = 1; valid && i < length; i++, least = 0x80, most = 0xbf)
      valid = text[at + i] >= least && text[at + i] <= most;
    if (!valid) text[at] = '?', length = 1;
  }
  pack_text(put(answer, "error"), (const char *)text, size);
}

static void handle_call(offload_client *client, struct request *job, struct packed call,
                        struct packer *reply) {
  struct bytes data = get_bytes(call, "data");
  char name[256];
  GET_TEXT(call, "name", name);
  /* A copy, so that the handler gets memory that is aligned for any type. */
  void *aligned = malloc(data.size + 1);
  const char *error = aligned ? "the job has no on_call handler" : "the client is out of memory";
  if (aligned && job->on_call) {
    memcpy(aligned, data.data, data.size);
    pthread_mutex_unlock(&client->lock);
    error = job->on_call(job->context, name, aligned, data.size);
    pthread_mutex_lock(&client->lock);
  }
  struct fields answer = pack_map(reply);
  put_text(answer, "op", "return");
  put_uint(answer, "job", job->id);
  pack_uint(put(answer, "call"), get_uint(call, "call"));
  if (error) put_reason(answer, error);
  else if (data.size) pack_bin(put(answer, "data"), aligned, data.size);
  free(aligned);
}

static bool deliver_notices(offload_client *client) {
  struct request *job = client->to_deliver;
  if (!job) return false;
  client->to_deliver = job->next_to_deliver;
  job->delivering = true;
  for (struct notice *notice; (notice = job->notices); free(notice)) {
    job->notices = notice->next;
    if (!job->notices) job->notices_end = &job->notices;
    struct packed message = {notice->message, notice->message + notice->size};
    struct packer reply;
    pack_init(&reply);
    if (bytes_are(get_bytes(message, "op"), "call")) handle_call(client, job, message, &reply);
    else handle_event(client, job, message, &reply);
    if (reply.size) send_about_job(client, job->id, &reply);
    pack_free(&reply);
  }
  job->delivering = false;
  announce_change(client);
  return true;
}

void await_news(offload_client *client, int64_t deadline) {
  if (client->reading || client->broken) follow(client, deadline, FOLLOWER_SPIN_NS);
  else lead(client, deadline, INT64_MAX);
}

void make_progress_asleep(offload_client *client, int64_t deadline) {
  if (deliver_notices(client)) return;
  if (client->reading || client->broken) follow(client, deadline, 0);
  else lead(client, deadline, 0);
}

void make_progress(offload_client *client, int64_t deadline) {
  if (!deliver_notices(client)) await_news(client, deadline);
}

void await_frames_sent(offload_client *client) {
  for (uint64_t last = client->frames_queued; client->frames_sent < last && !client->broken;)
    await_news(client, OFFLOAD_FOREVER);
}
