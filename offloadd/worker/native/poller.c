#include "poller.h"

#include <errno.h>
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

enum {
  MOST_POLLED = 32,
  EPOLL_EVERY_NS = 10000,
  /* Any of a worker's clients can wipe the wake page, so parked rings are still looked at: one
   * this often, and all of them before a sleep that is longer than a worker's ticks. */
  SWEEP_EVERY_NS = 100000,
  LONG_SLEEP_NS = 50000000,
};

int poller_open(struct poller *poller, int link) {
  list_init(&poller->polled);
  list_init(&poller->parked);
  poller->epoll = epoll_create1(EPOLL_CLOEXEC);
  struct epoll_event event = {.events = EPOLLIN};
  return poller->epoll < 0 || epoll_ctl(poller->epoll, EPOLL_CTL_ADD, link, &event) ? errno : 0;
}

void poller_close(struct poller *poller) {
  if (poller->epoll >= 0) close(poller->epoll);
  free(poller->by_wake_bit.items);
}

static void start_polling(struct poller *poller, struct connection *connection) {
  if (connection->is_polled) return;
  /* Nothing of a parked connection's is likely to be in the cache. */
  ring_prefetch_next(&connection->ring);
  table_prefetch(&connection->jobs);
  table_prefetch(&connection->kernels);
  ring_arm(&connection->ring, RING_POLLED);
  connection->is_polled = true;
  poller->polled_count++;
  list_move(&connection->polling, &poller->polled);
}

static void stop_polling(struct poller *poller, struct connection *connection) {
  poller->polled_count -= connection->is_polled;
  connection->is_polled = false;
  list_remove(&connection->polling);
}

int poller_add(struct poller *poller, struct connection *connection) {
  struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
  if (epoll_ctl(poller->epoll, EPOLL_CTL_ADD, connection->ring.wake_socket, &event)) return errno;
  size_t bit = 0;
  while (bit < poller->by_wake_bit.count && poller->by_wake_bit.items[bit]) bit++;
  if (bit == poller->by_wake_bit.count) VECTOR_EXTEND(poller->by_wake_bit, 1);
  poller->by_wake_bit.items[bit] = connection;
  connection->wake_bit = (uint32_t)bit;
  connection->ring_readable = true;
  poller->ring_count++;
  start_polling(poller, connection);
  return 0;
}

void poller_remove(struct poller *poller, struct connection *connection) {
  if (!connection->ring_readable) return;
  epoll_ctl(poller->epoll, EPOLL_CTL_DEL, connection->ring.wake_socket, NULL);
  poller->by_wake_bit.items[connection->wake_bit] = NULL;
  connection->ring_readable = false;
  poller->ring_count--;
  stop_polling(poller, connection);
}

void poller_note_use(struct poller *poller, struct connection *connection) {
  list_move(&connection->polling, &poller->polled);
}

/* A ring whose client has left replies unread is not read. */
static bool has_requests(const struct connection *connection) {
  return list_empty(&connection->backlog) && ring_ready(&connection->ring);
}

/* Also moves a ring that is parked already to the back of the list. */
static void park(struct poller *poller, struct connection *connection) {
  stop_polling(poller, connection);
  ring_arm(&connection->ring, RING_PARKED + connection->wake_bit);
  /* A request that came just before will not be announced. */
  if (ring_ready(&connection->ring)) start_polling(poller, connection);
  else list_move(&connection->polling, &poller->parked);
}

void poller_trim(struct poller *poller) {
  if (poller->polled_count > MOST_POLLED)
    park(poller, LIST_FIRST(&poller->polled, struct connection, polling));
}

static void sweep(struct poller *poller, size_t count) {
  for (; count && !list_empty(&poller->parked); count--)
    park(poller, LIST_FIRST(&poller->parked, struct connection, polling));
}

static void read_wake_page(struct poller *poller) {
  struct wake_page *page = poller->wake_page;
  if (!page || !__atomic_load_n(&page->groups, __ATOMIC_SEQ_CST)) return;
  uint64_t groups = __atomic_exchange_n(&page->groups, 0, __ATOMIC_SEQ_CST);
  for (; groups; groups &= groups - 1) {
    size_t first = (size_t)__builtin_ctzll(groups) * WAKE_GROUP_WORDS;
    for (size_t word = first; word < first + WAKE_GROUP_WORDS; word++) {
      if (!__atomic_load_n(&page->words[word], __ATOMIC_SEQ_CST)) continue;
      uint64_t bits = __atomic_exchange_n(&page->words[word], 0, __ATOMIC_SEQ_CST);
      for (; bits; bits &= bits - 1) {
        size_t bit = 64 * word + (size_t)__builtin_ctzll(bits);
        if (bit < poller->by_wake_bit.count && poller->by_wake_bit.items[bit])
          start_polling(poller, poller->by_wake_bit.items[bit]);
      }
    }
  }
}

static void read_sockets(struct executor *executor) {
  struct poller *poller = &executor->poller;
  struct epoll_event events[MOST_POLLED];
  for (int count = epoll_wait(poller->epoll, events, MOST_POLLED, 0); count > 0; count--) {
    struct connection *connection = events[count - 1].data.ptr;
    if (!connection) {
      executor->attention = true;
      continue;
    }
    char wake_ups[4096];
    ssize_t size = recv(connection->ring.wake_socket, wake_ups, sizeof wake_ups, MSG_DONTWAIT);
    if (size == 0 || (size < 0 && errno != EAGAIN && errno != EINTR))
      epoll_ctl(poller->epoll, EPOLL_CTL_DEL, connection->ring.wake_socket, NULL);
    start_polling(poller, connection);
  }
}

void poller_gather(struct executor *executor) {
  struct poller *poller = &executor->poller;
  if (list_empty(&poller->parked)) return;
  size_t polled_count = poller->polled_count;
  read_wake_page(poller);
  /* The rest can wait until this request has been started. */
  if (polled_count != poller->polled_count && executor->now_ns < poller->next_sweep_ns) return;
  if (executor->now_ns >= poller->next_epoll_ns) {
    poller->next_epoll_ns = executor->now_ns + EPOLL_EVERY_NS;
    read_sockets(executor);
  }
  if (executor->now_ns >= poller->next_sweep_ns) {
    poller->next_sweep_ns = executor->now_ns + SWEEP_EVERY_NS;
    sweep(poller, 1);
  }
}

static void announce_sleep(struct poller *poller, bool sleeping) {
  if (poller->wake_page) __atomic_store_n(&poller->wake_page->sleeping, sleeping, __ATOMIC_SEQ_CST);
  LIST_FOR_EACH(each, &poller->polled)
    ring_arm(&OWNER(each, struct connection, polling)->ring, sleeping ? RING_ASLEEP : RING_POLLED);
}

void poller_sleep(struct executor *executor, int64_t limit_ns) {
  struct poller *poller = &executor->poller;
  /* A socket that woke the worker last time is emptied only now, to keep that out of its way. */
  read_sockets(executor);
  if (limit_ns > LONG_SLEEP_NS) sweep(poller, poller->ring_count - poller->polled_count);
  announce_sleep(poller, true);
  size_t polled_count = poller->polled_count;
  read_wake_page(poller);
  bool idle = !executor->attention && polled_count == poller->polled_count;
  LIST_FOR_EACH(each, &poller->polled)
    idle &= !has_requests(OWNER(each, struct connection, polling));
  if (idle) {
    struct pollfd waker = {poller->epoll, POLLIN, 0};
    struct timespec limit = {limit_ns / 1000000000, limit_ns % 1000000000};
    /* A client may wake the worker ahead of its request, which is then worth spinning for. */
    if (ppoll(&waker, 1, &limit, NULL) > 0) executor->last_news_ns = spin_now();
    poller->next_epoll_ns = 0;
  }
  announce_sleep(poller, false);
}
