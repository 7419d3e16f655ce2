#include <omp.h>

#include "check.h"
#include "on_device.h"

#pragma omp begin declare target
/* It keeps the compiler from running the constructor itself. A call to OpenMP won't do: outside a
 * region that is undefined, and LLVM then drops the constructor. */
volatile int three = 3;
struct Scale {
  int factor;
  Scale() : factor(ON_DEVICE ? three : 1) {}
};
Scale scale;
#pragma omp end declare target

template <typename T> struct Vector {
  T values[64];

  void fill() {
#pragma omp target teams distribute parallel for map(from : values)
    for (int i = 0; i < 64; i++) values[i] = T(i * scale.factor) / 2;
  }
};

static void classes() {
  Vector<int> whole;
  Vector<double> real;
  whole.fill();
  real.fill();
  CHECK(whole.values[63] == 94 && real.values[63] == 94.5);
}

int main(int argc, char **argv) {
  CASE(classes);
  return 2;
}
