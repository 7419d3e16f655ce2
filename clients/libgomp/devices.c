/* Which devices the program sees, and a connection to the daemon for each one in use. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "plugin.h"

enum {
  /* Waking from sleep takes tens of microseconds, which only a long region can hide. */
  SPIN_NS = 20000000,
  NEEDS_SHARED_MEMORY = 0x20,
  NEEDS_SELF_MAPS = 0x400,
  NEEDS_MET = 0x10 | 0x80, /* unified_address and reverse_offload */
};

static offload_device *listed;
/* libgomp opens a device under a lock that every thread takes before it uses that device. The lock
 * is a bare futex, so ThreadSanitizer sees races unless libgomp has --disable-linux-futex. */
static struct device **opened;
static int count;
static offload_client *spare_connection;
static char *unreported_reason;

struct device *device_at(int index) { return opened[index]; }

static bool is_set(const char *name) {
  const char *value = getenv(name);
  return value && *value && strcmp(value, "0");
}

static offload_status connect_to_daemon(offload_client **client) {
  const char *policy = getenv("OMP_WAIT_POLICY");
  char name[64];
  snprintf(name, sizeof name, "%s", program_invocation_short_name);
  /* The protocol's text is UTF-8, and a file's name need not be. */
  for (char *at = name; *at; at++)
    if (*at & 0x80) *at = '?';
  offload_options options = {.name = name,
                             .private_worker = !is_set("OFFLOAD_SHARE"),
                             .spin_ns = policy && !strcasecmp(policy, "passive") ? -1 : SPIN_NS};
  return offload_connect(&options, client);
}

static bool host_is_allowed(void) {
  const char *type = getenv("ACC_DEVICE_TYPE");
  return is_set("OFFLOAD_ALLOW_HOST") || (type && !strcasecmp(type, "host"));
}

/* Ends the program, unless the user allows the host. */
static void fall_back(const char *reason) {
  if (host_is_allowed()) {
    report("running on the host: %s", reason);
    return;
  }
  report("%s\n  to run on the host instead: offload exec --allow-host", reason);
  die();
}

static void report_late_code(void) {
  if (!is_abandoned() && find_offload_code().present)
    report("a library's regions ran on the host: %s", unreported_reason);
}

static char *text_of(const char *format, ...) {
  char *text;
  va_list arguments;
  va_start(arguments, format);
  if (vasprintf(&text, format, arguments) < 0) abort();
  va_end(arguments);
  return text;
}

static bool is_usable(const offload_device *device) {
  return !strcmp(device->backend, "cuda") && !strcmp(device->state, "ready");
}

/* As CUDA reads CUDA_VISIBLE_DEVICES: by number, or by the start of a UUID. */
static bool is_named(const offload_device *device, const char *name, size_t length) {
  const char *number = device->name + strlen("cuda:");
  if (strcmp(device->backend, "cuda")) return false;
  if (length > strlen("GPU-") && !strncmp(device->uuid, name, length)) return true;
  return strlen(number) == length && !strncmp(number, name, length);
}

static void choose_devices(offload_device *all, size_t total, const char *visible) {
  listed = zeroed(total, sizeof *listed);
  opened = zeroed(total, sizeof *opened);
  for (size_t i = 0; i < total && !visible; i++)
    if (is_usable(&all[i])) listed[count++] = all[i];
  for (const char *name = visible; name && (size_t)count < total; name++) {
    size_t length = strcspn(name, ","), i = 0;
    while (i < total && !is_named(&all[i], name, length)) i++;
    if (i == total) break;
    if (is_usable(&all[i])) listed[count++] = all[i];
    if (!*(name += length)) break;
  }
}

static char *explain_no_device(const offload_device *all, size_t total, const char *visible) {
  char *text = text_of("offloadd has no NVIDIA device ready (`offload devices` tells more)");
  for (const offload_device *each = all; each < all + total; each++) {
    char *longer =
        text_of("%s\n  %s (%s): %s %s", text, each->name, each->isa, each->state, each->reason);
    free(text);
    text = longer;
  }
  if (!visible) return text;
  char *longer = text_of("%s\n  CUDA_VISIBLE_DEVICES is '%s'", text, visible);
  free(text);
  return longer;
}

/* NULL, or why there are no devices. */
static char *list_devices(void) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  offload_device *all;
  size_t total;
  if (connect_to_daemon(&spare_connection) || offload_devices(spare_connection, &all, &total))
    return text_of("%s", offload_error());
  choose_devices(all, total, visible);
  char *reason = count ? NULL : explain_no_device(all, total, visible);
  free(all);
  return reason;
}

static void discover(void) {
  struct offload_code code = find_offload_code();
  char *reason = list_devices();
  if (!reason && code.without_ptx) {
    reason = text_of("%s has offload code, but none for %s (%s); rebuild it with "
                     "-foffload=nvptx-none (`offload inspect` lists what it has)",
                     code.without_ptx, listed[0].name, listed[0].isa);
    /* Its data would go to the device while its regions ran on the host. */
    count = 0;
  }
  if (!reason) return;
  offload_disconnect(spare_connection);
  spare_connection = NULL;
  unreported_reason = reason;
  if (code.present) fall_back(reason);
  else atexit(report_late_code);
}

static char *unmet_requirement(unsigned needs) {
  if (needs & (NEEDS_SHARED_MEMORY | NEEDS_SELF_MAPS))
    return text_of("the program has `requires %s`, but regions run in another process, which can't "
                   "see its memory; use map clauses, or run it without offloadd",
                   needs & NEEDS_SELF_MAPS ? "self_maps" : "unified_shared_memory");
  if (needs & ~NEEDS_MET)
    return text_of("the program has a `requires` clause (%#x) that is newer than this offloadd",
                   needs & ~NEEDS_MET);
  return NULL;
}

ENTRY int GOMP_OFFLOAD_get_num_devices(unsigned needs) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  /* libgomp 12 passes nothing. */
  char *reason = libgomp.release >= 13 ? unmet_requirement(needs) : NULL;
  if (reason) {
    fall_back(reason);
    free(reason);
    return 0;
  }
  pthread_once(&once, discover);
  return count;
}

/* A child that is forked before any device is opened can offload like any other process. */
void after_fork(void) {
  spare_connection = NULL;
  for (int i = 0; i < count; i++)
    if (opened[i]) abandon();
}

static void close_device(struct device *device) {
  offload_disconnect(device->client);
  heap_destroy(&device->heap);
  free(device);
}

ENTRY bool GOMP_OFFLOAD_init_device(int index) {
  struct device *device = zeroed(1, sizeof *device);
  const char *name = listed[index].name;
  *device = (struct device){
      .info = listed[index],
      .client = __atomic_exchange_n(&spare_connection, NULL, __ATOMIC_SEQ_CST),
      .heap.lock = PTHREAD_MUTEX_INITIALIZER,
      .traffic.gate = PTHREAD_MUTEX_INITIALIZER,
      .uploads.lock = PTHREAD_MUTEX_INITIALIZER,
      .downloads.lock = PTHREAD_MUTEX_INITIALIZER,
      .stacks = {.lock = PTHREAD_MUTEX_INITIALIZER, .returned = PTHREAD_COND_INITIALIZER},
      .turns = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER},
      .lock = PTHREAD_MUTEX_INITIALIZER,
  };
  offload_status status = device->client ? OFFLOAD_OK : connect_to_daemon(&device->client);
  if (!status) status = offload_route_open(device->client, 0, NULL, name, false, &device->route);
  if (!succeeded(status, "open", name) || !heap_open(device) || !traffic_open(device)) {
    close_device(device);
    return false;
  }
  opened[index] = device;
  return true;
}

ENTRY bool GOMP_OFFLOAD_fini_device(int index) {
  struct device *device = opened[index];
  /* The program is exiting under its own threads, and the daemon will clean up. */
  if (is_abandoned() || on_crew_thread() || kernels_are_running(device)) return true;
  if (device->nowait_crew && !crew_is_idle(device->nowait_crew)) return true;
  if (device->nowait_crew) crew_free(device->nowait_crew);
  bool closed = images_close(device);
  opened[index] = NULL;
  close_device(device);
  return closed;
}

ENTRY const char *GOMP_OFFLOAD_get_uid(int index) { return listed[index].uuid; }

enum { MEMORY = 1, FREE_MEMORY = 2, NAME = 0x10001, VENDOR = 0x10002, DRIVER = 0x10003 };

union property {
  const char *text;
  size_t number;
};

/* What the plugin holds but has not handed out is free too, as far as the program can tell. */
static size_t free_memory(int index) {
  struct device *device = opened[index];
  offload_device now = listed[index], *all;
  size_t total;
  if (device && !offload_devices(device->client, &all, &total)) {
    for (size_t i = 0; i < total; i++)
      if (!strcmp(all[i].name, now.name)) now = all[i];
    free(all);
  }
  return now.memory - MIN(now.memory, now.memory_used) + (device ? heap_unused(device) : 0);
}

ENTRY union property GOMP_OFFLOAD_openacc_get_property(int index, int property) {
  static _Thread_local char driver[32];
  if (index < 0 || index >= count) return (union property){0};
  const offload_device *info = &listed[index];
  switch (property) {
  case MEMORY:
    return (union property){.number = info->memory};
  case FREE_MEMORY:
    return (union property){.number = free_memory(index)};
  case NAME:
    return (union property){.text = info->model};
  case VENDOR:
    return (union property){.text = "Nvidia"};
  case DRIVER:
    snprintf(driver, sizeof driver, "CUDA Driver %u.%u", info->driver_version / 1000,
             info->driver_version % 1000 / 10);
    return (union property){.text = driver};
  }
  return (union property){0};
}
