/* One of the program's images, loaded on one device, and its kernels. */
#ifndef OFFLOAD_GOMP_IMAGE_H
#define OFFLOAD_GOMP_IMAGE_H

#include "device.h"
#include "tables.h"

/* libgomp passes one of these to say which region to run. */
struct kernel {
  struct image *image;
  const char *name;
  uint32_t dims[3];      /* that OpenACC code was compiled for, or 0 */
  uint32_t registers;    /* of an AMD kernel */
  struct read_set reads; /* what was read after its last launch */
  struct table table;
  /* Under the image's `describing` lock */
  bool described;
  uint32_t described_most;
  offload_kernel_limits limits;
};

/* A vendor's own struct for an image starts with this one. */
struct image {
  struct image *next;
  struct device *device;
  const void *source; /* what libgomp knows the image by */
  offload_handle handle;
  offload_route *route;
  uint64_t heap_generation; /* see heap_attach */
  struct kernel *kernels;
  size_t kernel_count;
  uint64_t indirect_map;
  bool holds_settings; /* its global is the device's `settings_global` */
  bool has_run_nowait; /* atomic */
  int64_t drain_ns;    /* how often a running region's output needs draining, or 0 for never */
  bool calls_host;     /* by reverse offload */
  pthread_mutex_t describing;
  struct pinning output_pinning;
};

/* Not yet loaded. `size` is that of the vendor's struct, whose other fields start as zeros. The
 * vendor names the kernels. */
void *image_new(size_t size, struct device *device, const void *source, size_t kernel_count);
void image_free(struct image *image);
/* Waits for one of the requests that load the image. */
bool image_finish_request(struct image *image, offload_request request);
/* Waits for the image's `load`, and the `share` of its output unless that is NULL. Meanwhile the
 * worker pins the segments that the first region needs. The device may still be opening. */
bool image_finish_sending(struct image *image, offload_request load, offload_request share,
                          const offload_memory *output);
/* Takes the answers to those requests. Call it last, so that nothing waits for them. */
void image_finish_pinning(struct image *image);
/* Sets `indirect_map` to a list in which device code finds a function by its host address. */
bool image_write_indirect_map(struct image *image, const uint64_t *on_host,
                              const uint64_t *on_device, size_t count);
/* The kernel's limits, and the geometry that fills the device with teams of at most that size. */
bool kernel_describe(struct kernel *kernel, uint32_t most_threads, offload_kernel_limits *limits);

#endif
