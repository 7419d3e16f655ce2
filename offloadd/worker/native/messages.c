#include "messages.h"

#include "protocol_limits.h"

/* Names are limited in characters, which take up to four bytes each. */
enum { MOST_NAME = 4 * MAX_NAME, MOST_REASON = 4 << 14, MOST_CALL_DATA = 1 << 16 };

#define NATURAL(structure, member, ...) \
  FIELD(structure, member, .type = FIELD_NATURAL, .most = MOST_NATURAL, __VA_ARGS__)
#define COUNT(structure, member) NATURAL(structure, member, .required = true)
#define ID(structure, member) NATURAL(structure, member, .required = true, .least = 1)
#define BOUNDED(structure, member, kind, limit, ...) \
  FIELD(structure, member, .type = FIELD_##kind, .most = limit, __VA_ARGS__)
#define OPTIONAL(structure, member) BOUNDED(structure, member, OPTIONAL, MOST_NATURAL)
#define IDS(structure, member, limit) BOUNDED(structure, member, NATURALS, limit, .least = 1)
#define NESTED(structure, member, reader, ...) \
  FIELD(structure, member, .type = FIELD_NESTED, .read = reader, __VA_ARGS__)

/* Takes the cause over. `where` names the part that was being read. */
static struct error *bad_launch(const char *where, struct error *cause) {
  struct error *error = INVALID("bad launch: %s%s", where, cause->message);
  free(cause);
  return error;
}

/* Reads the map that `reader` is at. */
#define READ_MAP(reader, fields, out) \
  ({ \
    struct pairs map; \
    open_map(*(reader), &map) ? READ_FIELDS(map, fields, out, reader) : INVALID("expected a map"); \
  })

/* Arguments. */

#define ELEMENT FIELD_AS("element", argument, type, .type = FIELD_TEXT, .most = MOST_NAME)

static const struct field value_fields[] = {
    BOUNDED(argument, size, NATURAL, 1 << 15, .required = true, .least = 1),
    BOUNDED(argument, type, TEXT, MOST_NAME),
    BOUNDED(argument, pointers, ARRAY, UINT32_MAX),
};
static const struct field map_fields[] = {
    COUNT(argument, size),      OPTIONAL(argument, source), OPTIONAL(argument, target),
    NATURAL(argument, segment), NATURAL(argument, stride),  ELEMENT,
};
static const struct field buffer_fields[] = {
    ID(argument, buffer), ELEMENT, BOUNDED(argument, readonly, BOOL, 1), NATURAL(argument, offset)};
static const struct field alias_fields[] = {COUNT(argument, argument)};

INLINE struct error *read_argument(struct reader *reader, struct argument *out) {
  struct pairs map;
  struct bytes kind = {0};
  if (open_map(*reader, &map)) take_tag(&map, "kind", &kind);
  if (bytes_are(kind, "value")) {
    *out = (struct argument){.kind = ARGUMENT_VALUE, .pointers = {.count = 0}};
    return READ_FIELDS(map, value_fields, out, reader);
  }
  if (bytes_are(kind, "buffer")) {
    *out = (struct argument){.kind = ARGUMENT_BUFFER};
    return READ_FIELDS(map, buffer_fields, out, reader);
  }
  if (bytes_are(kind, "map")) {
    *out = (struct argument){.kind = ARGUMENT_MAP, .source = ABSENT, .target = ABSENT};
    return READ_FIELDS(map, map_fields, out, reader);
  }
  if (bytes_are(kind, "alias")) {
    *out = (struct argument){.kind = ARGUMENT_ALIAS};
    return READ_FIELDS(map, alias_fields, out, reader);
  }
  return INVALID("an argument's `kind` must be value, map, buffer or alias");
}

static struct error *read_arguments(struct reader *from, void *member) {
  argument_vector *args = *(argument_vector **)member;
  struct reader reader = *from;
  struct token array;
  if (!read_token(&reader, &array) || array.type != TOKEN_ARRAY || array.count > MAX_ARGUMENTS)
    return INVALID("`args` must be an array of at most %d items", MAX_ARGUMENTS);
  args->count = 0;
  while (array.count--) TRY(read_argument(&reader, VECTOR_EXTEND(*args, 1)));
  *from = reader;
  return NULL;
}

/* Launches and their parts. */

#define OF_LAUNCHES_AND_STEPS \
  NATURAL(description, image), BOUNDED(description, kernel, TEXT, MOST_NAME), \
      NESTED(description, args, read_arguments), BOUNDED(description, teams, NATURALS, 3), \
      BOUNDED(description, threads, NATURALS, 3), NATURAL(description, shared_bytes), \
      IDS(description, uses, UINT32_MAX), BOUNDED(description, fills, ARRAY, UINT32_MAX), \
      BOUNDED(description, copies, ARRAY, UINT32_MAX), BOUNDED(description, size, NATURALS, 3), \
      BOUNDED(description, cooperative, BOOL, 1)

static const struct field step_fields[] = {OF_LAUNCHES_AND_STEPS};
static const struct field launch_fields[] = {
    OF_LAUNCHES_AND_STEPS,
    BOUNDED(description, device, TEXT, MOST_NAME),
    BOUNDED(description, writes, ARRAY, UINT32_MAX),
    BOUNDED(description, reads, ARRAY, UINT32_MAX),
    NATURAL(description, event_window),
    BOUNDED(description, runs, NATURAL, MAX_RUNS),
    BOUNDED(description, steps, ARRAY, MAX_STEPS),
    BOUNDED(description, initializes, BOOL, 1),
};

/* A bad launch fails its job, in order, and not the request. */
static struct error *read_launch(struct reader *reader, void *member) {
  struct launch_field *launch = member;
  struct reader start = *reader;
  if (launch->encoded.data) return INVALID("`launch` is given twice");
  struct error *cause = READ_MAP(reader, launch_fields, &launch->description);
  if (cause) {
    launch->error = bad_launch("", cause);
    *reader = start;
    if (!skip_values(reader, 1)) return INVALID("`launch` is not valid msgpack");
  }
  launch->encoded = (struct bytes){start.at, (size_t)(reader->at - start.at)};
  return NULL;
}

struct error *read_step(struct items *steps, argument_vector *args, struct description *out) {
  steps->count--;
  args->count = 0;
  *out = (struct description){.args = args};
  struct error *cause = READ_MAP(&steps->reader, step_fields, out);
  return cause ? bad_launch("in a step, ", cause) : NULL;
}

struct error *read_pointer(struct items *pointers, struct pointer *out) {
  static const struct field fields[] = {COUNT(pointer, at), ID(pointer, buffer),
                                        NATURAL(pointer, offset),
                                        BOUNDED(pointer, readonly, BOOL, 1)};
  pointers->count--;
  *out = (struct pointer){0};
  struct error *cause = READ_MAP(&pointers->reader, fields, out);
  return cause ? bad_launch("in a pointer, ", cause) : NULL;
}

struct error *read_transfer(struct items *transfers, struct transfer *out) {
  static const struct field fields[] = {
      COUNT(transfer, size),     NATURAL(transfer, buffer),  OPTIONAL(transfer, argument),
      NATURAL(transfer, offset), NATURAL(transfer, segment), NATURAL(transfer, at),
  };
  transfers->count--;
  *out = (struct transfer){.argument = ABSENT};
  struct error *cause = READ_MAP(&transfers->reader, fields, out);
  return cause ? bad_launch("in a transfer, ", cause) : NULL;
}

struct error *read_copy(struct items *copies, struct buffer_copy *out) {
  static const struct field fields[] = {
      COUNT(buffer_copy, size),            ID(buffer_copy, source),
      ID(buffer_copy, target),             NATURAL(buffer_copy, source_offset),
      NATURAL(buffer_copy, target_offset),
  };
  copies->count--;
  *out = (struct buffer_copy){0};
  struct error *cause = READ_MAP(&copies->reader, fields, out);
  return cause ? bad_launch("in a copy, ", cause) : NULL;
}

struct error *read_fill(struct items *fills, struct buffer_fill *out) {
  static const struct field fields[] = {COUNT(buffer_fill, size), ID(buffer_fill, buffer),
                                        NATURAL(buffer_fill, offset),
                                        BOUNDED(buffer_fill, pattern, BINARY, 16)};
  fills->count--;
  *out = (struct buffer_fill){0};
  struct error *cause = READ_MAP(&fills->reader, fields, out);
  return cause ? bad_launch("in a fill, ", cause) : NULL;
}

/* Requests. */

#define OF_JOBS_AND_COMMANDS \
  ID(submit, id), NESTED(submit, launch, read_launch, .required = true), \
      BOUNDED(submit, values, BINARY, UINT32_MAX), NATURAL(submit, segment), \
      NATURAL(submit, offset), IDS(submit, follows, MAX_FOLLOWS), \
      BOUNDED(submit, wait, ARRAY, MAX_QUEUE), BOUNDED(submit, priority, INTEGER, 100), \
      BOUNDED(submit, timeout, REAL, 1000000000)

static const struct field submit_fields[] = {
    OF_JOBS_AND_COMMANDS,    NATURAL(submit, stream),  IDS(submit, after, UINT32_MAX),
    NATURAL(submit, parent), OPTIONAL(submit, filled),
};
static const struct field enqueue_fields[] = {
    BOUNDED(submit, queue, NATURAL, MAX_QUEUE, .required = true, .least = 1),
    OF_JOBS_AND_COMMANDS,
    BOUNDED(submit, reply, BOOL, 1),
    BOUNDED(submit, held, BOOL, 1),
};
static const struct field job_fields[] = {ID(steering, job)};
static const struct field return_fields[] = {ID(steering, job), COUNT(steering, call),
                                             BOUNDED(steering, data, BINARY, MOST_CALL_DATA),
                                             BOUNDED(steering, error, REASON, MOST_REASON)};
static const struct field size_fields[] = {ID(steering, job), COUNT(steering, size)};

bool next_wait(struct items *waits, uint64_t *queue, uint64_t *id) {
  struct token pair, first, second;
  waits->count--;
  if (!read_token(&waits->reader, &pair) || pair.type != TOKEN_ARRAY || pair.count != 2 ||
      !read_token(&waits->reader, &first) || !is_natural(&first, 1, MAX_QUEUE) ||
      !read_token(&waits->reader, &second) || !is_natural(&second, 1, MOST_NATURAL))
    return false;
  *queue = first.natural;
  *id = second.natural;
  return true;
}

static struct error *read_submit(struct pairs map, enum op op, struct submit *out,
                                 struct reader *end) {
  out->filled = ABSENT;
  TRY(op == OP_SUBMIT ? READ_FIELDS(map, submit_fields, out, end)
                      : READ_FIELDS(map, enqueue_fields, out, end));
  uint64_t queue, id;
  for (struct items waits = out->wait; waits.count;)
    if (!next_wait(&waits, &queue, &id))
      return INVALID("`wait` must hold pairs of a queue, from 1 to %d, and an id", MAX_QUEUE);
  return NULL;
}

static struct error *read_steering(struct pairs map, enum op op, struct steering *out,
                                   struct reader *end) {
  *out = (struct steering){0};
  if (op == OP_CANCEL || op == OP_PROCEED) return READ_FIELDS(map, job_fields, out, end);
  if (op == OP_RETURN) return READ_FIELDS(map, return_fields, out, end);
  return READ_FIELDS(map, size_fields, out, end);
}

static bool find_op(struct bytes name, enum op *op) {
  if (bytes_are(name, "enqueue")) *op = OP_ENQUEUE;
  else if (bytes_are(name, "submit")) *op = OP_SUBMIT;
  else if (bytes_are(name, "return")) *op = OP_RETURN;
  else if (bytes_are(name, "credit")) *op = OP_CREDIT;
  else if (bytes_are(name, "filled")) *op = OP_FILLED;
  else if (bytes_are(name, "cancel")) *op = OP_CANCEL;
  else if (bytes_are(name, "proceed")) *op = OP_PROCEED;
  else return false;
  return true;
}

struct error *read_request(struct bytes message, enum op *op, struct submit *submit,
                           struct steering *steering) {
  struct pairs map;
  struct bytes name;
  struct reader end = {0};
  if (!open_map(reader_of(message), &map) || !take_tag(&map, "op", &name))
    return error_new("protocol", "not a msgpack map with an 'op'");
  struct error *cause;
  if (!find_op(name, op)) cause = INVALID("a ring does not carry it");
  else if (*op == OP_SUBMIT || *op == OP_ENQUEUE) cause = read_submit(map, *op, submit, &end);
  else cause = read_steering(map, *op, steering, &end);
  if (!cause && end.at != end.end) cause = INVALID("there are bytes after its end");
  if (!cause) return NULL;
  struct error *error =
      error_new("protocol", "bad '%.*s' request: %s", SHOW(name, 40), cause->message);
  free(cause);
  return error;
}

uint64_t id_of_bad_request(struct bytes message) {
  static const struct field fields[] = {
      BOUNDED(submit, id, NATURAL, UINT64_MAX, .required = true, .least = 1)};
  struct pairs map;
  struct bytes name;
  struct reader end = {0};
  struct submit submit = {0};
  if (!open_map(reader_of(message), &map) || !take_tag(&map, "op", &name)) return 0;
  struct error *error = READ_FIELDS(map, fields, &submit, &end);
  uint64_t id = !error && end.at == end.end ? submit.id : 0;
  free(error);
  return id;
}
