/* Makes OpenACC's queues begin their work in the order of issue.
 *
 * GCC's plugin hands each operation to CUDA before the call returns, and some programs are right
 * only because of that. Here every queue has a thread, which gives way to any other that is free to
 * begin something issued earlier. A queue is not free while it waits for the device or for another
 * queue, so they still overlap. */
#include "plugin.h"
#include "spin.h"

enum {
  /* An operation this old gives way no longer: the earlier one may be waiting for it. */
  PATIENCE_NS = 50000000,
  /* Longer than a queue usually takes to begin an operation. */
  SPIN_NS = 100000,
};

struct rival {
  const struct line *line;
  uint64_t number, stalls;
};

static void publish(struct line *line, bool stalled) {
  uint64_t next = line->first && !stalled ? line->first->number : 0;
  __atomic_store_n(&line->free_to_begin, next, __ATOMIC_RELAXED);
  __atomic_store_n(&line->stalls, line->stalls + stalled, __ATOMIC_RELAXED);
  line->stalled = stalled;
  pthread_cond_broadcast(&line->turns->changed);
}

void line_open(struct turns *turns, struct line *line) {
  pthread_mutex_lock(&turns->lock);
  *line = (struct line){.next = turns->lines, .turns = turns, .end = &line->first};
  turns->lines = line;
  pthread_mutex_unlock(&turns->lock);
}

void line_close(struct line *line) {
  pthread_mutex_lock(&line->turns->lock);
  struct line **link = &line->turns->lines;
  while (*link != line) link = &(*link)->next;
  *link = line->next;
  pthread_mutex_unlock(&line->turns->lock);
}

void line_stall(struct line *line, bool stalled) {
  pthread_mutex_lock(&line->turns->lock);
  publish(line, stalled);
  pthread_mutex_unlock(&line->turns->lock);
}

void turn_take(struct line *line, struct turn *turn) {
  *turn = (struct turn){.line = line, .patient_until = spin_now() + PATIENCE_NS};
  pthread_mutex_lock(&line->turns->lock);
  turn->number = ++line->turns->taken;
  *line->end = turn;
  line->end = &turn->next;
  if (line->first == turn && !line->stalled) publish(line, false);
  pthread_mutex_unlock(&line->turns->lock);
}

/* A stall counts even if it is over, or a queue of short kernels could keep a sleeper waiting. */
static bool has_made_way(void *subject) {
  const struct rival *rival = subject;
  uint64_t next = __atomic_load_n(&rival->line->free_to_begin, __ATOMIC_RELAXED);
  return !next || next > rival->number ||
         __atomic_load_n(&rival->line->stalls, __ATOMIC_RELAXED) != rival->stalls;
}

/* With the lock held, which it lets go meanwhile. */
static void give_way(const struct turn *turn, const struct line *other) {
  static _Thread_local struct spin_history history;
  struct turns *turns = other->turns;
  struct rival rival = {other, turn->number, other->stalls};
  if (has_made_way(&rival) || spin_now() >= turn->patient_until) return;
  pthread_mutex_unlock(&turns->lock);
  spin_until(&history, has_made_way, &rival, SPIN_NS);
  pthread_mutex_lock(&turns->lock);
  struct timespec until = {turn->patient_until / 1000000000, turn->patient_until % 1000000000};
  while (!has_made_way(&rival))
    if (pthread_cond_clockwait(&turns->changed, &turns->lock, CLOCK_MONOTONIC, &until)) return;
}

void turn_await(const struct turn *turn) {
  struct turns *turns = turn->line->turns;
  pthread_mutex_lock(&turns->lock);
  for (const struct line *other = turns->lines; other; other = other->next)
    if (other != turn->line) give_way(turn, other);
  pthread_mutex_unlock(&turns->lock);
}

void turn_pass(const struct turn *turn, bool stalled) {
  struct line *line = turn->line;
  pthread_mutex_lock(&line->turns->lock);
  if (line->first == turn && !(line->first = turn->next)) line->end = &line->first;
  publish(line, stalled);
  pthread_mutex_unlock(&line->turns->lock);
}
