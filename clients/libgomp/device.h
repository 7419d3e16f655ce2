/* A device that the program has opened, with its own connection to the daemon. */
#ifndef OFFLOAD_GOMP_DEVICE_H
#define OFFLOAD_GOMP_DEVICE_H

#include "../device/completions.h"
#include "nowait.h"

/* A request that has the worker pin a segment, ahead of the first region that uses it. */
struct pinning {
  offload_request request; /* or 0 */
  uint64_t unused_address;
};

struct device {
  offload_device info;
  struct endpoint endpoint;
  struct heap heap;
  struct transfers transfers;
  struct streams streams;
  struct completions completions;
  struct stacks stacks;
  struct nowait_streams nowait;

  pthread_mutex_t opening;
  bool is_open; /* atomic; until then, these requests are unfinished */
  offload_request heap_request, stage_request, route_request;
  bool has_stage;
  struct pinning stage_pinning; /* finished with the first image, under libgomp's lock */

  /* The device's number and other settings, from libgomp 13. libgomp's lock covers these. */
  struct range settings_global; /* the one that libgomp knows */
  bool settings_global_is_loaded;
  int32_t settings[4];
};

/* Waits for no answer, so that the first image's requests can share the round trip. */
bool device_start_open(int index);
/* A device that may still need device_finish_open, or NULL for one that is closed. */
struct device *device_peek(int index);
/* The part of device_finish_open that waits for no worker. It starts the stage's pinning. */
bool device_take_stage(struct device *device);
bool device_finish_open(struct device *device);
/* device_peek and device_finish_open. It ends the program if the device can't be opened. */
struct device *device_at(int index);
/* No work may be unfinished, and the completion thread must have stopped. */
void device_close(int index);
void devices_after_fork(void);
void device_start_pinning(struct device *device, offload_handle segment, struct pinning *pinning);
/* Does nothing for one that was not started, or is finished. */
void device_finish_pinning(struct device *device, struct pinning *pinning);

/* Orders a synchronous operation after all OpenACC queues, as CUDA's default stream does. */
bool device_await_queues(struct device *device);
bool device_allocate(struct device *device, uint64_t size, uint64_t *address);
bool device_free(struct device *device, uint64_t address);
bool device_write(struct device *device, uint64_t address, const void *host, size_t size);
bool device_read(struct device *device, void *host, uint64_t address, size_t size);
/* Has the device's thread see to a download or an urgent launch. */
bool device_watch(struct device *device);
/* What the plugin holds but has not handed out is free too, as far as the program can tell. */
size_t device_free_memory(int index);

#endif
