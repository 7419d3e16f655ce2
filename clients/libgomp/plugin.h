/* A libgomp plugin for NVIDIA images that sends their regions to offloadd.
 *
 * libgomp calls the GOMP_OFFLOAD_* functions. Those that return bool, and the functions here,
 * report their own failure and return false: libgomp may hold a lock that its exit handler needs.
 */
#ifndef OFFLOAD_PLUGIN_H
#define OFFLOAD_PLUGIN_H

#include <offloadd/client.h>
#include <pthread.h>

#define ENTRY __attribute__((visibility("default")))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { WARP = 32, STACK_PER_WARP = 128 << 10 };

/* libgomp.c: the library that loaded us. */

extern struct libgomp {
  int release; /* of GCC: 12, 13, or 14 for any later one */
  void (*fatal)(const char *format, ...);
  void (*task_completion)(void *task);
  int (*default_dim)(unsigned axis);
  int (*in_parallel)(void);
  /* The last three differ between releases; NULLs ask every one of them for plain copies. */
  void (*reverse)(uint64_t function, uint64_t count, uint64_t addresses, uint64_t sizes,
                  uint64_t kinds, int device, void *, void *, void *);
} libgomp;

bool report(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* True for OFFLOAD_OK. Otherwise it reports what was being done, and the daemon's reason. */
bool succeeded(offload_status status, const char *action, const char *subject);
_Noreturn void die(void);
/* For where libgomp may hold a lock and takes no failure: skips the program's exit handlers. */
_Noreturn void exit_now(const char *reason);
/* After a fatal error or a fork, other threads can't be waited for, and nothing is tidied up. */
void abandon(void);
bool is_abandoned(void);
/* calloc that doesn't fail. */
void *zeroed(size_t count, size_t size);

/* Device memory that the daemon knows by a handle: a piece of the heap, or an image's global. */
struct extent {
  uint64_t address, size;
  offload_handle buffer;
  struct image *image; /* of a global */
  struct piece *piece;
};

struct range {
  uint64_t address, size;
};

static inline bool overlap(struct range a, struct range b) {
  return a.address < b.address + b.size && b.address < a.address + a.size;
}

enum { SIZE_CLASSES = 8, MOST_WRITES = 64, MOST_READS = 6, IDLE_STACKS = 16 };

struct heap {
  pthread_mutex_t lock;
  struct extent *extents; /* by address */
  size_t extent_count;
  struct piece *pieces;
  offload_handle anchor; /* the first piece, which stays */
  uint64_t generation;   /* counts the pieces ever made */
  uint64_t unused;
  struct blocks {
    uint64_t *addresses;
    size_t count, capacity;
  } free_blocks[SIZE_CLASSES];
};

/* Small copies, and what lets them travel with a launch. All of it is under `gate`. */
struct traffic {
  pthread_mutex_t gate;
  char *stage;
  offload_transfer writes[MOST_WRITES]; /* promised to libgomp, but not yet sent */
  uint64_t write_addresses[MOST_WRITES];
  size_t write_count, write_bytes;
  struct image *written_image;      /* whose globals are among them */
  struct range fetched[MOST_READS]; /* of which the stage has current copies */
  size_t fetched_count;
  struct kernel *last_kernel; /* while nothing but reads has followed it */
  unsigned running;           /* kernels that don't hold the gate */
  unsigned calm_in;           /* launches to go before one holds it again */
};

struct bulk {
  pthread_mutex_t lock;
  char *stages[2]; /* for middling and for large copies */
};

struct stacks {
  pthread_mutex_t lock;
  pthread_cond_t returned;
  struct range idle[IDLE_STACKS];
  unsigned idle_count, lent;
};

/* The order in which a device's OpenACC queues were given their work. */
struct turns {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  uint64_t taken;
  struct line *lines;
};

/* One queue's operations that have not begun. */
struct line {
  struct line *next;
  struct turns *turns;
  struct turn *first, **end;
  bool stalled;
  /* Spinning threads read these without the lock. */
  uint64_t free_to_begin; /* the first turn's number, or 0 if there is none or it must wait */
  uint64_t stalls;
};

struct turn {
  struct turn *next;
  struct line *line;
  uint64_t number;
  int64_t patient_until;
};

struct device {
  offload_device info;
  offload_client *client;
  offload_route *route; /* for copies */
  struct heap heap;
  struct traffic traffic;
  struct bulk uploads, downloads;
  struct stacks stacks;
  struct turns turns;
  pthread_mutex_t lock; /* for what follows, and for its kernels' limits */
  struct image *images;
  struct crew *nowait_crew;
  struct queue *queues;
  /* libgomp's lock on the device covers these. */
  struct range settings_global; /* the one that libgomp knows */
  struct image *settings_image;
  int32_t settings[4];
};

struct kernel {
  struct image *image;
  const char *name;
  uint16_t dims[3];
  bool described, was_queued;
  uint32_t described_most;
  offload_kernel_limits limits;
  struct range wanted[MOST_READS]; /* what was read after its last launch */
  size_t wanted_count;
  struct table {
    uint64_t address, size;
    uint64_t words[64]; /* what the device has there */
  } table;
};

struct image {
  struct image *next;
  struct device *device;
  const struct gcc_image *source;
  offload_handle handle;
  offload_route *route;
  uint64_t generation; /* of the heap, when its pieces were last brought to its worker */
  struct kernel *kernels;
  uint64_t indirect_map;
  offload_memory mailbox, output;
  pthread_mutex_t answering, printing;
};

/* What GCC's linker puts in a program. */
struct gcc_image {
  const offload_file *units; /* each size counts a final NUL */
  uint32_t unit_count;
  const char *const *variables;
  uint32_t variable_count;
  const struct gcc_function {
    const char *name;
    uint16_t dims[3];
  } *functions;
  uint32_t function_count;
  uint32_t indirect_count; /* from GCC 14 */
};

/* devices.c */
struct device *device_at(int index);
void after_fork(void);

/* programs.c: the offload code in this process. */
struct offload_code {
  bool present;
  const char *without_ptx; /* the name of a file that has some, but none for NVIDIA */
};
struct offload_code find_offload_code(void);

/* heap.c */
/* OFFLOAD_OK, or a failure that is not yet reported. */
offload_status heap_allocate(struct device *device, uint64_t size, uint64_t *address);
/* The size of the block at `address`, or 0 if none starts there. */
uint64_t heap_block_size(struct device *device, uint64_t address);
bool heap_free(struct device *device, uint64_t address);
void heap_add_global(struct image *image, const offload_memory *global);
bool heap_drop_globals(struct image *image);
/* False, with no report, unless one extent holds the whole range. */
bool heap_find(struct device *device, struct range range, struct extent *found);
/* Makes the first piece, which stays until the device is closed. */
bool heap_open(struct device *device);
/* Brings every piece to the image's worker. */
bool heap_attach(struct image *image);
uint64_t heap_unused(struct device *device);
void heap_destroy(struct heap *heap);

/* memory.c */
bool device_allocate(struct device *device, uint64_t size, uint64_t *address);
bool device_write(struct device *device, uint64_t address, const void *host, size_t size);
bool device_read(struct device *device, void *host, uint64_t address, size_t size);
bool device_copy(struct device *device, uint64_t target, uint64_t source, size_t size);

/* traffic.c */
enum { SMALL_COPY = 64 << 10 };
struct region {
  struct kernel *kernel;
  uint32_t teams, threads[2], shared_bytes;
  uint64_t args[3];
  size_t arg_count;
  bool asynchronous;
  const struct turn *turn; /* if any, passed once the daemon has the launch */
};
/* The running region that this thread's copies serve, or 0. */
extern _Thread_local offload_job calling_region;
bool traffic_open(struct device *device);
/* A job with no kernel, for copies that touch the globals of `image`, or none. */
offload_launch copy_job(struct device *device, struct image *image);
bool small_write(struct device *device, const struct extent *extent, struct range range,
                 const void *host);
bool small_read(struct device *device, const struct extent *extent, struct range range, void *host);
/* Reads ranges ahead, in one job. They must not change before the next `traffic_settle`. */
bool traffic_fetch(struct image *image, const struct range *ranges, size_t count);
/* Frees memory, and drops the deferred writes to it. */
bool device_free(struct device *device, uint64_t address);
/* Completes deferred writes. */
bool traffic_flush(struct device *device);
/* The same, and forgets what was read ahead. */
bool traffic_settle(struct device *device);
bool run_region(const struct region *region);
bool kernels_are_running(struct device *device);

/* tables.c */
bool table_prepare(struct kernel *kernel);
/* Where the kernel should look for the table that libgomp put at `address`. The gate must be held
 * until it has ended. */
uint64_t table_reuse(struct kernel *kernel, uint64_t address);
bool tables_free(struct image *image);

/* protocol/native/copy.c */
void parallel_copy(char *target, const char *source, size_t size);

/* bulk.c */
bool bulk_write(struct device *device, const struct extent *extent, struct range range,
                const void *host);
bool bulk_read(struct device *device, const struct extent *extent, struct range range, void *host);

/* images.c */
bool describe_kernel(struct kernel *kernel, uint32_t most_threads, offload_kernel_limits *limits);
/* A malloc'd copy of one of GCC's tables of function addresses, or NULL if it has none. */
bool read_function_table(struct image *image, const char *name, size_t count, uint64_t **table);
/* Makes a segment, and stores its address in a global. */
bool share_with_image(struct image *image, const char *pointer, size_t size,
                      offload_memory *segment);
bool report_null_function(struct image *image, const char *name);
bool images_close(struct device *device);

/* units.c */
bool units_mention(const struct gcc_image *source, const char *text);
bool units_print(const struct gcc_image *source);
offload_status units_load(offload_client *client, const struct gcc_image *source,
                          offload_handle *handle);

/* stacks.c */
bool stack_borrow(struct device *device, uint64_t size, struct range *stack);
void stack_return(struct device *device, struct range stack);
/* True if that freed anything. */
bool stacks_shed(struct device *device);

/* reverse.c */
bool reverse_set_up(struct image *image, uint64_t **table);
/* Waits for a region, and runs the host functions that it asks for. */
offload_status reverse_serve(struct image *image, offload_job job);

/* output.c */
bool output_set_up(struct image *image);
/* Prints what the image's regions have printed so far. */
void output_drain(struct image *image);

/* crew.c: threads that take tasks in order. A crew of one thread is a queue. */
struct task {
  struct task *next;
  void (*run)(struct task *); /* and free it */
};
struct crew *crew_new(unsigned most_threads);
void crew_add(struct crew *crew, struct task *task);
/* A ticket is redeemed once as many tasks have ended as had been added when it was taken. */
uint64_t crew_ticket(struct crew *crew);
bool crew_has_redeemed(struct crew *crew, uint64_t ticket);
bool crew_is_idle(struct crew *crew);
void crew_await(struct crew *crew, uint64_t ticket);
void crew_free(struct crew *crew);
bool on_crew_thread(void);

/* turns.c */
void line_open(struct turns *turns, struct line *line);
void line_close(struct line *line);
/* Says whether the queue is waiting, for the device or for another queue. */
void line_stall(struct line *line, bool stalled);
void turn_take(struct line *line, struct turn *turn);
void turn_await(const struct turn *turn);
/* Says that the operation has begun, and then does `line_stall`. It may be said again. */
void turn_pass(const struct turn *turn, bool stalled);

/* queues.c: OpenACC's asynchronous queues. */
/* Orders a synchronous operation after all queued work, as CUDA's default stream does. */
bool queues_drain(struct device *device);
void queue_region(struct queue *queue, const struct region *region, uint64_t *table, size_t size);

/* openacc.c */
/* With a table, the region's argument is a device copy of that. */
bool run_acc_region(struct region *region, uint64_t *table, size_t size);

#endif
