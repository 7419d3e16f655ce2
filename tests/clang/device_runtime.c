/* Stands in for LLVM's device runtime, in a twin made of a program's own host code.
 * A region runs as one team of one thread. */
#include <stdarg.h>
#include <stdint.h>
#include <string.h>

#include "twin.h"

/* Every argument of a region is one word, and a callee ignores those that it doesn't take. */
enum { MOST_ARGUMENTS = 8 };
typedef void Outlined();

void run_region(const simcuda_launch *launch, Outlined *body) {
  /* A kernel's first parameter is the launch's environment, which the host's version lacks. */
  uint64_t words[1 + MOST_ARGUMENTS] = {0}, *a = words + 1;
  if (launch->params_size > sizeof words) __builtin_trap();
  memcpy(words, launch->params, launch->params_size);
  body(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
}

void __kmpc_fork_call(void *place, int count, Outlined *body, ...) {
  (void)place;
  uint64_t a[MOST_ARGUMENTS] = {0};
  va_list list;
  if (count > MOST_ARGUMENTS) __builtin_trap();
  va_start(list, body);
  for (int i = 0; i < count; i++) a[i] = va_arg(list, uint64_t);
  va_end(list);
  int thread = 0;
  body(&thread, &thread, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
}
void __kmpc_fork_teams(void *, int, Outlined *, ...) __attribute__((alias("__kmpc_fork_call")));

int __kmpc_global_thread_num(void) { return 0; }

/* A loop's bounds start as the whole range, which is the one thread's share. */
#define STATIC_INIT(bytes, Index)                                                                  \
  void __kmpc_for_static_init_##bytes(void *place, int thread, int schedule, int *is_last,         \
                                      Index *lower, Index *upper, Index *stride) {                 \
    *is_last = 1;                                                                                  \
    *stride = *upper - *lower + 1;                                                                 \
  }
STATIC_INIT(4, int32_t)
STATIC_INIT(8, int64_t)
void __kmpc_for_static_fini(void) {}

/* The caller then adds its own part to the result. */
int __kmpc_reduce_nowait(void) { return 1; }
void __kmpc_end_reduce_nowait(void) {}

/* A twin's constructors ran as it was loaded. LLVM's runtime must still have told the device where
 * the image's are. */
SIMCUDA_TWIN(nvptx$device$init) {
  void ***first = launch->variable(launch, "__init_array_start");
  void ***end = launch->variable(launch, "__init_array_end");
  if (!*first || *end != *first + 1) __builtin_trap();
}
