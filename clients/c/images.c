#include "images.h"

#include <stdlib.h>

#include "errors.h"
#include "protocol_limits.h"
#include "rpc.h"
#include "segments.h"

enum { MAX_FILES = 1024 };

static void read_device(struct reader report, offload_device *device) {
  struct reader info = unpack_field(report, "info");
  struct reader attributes = unpack_field(info, "attributes");
  GET_TEXT(info, "name", device->name);
  GET_TEXT(info, "backend", device->backend);
  GET_TEXT(info, "model", device->model);
  GET_TEXT(info, "isa", device->isa);
  GET_TEXT(info, "uuid", device->uuid);
  GET_TEXT(report, "state", device->state);
  GET_TEXT(report, "reason", device->reason);
  device->memory = get_uint(info, "memory");
  device->memory_used = get_uint(report, "memory_used");
  device->units = (uint32_t)get_uint(info, "units");
  device->registers_per_unit = (uint32_t)get_uint(attributes, "registers_per_unit");
  device->clock_khz = (uint32_t)get_uint(attributes, "clock_khz");
  device->driver_version = (uint32_t)get_uint(attributes, "driver_version");
}

static offload_status take_devices(offload_client *client, struct call *call, offload_status status,
                                   struct reader reply) {
  (void)client;
  if (status) return status;
  struct reader report = unpack_field(reply, "devices");
  size_t count = unpack_array(&report);
  offload_device *devices = calloc(count + 1, sizeof *devices);
  if (!devices) return out_of_memory();
  for (size_t i = 0; i < count; i++, unpack_skip(&report)) read_device(report, &devices[i]);
  *(offload_device **)call->output = devices;
  *(size_t *)call->subject = count;
  return OFFLOAD_OK;
}

offload_request offload_start_devices(offload_client *client, offload_device **devices,
                                      size_t *count) {
  struct call *call = call_enter(client, "devices", take_devices, devices);
  if (!call) return 0;
  call->subject = count;
  /* An offload_device has none of the figures that the daemon would ask the drivers for. */
  put_flag(call->fields, "cached", true);
  return call_leave(client, call);
}

offload_status offload_devices(offload_client *client, offload_device **devices, size_t *count) {
  return offload_finish(client, offload_start_devices(client, devices, count));
}

static offload_status take_handle(offload_client *client, struct call *call, offload_status status,
                                  struct reader reply) {
  (void)client;
  if (!status) *(offload_handle *)call->output = get_uint(reply, "handle");
  return status;
}

static offload_status upload(offload_client *client, offload_file file, offload_handle *handle) {
  offload_status status = OFFLOAD_OK;
  for (size_t at = 0; at < file.size && !status; at += MAX_INLINE) {
    struct call *call = call_new(client, "upload", take_handle, handle);
    if (!call) return out_of_memory();
    size_t size = file.size - at < MAX_INLINE ? file.size - at : MAX_INLINE;
    pack_bin(put(call->fields, "data"), (const char *)file.data + at, size);
    put_uint(call->fields, "upload", *handle);
    status = call_finish(client, call_send(client, call, -1));
  }
  return status;
}

/* Uploads the files that don't fit in the message. */
static offload_status put_files(offload_client *client, struct fields load,
                                const offload_file *files, size_t count, offload_handle uploads[]) {
  if (count < 1 || count > MAX_FILES)
    return fail(OFFLOAD_INVALID_ARGUMENT, "an image has 1 to %d files, not %zu", MAX_FILES, count);
  size_t room = MAX_FRAME - 16 * MAX_FILES;
  pack_array(put(load, "files"), count);
  for (size_t i = 0; i < count; i++) {
    if (files[i].size <= room && files[i].size <= MAX_INLINE) {
      room -= files[i].size;
      pack_bin(load.out, files[i].data, files[i].size);
      continue;
    }
    offload_status status = upload(client, files[i], &uploads[i]);
    if (status) return status;
    pack_uint(load.out, uploads[i]);
  }
  return OFFLOAD_OK;
}

static offload_request send_load(offload_client *client, struct call *call,
                                 const offload_file *files, size_t count, bool link) {
  offload_handle uploads[MAX_FILES] = {0};
  offload_status status = put_files(client, call->fields, files, count, uploads);
  if (!status) {
    put_flag(call->fields, "link", link);
    return call_send(client, call, -1);
  }
  offload_request request = call_skip(client, call, status);
  for (size_t i = 0; i < MAX_FILES; i++)
    if (uploads[i]) call_finish(client, start_release(client, uploads[i]));
  return request;
}

offload_status image_reload(offload_client *client, const struct image *image) {
  struct call *call = call_new(client, "load", NULL, NULL);
  if (!call) return out_of_memory();
  put_uint(call->fields, "handle", image->handle);
  return call_finish(client, send_load(client, call, image->files, image->file_count, image->link));
}

static offload_status take_image(offload_client *client, struct call *call, offload_status status,
                                 struct reader reply) {
  struct image *image = call->subject;
  if (!status) image_take_reply(image, reply);
  else if (image) image_remove(&client->images, image);
  return take_handle(client, call, status, reply);
}

offload_request offload_start_load(offload_client *client, const offload_file *files, size_t count,
                                   bool link, offload_handle *image) {
  struct call *call = call_enter(client, "load", take_image, image);
  if (!call) return 0;
  size_t kept = client->options.reconnect && count <= MAX_FILES ? count : 0;
  if (!(call->subject = image_add(&client->images, files, kept, link)))
    return call_leave_early(client, call, out_of_memory());
  offload_request request = send_load(client, call, files, count, link);
  leave(client, OFFLOAD_OK);
  return request;
}

offload_status offload_load(offload_client *client, const offload_file *files, size_t count,
                            bool link, offload_handle *image) {
  return offload_finish(client, offload_start_load(client, files, count, link, image));
}

static offload_status take_limits(offload_client *client, struct call *call, offload_status status,
                                  struct reader reply) {
  (void)client;
  if (status) return status;
  *(offload_kernel_limits *)call->output = (offload_kernel_limits){
      .max_threads = (uint32_t)get_uint(reply, "max_threads"),
      .registers = (uint32_t)get_uint(reply, "registers"),
      .static_shared = (uint32_t)get_uint(reply, "static_shared"),
      .teams = (uint32_t)get_uint(reply, "teams"),
      .threads = (uint32_t)get_uint(reply, "threads"),
  };
  return OFFLOAD_OK;
}

offload_request offload_start_describe(offload_client *client, offload_handle image,
                                       const char *kernel, const char *device,
                                       uint32_t shared_bytes, uint32_t most_threads,
                                       offload_kernel_limits *limits) {
  struct call *call = call_enter(client, "describe", take_limits, limits);
  if (!call) return 0;
  put_uint(call->fields, "image", image);
  put_text(call->fields, "kernel", kernel);
  put_text(call->fields, "device", device);
  put_uint(call->fields, "shared_bytes", shared_bytes);
  put_uint(call->fields, "most_threads", most_threads);
  return call_leave(client, call);
}

offload_status offload_describe(offload_client *client, offload_handle image, const char *kernel,
                                const char *device, uint32_t shared_bytes, uint32_t most_threads,
                                offload_kernel_limits *limits) {
  return offload_finish(client, offload_start_describe(client, image, kernel, device, shared_bytes,
                                                       most_threads, limits));
}

offload_request offload_start_variable(offload_client *client, offload_handle image,
                                       const char *name, const char *device,
                                       offload_memory *buffer) {
  struct call *call = call_enter(client, "variable", take_created, buffer);
  if (!call) return 0;
  put_uint(call->fields, "image", image);
  put_text(call->fields, "name", name);
  put_text(call->fields, "device", device);
  return call_leave(client, call);
}

offload_status offload_variable(offload_client *client, offload_handle image, const char *name,
                                const char *device, offload_memory *buffer) {
  return offload_finish(client, offload_start_variable(client, image, name, device, buffer));
}

static offload_status take_address(offload_client *client, struct call *call, offload_status status,
                                   struct reader reply) {
  (void)client;
  if (!status) *(uint64_t *)call->output = get_uint(reply, "address");
  return status;
}

offload_request offload_start_locate(offload_client *client, offload_handle segment,
                                     offload_handle image, const char *device, uint64_t *address) {
  struct call *call = call_enter(client, "locate", take_address, address);
  if (!call) return 0;
  put_uint(call->fields, "segment", segment);
  put_uint(call->fields, "image", image);
  put_text(call->fields, "device", device);
  return call_leave(client, call);
}

offload_status offload_locate(offload_client *client, offload_handle segment, offload_handle image,
                              const char *device, uint64_t *address) {
  return offload_finish(client, offload_start_locate(client, segment, image, device, address));
}
