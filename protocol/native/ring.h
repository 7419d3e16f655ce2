/* The shared ring of SPEC.md, with no dependence on Python, so that the C client uses it too.
 *
 * The peer can write to all of it at any time. So each side keeps its own positions privately,
 * checks the peer's, and copies a message out before anyone looks at it. */
#ifndef OFFLOAD_RING_H
#define OFFLOAD_RING_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

enum {
  RING_HEADER = 4096,
  RING_CAPACITY = 256 << 10,
  RING_SIZE = RING_HEADER + 2 * RING_CAPACITY,
  RING_MAX_MESSAGE = 96 << 10,
  RING_EMPTY = -1,
  RING_CORRUPT = -2,
  RING_USUAL_MESSAGE = 256,
  /* Where the worker keeps, for each queue, the id up to which its commands have ended. */
  RING_FINISHED_AT = 1024,
  RING_QUEUES = 64,
};

/* Values of `asleep`. RING_PARKED + n means that the worker has stopped polling this ring. While it
 * is awake, setting bit n of the wake page does as well as the socket, without a system call. */
enum { RING_POLLED, RING_ASLEEP, RING_PARKED };

enum { WAKE_PAGE_SIZE = 4096, WAKE_GROUPS = 64, WAKE_GROUP_WORDS = 4 };
enum { WAKE_BITS = WAKE_GROUPS * WAKE_GROUP_WORDS * 64 };

/* Shared by a worker and all its connections. */
struct wake_page {
  _Alignas(64) uint64_t groups; /* a bit for each group of words that may have a bit set */
  uint64_t sleeping;
  _Alignas(64) uint64_t words[WAKE_GROUPS * WAKE_GROUP_WORDS];
};

/* One direction. Each word has a cache line to itself. */
struct ring_words {
  _Alignas(64) uint32_t head;
  _Alignas(64) uint32_t tail;
  _Alignas(64) uint32_t asleep;
  _Alignas(64) uint32_t reserved;
};

struct ring_half {
  struct ring_words *words;
  unsigned char *data;
  uint32_t position; /* our head when sending, our tail when receiving */
};

struct ring {
  struct ring_half in, out;
  uint32_t known_tail; /* the peer's, read again only when space seems short */
  int wake_socket;
  struct wake_page *wake_page; /* a client's, if it has one; set it after ring_init */
  uint64_t *finished;
};

static inline void ring_init(struct ring *ring, void *memory, bool client, int wake_socket) {
  unsigned char *data = (unsigned char *)memory + RING_HEADER;
  struct ring_half requests = {(struct ring_words *)memory, data, 0};
  struct ring_half replies = {requests.words + 1, data + RING_CAPACITY, 0};
  *ring = (struct ring){.in = client ? replies : requests,
                        .out = client ? requests : replies,
                        .wake_socket = wake_socket,
                        .finished = (uint64_t *)((char *)memory + RING_FINISHED_AT)};
}

/* Every command of the queue with an id up to this has ended, and its reply, if any, was pushed. */
static inline uint64_t ring_finished(const struct ring *ring, unsigned queue) {
  return __atomic_load_n(&ring->finished[queue], __ATOMIC_ACQUIRE);
}

/* Has the peer look at the ring, unless it is polling it anyway. */
static inline void ring_wake(struct ring *ring) {
  if (!__atomic_load_n(&ring->out.words->asleep, __ATOMIC_SEQ_CST)) return;
  uint32_t asleep = __atomic_exchange_n(&ring->out.words->asleep, RING_POLLED, __ATOMIC_SEQ_CST);
  uint32_t bit = asleep - RING_PARKED;
  if (ring->wake_page && bit < WAKE_BITS) {
    struct wake_page *page = ring->wake_page;
    __atomic_fetch_or(&page->words[bit / 64], UINT64_C(1) << bit % 64, __ATOMIC_SEQ_CST);
    __atomic_fetch_or(&page->groups, UINT64_C(1) << bit / 64 / WAKE_GROUP_WORDS, __ATOMIC_SEQ_CST);
    if (!__atomic_load_n(&page->sleeping, __ATOMIC_SEQ_CST)) return;
  }
  if (asleep != RING_POLLED) send(ring->wake_socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static inline uint32_t ring_record_size(uint32_t length) { return (4 + length + 7) & ~7u; }

static inline bool ring_fits(const struct ring *ring, uint32_t bytes) {
  return (uint64_t)(uint32_t)(ring->out.position - ring->known_tail) + bytes <= RING_CAPACITY;
}

static inline bool ring_has_room(struct ring *ring, uint32_t bytes) {
  if (ring_fits(ring, bytes)) return true;
  ring->known_tail = __atomic_load_n(&ring->out.words->tail, __ATOMIC_ACQUIRE);
  return ring_fits(ring, bytes);
}

/* How much of a message at `start` lies before the end of the data area. */
static inline uint32_t ring_first_part(uint32_t start, uint32_t length) {
  return length < RING_CAPACITY - start ? length : RING_CAPACITY - start;
}

/* Sends a message of at most RING_MAX_MESSAGE bytes, or returns false if there is no room. */
static inline bool ring_push(struct ring *ring, const void *message, uint32_t length) {
  struct ring_half *out = &ring->out;
  if (!ring_has_room(ring, ring_record_size(length))) return false;
  uint32_t at = out->position % RING_CAPACITY, first = ring_first_part(at + 4, length);
  memcpy(out->data + at, &length, 4);
  memcpy(out->data + at + 4, message, first);
  memcpy(out->data, (const unsigned char *)message + first, length - first);
  out->position += ring_record_size(length);
  /* Sequentially consistent, as in ring_arm: one of the two sides must see the other's store. */
  __atomic_store_n(&out->words->head, out->position, __ATOMIC_SEQ_CST);
  ring_wake(ring);
  return true;
}

static inline bool ring_ready(const struct ring *ring) {
  return __atomic_load_n(&ring->in.words->head, __ATOMIC_SEQ_CST) !=
         __atomic_load_n(&ring->in.position, __ATOMIC_RELAXED);
}

/* How far the peer has written. While it writes, each call misses the cache. */
static inline uint32_t ring_head(const struct ring *ring) {
  return __atomic_load_n(&ring->in.words->head, __ATOMIC_ACQUIRE);
}

/* Starts to fetch the first `most` bytes before `head` from the peer's core, all at once. */
static inline void ring_prefetch(const struct ring *ring, uint32_t head, uint32_t most) {
  const struct ring_half *in = &ring->in;
  for (uint32_t at = 0; at < head - in->position && at < most; at += 64)
    __builtin_prefetch(in->data + (in->position + at) % RING_CAPACITY);
}

/* Starts to fetch where the next message each way will be. With many rings, or after a long wait,
 * each of those places would otherwise cost a walk of the page tables, one after another. */
static inline void ring_prefetch_next(const struct ring *ring) {
  __builtin_prefetch(&ring->in.words->head);
  __builtin_prefetch(ring->in.data + ring->in.position % RING_CAPACITY);
  __builtin_prefetch(ring->out.data + ring->out.position % RING_CAPACITY);
}

/* The length of the next message before `head`, RING_EMPTY or RING_CORRUPT. */
static inline int32_t ring_next_before(const struct ring *ring, uint32_t head) {
  const struct ring_half *in = &ring->in;
  uint32_t waiting = head - in->position;
  if (waiting == 0) return RING_EMPTY;
  uint32_t *word = (uint32_t *)(in->data + in->position % RING_CAPACITY);
  uint32_t length = __atomic_load_n(word, __ATOMIC_RELAXED);
  if (waiting > RING_CAPACITY || length > RING_MAX_MESSAGE || ring_record_size(length) > waiting)
    return RING_CORRUPT;
  return (int32_t)length;
}

static inline int32_t ring_next(const struct ring *ring) {
  return ring_next_before(ring, ring_head(ring));
}

/* Copies out the message whose length ring_next gave, and leaves it in the ring. */
static inline void ring_peek(const struct ring *ring, void *message, uint32_t length) {
  const struct ring_half *in = &ring->in;
  uint32_t at = in->position % RING_CAPACITY, first = ring_first_part(at + 4, length);
  memcpy(message, in->data + at + 4, first);
  memcpy((unsigned char *)message + first, in->data, length - first);
}

static inline void ring_skip(struct ring *ring, uint32_t length) {
  struct ring_half *in = &ring->in;
  __atomic_store_n(&in->position, in->position + ring_record_size(length), __ATOMIC_RELAXED);
  __atomic_store_n(&in->words->tail, in->position, __ATOMIC_RELEASE);
}

static inline void ring_take(struct ring *ring, void *message, uint32_t length) {
  ring_peek(ring, message, length);
  ring_skip(ring, length);
}

/* Asks for a wake-up at the next message. Check ring_ready afterwards, before sleeping. */
static inline void ring_arm(struct ring *ring, uint32_t asleep) {
  __atomic_store_n(&ring->in.words->asleep, asleep, __ATOMIC_SEQ_CST);
}

#endif
