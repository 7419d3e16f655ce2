/* The library's only exports. cuda-python finds every other call through them. */
#include "sim.h"

#define EXPORT __attribute__((visibility("default")))

EXPORT Status cuDriverGetVersion(int *version) {
  *version = setting_number("SIMCUDA_VERSION", 13000);
  return SUCCESS;
}

/* Drivers before CUDA 12 don't have this. */
#ifndef SIMCUDA_BEFORE_12
EXPORT Status cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags,
                                  int *not_found) {
  (void)version, (void)flags;
  static const Call own[] = {
      CALL(cuDriverGetVersion), {"cuGetProcAddress", (void *)cuGetProcAddress_v2}, {0}};
  const Call *parts[] = {own,        device_calls, memory_calls, exportable_calls, stream_calls,
                         link_calls, module_calls, launch_calls, graph_calls};
  *function = NULL;
  for (size_t part = 0; part < COUNT(parts); part++)
    for (const Call *call = parts[part]; call->name; call++)
      if (!strcmp(call->name, name) && !setting_item("SIMCUDA_MISSING", name))
        *function = call->function;
  if (not_found)
    *not_found = !*function;
  return SUCCESS;
}
#endif
