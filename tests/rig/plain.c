/* Kernels that never talk to their client. Every wait is bounded. */
#include <offloadd/kernel.h>

#define EACH(i, n) for (long i = offload_global_id(); i < (n); i += offload_global_size())

OFFLOAD_KERNEL(nothing) {}

OFFLOAD_KERNEL(saxpy, int n, float a, const float *x, float *y) { EACH(i, n) y[i] += a * x[i]; }

OFFLOAD_KERNEL(copy_bytes, long n, const unsigned char *from, unsigned char *to) {
  EACH(i, n) to[i] = from[i];
}

OFFLOAD_KERNEL(copy_through, long n, const int *from, int *scratch, int *to) {
  EACH(i, n) {
    scratch[i] = 2 * from[i];
    to[i] = scratch[i] + 1;
  }
}

/* Any other order of two steps gives another result. */
OFFLOAD_KERNEL(step, long n, unsigned *state, unsigned k) { EACH(i, n) state[i] = state[i] * 31 + k; }

OFFLOAD_KERNEL(count_in_input, int *input, int *out) { *out = ++*input; }

struct page {
  char bytes[4000];
};

OFFLOAD_KERNEL(last_of_page, struct page page, int *out) { *out = page.bytes[3999]; }

struct mixed {
  char tag;
  double weight;
  short count;
};

OFFLOAD_KERNEL(scalars, char a, double b, short c, struct mixed d, float e, long f, double *out) {
  if (offload_global_id()) return;
  double all[] = {(double)a, b, (double)c, (double)d.tag, d.weight, (double)d.count, e, (double)f};
  for (int i = 0; i < 8; i++) out[i] = all[i];
}

OFFLOAD_KERNEL(positions, int *out) {
  long x = offload_global_id_x(), y = offload_global_id_y(), z = offload_global_id_z();
  out[(z * offload_global_size_y() + y) * offload_global_size_x() + x] = 10000 * z + 100 * y + x;
}

OFFLOAD_KERNEL(reverse_in_team, int *data) {
  int *shared = (int *)offload_dynamic_shared();
  shared[offload_thread_id()] = data[offload_thread_id()];
  offload_barrier();
  data[offload_thread_id()] = shared[offload_num_threads() - 1 - offload_thread_id()];
}

OFFLOAD_KERNEL(address_of, const char *data, unsigned long *out) { *out = (unsigned long)data; }

OFFLOAD_FUNCTION void pass_time(const volatile int *gate, double seconds) {
  unsigned long end = offload_clock_ns() + (unsigned long)(seconds * 1e9);
  while (!(gate && *gate) && offload_clock_ns() < end) {}
}

OFFLOAD_KERNEL(spin, double seconds) { pass_time(0, seconds); }

/* Until the gate opens. It has effects only if `count` is a buffer. */
OFFLOAD_KERNEL(hold, const int *gate, int *count) {
  *count += 1;
  pass_time(gate, 60);
}

OFFLOAD_KERNEL(bad_access, const int *gate, int *count) {
  *count += 1;
  if (gate) pass_time(gate, 60);
  *(volatile int *)16 = 1;
}

OFFLOAD_KERNEL(trap) {
#ifdef __CUDACC__
  __trap();
#else
  __builtin_trap();
#endif
}

/* A fixed amount of work, which unlike `spin` takes longer when the device is shared. */
OFFLOAD_KERNEL(churn, long rounds, unsigned *out) {
  unsigned x = 1;
  for (long i = 0; i < rounds; i++) x = (x ^ x >> 7) * 31 + 1;
  *out = x;
}
