/* No device code asks for a reverse offload, so the image has a stub for one but no mailbox. */
#include <omp.h>

#include "check.h"

#pragma omp requires reverse_offload

int main(void) {
  int calls = 0, initial = 1;
#pragma omp target device(ancestor : 1) map(tofrom : calls)
  calls++;
#pragma omp target map(from : initial)
  initial = omp_is_initial_device();
  CHECK(calls == 1 && !initial);
  puts("ok");
}
