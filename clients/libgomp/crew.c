/* Threads that take tasks in the order given. They are made as they are needed. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"
#include "spin.h"

/* Long enough to span the gap between a program's back-to-back regions. */
enum { SPIN_NS = 100000 };

struct crew {
  pthread_mutex_t lock;
  pthread_cond_t task_added, task_ended;
  struct task *first, **end;
  uint64_t added, started, ended; /* spinning threads read these without the lock */
  bool closing;
  unsigned count, most;
  pthread_t threads[];
};

struct goal {
  const uint64_t *counter;
  uint64_t least;
};

static _Thread_local bool is_crew_thread;

bool on_crew_thread(void) { return is_crew_thread; }

static bool is_reached(void *subject) {
  struct goal *goal = subject;
  return __atomic_load_n(goal->counter, __ATOMIC_ACQUIRE) >= goal->least;
}

static bool spin_for(struct goal goal) {
  static _Thread_local struct spin_history history;
  return is_reached(&goal) || spin_until(&history, is_reached, &goal, SPIN_NS) == SPIN_READY;
}

static void *work(void *subject) {
  struct crew *crew = subject;
  is_crew_thread = true;
  for (uint64_t started = 0;;) {
    spin_for((struct goal){&crew->added, started + 1});
    pthread_mutex_lock(&crew->lock);
    while (!crew->first && !crew->closing) pthread_cond_wait(&crew->task_added, &crew->lock);
    struct task *task = crew->first;
    if (task && !(crew->first = task->next)) crew->end = &crew->first;
    crew->started++;
    pthread_mutex_unlock(&crew->lock);
    if (!task) return NULL;

    task->run(task);

    pthread_mutex_lock(&crew->lock);
    __atomic_add_fetch(&crew->ended, 1, __ATOMIC_RELEASE);
    started = crew->started;
    pthread_cond_broadcast(&crew->task_ended);
    pthread_mutex_unlock(&crew->lock);
  }
}

struct crew *crew_new(unsigned most_threads) {
  struct crew *crew = zeroed(1, sizeof *crew + most_threads * sizeof *crew->threads);
  *crew = (struct crew){.lock = PTHREAD_MUTEX_INITIALIZER,
                        .task_added = PTHREAD_COND_INITIALIZER,
                        .task_ended = PTHREAD_COND_INITIALIZER,
                        .end = &crew->first,
                        .most = most_threads};
  return crew;
}

static int add_thread(struct crew *crew) {
  /* Signals are for the program's own threads. */
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int error = pthread_create(&crew->threads[crew->count], NULL, work, crew);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  crew->count += !error;
  return error;
}

void crew_add(struct crew *crew, struct task *task) {
  if (is_abandoned())
    exit_now("can't queue work: the device was opened before a fork, or has failed");
  pthread_mutex_lock(&crew->lock);
  task->next = NULL;
  *crew->end = task;
  crew->end = &task->next;
  uint64_t unfinished = __atomic_add_fetch(&crew->added, 1, __ATOMIC_RELEASE) - crew->ended;
  int error = crew->count < MIN(unfinished, crew->most) ? add_thread(crew) : 0;
  if (error && !crew->count) exit_now("can't start a thread for asynchronous work");
  pthread_cond_signal(&crew->task_added);
  pthread_mutex_unlock(&crew->lock);
}

uint64_t crew_ticket(struct crew *crew) { return __atomic_load_n(&crew->added, __ATOMIC_ACQUIRE); }

bool crew_has_redeemed(struct crew *crew, uint64_t ticket) {
  return is_reached(&(struct goal){&crew->ended, ticket});
}

bool crew_is_idle(struct crew *crew) { return crew_has_redeemed(crew, crew_ticket(crew)); }

void crew_await(struct crew *crew, uint64_t ticket) {
  if (spin_for((struct goal){&crew->ended, ticket})) return;
  pthread_mutex_lock(&crew->lock);
  while (crew->ended < ticket) pthread_cond_wait(&crew->task_ended, &crew->lock);
  pthread_mutex_unlock(&crew->lock);
}

void crew_free(struct crew *crew) {
  pthread_mutex_lock(&crew->lock);
  crew->closing = true;
  pthread_cond_broadcast(&crew->task_added);
  pthread_mutex_unlock(&crew->lock);
  for (unsigned i = 0; i < crew->count; i++) pthread_join(crew->threads[i], NULL);
  free(crew);
}
