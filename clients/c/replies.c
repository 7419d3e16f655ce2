#include "replies.h"

#include <errno.h>

#include "allocation.h"
#include "errors.h"

static void break_for_memory(offload_client *client) {
  break_connection(client, OFFLOAD_OUT_OF_MEMORY, NO_HOST_MEMORY);
}

static void take_refusal(offload_client *client, struct reader failure) {
  struct bytes text = get_bytes(failure, "message");
  break_connection(client, status_of(failure), "%.*s", (int)text.size, text.data);
}

static bool has_feature(struct reader welcome, const char *name) {
  struct reader item = unpack_field(welcome, "features");
  for (size_t left = unpack_array(&item); left; left--) {
    if (bytes_are(unpack_bytes(item), name)) return true;
    if (!unpack_skip(&item)) break;
  }
  return false;
}

static void take_welcome(offload_client *client, struct reader welcome) {
  client->features = (struct features){.size = has_feature(welcome, "size"),
                                       .cooperative = has_feature(welcome, "cooperative"),
                                       .pointers = has_feature(welcome, "pointers"),
                                       .lost_handles = has_feature(welcome, "lost_handles")};
  uint64_t queues = get_uint(welcome, "queues");
  client->most_queues = queues < RING_QUEUES ? queues : RING_QUEUES - 1;
  client->window = get_uint(welcome, "window");
  if (!client->window)
    break_connection(client, OFFLOAD_PROTOCOL, "the socket's peer did not answer as offloadd does");
  else if (has_feature(welcome, "prove")) prove_allocation(client);
}

/* On the socket every command has a record and a reply, and replies may come in any order. */
static offload_position answered_in_order(const offload_queue *queue) {
  offload_position position = queue->finished;
  for (struct request *record = queue->records.first; record && !record->in_flight;
       record = record->later)
    position = record->id;
  return position;
}

static void take_command_reply(offload_client *client, offload_queue *queue, uint64_t id,
                               struct reader reply, bool failed) {
  if (id <= queue->finished || id > queue->sent) return;
  struct request *record = request_find(&client->pending, id);
  if (record && record->in_flight) request_answer(&client->pending, record, reply, failed);
  if (failed && id == queue->marker) {
    queue->marker = 0;
  } else if (failed) {
    if (!queue_add_failure(queue, id, id, status_of(reply), get_bytes(reply, "message")))
      break_for_memory(client);
  }
  /* A refusal can overtake the commands before it, so only `done` says how far a ring has got. */
  if (!queue->channel)
    queue_advance(&client->commands, &client->pending, queue, answered_in_order(queue));
  else if (!failed) queue_advance(&client->commands, &client->pending, queue, id);
}

static void take_reply(offload_client *client, uint64_t id, struct bytes op, struct reader reply) {
  bool failed = bytes_are(op, "failed");
  /* A newer daemon may say more about a job or a command than this client knows. */
  bool is_final = failed || bytes_are(op, "done");
  offload_queue *queue = queue_of(&client->commands, id);
  if (queue) {
    client->pool.generation += failed;
    if (is_final) take_command_reply(client, queue, id, reply, failed);
  } else if (id == HELLO_ID && !client->window) {
    if (failed) take_refusal(client, reply);
    else take_welcome(client, reply);
  } else {
    struct request *request = request_find(&client->pending, id);
    if (!request || !request->in_flight || (request->kind == REQUEST_JOB && !is_final)) return;
    client->pool.generation += failed && request->kind == REQUEST_JOB;
    request->epoch = client->epoch;
    request_answer(&client->pending, request, reply, failed);
  }
}

static void take_notice(offload_client *client, struct reader message) {
  uint64_t id = get_uint(message, "job");
  struct request *request = request_find(&client->pending, id);
  offload_queue *queue = queue_of(&client->commands, id);
  if (!request && queue && id > queue->finished && id <= queue->sent) {
    if (!(request = request_new(REQUEST_COMMAND, sizeof *request))) {
      break_for_memory(client);
      return;
    }
    queue_add_record(&client->commands, &client->pending, queue, request, id);
  }
  if (!request || !request->in_flight || request->kind == REQUEST_CONTROL) return;
  if (!request_add_notice(&client->pending, request, message)) break_for_memory(client);
}

static void take_reroute(offload_client *client) {
  client->epoch++;
  client->pool.generation++;
}

/* For the messages that may come on either transport. False for any other. */
static bool take_message(offload_client *client, struct reader message) {
  struct bytes op = get_bytes(message, "op");
  uint64_t id = get_uint(message, "id");
  if (!op.size) break_connection(client, OFFLOAD_PROTOCOL, "offloadd sent a message with no `op`");
  else if (id) take_reply(client, id, op, message);
  else if (bytes_are(op, "failed")) take_refusal(client, message);
  else if (bytes_are(op, "event") || bytes_are(op, "call")) take_notice(client, message);
  else if (bytes_are(op, "reroute")) take_reroute(client);
  else return false;
  return true;
}

static void read_ring(offload_client *client, struct channel *channel) {
  ring_prefetch(&channel->ring, ring_head(&channel->ring), RING_USUAL_MESSAGE);
  while (!client->broken) {
    int32_t length = ring_next(&channel->ring);
    if (length == RING_EMPTY) return;
    if (length == RING_CORRUPT) {
      break_connection(client, OFFLOAD_PROTOCOL, "the ring to offloadd has been overwritten");
      return;
    }
    ring_take(&channel->ring, client->record, (uint32_t)length);
    take_message(client, (struct reader){client->record, client->record + length});
  }
}

void read_queue(offload_client *client, offload_queue *queue) {
  if (!queue->channel) return;
  offload_position finished = ring_finished(&queue->channel->ring, queue->number);
  if (finished <= queue->finished) return;
  /* After the word, so that no failure among the commands that the word covers is still unread. */
  read_ring(client, queue->channel);
  queue_advance(&client->commands, &client->pending, queue, finished);
  announce_change(client);
}

void read_rings(offload_client *client) {
  for (struct channel *channel = client->transport.channels; channel; channel = channel->next)
    read_ring(client, channel);
  EACH_QUEUE(queue, &client->commands) read_queue(client, queue);
}

static void take_ring_opened(offload_client *client, struct reader message) {
  struct descriptors descriptors;
  if (!socket_take_descriptors(&client->transport.socket, &descriptors))
    break_connection(client, OFFLOAD_PROTOCOL, "offloadd opened a ring without its descriptors");
  else if (!transport_add_ring(&client->transport, get_uint(message, "ring"), &descriptors))
    break_for_memory(client);
}

void encode_cancel(struct packer *message, offload_job job) {
  struct fields cancel = pack_map(message);
  put_text(cancel, "op", "cancel");
  put_uint(cancel, "job", job);
}

/* The daemon knows which of the jobs had started. The dead worker may never have read a `cancel`,
 * so that is sent again too, in the same write. */
static void resend_jobs(offload_client *client, struct channel *channel) {
  for (struct request *job = client->pending.unanswered.first; job && !client->broken;
       job = job->later) {
    if (job->channel != channel) continue;
    request_move_to_socket(&client->pending, job);
    job->orphaned = job->pinned;
    connection_queue(client, &job->message, -1, job->id);
    if (!job->cancelled) continue;
    struct packer cancel;
    pack_init(&cancel);
    encode_cancel(&cancel, job->id);
    connection_queue(client, &cancel, -1, 0);
  }
}

static void fail_commands(offload_client *client, struct channel *channel, struct reader closed) {
  offload_status status = get_bytes(closed, "code").size ? status_of(closed) : OFFLOAD_WORKER_LOST;
  struct bytes message = get_bytes(closed, "message");
  if (!message.size) message = bytes_of("the worker ended before the command did");
  EACH_QUEUE(queue, &client->commands) {
    if (queue->channel != channel) continue;
    if (!queue_fail_unfinished(&client->commands, &client->pending, queue, status, message))
      break_for_memory(client);
  }
}

static void take_ring_closed(offload_client *client, struct reader message) {
  uint64_t id = get_uint(message, "ring");
  struct channel *channel = transport_channel(&client->transport, id);
  client->pool.generation++;
  if (channel) {
    read_rings(client);
    fail_commands(client, channel, message);
    resend_jobs(client, channel);
  }
  for (offload_route *route = client->routes; route && id; route = route->next) {
    if (route->ring != id) continue;
    route->channel = NULL;
    route->epoch = 0;
    route->lost = route->pinned;
  }
  transport_remove_ring(&client->transport, id);
}

static void take_socket_message(offload_client *client, struct reader message) {
  if (take_message(client, message)) return;
  struct bytes op = get_bytes(message, "op");
  if (bytes_are(op, "ring_opened")) take_ring_opened(client, message);
  else if (bytes_are(op, "ring_closed")) take_ring_closed(client, message);
  else if (bytes_are(op, "closing")) client->closing = true;
}

void read_socket(offload_client *client) {
  struct frame_socket *socket = &client->transport.socket;
  int error = socket_receive(socket);
  if (error == ENOMEM) {
    break_for_memory(client);
  } else if (error) {
    read_rings(client);
    break_connection(client, OFFLOAD_DAEMON_UNAVAILABLE,
                     "offloadd closed the connection: it has stopped, or its log says why");
  }
  while (!client->broken) {
    struct reader message;
    enum frame_outcome outcome = socket_next_frame(socket, &message);
    if (outcome == FRAME_INCOMPLETE) return;
    if (outcome == FRAME_READY) take_socket_message(client, message);
    else break_connection(client, OFFLOAD_PROTOCOL, "the socket's peer does not speak as offloadd");
  }
}
