/* Loads GCC's NVIDIA images, which name their variables for the driver to find. */
#include "../code.h"

#include <stdlib.h>
#include <string.h>

#include "../libgomp.h"
#include "../regions.h"
#include "../report.h"
#include "../reverse.h"
#include "globals.h"
#include "ptx_image.h"
#include "units.h"

#define MAILBOX "__gomp_rev_offload_var"

enum { NEWEST_FORMAT = 1, DRAIN_NS = 20000000 };

/* The requests that need only the image's handle, and so share one round trip. */
struct requests {
  offload_request route, locate_output;
  uint64_t output_address;
  struct lookup *variables, settings, old_device_number, clock_tick, output_pointer;
};

static struct image *new_image(struct device *device, unsigned version,
                               const struct gcc_image *source) {
  struct ptx_image *ptx = image_new(sizeof *ptx, device, source, source->function_count);
  ptx->indirect_count = is_from_gcc_14_on(version) ? source->indirect_count : 0;
  pthread_mutex_init(&ptx->output.lock, NULL);
  pthread_mutex_init(&ptx->answering, NULL);
  for (size_t i = 0; i < source->function_count; i++) {
    struct kernel *kernel = &ptx->image.kernels[i];
    kernel->name = source->functions[i].name;
    for (int axis = 0; axis < 3; axis++) kernel->dims[axis] = source->functions[i].dims[axis];
  }
  return &ptx->image;
}

/* The first round trip, which is also that of a device that has just been opened. */
static bool send_code(struct image *image) {
  offload_client *client = image->device->endpoint.client;
  bool prints = units_print(image->source);
  image->drain_ns = prints ? DRAIN_NS : 0;
  offload_request share = prints ? output_start_share(client, &as_ptx(image)->output) : 0;
  /* Last, so that the worker sees to the other requests while the daemon reads this long one. */
  offload_request load = units_start_load(client, image->source, &image->handle);
  return image_finish_sending(image, load, share, prints ? &as_ptx(image)->output.ring : NULL);
}

static void start_requests(struct image *image, struct requests *requests) {
  const struct gcc_image *source = image->source;
  const struct endpoint *endpoint = &image->device->endpoint;
  requests->route = offload_start_route_open(endpoint->client, image->handle, NULL,
                                             endpoint->device, true, &image->route);
  if (image->drain_ns) {
    requests->locate_output =
        offload_start_locate(endpoint->client, as_ptx(image)->output.ring.handle, image->handle,
                             endpoint->device, &requests->output_address);
    lookup_start(image, &requests->output_pointer, OUTPUT_POINTER, false);
  }
  for (size_t i = 0; i < source->variable_count; i++)
    lookup_start(image, &requests->variables[i], source->variables[i], false);
  lookup_start(image, &requests->clock_tick, "__nvptx_clocktick", true);
  if (libgomp.release >= 13) {
    lookup_start(image, &requests->settings, SETTINGS, true);
    /* Code from GCC 12 has its device's number here, which later libgomps don't fill in. */
    lookup_start(image, &requests->old_device_number, DEVICE_NUMBER, true);
  } else {
    lookup_start(image, &requests->settings, DEVICE_NUMBER, true);
  }
}

static bool find_exports(struct image *image, struct requests *requests, struct exports *exports) {
  for (size_t i = 0; i < exports->variable_count; i++) {
    if (!lookup_finish(image, &requests->variables[i])) return false;
    const offload_memory *global = &requests->variables[i].found;
    exports->variables[i] = (struct range){global->address, global->size};
  }
  if (!lookup_finish(image, &requests->settings)) return false;
  const offload_memory *global = &requests->settings.found;
  exports->settings = (struct range){global->address, global->size};
  return true;
}

static bool set_runtime_globals(struct image *image, struct requests *requests, int32_t index) {
  double tick = 1e-3 / image->device->info.clock_khz; /* in seconds */
  if (image->drain_ns && !image_finish_request(image, requests->locate_output)) return false;
  return lookup_finish_and_set(image, &requests->output_pointer, &requests->output_address,
                               sizeof requests->output_address) &&
         lookup_finish_and_set(image, &requests->clock_tick, &tick, sizeof tick) &&
         lookup_finish_and_set(image, &requests->old_device_number, &index, sizeof index);
}

/* The second round trip. */
static bool resolve(struct image *image, int index, struct exports *exports) {
  struct requests requests = {0};
  requests.variables = zeroed(exports->variable_count, sizeof *requests.variables);
  start_requests(image, &requests);
  bool ok = device_finish_open(image->device) && image_finish_request(image, requests.route) &&
            find_exports(image, &requests, exports) && set_runtime_globals(image, &requests, index);
  free(requests.variables);
  return ok;
}

struct image *code_load(int index, unsigned version, const void *described,
                        struct exports *exports) {
  const struct gcc_image *source = described;
  if (image_format(version) > NEWEST_FORMAT) return refuse_format(version);
  struct image *image = new_image(device_peek(index), version, source);
  exports->variable_count = source->variable_count;
  exports->variables = zeroed(source->variable_count, sizeof *exports->variables);
  return send_code(image) && resolve(image, index, exports) ? image : NULL;
}

bool code_map_indirect_functions(struct image *image, const uint64_t *on_host) {
  size_t count = as_ptx(image)->indirect_count;
  if (!count) return true;
  uint64_t *on_device;
  struct lookup pointer;
  lookup_start(image, &pointer, INDIRECT_MAP, true);
  bool ok = read_function_table(image, "$offload_ind_func_table", count, &on_device);
  for (size_t i = 0; i < count && ok; i++)
    if (!on_device || !on_device[i]) ok = report_null_function(image, "an `indirect` function");
  ok = ok && image_write_indirect_map(image, on_host, on_device, count) &&
       lookup_finish_and_set(image, &pointer, &image->indirect_map, sizeof image->indirect_map);
  free(on_device);
  return ok;
}

static bool share_mailbox(struct image *image) {
  const struct endpoint *endpoint = &image->device->endpoint;
  offload_memory *mailbox = &as_ptx(image)->mailbox;
  struct lookup pointer;
  uint64_t address;
  lookup_start(image, &pointer, MAILBOX, false);
  offload_status status = offload_share(endpoint->client, sizeof(struct reverse_call), mailbox);
  if (!status)
    status = offload_locate(endpoint->client, mailbox->handle, image->handle, endpoint->device,
                            &address);
  image->calls_host = !status;
  return succeeded(status, "share memory with", endpoint->device) &&
         lookup_finish_and_set(image, &pointer, &address, sizeof address);
}

bool code_set_up_reverse(struct image *image, uint64_t **table) {
  const struct gcc_image *source = image->source;
  bool any = false;
  *table = NULL;
  /* The mailbox is not linked in if only host code has `device(ancestor : 1)`. */
  if (!units_mention(source, MAILBOX)) return true;
  if (!read_function_table(image, "$offload_func_table", source->function_count, table))
    return false;
  for (size_t i = 0; i < source->function_count; i++) {
    bool present = *table && (*table)[i];
    if (!present && strstr(source->functions[i].name, "$nohost"))
      return report_null_function(image, source->functions[i].name);
    any |= present;
  }
  if (any) return share_mailbox(image);
  free(*table);
  *table = NULL;
  return true;
}

/* Constructors and destructors, from GCC 15. OpenMP code needs a soft stack; OpenACC's has none. */
static bool run_if_present(struct image *image, const char *plain, const char *with_stack) {
  struct kernel kernel = {.image = image, .name = plain};
  struct region region = {.kernel = &kernel, .teams = 1, .threads = {1}};
  if (!units_mention(image->source, plain)) return true;
  if (units_mention(image->source, with_stack)) {
    kernel.name = with_stack;
    region.stack_size = region.args[region.arg_count++] = STACK_PER_WARP; /* the stack's top */
    region.stack_args = 1;
  }
  return region_run_for_loader(&region);
}

bool code_run_constructors(struct image *image) {
  return run_if_present(image, "__do_global_ctors__entry", "__do_global_ctors__entry__mgomp");
}

bool code_run_destructors(struct image *image) {
  return run_if_present(image, "__do_global_dtors__entry", "__do_global_dtors__entry__mgomp");
}

offload_status code_release(struct image *image) {
  offload_client *client = image->device->endpoint.client;
  offload_handle mailbox = as_ptx(image)->mailbox.handle, ring = as_ptx(image)->output.ring.handle;
  offload_status status = mailbox ? offload_release(client, mailbox) : OFFLOAD_OK;
  return !status && ring ? offload_release(client, ring) : status;
}
