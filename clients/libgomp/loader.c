#include "loader.h"

#include <stdlib.h>

#include "code.h"
#include "libgomp.h"
#include "report.h"

struct address_pair {
  uint64_t start, end;
};

static pthread_mutex_t loaded_lock = PTHREAD_MUTEX_INITIALIZER;
static struct image *loaded; /* on all devices */

static bool save_settings(struct device *device) {
  return !device->settings_global_is_loaded ||
         device_read(device, device->settings, device->settings_global.address,
                     sizeof device->settings);
}

/* libgomp fills in the device's number and its other settings. From 13 on it can do that for only
 * one image of a device, and dies with "Duplicate node" at the next; so later ones get a copy. */
static bool offer_settings(struct image *image, struct range global, struct address_pair *entry) {
  struct device *device = image->device;
  if (global.size && libgomp.release >= 13) {
    if (device->settings_global.size)
      return save_settings(device) &&
             device_write(device, global.address, device->settings, sizeof device->settings);
    device->settings_global = global;
    device->settings_global_is_loaded = image->holds_settings = true;
  }
  *entry = (struct address_pair){global.address, global.address + global.size};
  return true;
}

/* libgomp's table has the kernels, the variables and then the settings. */
static bool fill_table(struct image *image, const struct exports *exports,
                       struct address_pair *entry) {
  for (size_t i = 0; i < image->kernel_count; i++) {
    uintptr_t kernel = (uintptr_t)&image->kernels[i];
    *entry++ = (struct address_pair){kernel, kernel + 1};
  }
  for (size_t i = 0; i < exports->variable_count; i++) {
    struct range global = exports->variables[i];
    *entry++ = (struct address_pair){global.address, global.address + global.size};
  }
  return offer_settings(image, exports->settings, entry);
}

/* libgomp 12 passes neither of the last two arguments, and 13 only the first of them. */
ENTRY int GOMP_OFFLOAD_load_image(int index, unsigned version, const void *source,
                                  struct address_pair **table, uint64_t **reverse_table,
                                  const uint64_t *indirect_functions) {
  struct exports exports = {0};
  struct image *image = code_load(index, version, source, &exports);
  if (image) image_finish_pinning(image);
  int count = image ? (int)(image->kernel_count + exports.variable_count + 1) : 0;
  *table = zeroed((size_t)count, sizeof **table);
  bool ok = image && fill_table(image, &exports, *table);
  free(exports.variables);
  if (ok && libgomp.release >= 14) ok = code_map_indirect_functions(image, indirect_functions);
  if (ok && libgomp.release >= 13 && reverse_table) ok = code_set_up_reverse(image, reverse_table);
  if (!ok || !code_run_constructors(image)) {
    /* libgomp ends the program, so the requests that are still open are never finished. */
    abandon();
    return -1;
  }
  pthread_mutex_lock(&loaded_lock);
  image->next = loaded;
  loaded = image;
  pthread_mutex_unlock(&loaded_lock);
  return count;
}

/* Takes the device's image of that source off the list, or with no source its newest. */
static struct image *take_image(const struct device *device, const void *source) {
  pthread_mutex_lock(&loaded_lock);
  struct image **link = &loaded, *image;
  while ((image = *link) && (image->device != device || (source && image->source != source)))
    link = &image->next;
  if (image) *link = image->next;
  pthread_mutex_unlock(&loaded_lock);
  return image;
}

static offload_status release_memory(struct image *image) {
  struct device *device = image->device;
  offload_status status = transfers_barrier(&device->transfers);
  if (!status) status = heap_drop_globals(&device->heap, image->route);
  for (size_t i = 0; i < image->kernel_count && !status; i++)
    status = table_free(&image->kernels[i].table, &device->heap);
  if (!status && image->indirect_map) status = heap_free(&device->heap, image->indirect_map);
  return status;
}

static bool unload(struct image *image) {
  struct device *device = image->device;
  if (!code_run_destructors(image)) return false;
  if (image->holds_settings) {
    if (!save_settings(device)) return false;
    device->settings_global_is_loaded = false;
  }
  offload_status status = release_memory(image);
  offload_route_close(image->route);
  if (!status) status = offload_release(device->endpoint.client, image->handle);
  if (!status) status = code_release(image);
  image_free(image);
  return succeeded(status, "unload from", device->info.name);
}

ENTRY bool GOMP_OFFLOAD_unload_image(int index, unsigned version, const void *source) {
  (void)version;
  struct device *device = device_peek(index);
  if (is_abandoned() || !device) return true;
  if (!device_await_queues(device)) return false;
  struct image *image = take_image(device, source);
  return !image || unload(image);
}

bool images_close(struct device *device) {
  bool ok = true;
  for (struct image *image; (image = take_image(device, NULL)); image_free(image))
    ok = ok && code_run_destructors(image);
  return ok;
}
