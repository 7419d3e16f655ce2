#include "image.h"

#include <stdlib.h>

#include "report.h"

void *image_new(size_t size, struct device *device, const void *source, size_t kernel_count) {
  struct image *image = zeroed(1, size);
  *image = (struct image){.device = device,
                          .source = source,
                          .heap_generation = HEAP_FIRST_GENERATION,
                          .kernels = zeroed(kernel_count, sizeof *image->kernels),
                          .kernel_count = kernel_count,
                          .describing = PTHREAD_MUTEX_INITIALIZER};
  for (size_t i = 0; i < kernel_count; i++) image->kernels[i].image = image;
  return image;
}

void image_free(struct image *image) {
  free(image->kernels);
  free(image);
}

bool image_finish_request(struct image *image, offload_request request) {
  struct device *device = image->device;
  return succeeded(offload_finish(device->endpoint.client, request),
                   "load this program's device code on", device->info.name);
}

bool image_finish_sending(struct image *image, offload_request load, offload_request share,
                          const offload_memory *output) {
  if (!device_take_stage(image->device) || (output && !image_finish_request(image, share)))
    return false;
  if (output) device_start_pinning(image->device, output->handle, &image->output_pinning);
  return image_finish_request(image, load);
}

void image_finish_pinning(struct image *image) {
  device_finish_pinning(image->device, &image->output_pinning);
  device_finish_pinning(image->device, &image->device->stage_pinning);
}

bool image_write_indirect_map(struct image *image, const uint64_t *on_host,
                              const uint64_t *on_device, size_t count) {
  /* Pairs of a host and a device address, and then a 0. */
  size_t size = (2 * count + 1) * sizeof(uint64_t);
  uint64_t *pairs = zeroed(1, size);
  for (size_t i = 0; i < count; i++) {
    pairs[2 * i] = on_host[i];
    pairs[2 * i + 1] = on_device[i];
  }
  bool ok = device_allocate(image->device, size, &image->indirect_map) &&
            device_write(image->device, image->indirect_map, pairs, size);
  free(pairs);
  return ok;
}

bool kernel_describe(struct kernel *kernel, uint32_t most_threads, offload_kernel_limits *limits) {
  struct image *image = kernel->image;
  const struct endpoint *endpoint = &image->device->endpoint;
  pthread_mutex_lock(&image->describing);
  bool known = kernel->described && kernel->described_most == most_threads;
  *limits = kernel->limits;
  pthread_mutex_unlock(&image->describing);
  if (known) return true;
  offload_status status = offload_describe(endpoint->client, image->handle, kernel->name,
                                           endpoint->device, 0, most_threads, limits);
  if (!succeeded(status, "prepare", kernel->name)) return false;
  pthread_mutex_lock(&image->describing);
  kernel->described = true;
  kernel->described_most = most_threads;
  kernel->limits = *limits;
  pthread_mutex_unlock(&image->describing);
  return true;
}
