/* Launches, and the small copies around them.
 *
 * libgomp makes a region's copies in, its launch and its copies out as separate calls. Here they
 * become one job: small writes wait for the launch, and the launch reads back whatever was read
 * after the kernel's last one.
 *
 * Any thread may rely on a write once libgomp has made it, and nobody can tell when the writes in
 * such a job have landed. So that job holds the gate until it ends. A region that others may want
 * to overlap sends its writes ahead in a job of their own, and runs outside the gate. */
#include <string.h>

#include "plugin.h"

enum {
  WRITE_SPACE = 256 << 10,
  READ_SPACE = 2 * SMALL_COPY,
  /* Copying this much more is far cheaper than one more copy. */
  READ_GAP = 4096,
  CALM_AFTER = 1000,
  OUTPUT_EVERY_NS = 20000000,
};

_Thread_local offload_job calling_region;

bool traffic_open(struct device *device) {
  offload_memory stage;
  offload_status status = offload_share(device->client, WRITE_SPACE + READ_SPACE, &stage);
  if (!status) device->traffic.stage = stage.host;
  return succeeded(status, "share memory with", device->info.name);
}

offload_launch copy_job(struct device *device, struct image *image) {
  return (offload_launch){.device = device->info.name,
                          .route = image ? image->route : device->route,
                          .parent = calling_region};
}

static struct traffic *pass_gate(struct device *device) {
  struct traffic *traffic = &device->traffic;
  if (pthread_mutex_trylock(&traffic->gate)) {
    pthread_mutex_lock(&traffic->gate);
    traffic->calm_in = CALM_AFTER;
  }
  return traffic;
}

static bool leave_gate(struct traffic *traffic, bool result) {
  pthread_mutex_unlock(&traffic->gate);
  return result;
}

static void forget_reads(struct traffic *traffic) {
  traffic->fetched_count = 0;
  traffic->last_kernel = NULL;
}

static void take_writes(struct traffic *traffic, offload_launch *job) {
  job->writes = traffic->writes;
  job->write_count = traffic->write_count;
  traffic->write_count = traffic->write_bytes = 0;
  traffic->written_image = NULL;
}

static bool flush(struct device *device) {
  struct traffic *traffic = &device->traffic;
  if (!traffic->write_count) return true;
  offload_launch job = copy_job(device, traffic->written_image);
  take_writes(traffic, &job);
  return succeeded(offload_run(device->client, &job, NULL), "copy to", device->info.name);
}

/* A job can reach the globals of only the image whose route it takes. */
static bool flush_other_image(struct device *device, struct image *image) {
  struct image *written = device->traffic.written_image;
  return !written || !image || written == image || flush(device);
}

bool traffic_flush(struct device *device) {
  struct traffic *traffic = pass_gate(device);
  return leave_gate(traffic, flush(device));
}

bool traffic_settle(struct device *device) {
  struct traffic *traffic = pass_gate(device);
  forget_reads(traffic);
  return leave_gate(traffic, flush(device));
}

bool small_write(struct device *device, const struct extent *extent, struct range range,
                 const void *host) {
  struct traffic *traffic = pass_gate(device);
  forget_reads(traffic);
  bool full =
      traffic->write_count == MOST_WRITES || traffic->write_bytes + range.size > WRITE_SPACE;
  if (!(full ? flush(device) : flush_other_image(device, extent->image)))
    return leave_gate(traffic, false);
  if (extent->image) traffic->written_image = extent->image;

  offload_transfer write = {extent->buffer, range.address - extent->address,
                            traffic->stage + traffic->write_bytes, range.size};
  memcpy(write.host, host, range.size);
  traffic->write_bytes += range.size;
  offload_transfer *last = traffic->write_count ? &traffic->writes[traffic->write_count - 1] : NULL;
  if (last && last->buffer == write.buffer && last->offset + last->size == write.offset &&
      (char *)last->host + last->size == write.host) {
    last->size += write.size;
  } else {
    traffic->write_addresses[traffic->write_count] = range.address;
    traffic->writes[traffic->write_count++] = write;
  }
  /* A running kernel may be watching for this. */
  return leave_gate(traffic, !traffic->running || calling_region || flush(device));
}

static bool contains(struct range outer, struct range inner) {
  return inner.address >= outer.address && inner.address + inner.size <= outer.address + outer.size;
}

/* Under the gate, or a launch could read ahead from a piece that this gives back. */
bool device_free(struct device *device, uint64_t address) {
  struct traffic *traffic = pass_gate(device);
  struct range freed = {address, heap_block_size(device, address)};
  bool straddles = false;
  size_t kept = 0;
  for (size_t i = 0; i < traffic->write_count; i++) {
    struct range write = {traffic->write_addresses[i], traffic->writes[i].size};
    if (contains(freed, write)) continue;
    straddles |= overlap(freed, write);
    traffic->write_addresses[kept] = write.address;
    traffic->writes[kept++] = traffic->writes[i];
  }
  traffic->write_count = kept;
  if (!kept) take_writes(traffic, &(offload_launch){0});
  return leave_gate(traffic, (!straddles || flush(device)) && heap_free(device, address));
}

/* Adds to `job` the reads of those ranges that it can reach. They count as fetched from now on, so
 * the gate must be held until the job has ended. */
static void add_reads(struct device *device, struct image *image, const struct range *ranges,
                      size_t count, offload_launch *job, offload_transfer reads[MOST_READS]) {
  struct traffic *traffic = &device->traffic;
  size_t used = 0, taken = 0;
  for (const struct range *range = ranges; range < ranges + count; range++) {
    struct extent extent;
    if (!range->size || range->size > READ_SPACE - used || !heap_find(device, *range, &extent) ||
        (extent.image && extent.image != image))
      continue;
    reads[taken] = (offload_transfer){extent.buffer, range->address - extent.address,
                                      traffic->stage + WRITE_SPACE + used, range->size};
    traffic->fetched[taken++] = *range;
    used += range->size;
  }
  job->reads = reads;
  job->read_count = traffic->fetched_count = taken;
}

static bool copy_fetched(const struct traffic *traffic, struct range range, void *host) {
  const char *copy = traffic->stage + WRITE_SPACE;
  for (size_t i = 0; i < traffic->fetched_count; copy += traffic->fetched[i++].size) {
    if (!contains(traffic->fetched[i], range)) continue;
    memcpy(host, copy + (range.address - traffic->fetched[i].address), range.size);
    return true;
  }
  return false;
}

static bool fetch(struct device *device, struct image *image, const struct range *ranges,
                  size_t count) {
  struct traffic *traffic = &device->traffic;
  if (!flush_other_image(device, image)) return false;
  offload_launch job = copy_job(device, image ? image : traffic->written_image);
  offload_transfer reads[MOST_READS];
  take_writes(traffic, &job);
  add_reads(device, image, ranges, count, &job, reads);
  offload_status status = offload_run(device->client, &job, NULL);
  if (status) forget_reads(traffic);
  return succeeded(status, "copy from", device->info.name);
}

bool traffic_fetch(struct image *image, const struct range *ranges, size_t count) {
  struct traffic *traffic = pass_gate(image->device);
  return leave_gate(traffic, fetch(image->device, image, ranges, count));
}

static void note_wanted(struct kernel *kernel, const struct extent *extent, struct range range) {
  for (struct range *each = kernel->wanted; each < kernel->wanted + kernel->wanted_count; each++) {
    uint64_t start = MIN(each->address, range.address);
    uint64_t end = MAX(each->address + each->size, range.address + range.size);
    struct range both = {start, end - start};
    if (both.size <= MIN(each->size + range.size + READ_GAP, READ_SPACE) &&
        contains((struct range){extent->address, extent->size}, both)) {
      *each = both;
      return;
    }
  }
  if (kernel->wanted_count < MOST_READS) kernel->wanted[kernel->wanted_count++] = range;
}

bool small_read(struct device *device, const struct extent *extent, struct range range,
                void *host) {
  struct traffic *traffic = pass_gate(device);
  if (traffic->last_kernel) note_wanted(traffic->last_kernel, extent, range);
  if (copy_fetched(traffic, range, host)) return leave_gate(traffic, true);
  bool copied = fetch(device, extent->image, &range, 1) && copy_fetched(traffic, range, host);
  /* A running kernel, or another thread's large copy, could change it at any time. */
  traffic->fetched_count = 0;
  return leave_gate(traffic, copied);
}

static offload_status run_kernel(const struct region *region, const offload_launch *job) {
  struct image *image = region->kernel->image;
  offload_client *client = image->device->client;
  offload_job id;
  offload_status status = offload_submit(client, job, &id);
  if (status) return status;
  if (region->turn) turn_pass(region->turn, true);
  do {
    if (image->mailbox.host) status = reverse_serve(image, id);
    else
      status =
          offload_wait(client, id, image->output.host ? OUTPUT_EVERY_NS : OFFLOAD_FOREVER, NULL);
    output_drain(image);
  } while (status == OFFLOAD_PENDING);
  return status;
}

static bool run_with_copies(const struct region *region, offload_launch *job, uint64_t *table) {
  struct kernel *kernel = region->kernel;
  struct image *image = kernel->image;
  struct device *device = image->device;
  struct traffic *traffic = &device->traffic;
  offload_transfer reads[MOST_READS];
  if (!flush_other_image(device, image)) return false;
  if (*table) *table = table_reuse(kernel, *table);
  take_writes(traffic, job);
  add_reads(device, image, kernel->wanted, kernel->wanted_count, job, reads);
  kernel->wanted_count = 0;
  traffic->last_kernel = kernel;
  offload_status status = run_kernel(region, job);
  if (status) forget_reads(traffic);
  return succeeded(status, "run", kernel->name);
}

/* Called with the gate held, which it lets go while the kernel runs. */
static bool run_beside_others(const struct region *region, const offload_launch *job) {
  struct device *device = region->kernel->image->device;
  struct traffic *traffic = &device->traffic;
  if (!flush(device)) return false;
  traffic->running++;
  pthread_mutex_unlock(&traffic->gate);
  offload_status status = run_kernel(region, job);
  pthread_mutex_lock(&traffic->gate);
  traffic->running--;
  return succeeded(status, "run", region->kernel->name);
}

bool run_region(const struct region *region) {
  struct kernel *kernel = region->kernel;
  struct image *image = kernel->image;
  uint64_t table = region->args[0];
  if (table && !region->asynchronous && !table_prepare(kernel)) return false;
  offload_arg args[3];
  for (size_t i = 0; i < region->arg_count; i++)
    args[i] = (offload_arg){OFFLOAD_VALUE, i ? &region->args[i] : &table, sizeof table, 0, 0};
  if (!heap_attach(image)) return false;
  offload_launch job = copy_job(image->device, image);
  job.image = image->handle;
  job.kernel = kernel->name;
  job.teams[0] = region->teams;
  memcpy(job.threads, region->threads, sizeof region->threads);
  job.shared_bytes = region->shared_bytes;
  job.args = args;
  job.arg_count = region->arg_count;
  /* Naming a buffer tells the daemon that the region has effects, and must never be run again. */
  job.uses = &image->device->heap.anchor;
  job.use_count = 1;

  struct traffic *traffic = pass_gate(image->device);
  forget_reads(traffic);
  bool alone = !region->asynchronous && !traffic->running && !traffic->calm_in &&
               !image->mailbox.host && !libgomp.in_parallel();
  if (traffic->calm_in) traffic->calm_in--;
  bool ran = alone ? run_with_copies(region, &job, &table) : run_beside_others(region, &job);
  return leave_gate(traffic, ran);
}

bool kernels_are_running(struct device *device) {
  struct traffic *traffic = &device->traffic;
  return pthread_mutex_trylock(&traffic->gate) || leave_gate(traffic, traffic->running);
}
