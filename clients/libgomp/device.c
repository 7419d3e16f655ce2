#include "device.h"

#include <stdlib.h>

#include "discovery.h"
#include "report.h"

/* libgomp opens a device under a lock that every thread takes before it uses that device. The lock
 * is a bare futex, so ThreadSanitizer sees races unless libgomp has --disable-linux-futex. */
static struct device **opened;

static void make_slots(void) { opened = zeroed((size_t)listed_device_count(), sizeof *opened); }

bool device_start_open(int index) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, make_slots);
  offload_client *client;
  if (!succeeded(take_connection(&client), "open", listed_device(index)->name)) return false;

  struct device *device = opened[index] = zeroed(1, sizeof *device);
  *device = (struct device){.info = *listed_device(index),
                            .endpoint = {.client = client, .device = device->info.name},
                            .streams = {.transfers = &device->transfers},
                            .opening = PTHREAD_MUTEX_INITIALIZER};
  device->heap_request = heap_start_open(&device->heap, &device->endpoint);
  device->stage_request = transfers_start_open(&device->transfers, &device->heap);
  device->route_request =
      offload_start_route_open(client, 0, NULL, device->info.name, false, &device->endpoint.route);
  completions_init(&device->completions, &device->streams);
  stacks_init(&device->stacks, &device->heap);
  nowait_init(&device->nowait, &device->streams, &device->stacks);
  return true;
}

/* No image is named, so this needs no code in the worker. */
void device_start_pinning(struct device *device, offload_handle segment, struct pinning *pinning) {
  pinning->request = offload_start_locate(device->endpoint.client, segment, 0, device->info.name,
                                          &pinning->unused_address);
}

void device_finish_pinning(struct device *device, struct pinning *pinning) {
  /* A segment that could not be pinned is tried again when it is used, which reports the cause. */
  if (pinning->request) offload_finish(device->endpoint.client, pinning->request);
  pinning->request = 0;
}

/* With `opening` held. */
static bool take_stage(struct device *device) {
  if (device->has_stage) return true;
  if (!succeeded(transfers_finish_open(&device->transfers, device->stage_request),
                 "share memory with", device->info.name))
    return false;
  device_start_pinning(device, device->transfers.stage.handle, &device->stage_pinning);
  return device->has_stage = true;
}

bool device_take_stage(struct device *device) {
  pthread_mutex_lock(&device->opening);
  bool has_stage = take_stage(device);
  pthread_mutex_unlock(&device->opening);
  return has_stage;
}

static bool finish_requests(struct device *device) {
  const char *name = device->info.name;
  return take_stage(device) &&
         succeeded(offload_finish(device->endpoint.client, device->route_request), "open", name) &&
         succeeded(heap_finish_open(&device->heap, device->heap_request), "allocate memory on",
                   name);
}

bool device_finish_open(struct device *device) {
  if (__atomic_load_n(&device->is_open, __ATOMIC_ACQUIRE)) return true;
  pthread_mutex_lock(&device->opening);
  bool is_open = device->is_open || finish_requests(device);
  __atomic_store_n(&device->is_open, is_open, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&device->opening);
  return is_open;
}

struct device *device_peek(int index) { return opened ? opened[index] : NULL; }

struct device *device_at(int index) {
  struct device *device = device_peek(index);
  if (device && !device_finish_open(device)) exit_now("offloading failed");
  return device;
}

void device_close(int index) {
  struct device *device = opened[index];
  opened[index] = NULL;
  offload_disconnect(device->endpoint.client);
  streams_destroy(&device->streams);
  heap_destroy(&device->heap);
  free(device);
}

/* A child that is forked before any device is opened can offload like any other process. */
void devices_after_fork(void) {
  discovery_after_fork();
  for (int i = 0; i < listed_device_count(); i++)
    if (device_peek(i)) abandon();
}

bool device_await_queues(struct device *device) {
  if (is_abandoned()) return true;
  offload_status status = streams_wait_blocking(&device->streams);
  if (status) abandon();
  return succeeded(status, "finish asynchronous work on", device->info.name);
}

bool device_allocate(struct device *device, uint64_t size, uint64_t *address) {
  offload_status status = heap_allocate(&device->heap, size, address);
  if (is_memory_shortage(status)) {
    stacks_free_idle(&device->stacks);
    status = heap_allocate(&device->heap, size, address);
  }
  /* Asynchronous work gives its memory and its stacks back when it is retired. */
  if (is_memory_shortage(status) && !(status = streams_wait_all(&device->streams))) {
    stacks_free_idle(&device->stacks);
    status = heap_allocate(&device->heap, size, address);
  }
  return !status ||
         report("can't allocate %ju bytes on %s: %s", size, device->info.name, offload_error());
}

bool device_free(struct device *device, uint64_t address) {
  return succeeded(transfers_free(&device->transfers, address), "free memory on",
                   device->info.name);
}

bool device_write(struct device *device, uint64_t address, const void *host, size_t size) {
  return succeeded(transfers_write(&device->transfers, (struct range){address, size}, host),
                   "copy to", device->info.name);
}

bool device_read(struct device *device, void *host, uint64_t address, size_t size) {
  return succeeded(transfers_read(&device->transfers, (struct range){address, size}, host),
                   "copy from", device->info.name);
}

bool device_watch(struct device *device) {
  return succeeded(completions_wake(&device->completions), "queue work on", device->info.name);
}

size_t device_free_memory(int index) {
  struct device *device = device_at(index);
  const offload_device *listed = listed_device(index);
  uint64_t bytes;
  if (device && !heap_available(&device->heap, &bytes)) return bytes;
  return listed->memory - MIN(listed->memory, listed->memory_used);
}
