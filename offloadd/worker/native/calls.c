/* Relays the repeats of a kernel's last call, and their answers. _watch.pyi documents it.
 *
 * A call stays in the channel until it is answered, so Python can take over at any point. */
#include "watch.h"

#include <stddef.h>

enum { UNIT = 64, RING_UNITS = 4096, MAILBOXES = 32, MAX_PAYLOAD = 64 << 10, CALL = 3 };
enum { LARGEST_MESSAGE = 8 << 10 };

struct flag {
  uint32_t value, aborted, padding[30];
};

struct block { /* protocol/KERNEL_ABI.md */
  struct flag ticket, consumed[2], grants[MAILBOXES], replies[MAILBOXES], reserved[29];
  uint32_t headers[RING_UNITS];
  unsigned char ring[RING_UNITS * UNIT + MAX_PAYLOAD], mailboxes[MAILBOXES][MAX_PAYLOAD];
};

_Static_assert(offsetof(struct block, replies) == 4480 && offsetof(struct block, headers) == 12288 &&
                   offsetof(struct block, mailboxes) == 356352,
               "as KERNEL_ABI.md has them");

struct talk {
  WatchObject *watch;
  RingObject *ring;
  struct block *block;
  uint32_t position, calls, answers;
  const unsigned char *notice, *call; /* a notice is the record's body after the mailbox */
  Py_ssize_t notice_size, call_size, number_at;
  struct pattern answer;
  unsigned long long last_call;
  uint32_t reserve, mailbox;
  bool is_open;
};

static uint32_t *header(struct talk *talk) {
  return &talk->block->headers[talk->position % RING_UNITS];
}

static uint32_t record_size(struct talk *talk) { return sizeof talk->mailbox + talk->notice_size; }

static bool call_or_news(void *subject) {
  struct talk *talk = subject;
  return __atomic_load_n(header(talk), __ATOMIC_ACQUIRE) || watch_scan(talk->watch);
}

static bool send_call(struct talk *talk) {
  const unsigned char *body = talk->block->ring + talk->position % RING_UNITS * UNIT;
  /* The call that wraps the count takes a unit more, which is left to Python. */
  if (__atomic_load_n(header(talk), __ATOMIC_ACQUIRE) != (CALL << 24 | record_size(talk)) ||
      talk->calls == UINT32_MAX)
    return false;
  talk->mailbox = __atomic_load_n((const uint32_t *)body, __ATOMIC_RELAXED);
  if (talk->mailbox >= MAILBOXES ||
      memcmp(body + sizeof talk->mailbox, talk->notice, talk->notice_size) ||
      !ring_has_room(&talk->ring->ring, talk->reserve + talk->call_size))
    return false;
  unsigned char message[LARGEST_MESSAGE];
  size_t size = talk->answer.bytes_size, data_at = talk->call_size - size;
  memcpy(message, talk->call, data_at);
  put_big_endian(message + talk->number_at, talk->last_call + 1);
  memcpy(message + data_at, talk->block->mailboxes[talk->mailbox], size);
  return talk->is_open = ring_push(&talk->ring->ring, message, talk->call_size);
}

static bool take_answer(struct talk *talk) {
  struct ring *ring = &talk->ring->ring;
  unsigned char message[LARGEST_MESSAGE];
  int32_t size = ring_next(ring);
  if (size < 0 || size > LARGEST_MESSAGE) return false;
  ring_peek(ring, message, size);
  uint64_t number;
  const unsigned char *data = pattern_match(&talk->answer, message, size, &number);
  if (!data || number != talk->last_call + 1) return false;

  struct block *block = talk->block;
  memcpy(block->mailboxes[talk->mailbox], data, talk->answer.bytes_size);
  __atomic_store_n(&block->replies[talk->mailbox].value,
                   (talk->answers++ + MAILBOXES) ^ talk->mailbox, __ATOMIC_RELEASE);
  __atomic_store_n(header(talk), 0, __ATOMIC_RELEASE);
  talk->position += (record_size(talk) + UNIT - 1) / UNIT;
  for (int i = 0; i < 2; i++)
    __atomic_store_n(&block->consumed[i].value, talk->position, __ATOMIC_RELEASE);
  ring_skip(ring, size);
  talk->calls++;
  talk->last_call++;
  talk->is_open = false;
  return true;
}

/* True if it stopped for news, which the watch has yet to report. */
static bool relay(struct talk *talk, int64_t patience_ns, int64_t until_ns) {
  WatchObject *watch = talk->watch;
  do {
    if (spin_until(&spin_history, call_or_news, talk, patience_ns) != SPIN_READY) return false;
    if (!send_call(talk)) return watch_scan(watch);
    if (spin_until(&spin_history, watch_scan, watch, patience_ns) != SPIN_READY) return false;
    if (watch_hit(watch)->ring != talk->ring || !take_answer(talk)) return true;
  } while (spin_now() < until_ns);
  return false;
}

PyObject *relay_calls(PyObject *Py_UNUSED(module), PyObject *args) {
  struct talk talk = {0};
  unsigned long long block;
  long long patience_ns, until_ns;
  if (!PyArg_ParseTuple(args, "O!O!I(KIII)(y#(y#n)" PATTERN_FORMAT ")KLL", watch_type, &talk.watch,
                        ring_type, &talk.ring, &talk.reserve, &block, &talk.position, &talk.calls,
                        &talk.answers, &talk.notice, &talk.notice_size, &talk.call,
                        &talk.call_size, &talk.number_at, PATTERN_FIELDS(talk.answer),
                        &talk.last_call, &patience_ns, &until_ns))
    return NULL;
  if (talk.call_size > LARGEST_MESSAGE) return PyErr_Format(PyExc_ValueError, "too large a call");
  talk.block = (struct block *)(uintptr_t)block;
  unsigned long long before = talk.last_call;
  bool news;
  Py_BEGIN_ALLOW_THREADS
  news = relay(&talk, patience_ns, until_ns);
  Py_END_ALLOW_THREADS
  return Py_BuildValue("NKN", news ? watch_report(talk.watch) : Py_NewRef(Py_None),
                       talk.last_call - before, PyBool_FromLong(talk.is_open));
}
