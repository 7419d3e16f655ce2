/* OpenMP regions. One OpenMP thread is one warp. */
#include <stdlib.h>

#include "plugin.h"

enum {
  DEFAULT_WARPS = 8,
  MOST_WARPS = 32,
  DEFAULT_POOL_BYTES = 8 << 10,
  /* The daemon runs about this many of one connection's kernels at once. */
  MOST_NOWAIT_REGIONS = 16,
};

/* libgomp's list of launch arguments */
enum {
  FOR_DEVICE_TYPE = 0x7f,
  VALUE_FOLLOWS = 0x80,
  WHICH = 0xff00,
  NUM_TEAMS = 0x100,
  THREAD_LIMIT = 0x200,
  VALUE_SHIFT = 16,
};

struct nowait {
  struct task task;
  struct region region;
  void *libgomp_task;
};

static uint32_t pool_bytes;

/* Shared memory for the low-latency allocator, which device code has from GCC 14. */
static void read_pool_size(void) {
  if (libgomp.release < 14) return;
  const char *text = getenv("GOMP_NVPTX_LOWLAT_POOL");
  char *end;
  pool_bytes = DEFAULT_POOL_BYTES;
  if (!text) return;
  unsigned long size = strtoul(text, &end, 10);
  if (*text && !*end && size <= INT32_MAX) pool_bytes = (uint32_t)size;
  else report("ignoring GOMP_NVPTX_LOWLAT_POOL='%s', which is not a number of bytes", text);
}

/* Each team has stacks, so launch no more than fit at once. Device code loops over the rest. */
static uint32_t fit_teams(const offload_device *info, intptr_t asked, intptr_t team_registers) {
  if (asked > 0 && asked <= info->units) return (uint32_t)asked;
  intptr_t most = MAX(info->registers_per_unit / team_registers, 1) * info->units;
  return (uint32_t)(asked > 0 ? MIN(asked, most) : most);
}

static bool plan(struct kernel *kernel, void *variables, const intptr_t *args,
                 struct region *region) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  intptr_t teams = 0, warps = 0;
  while (args && *args) {
    intptr_t word = *args++, value = word & VALUE_FOLLOWS ? *args++ : word >> VALUE_SHIFT;
    if (word & FOR_DEVICE_TYPE) continue;
    if ((word & WHICH) == NUM_TEAMS) teams = value;
    if ((word & WHICH) == THREAD_LIMIT) warps = value;
  }
  offload_kernel_limits limits;
  if (!describe_kernel(kernel, 0, &limits)) return false;
  if (warps <= 0) warps = DEFAULT_WARPS;
  warps = MAX(MIN(warps, MIN(MOST_WARPS, limits.max_threads / WARP)), 1);
  intptr_t team_registers = MAX(limits.registers, 1) * WARP * warps;

  pthread_once(&once, read_pool_size);
  *region = (struct region){.kernel = kernel,
                            .teams = fit_teams(&kernel->image->device->info, teams, team_registers),
                            .threads = {WARP, (uint32_t)warps},
                            .shared_bytes = pool_bytes,
                            .args = {(uintptr_t)variables, 0, STACK_PER_WARP},
                            .arg_count = 3};
  return true;
}

static bool run_on_stacks(struct region *region) {
  struct device *device = region->kernel->image->device;
  uint64_t size = (uint64_t)region->teams * region->threads[1] * STACK_PER_WARP;
  struct range stack;
  if (!stack_borrow(device, size, &stack)) return false;
  region->args[1] = stack.address;
  bool ran = run_region(region);
  stack_return(device, stack);
  return ran;
}

ENTRY void GOMP_OFFLOAD_run(int index, struct kernel *kernel, void *variables, intptr_t *args) {
  struct region region;
  if (!queues_drain(device_at(index)) || !plan(kernel, variables, args, &region) ||
      !run_on_stacks(&region))
    die();
}

static void run_nowait(struct task *task) {
  struct nowait *nowait = (struct nowait *)task;
  if (!run_on_stacks(&nowait->region)) die();
  libgomp.task_completion(nowait->libgomp_task);
  free(nowait);
}

ENTRY void GOMP_OFFLOAD_async_run(int index, struct kernel *kernel, void *variables, intptr_t *args,
                                  void *libgomp_task) {
  struct device *device = device_at(index);
  struct nowait *nowait = zeroed(1, sizeof *nowait);
  if (!plan(kernel, variables, args, &nowait->region)) die();
  nowait->task.run = run_nowait;
  nowait->region.asynchronous = true;
  nowait->libgomp_task = libgomp_task;
  pthread_mutex_lock(&device->lock);
  if (!device->nowait_crew) device->nowait_crew = crew_new(MOST_NOWAIT_REGIONS);
  pthread_mutex_unlock(&device->lock);
  crew_add(device->nowait_crew, &nowait->task);
}
