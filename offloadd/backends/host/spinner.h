/* Brief busy waits, made before a thread goes to sleep. */
#ifndef OFFLOAD_HOST_SPINNER_H
#define OFFLOAD_HOST_SPINNER_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

/* About what a sleep and a wake-up cost, so spinning at worst doubles the price of a wait. */
enum { SPIN_NS = 20 * 1000, MOST_SKIPPED_SPINS = 63 };

static inline void spin_relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

static inline int64_t spin_clock(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* One thread's record of spinning at one place. Where cores are short, the thread that is awaited
 * can't run until the spinner sleeps, so each spin in vain makes the next ones rarer. */
struct spinner {
  unsigned skips_left, penalty;
};

/* Returns when whether `word` is zero equals `zero`, or sooner. Only a hint: the caller checks
 * again under its lock. */
static inline void spinner_wait(struct spinner *spinner, atomic_uint *word, bool zero) {
  if (spinner->skips_left > 0) {
    spinner->skips_left--;
    return;
  }
  int64_t deadline = 0;
  while ((atomic_load_explicit(word, memory_order_relaxed) == 0) != zero) {
    int64_t now = spin_clock();
    if (deadline == 0) deadline = now + SPIN_NS;
    if (now >= deadline) {
      spinner->skips_left = spinner->penalty;
      if (spinner->penalty < MOST_SKIPPED_SPINS) spinner->penalty = 2 * spinner->penalty + 1;
      return;
    }
    spin_relax();
  }
  if (deadline != 0) spinner->penalty = 0;
}

#endif
