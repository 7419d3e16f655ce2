/* The requests of SPEC.md that reach a worker, and their parts. What is read points into the
 * message, and its members have the names of the message's fields. */
#ifndef WORKER_MESSAGES_H
#define WORKER_MESSAGES_H

#include "fields.h"
#include "memory.h"

enum argument_kind { ARGUMENT_VALUE, ARGUMENT_MAP, ARGUMENT_BUFFER, ARGUMENT_ALIAS };

struct argument {
  enum argument_kind kind;
  bool readonly;
  uint64_t size;
  union {
    struct {
      uint64_t source, target, segment, stride;
    };
    struct {
      uint64_t buffer, offset;
    };
    uint64_t argument;
    struct items pointers;
  };
  struct bytes type; /* of a value, or of an array's elements */
};

typedef VECTOR(struct argument) argument_vector;

/* A `launch`, or one of its steps. */
struct description {
  argument_vector *args; /* set by the caller, who owns it */
  uint64_t image, shared_bytes, event_window, runs;
  struct bytes kernel, device;
  struct items teams, threads, size, fills, writes, copies, reads, uses, steps;
  bool cooperative, initializes;
};

struct launch_field {
  struct bytes encoded;
  struct error *error; /* if it is msgpack, but no launch; the request's owner frees it */
  struct description description;
};

enum op { OP_SUBMIT, OP_ENQUEUE, OP_CANCEL, OP_RETURN, OP_CREDIT, OP_FILLED, OP_PROCEED };

/* A `submit` or an `enqueue`. */
struct submit {
  uint64_t id, queue, stream, parent, segment, offset, filled;
  int64_t priority;
  double timeout;
  bool reply, held;
  struct bytes values;
  struct items after, follows, wait;
  struct launch_field launch;
};

/* Any other request, which is about a job. */
struct steering {
  uint64_t job, call, size;
  struct bytes data, error;
};

/* Fills in one of the two, as `op` says. `submit` comes zeroed, but for where its `args` go. */
struct error *read_request(struct bytes message, enum op *op, struct submit *submit,
                           struct steering *steering);
/* The id under which a request that could not be read can be refused, or 0 if there is none. */
uint64_t id_of_bad_request(struct bytes message);
/* The next of a request's `wait`. */
bool next_wait(struct items *waits, uint64_t *queue, uint64_t *id);

struct transfer {
  uint64_t size, buffer, argument, offset, segment, at;
};

struct buffer_copy {
  uint64_t size, source, target, source_offset, target_offset;
};

struct buffer_fill {
  uint64_t size, buffer, offset;
  struct bytes pattern;
};

/* A place in a value that gets an address in a buffer. */
struct pointer {
  uint64_t at, buffer, offset;
  bool readonly;
};

/* Each of these takes the next item. */
struct error *read_pointer(struct items *pointers, struct pointer *out);
struct error *read_step(struct items *steps, argument_vector *args, struct description *out);
struct error *read_transfer(struct items *transfers, struct transfer *out);
struct error *read_copy(struct items *copies, struct buffer_copy *out);
struct error *read_fill(struct items *fills, struct buffer_fill *out);

#endif
