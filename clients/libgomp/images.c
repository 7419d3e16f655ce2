/* Loads GCC's images, and gives libgomp the device addresses of what is in them. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

enum { NEWEST_PTX_FORMAT = 1, INDIRECT_SINCE_VERSION = 3 };

struct address_pair {
  uint64_t start, end;
};

bool describe_kernel(struct kernel *kernel, uint32_t most_threads, offload_kernel_limits *limits) {
  struct image *image = kernel->image;
  struct device *device = image->device;
  pthread_mutex_lock(&device->lock);
  bool known = kernel->described && kernel->described_most == most_threads;
  *limits = kernel->limits;
  pthread_mutex_unlock(&device->lock);
  if (known) return true;
  offload_status status = offload_describe(device->client, image->handle, kernel->name,
                                           device->info.name, 0, most_threads, limits);
  if (!succeeded(status, "prepare", kernel->name)) return false;
  pthread_mutex_lock(&device->lock);
  kernel->described = true;
  kernel->described_most = most_threads;
  kernel->limits = *limits;
  pthread_mutex_unlock(&device->lock);
  return true;
}

static offload_status find_global(struct image *image, const char *name, struct range *range) {
  struct device *device = image->device;
  offload_memory global;
  *range = (struct range){0, 0};
  offload_status status =
      offload_variable(device->client, image->handle, name, device->info.name, &global);
  if (status) return status;
  heap_add_global(image, &global);
  *range = (struct range){global.address, global.size};
  return OFFLOAD_OK;
}

/* Succeeds, with a size of 0, if the image has no such global. */
static bool find_optional_global(struct image *image, const char *name, struct range *range) {
  *range = (struct range){0, 0};
  if (!units_mention(image->source, name)) return true;
  offload_status status = find_global(image, name, range);
  return status == OFFLOAD_INVALID_ARGUMENT || succeeded(status, "find variable", name);
}

static bool set_optional_global(struct image *image, const char *name, const void *value,
                                size_t size) {
  struct range global;
  return find_optional_global(image, name, &global) &&
         (!global.size || device_write(image->device, global.address, value, size));
}

bool share_with_image(struct image *image, const char *pointer, size_t size,
                      offload_memory *segment) {
  struct device *device = image->device;
  struct range global;
  uint64_t address;
  if (!succeeded(find_global(image, pointer, &global), "find variable", pointer)) return false;
  offload_status status = offload_share(device->client, size, segment);
  if (!status)
    status =
        offload_locate(device->client, segment->handle, image->handle, device->info.name, &address);
  return succeeded(status, "share memory with", device->info.name) &&
         device_write(device, global.address, &address, sizeof address);
}

bool read_function_table(struct image *image, const char *name, size_t count, uint64_t **table) {
  struct range global;
  *table = NULL;
  if (!find_optional_global(image, name, &global)) return false;
  if (!global.size) return true;
  *table = zeroed(count, sizeof **table);
  return device_read(image->device, *table, global.address, count * sizeof **table);
}

bool report_null_function(struct image *image, const char *name) {
  const offload_device *info = &image->device->info;
  return report("the compiler in %s's driver (CUDA %u.%u) gave %s no address, so calls to it would "
                "go astray; update the driver",
                info->name, info->driver_version / 1000, info->driver_version % 1000 / 10, name);
}

/* Device code finds an indirect function by its host address, in a list that ends with 0. */
static bool map_indirect_functions(struct image *image, const uint64_t *on_host, size_t count) {
  uint64_t *on_device, *pairs = zeroed(2 * count + 1, sizeof *pairs);
  size_t size = (2 * count + 1) * sizeof *pairs;
  bool ok = read_function_table(image, "$offload_ind_func_table", count, &on_device);
  for (size_t i = 0; i < count && ok; i++) {
    pairs[2 * i] = on_host[i];
    pairs[2 * i + 1] = on_device ? on_device[i] : 0;
    if (!pairs[2 * i + 1]) ok = report_null_function(image, "an `indirect` function");
  }
  ok = ok && device_allocate(image->device, size, &image->indirect_map) &&
       device_write(image->device, image->indirect_map, pairs, size) &&
       set_optional_global(image, "__gomp_indirect_addr_map", &image->indirect_map, sizeof *pairs);
  free(on_device);
  free(pairs);
  return ok;
}

/* Constructors and destructors, from GCC 15. OpenMP code needs a soft stack; OpenACC's has none. */
static bool run_if_present(struct image *image, const char *plain, const char *with_stack) {
  struct kernel kernel = {.image = image};
  struct region region = {.kernel = &kernel, .teams = 1, .threads = {1}, .asynchronous = true};
  struct range stack;
  if (!units_mention(image->source, plain)) return true;
  if (!units_mention(image->source, with_stack)) {
    kernel.name = plain;
    return run_region(&region);
  }
  if (!stack_borrow(image->device, STACK_PER_WARP, &stack)) return false;
  kernel.name = with_stack;
  region.args[region.arg_count++] = stack.address + STACK_PER_WARP;
  bool ran = run_region(&region);
  stack_return(image->device, stack);
  return ran;
}

static bool run_destructors(struct image *image) {
  return run_if_present(image, "__do_global_dtors__entry", "__do_global_dtors__entry__mgomp");
}

static bool save_settings(struct device *device) {
  return !device->settings_image ||
         device_read(device, device->settings, device->settings_global.address,
                     sizeof device->settings);
}

/* libgomp fills in the device's number and its other settings. From 13 on it can do that for only
 * one image of a device, and dies with "Duplicate node" at the next; so later ones get a copy. */
static bool offer_settings(struct image *image, struct address_pair *entry) {
  struct device *device = image->device;
  const char *name = libgomp.release >= 13 ? "__gomp_additional_icvs" : "__gomp_device_num";
  struct range global;
  if (!find_optional_global(image, name, &global)) return false;
  if (global.size && libgomp.release >= 13) {
    if (device->settings_global.size)
      return save_settings(device) &&
             device_write(device, global.address, device->settings, sizeof device->settings);
    device->settings_global = global;
    device->settings_image = image;
  }
  *entry = (struct address_pair){global.address, global.address + global.size};
  return true;
}

static bool fill_table(struct image *image, struct address_pair *entry) {
  const struct gcc_image *source = image->source;
  struct range global;
  for (size_t i = 0; i < source->function_count; i++) {
    struct kernel *kernel = &image->kernels[i];
    *kernel = (struct kernel){.image = image, .name = source->functions[i].name};
    memcpy(kernel->dims, source->functions[i].dims, sizeof kernel->dims);
    *entry++ = (struct address_pair){(uintptr_t)kernel, (uintptr_t)kernel + 1};
  }
  for (size_t i = 0; i < source->variable_count; i++) {
    const char *name = source->variables[i];
    if (!succeeded(find_global(image, name, &global), "find variable", name)) return false;
    *entry++ = (struct address_pair){global.address, global.address + global.size};
  }
  return offer_settings(image, entry);
}

static bool open_image(struct image *image) {
  struct device *device = image->device;
  offload_status status = units_load(device->client, image->source, &image->handle);
  if (!status)
    status = offload_route_open(device->client, image->handle, NULL, device->info.name, true,
                                &image->route);
  return succeeded(status, "load this program's device code on", device->info.name);
}

static void free_image(struct image *image) {
  free(image->kernels);
  free(image);
}

static bool release_image(struct image *image) {
  struct device *device = image->device;
  offload_client *client = device->client;
  bool ok = true;
  if (device->settings_image == image) {
    ok = save_settings(device);
    device->settings_image = NULL;
  }
  ok = ok && traffic_settle(device) && heap_drop_globals(image) && tables_free(image);
  offload_route_close(image->route);
  if (image->indirect_map) ok = ok && device_free(device, image->indirect_map);
  offload_handle handles[] = {image->handle, image->mailbox.handle, image->output.handle};
  for (size_t i = 0; i < sizeof handles / sizeof *handles; i++)
    if (handles[i])
      ok = ok && succeeded(offload_release(client, handles[i]), "unload from", device->info.name);
  free_image(image);
  return ok;
}

/* libgomp 12 passes neither of the last two arguments, and 13 only the first of them. */
ENTRY int GOMP_OFFLOAD_load_image(int index, unsigned version, const struct gcc_image *source,
                                  struct address_pair **table, uint64_t **reverse_table,
                                  const uint64_t *indirect_functions) {
  if ((version & 0xffff) > NEWEST_PTX_FORMAT) {
    report("this program's device code has format %u, from a GCC newer than this offloadd",
           version & 0xffff);
    return -1;
  }
  struct device *device = device_at(index);
  struct image *image = zeroed(1, sizeof *image);
  *image = (struct image){.device = device,
                          .source = source,
                          .kernels = zeroed(source->function_count, sizeof *image->kernels),
                          .answering = PTHREAD_MUTEX_INITIALIZER,
                          .printing = PTHREAD_MUTEX_INITIALIZER};
  int count = (int)(source->function_count + source->variable_count + 1);
  size_t indirect_count = version >> 16 >= INDIRECT_SINCE_VERSION ? source->indirect_count : 0;
  double seconds_per_tick = 1e-3 / device->info.clock_khz;
  *table = zeroed((size_t)count, sizeof **table);

  bool ok = open_image(image) && fill_table(image, *table) &&
            set_optional_global(image, "__nvptx_clocktick", &seconds_per_tick, sizeof(double));
  /* Code from GCC 12 has its device's number here, which later libgomps don't fill in. */
  if (ok && libgomp.release >= 13)
    ok = set_optional_global(image, "__gomp_device_num", &index, sizeof index);
  if (ok && units_print(source)) ok = output_set_up(image);
  if (ok && libgomp.release >= 14 && indirect_count)
    ok = map_indirect_functions(image, indirect_functions, indirect_count);
  if (ok && libgomp.release >= 13 && reverse_table) ok = reverse_set_up(image, reverse_table);
  if (!ok ||
      !run_if_present(image, "__do_global_ctors__entry", "__do_global_ctors__entry__mgomp")) {
    /* libgomp ends the program. */
    abandon();
    return -1;
  }
  pthread_mutex_lock(&device->lock);
  image->next = device->images;
  device->images = image;
  pthread_mutex_unlock(&device->lock);
  return count;
}

ENTRY bool GOMP_OFFLOAD_unload_image(int index, unsigned version, const struct gcc_image *source) {
  (void)version;
  struct device *device = device_at(index);
  if (is_abandoned() || !device) return true;
  if (!queues_drain(device)) return false;
  pthread_mutex_lock(&device->lock);
  struct image **link = &device->images;
  while (*link && (*link)->source != source) link = &(*link)->next;
  struct image *image = *link;
  if (image) *link = image->next;
  pthread_mutex_unlock(&device->lock);
  return !image || (run_destructors(image) && release_image(image));
}

bool images_close(struct device *device) {
  bool ok = true;
  for (struct image *image = device->images; image; image = image->next)
    ok = ok && run_destructors(image);
  for (struct image *image; (image = device->images); free_image(image))
    device->images = image->next;
  return ok;
}
