/* Device memory. It comes from the daemon in large pieces, so most allocations cost no message.
 *
 * A piece is cut into runs of pages. A run is free, or one allocation, or a page of small blocks.
 * Freed memory is handed out again first, so a repeated region gets the same addresses. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

enum {
  PAGE = 64 << 10,
  SMALLEST_BLOCK = 256,
  LARGEST_BLOCK = SMALLEST_BLOCK << (SIZE_CLASSES - 1),
  GRANULE = 2 << 20,
  /* Pieces double from one to the other, so that a small program takes little. */
  FIRST_PIECE = 4 << 20,
  USUAL_PIECE = 64 << 20,
  /* Of pieces that are wholly free. Others who share the device may want the rest. */
  MOST_KEPT = 1 << 30,
};

enum use { INSIDE, FREE, WHOLE, BLOCKS };

struct run {
  uint32_t pages;
  uint8_t use, size_class;
};

struct piece {
  struct piece *next;
  offload_memory memory;
  uint32_t pages, free_pages;
  struct run runs[]; /* by first page */
};

/* How many extents start at or below the address. */
static size_t rank(const struct heap *heap, uint64_t address) {
  size_t low = 0, high = heap->extent_count;
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (heap->extents[middle].address <= address) low = middle + 1;
    else high = middle;
  }
  return low;
}

static struct extent *extent_at(const struct heap *heap, uint64_t address) {
  size_t at = rank(heap, address);
  struct extent *extent = at ? &heap->extents[at - 1] : NULL;
  return extent && address - extent->address < extent->size ? extent : NULL;
}

static void *resized(void *array, size_t count, size_t size) {
  array = reallocarray(array, count, size);
  if (!array) exit_now("this program is out of host memory");
  return array;
}

static void add_extent(struct heap *heap, struct extent extent) {
  size_t at = rank(heap, extent.address);
  heap->extents = resized(heap->extents, heap->extent_count + 1, sizeof extent);
  memmove(&heap->extents[at + 1], &heap->extents[at], (heap->extent_count++ - at) * sizeof extent);
  heap->extents[at] = extent;
}

static offload_status drop_extent(struct device *device, struct extent *extent) {
  struct heap *heap = &device->heap;
  offload_handle buffer = extent->buffer;
  memmove(extent, extent + 1, (heap->extents + --heap->extent_count - extent) * sizeof *extent);
  return offload_release(device->client, buffer);
}

/* Gives wholly free pieces back, beyond the first `keep` bytes of them. */
static offload_status trim(struct device *device, uint64_t keep) {
  struct heap *heap = &device->heap;
  offload_status status = OFFLOAD_OK;
  for (struct piece **link = &heap->pieces, *piece; (piece = *link) && !status;) {
    bool idle = piece->free_pages == piece->pages && piece->memory.handle != heap->anchor;
    if (!idle || piece->memory.size <= keep) {
      keep -= idle ? piece->memory.size : 0;
      link = &piece->next;
      continue;
    }
    *link = piece->next;
    heap->unused -= piece->memory.size;
    status = drop_extent(device, extent_at(heap, piece->memory.address));
    free(piece);
  }
  return status;
}

static offload_status add_piece(struct device *device, uint64_t least, struct piece **added) {
  struct heap *heap = &device->heap;
  const char *name = device->info.name;
  uint64_t usual = MIN((uint64_t)FIRST_PIECE << MIN(heap->generation, 8), USUAL_PIECE);
  least = (least + GRANULE - 1) / GRANULE * GRANULE;
  uint64_t size = MAX(least, usual);
  offload_memory memory;
  offload_status status = offload_allocate(device->client, size, name, true, &memory);
  if (status == OFFLOAD_OUT_OF_MEMORY || status == OFFLOAD_QUOTA_EXCEEDED) {
    if (!(status = trim(device, 0)))
      status = offload_allocate(device->client, size = least, name, true, &memory);
  }
  if (status) return status;

  memory.size = size;
  uint32_t pages = (uint32_t)(size / PAGE);
  struct piece *piece = *added = zeroed(1, sizeof *piece + pages * sizeof *piece->runs);
  *piece = (struct piece){NULL, memory, pages, pages};
  piece->runs[0] = (struct run){pages, FREE, 0};
  struct piece **link = &heap->pieces;
  while (*link) link = &(*link)->next;
  *link = piece;
  add_extent(heap, (struct extent){memory.address, size, memory.handle, NULL, piece});
  if (!heap->anchor) heap->anchor = memory.handle;
  heap->unused += size;
  __atomic_add_fetch(&heap->generation, 1, __ATOMIC_RELAXED);
  return OFFLOAD_OK;
}

/* A connection that has fixed memory on a device may go on using it when it is drained. */
bool heap_open(struct device *device) {
  struct piece *piece;
  return succeeded(add_piece(device, PAGE, &piece), "allocate memory on", device->info.name);
}

/* The address of the first free run that fits, or 0. Free neighbours are joined on the way. */
static uint64_t take_run(struct piece *piece, struct run wanted) {
  if (piece->free_pages < wanted.pages) return 0;
  struct run *end = piece->runs + piece->pages;
  for (struct run *run = piece->runs; run < end; run += run->pages) {
    if (run->use != FREE) continue;
    for (struct run *next; (next = run + run->pages) < end && next->use == FREE;) {
      run->pages += next->pages;
      next->use = INSIDE;
    }
    if (run->pages < wanted.pages) continue;
    if (run->pages > wanted.pages)
      run[wanted.pages] = (struct run){run->pages - wanted.pages, FREE, 0};
    *run = wanted;
    piece->free_pages -= wanted.pages;
    return piece->memory.address + (uint64_t)(run - piece->runs) * PAGE;
  }
  return 0;
}

static offload_status allocate_run(struct device *device, struct run wanted, uint64_t *address) {
  struct heap *heap = &device->heap;
  uint64_t size = (uint64_t)wanted.pages * PAGE;
  struct piece *piece;
  offload_status status;
  for (piece = heap->pieces; piece; piece = piece->next) {
    /* Nor should a small allocation hold on to a huge piece. */
    if (piece->memory.size > USUAL_PIECE && size < piece->memory.size / 4) continue;
    if ((*address = take_run(piece, wanted))) return OFFLOAD_OK;
  }
  if (!(status = add_piece(device, size, &piece))) *address = take_run(piece, wanted);
  return status;
}

static void push_block(struct blocks *blocks, uint64_t address) {
  if (blocks->count == blocks->capacity) {
    blocks->capacity = MAX(2 * blocks->capacity, PAGE / SMALLEST_BLOCK);
    blocks->addresses = resized(blocks->addresses, blocks->capacity, sizeof address);
  }
  blocks->addresses[blocks->count++] = address;
}

static offload_status allocate_block(struct device *device, uint8_t size_class, uint64_t *address) {
  struct blocks *blocks = &device->heap.free_blocks[size_class];
  if (!blocks->count) {
    uint64_t page, size = SMALLEST_BLOCK << size_class;
    offload_status status = allocate_run(device, (struct run){1, BLOCKS, size_class}, &page);
    if (status) return status;
    for (uint64_t end = page + PAGE; end > page; end -= size) push_block(blocks, end - size);
  }
  *address = blocks->addresses[--blocks->count];
  return OFFLOAD_OK;
}

offload_status heap_allocate(struct device *device, uint64_t size, uint64_t *address) {
  offload_status status;
  pthread_mutex_lock(&device->heap.lock);
  if (size <= LARGEST_BLOCK) {
    uint8_t size_class = 0;
    while (size > (uint64_t)SMALLEST_BLOCK << size_class) size_class++;
    size = SMALLEST_BLOCK << size_class;
    status = allocate_block(device, size_class, address);
  } else {
    /* No device has what the cap leaves, so the daemon will refuse it and give its figures. */
    uint32_t pages = (uint32_t)MIN((size - 1) / PAGE + 1, INT32_MAX);
    size = (uint64_t)pages * PAGE;
    status = allocate_run(device, (struct run){pages, WHOLE, 0}, address);
  }
  if (!status) device->heap.unused -= size;
  pthread_mutex_unlock(&device->heap.lock);
  return status;
}

static uint64_t find_block(const struct heap *heap, uint64_t address, struct piece **piece,
                           struct run **run) {
  const struct extent *extent = extent_at(heap, address);
  if (!extent || !(*piece = extent->piece)) return 0;
  uint64_t offset = address - extent->address;
  *run = &(*piece)->runs[offset / PAGE];
  if ((*run)->use == WHOLE) return offset % PAGE ? 0 : (uint64_t)(*run)->pages * PAGE;
  uint64_t size = SMALLEST_BLOCK << (*run)->size_class;
  return (*run)->use == BLOCKS && offset % size == 0 ? size : 0;
}

uint64_t heap_block_size(struct device *device, uint64_t address) {
  struct piece *piece;
  struct run *run;
  pthread_mutex_lock(&device->heap.lock);
  uint64_t size = find_block(&device->heap, address, &piece, &run);
  pthread_mutex_unlock(&device->heap.lock);
  return size;
}

bool heap_free(struct device *device, uint64_t address) {
  struct heap *heap = &device->heap;
  struct piece *piece = NULL;
  struct run *run = NULL;
  offload_status status = OFFLOAD_OK;
  pthread_mutex_lock(&heap->lock);
  uint64_t size = find_block(heap, address, &piece, &run);
  heap->unused += size;
  if (size && run->use == BLOCKS) {
    push_block(&heap->free_blocks[run->size_class], address);
  } else if (size) {
    run->use = FREE;
    piece->free_pages += run->pages;
    if (piece->free_pages == piece->pages) status = trim(device, MOST_KEPT);
  }
  pthread_mutex_unlock(&heap->lock);
  if (!size)
    return report("can't free %#jx: it was not allocated on %s", address, device->info.name);
  return succeeded(status, "free memory on", device->info.name);
}

void heap_add_global(struct image *image, const offload_memory *global) {
  struct heap *heap = &image->device->heap;
  pthread_mutex_lock(&heap->lock);
  if (global->size)
    add_extent(heap, (struct extent){global->address, global->size, global->handle, image, NULL});
  pthread_mutex_unlock(&heap->lock);
}

bool heap_drop_globals(struct image *image) {
  struct heap *heap = &image->device->heap;
  offload_status status = OFFLOAD_OK;
  pthread_mutex_lock(&heap->lock);
  for (size_t i = heap->extent_count; i--;) {
    if (heap->extents[i].image != image) continue;
    offload_status dropped = drop_extent(image->device, &heap->extents[i]);
    if (dropped) status = dropped;
  }
  pthread_mutex_unlock(&heap->lock);
  return succeeded(status, "release global variables on", image->device->info.name);
}

bool heap_find(struct device *device, struct range range, struct extent *found) {
  pthread_mutex_lock(&device->heap.lock);
  const struct extent *extent = extent_at(&device->heap, range.address);
  bool holds = extent && range.size <= extent->address + extent->size - range.address;
  /* One that is wholly free may be given back at any time. */
  if (holds && extent->piece) holds = extent->piece->free_pages < extent->piece->pages;
  if (holds) *found = *extent;
  pthread_mutex_unlock(&device->heap.lock);
  return holds;
}

bool heap_attach(struct image *image) {
  enum { BATCH = 1024 };
  struct device *device = image->device;
  struct heap *heap = &device->heap;
  if (__atomic_load_n(&image->generation, __ATOMIC_ACQUIRE) ==
      __atomic_load_n(&heap->generation, __ATOMIC_RELAXED))
    return true;
  pthread_mutex_lock(&heap->lock);
  offload_status status = OFFLOAD_OK;
  for (struct piece *piece = heap->pieces; piece && !status;) {
    offload_handle buffers[BATCH];
    size_t count = 0;
    for (; piece && count < BATCH; piece = piece->next) buffers[count++] = piece->memory.handle;
    /* A worker maps a buffer when a job first names it. */
    offload_launch job = copy_job(device, image);
    job.uses = buffers;
    job.use_count = count;
    status = offload_run(device->client, &job, NULL);
  }
  if (!status) __atomic_store_n(&image->generation, heap->generation, __ATOMIC_RELEASE);
  pthread_mutex_unlock(&heap->lock);
  return succeeded(status, "prepare memory on", device->info.name);
}

uint64_t heap_unused(struct device *device) {
  pthread_mutex_lock(&device->heap.lock);
  uint64_t unused = device->heap.unused;
  pthread_mutex_unlock(&device->heap.lock);
  return unused;
}

void heap_destroy(struct heap *heap) {
  for (struct piece *piece = heap->pieces, *next; piece; piece = next) {
    next = piece->next;
    free(piece);
  }
  for (size_t i = 0; i < SIZE_CLASSES; i++) free(heap->free_blocks[i].addresses);
  free(heap->extents);
}
