/* The pool grows whenever a task wants a helper and none is idle, so helpers that are stuck in one
 * stream's kernel take nothing from the others. Idle helpers sleep with no timeout. */
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <signal.h>

#include "spinner.h"

/* A task's owner wakes one helper, and each helper wakes a few more. A task that is over in
 * microseconds then disturbs few cores. */
enum { OWNER_WAKES = 1, HELPER_WAKES = 4 };

struct task {
  void (*work)(void *);
  void *argument;
  unsigned vacancies; /* the task is in the list while this is above zero */
  atomic_uint working;
  pthread_cond_t finished;
  struct task *next;
};

static struct {
  pthread_mutex_t lock;
  pthread_cond_t wake;
  struct task *tasks;
  atomic_uint vacancies;
  unsigned looking; /* helpers that will look at the list before they next sleep */
  unsigned asleep;
  unsigned wakeups; /* sent, and not yet taken by a sleeper */
} pool = {.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, .wake = PTHREAD_COND_INITIALIZER};

static void *run_helper(void *unused);

static void recruit(unsigned most) {
  while (pool.looking < most && pool.looking < pool.vacancies) {
    if (pool.asleep > 0) {
      pool.asleep--;
      pool.wakeups++;
      pthread_cond_signal(&pool.wake);
    } else if (offload_start_thread(run_helper, NULL) != 0) {
      return; /* Owners finish their tasks alone. */
    }
    pool.looking++;
  }
}

static void close_vacancies(struct task *task, unsigned count) {
  if (count == 0) return;
  pool.vacancies -= count;
  task->vacancies -= count;
  if (task->vacancies > 0) return;
  struct task **link = &pool.tasks;
  while (*link != task) link = &(*link)->next;
  *link = task->next;
}

/* Called with the lock held, like all of the above. */
static void help(struct task *task) {
  pool.looking--;
  task->working++;
  close_vacancies(task, 1);
  recruit(HELPER_WAKES);
  pthread_mutex_unlock(&pool.lock);

  task->work(task->argument);

  pthread_mutex_lock(&pool.lock);
  close_vacancies(task, task->vacancies);
  if (--task->working == 0) pthread_cond_signal(&task->finished);
  pool.looking++;
}

static void *run_helper(void *unused) {
  pthread_setname_np(pthread_self(), "offload-helper");
  struct spinner spinner = {0};
  for (;;) {
    spinner_wait(&spinner, &pool.vacancies, false);
    pthread_mutex_lock(&pool.lock);
    if (!pool.tasks) {
      pool.looking--;
      pool.asleep++;
      while (pool.wakeups == 0) pthread_cond_wait(&pool.wake, &pool.lock);
      pool.wakeups--;
    }
    if (pool.tasks) help(pool.tasks);
    pthread_mutex_unlock(&pool.lock);
  }
  return unused;
}

void offload_pool_share(void (*work)(void *), void *argument, unsigned helpers) {
  if (helpers == 0) {
    work(argument);
    return;
  }
  struct task task = {.work = work,
                      .argument = argument,
                      .vacancies = helpers,
                      .finished = PTHREAD_COND_INITIALIZER};
  pthread_mutex_lock(&pool.lock);
  task.next = pool.tasks;
  pool.tasks = &task;
  pool.vacancies += helpers;
  recruit(OWNER_WAKES);
  pthread_mutex_unlock(&pool.lock);

  work(argument);

  pthread_mutex_lock(&pool.lock);
  close_vacancies(&task, task.vacancies);
  if (task.working > 0) {
    static __thread struct spinner spinner;
    pthread_mutex_unlock(&pool.lock);
    spinner_wait(&spinner, &task.working, true);
    pthread_mutex_lock(&pool.lock);
    while (task.working > 0) pthread_cond_wait(&task.finished, &pool.lock);
  }
  pthread_mutex_unlock(&pool.lock);
  pthread_cond_destroy(&task.finished);
}

int offload_start_thread(void *(*start)(void *), void *argument) {
  static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGABRT, SIGSYS};
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (unsigned i = 0; i < sizeof crashes / sizeof *crashes; i++) sigdelset(&blocked, crashes[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  pthread_t thread;
  int error = pthread_create(&thread, NULL, start, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (error == 0) pthread_detach(thread);
  return error;
}
