/* Loads GCC's AMD images. Their variables may have no symbol that the runtime can find, and are
 * listed by address in a table of the loaded code. So the whole code object is one global. */
#include "../code.h"

#include <stdlib.h>
#include <string.h>

#include "../discovery.h"
#include "../libgomp.h"
#include "code_object.h"
#include "gcn_image.h"
#include "launch.h"

#define WHOLE_CODE_OBJECT "__executable_start"

enum {
  GCC_12_FORMAT = 2,
  NEWEST_FORMAT = 3,
  /* The list of kernels starts with the two that run the constructors and the destructors. */
  CONSTRUCTORS = 0,
  DESTRUCTORS,
  FIRST_REGION,
  /* The output block is small, and a region waits while it is full. */
  DRAIN_NS = 1000000,
};

static struct kernel describe_kernel(struct image *image, size_t index) {
  const struct gcc_image *source = image->source;
  const struct gcc_kernel *listed = &source->kernels[index];
  struct kernel kernel = {
      .image = image, .name = listed->name, .registers = (uint32_t)listed->vector_registers};
  for (int axis = 0; axis < 3; axis++) kernel.dims[axis] = (uint32_t)MAX(listed->dims[axis], 0);
  return kernel;
}

static struct gcn_image *new_image(struct device *device, unsigned version,
                                   const struct gcc_image *source) {
  size_t count = source->kernel_count - FIRST_REGION;
  struct gcn_image *gcn = image_new(sizeof *gcn, device, source, count);
  gcn->image.drain_ns = DRAIN_NS;
  gcn->has_stacks = image_format(version) > GCC_12_FORMAT;
  gcn->has_pool = is_from_gcc_14_on(version);
  gcn->indirect_count = is_from_gcc_14_on(version) ? source->counts[0] : 0;
  pthread_mutex_init(&gcn->reading, NULL);
  for (size_t i = 0; i < count; i++)
    gcn->image.kernels[i] = describe_kernel(&gcn->image, FIRST_REGION + i);
  return gcn;
}

/* The first round trip, which is also that of a device that has just been opened. */
static bool send_code(struct gcn_image *gcn) {
  struct image *image = &gcn->image;
  const struct gcc_image *source = image->source;
  offload_client *client = image->device->endpoint.client;
  offload_file file = {source->code->data, source->code->size};
  offload_request share = offload_start_share(client, sizeof(struct output_block), &gcn->output);
  offload_request load = offload_start_load(client, &file, 1, false, &image->handle);
  return image_finish_sending(image, load, share, &gcn->output);
}

/* The second round trip. */
static bool locate(struct gcn_image *gcn) {
  struct image *image = &gcn->image;
  struct device *device = image->device;
  offload_client *client = device->endpoint.client;
  const char *name = device->info.name;
  offload_memory whole;
  offload_request requests[] = {
      offload_start_route_open(client, image->handle, NULL, name, true, &image->route),
      offload_start_locate(client, gcn->output.handle, image->handle, name, &gcn->output_address),
      offload_start_variable(client, image->handle, WHOLE_CODE_OBJECT, name, &whole),
  };
  if (!device_finish_open(device)) return false;
  for (size_t i = 0; i < sizeof requests / sizeof *requests; i++)
    if (!image_finish_request(image, requests[i])) return false;
  gcn->base = whole.address;
  return succeeded(heap_add_global(&device->heap, &whole, image->route), "load code on", name);
}

/* The heap's first word is its size. */
static bool make_heap(struct gcn_image *gcn) {
  struct device *device = gcn->image.device;
  uint64_t size = gcn_options()->heap_size;
  if (!device_allocate(device, sizeof size + size, &gcn->heap))
    return report("that was for device code's malloc; GCN_HEAP_SIZE sets the size in bytes");
  return device_write(device, gcn->heap, &size, sizeof size);
}

/* All zero if the image has no such symbol. */
static struct range find_symbol(const struct gcn_image *gcn, const char *name) {
  const struct gcc_image *source = gcn->image.source;
  struct range symbol = code_object_symbol(source->code, name);
  if (symbol.address) symbol.address += gcn->base;
  return symbol;
}

static bool read_table(struct gcn_image *gcn, const char *name, void *table, size_t size) {
  if (!size) return true;
  uint64_t address = find_symbol(gcn, name).address;
  if (!address) return report("this program's device code lacks GCC's table %s", name);
  return device_read(gcn->image.device, table, address, size);
}

static bool set_if_present(struct gcn_image *gcn, const char *name, const void *value,
                           size_t size) {
  uint64_t address = find_symbol(gcn, name).address;
  return !address || device_write(gcn->image.device, address, value, size);
}

static bool find_exports(struct gcn_image *gcn, int index, struct exports *exports) {
  /* The table holds each variable's address and then its size. */
  size_t size = exports->variable_count * sizeof *exports->variables;
  if (!read_table(gcn, ".offload_var_table", exports->variables, size)) return false;
  exports->settings = find_symbol(gcn, libgomp.release >= 13 ? SETTINGS : DEVICE_NUMBER);
  /* Later libgomps don't fill in the number that code from GCC 12 has. */
  int32_t number = openmp_device_number(index);
  return libgomp.release < 13 || set_if_present(gcn, DEVICE_NUMBER, &number, sizeof number);
}

struct image *code_load(int index, unsigned version, const void *described,
                        struct exports *exports) {
  const struct gcc_image *source = described;
  if (image_format(version) < GCC_12_FORMAT || image_format(version) > NEWEST_FORMAT)
    return refuse_format(version);
  struct gcn_image *gcn = new_image(device_peek(index), version, source);
  exports->variable_count = source->counts[is_from_gcc_14_on(version)];
  exports->variables = zeroed(exports->variable_count, sizeof *exports->variables);
  bool ok = send_code(gcn) && locate(gcn) && make_heap(gcn) && find_exports(gcn, index, exports);
  return ok ? &gcn->image : NULL;
}

bool code_map_indirect_functions(struct image *image, const uint64_t *on_host) {
  struct gcn_image *gcn = as_gcn(image);
  size_t count = gcn->indirect_count;
  if (!count) return true;
  uint64_t *on_device = zeroed(count, sizeof *on_device);
  bool ok = read_table(gcn, ".offload_ind_func_table", on_device, count * sizeof *on_device) &&
            image_write_indirect_map(image, on_host, on_device, count) &&
            set_if_present(gcn, INDIRECT_MAP, &image->indirect_map, sizeof image->indirect_map);
  free(on_device);
  return ok;
}

bool code_set_up_reverse(struct image *image, uint64_t **table) {
  struct gcn_image *gcn = as_gcn(image);
  /* This is not linked in if only host code has `device(ancestor : 1)`. */
  image->calls_host = find_symbol(gcn, "GOMP_target_ext").address;
  *table = image->calls_host ? zeroed(image->kernel_count, sizeof **table) : NULL;
  return !*table ||
         read_table(gcn, ".offload_func_table", *table, image->kernel_count * sizeof **table);
}

static bool run_for_loader(struct image *image, size_t index) {
  struct kernel kernel = describe_kernel(image, index);
  struct region region = gcn_region(&kernel, 1, 1, false);
  return region_run_for_loader(&region);
}

bool code_run_constructors(struct image *image) { return run_for_loader(image, CONSTRUCTORS); }

bool code_run_destructors(struct image *image) { return run_for_loader(image, DESTRUCTORS); }

offload_status code_release(struct image *image) {
  struct gcn_image *gcn = as_gcn(image);
  offload_status status = heap_free(&image->device->heap, gcn->heap);
  return status ? status : offload_release(image->device->endpoint.client, gcn->output.handle);
}
