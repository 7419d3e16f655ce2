/* Reverse offload: a kernel posts a request in host memory, and spins until it is cleared. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"
#include "spin.h"

#define MAILBOX "__gomp_rev_offload_var"

enum {
  /* A region that has been silent for this long is checked on between naps. */
  ATTENTIVE_NS = 20000000,
  NAP_NS = 100000,
};

struct mailbox {
  uint64_t function; /* written last, and cleared to release the kernel */
  uint64_t count, addresses, sizes, kinds;
  int32_t device;
};

bool reverse_set_up(struct image *image, uint64_t **table) {
  const struct gcc_image *source = image->source;
  bool any = false;
  *table = NULL;
  /* It is not linked in if only host code has `device(ancestor : 1)`. */
  if (!units_mention(source, MAILBOX)) return true;
  if (!read_function_table(image, "$offload_func_table", source->function_count, table))
    return false;
  for (size_t i = 0; i < source->function_count; i++) {
    bool present = *table && (*table)[i];
    if (!present && strstr(source->functions[i].name, "$nohost"))
      return report_null_function(image, source->functions[i].name);
    any |= present;
  }
  if (any) return share_with_image(image, MAILBOX, sizeof(struct mailbox), &image->mailbox);
  free(*table);
  *table = NULL;
  return true;
}

static void answer(struct image *image, struct mailbox *box, offload_job job) {
  offload_job outer = calling_region;
  calling_region = job;
  output_drain(image);
  /* libgomp would read these one after another. */
  struct range arrays[] = {{box->addresses, box->count * sizeof(uint64_t)},
                           {box->sizes, box->count * sizeof(uint64_t)},
                           {box->kinds, box->count * sizeof(uint16_t)}};
  if (box->count && !traffic_fetch(image, arrays, 3)) die();
  libgomp.reverse(box->function, box->count, box->addresses, box->sizes, box->kinds, box->device,
                  NULL, NULL, NULL);
  if (!traffic_settle(image->device)) die();
  calling_region = outer;
  __atomic_store_n(&box->function, 0, __ATOMIC_RELEASE);
}

/* The request may come from any of the image's running regions. */
static bool answer_if_asked(struct image *image, offload_job job) {
  struct mailbox *box = image->mailbox.host;
  if (!__atomic_load_n(&box->function, __ATOMIC_ACQUIRE) ||
      pthread_mutex_trylock(&image->answering))
    return false;
  bool asked = __atomic_load_n(&box->function, __ATOMIC_ACQUIRE);
  if (asked) answer(image, box, job);
  pthread_mutex_unlock(&image->answering);
  return asked;
}

struct vigil {
  struct image *image;
  offload_job job;
  offload_status status;
};

static bool look(void *subject) {
  struct vigil *vigil = subject;
  struct mailbox *box = vigil->image->mailbox.host;
  vigil->status = offload_wait(vigil->image->device->client, vigil->job, 0, NULL);
  return vigil->status != OFFLOAD_PENDING || __atomic_load_n(&box->function, __ATOMIC_RELAXED);
}

offload_status reverse_serve(struct image *image, offload_job job) {
  static _Thread_local struct spin_history history;
  struct vigil vigil = {image, job, OFFLOAD_PENDING};
  for (bool attentive = true; vigil.status == OFFLOAD_PENDING;) {
    if (attentive) spin_until(&history, look, &vigil, ATTENTIVE_NS);
    else vigil.status = offload_wait(image->device->client, job, NAP_NS, NULL);
    output_drain(image);
    attentive = vigil.status == OFFLOAD_PENDING && answer_if_asked(image, job);
  }
  return vigil.status;
}
