/* Checks a launch, and queues its twin. */
#include "sim.h"

typedef struct {
  Work work;
  simcuda_launch launch;
  _Alignas(16) char params[];
} Launch;

enum { EXTRA_END, EXTRA_BUFFER, EXTRA_SIZE };
enum { ATTRIBUTE_COOPERATIVE = 2, ATTRIBUTE_PRIORITY = 8 };
enum { PORTABLE_CLUSTER = 8, LARGEST_CLUSTER = 16, MOST_PARAMS_SIZE = 32764 };

static void *variable(const simcuda_launch *launch, const char *name) {
  const Symbol *found = find_symbol(&((Module *)launch->module)->image, VARIABLE, name);
  return found ? found->address : NULL;
}

static void run_copy_kernel(const simcuda_launch *launch) {
  const struct {
    char *target, *source;
    uint32_t count, width;
    uint32_t *flag, fence;
  } *params = launch->params;
  if (((uintptr_t)params->target | (uintptr_t)params->source) % params->width ||
      launch->teams[0] != 1)
    abort();
  record("copy_kernel %u", params->count * params->width);
  memcpy(params->target, params->source, params->count * params->width);
  if (params->flag)
    __atomic_store_n(params->flag, params->fence, __ATOMIC_RELEASE);
}

static void run(Work *work) {
  const simcuda_launch *launch = &((Launch *)work)->launch;
  if (work->is_client_kernel)
    run_twin(((Module *)launch->module)->twin, launch);
  else if (!strcmp(launch->kernel, COPY_KERNEL))
    run_copy_kernel(launch);
}

Status check_geometry(const Config *config, const Symbol *kernel) {
  static const unsigned max_teams[] = {INT32_MAX, 65535, 65535}, max_threads[] = {1024, 1024, 64};
  int threads = 1;
  for (int axis = 0; axis < 3; axis++) {
    if (!config->teams[axis] || config->teams[axis] > max_teams[axis] || !config->threads[axis] ||
        config->threads[axis] > max_threads[axis])
      return INVALID_VALUE;
    if (kernel->required_threads[axis] && config->threads[axis] != kernel->required_threads[axis])
      return INVALID_VALUE;
    if (kernel->cluster[axis] && config->teams[axis] % kernel->cluster[axis])
      return INVALID_CLUSTER_SIZE;
    threads *= config->threads[axis];
  }
  unsigned largest = kernel->allows_large_clusters ? LARGEST_CLUSTER : PORTABLE_CLUSTER;
  if (product(kernel->cluster) > largest || (kernel->needs_cluster && !kernel->cluster[0]))
    return INVALID_CLUSTER_SIZE;
  if (threads > MAX_THREADS || config->shared_bytes > (unsigned)kernel->dynamic_shared_limit)
    return INVALID_VALUE;
  return threads > kernel->max_threads ? LAUNCH_OUT_OF_RESOURCES : SUCCESS;
}

static struct {
  const char *name, *partner;
  bool ready;
} services[] = {{"vprintf", "vprintf", false}, {"malloc", "free", false}};

bool service_is_set_up(const char *name) {
  for (size_t i = 0; i < COUNT(services); i++)
    if (!strcmp(services[i].name, name))
      return services[i].ready;
  return false;
}

/* The first kernel to need each of the driver's services starts only on a quiet device. */
static bool sets_up_a_service(const Symbol *kernel) {
  const Image *image = &kernel->module->image;
  bool first = false;
  for (size_t i = 0; i < COUNT(services); i++)
    if (!services[i].ready && (find_symbol(image, NEEDED, services[i].name) ||
                               find_symbol(image, NEEDED, services[i].partner)))
      first = services[i].ready = true;
  return first;
}

Status find_params(const Symbol *kernel, void **extra, const void **params, size_t *size) {
  if (!kernel)
    return INVALID_HANDLE;
  *params = NULL;
  *size = 0;
  for (; extra && (uintptr_t)extra[0] != EXTRA_END; extra += 2)
    if ((uintptr_t)extra[0] == EXTRA_BUFFER)
      *params = extra[1];
    else
      *size = *(size_t *)extra[1];
  if (*size > kernel->size)
    return LAUNCH_OUT_OF_RESOURCES;
  /* A real driver takes a block that is too short, and the kernel reads junk. We refuse it. */
  return *size < kernel->size || (*size && !*params) ? INVALID_VALUE : SUCCESS;
}

static const Attribute *find_attribute(const Config *config, int id) {
  for (unsigned i = 0; i < config->attribute_count; i++)
    if (config->attributes[i].id == id)
      return &config->attributes[i];
  return NULL;
}

Status launch_kernel(const Config *config, const Symbol *kernel, const void *params, size_t size) {
  TRY(enter());
  if (!config->stream)
    return INVALID_HANDLE;
  TRY(check_geometry(config, kernel));
  const Attribute *priority = find_attribute(config, ATTRIBUTE_PRIORITY);
  const Attribute *cooperative = find_attribute(config, ATTRIBUTE_COOPERATIVE);
  if (config->attribute_count > 0u + !!priority + !!cooperative)
    return NOT_SUPPORTED;
  bool is_cooperative = cooperative && cooperative->value;
  if (is_cooperative && product(config->teams) >
                            resident_teams(kernel, product(config->threads), config->shared_bytes))
    return COOPERATIVE_LAUNCH_TOO_LARGE;

  bool from_client = strcmp(kernel->name, WARM_UP_KERNEL) && strcmp(kernel->name, COPY_KERNEL);
  if (from_client) {
    if (!twin_has_kernel(kernel->module->twin, kernel->name)) {
      fprintf(stderr, "simulated CUDA driver: kernel '%s' has no twin\n", kernel->name);
      return NOT_SUPPORTED;
    }
    record("launch %s", kernel->name);
    if (priority)
      record("priority %s %d %d", kernel->name, clamp_priority(priority->value),
             stream_priority(config->stream));
  }
  if ((size_t)kernel->stack > stack_limit) {
    TRY(wait_for_quiet("cuLaunchKernelEx"));
    stack_limit = kernel->stack;
  }

  Launch *queued = malloc(sizeof *queued + size);
  queued->work =
      (Work){.run = run, .needs_quiet = sets_up_a_service(kernel), .is_client_kernel = from_client};
  queued->launch = (simcuda_launch){
      .kernel = kernel->name,
      .params = size ? memcpy(queued->params, params, size) : queued->params,
      .params_size = size,
      .shared_bytes = config->shared_bytes,
      .cooperative = is_cooperative,
      .variable = variable,
      .module = kernel->module,
  };
  memcpy(queued->launch.teams, config->teams, sizeof config->teams);
  memcpy(queued->launch.threads, config->threads, sizeof config->threads);
  submit(config->stream, &queued->work);
  return SUCCESS;
}

static Status cuLaunchKernelEx(const Config *config, const Symbol *kernel, void **separate_params,
                               void **extra) {
  TRY(enter());
  if (separate_params) {
    if (extra)
      return INVALID_VALUE;
    char gathered[MOST_PARAMS_SIZE] = {0};
    for (int i = 0; i < kernel->param_count; i++)
      memcpy(gathered + kernel->params[i].offset, separate_params[i], kernel->params[i].size);
    return launch_kernel(config, kernel, gathered, kernel->size);
  }
  /* NVIDIA does not say that this works. */
  if (extra && find_attribute(config, ATTRIBUTE_COOPERATIVE))
    return NOT_SUPPORTED;
  const void *params;
  size_t size;
  TRY(find_params(kernel, extra, &params, &size));
  return launch_kernel(config, kernel, params, size);
}

const Call launch_calls[] = {CALL(cuLaunchKernelEx), {0}};
