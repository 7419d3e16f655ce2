/* What the parts of the simulated CUDA driver share. The numbers are the driver API's. */
#pragma once
#define _GNU_SOURCE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "twin.h"

typedef enum {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_PTX = 218,
  UNSUPPORTED_PTX_VERSION = 222,
  INVALID_SOURCE = 300,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ILLEGAL_ADDRESS = 700,
  LAUNCH_OUT_OF_RESOURCES = 701,
  COOPERATIVE_LAUNCH_TOO_LARGE = 720,
  INVALID_CLUSTER_SIZE = 912,
  ALREADY_REGISTERED = 712,
  NOT_REGISTERED = 713,
  LAUNCH_FAILED = 719,
  NOT_SUPPORTED = 801,
} Status;

#define TRY(call)                                                                                  \
  do {                                                                                             \
    Status tried = (call);                                                                         \
    if (tried)                                                                                     \
      return tried;                                                                                \
  } while (0)

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define ROUND_UP(n, step) (((n) + (step) - 1) / (step) * (step))

/* Each part lists the driver calls that it implements, ending with an empty entry. */
typedef struct {
  const char *name;
  void *function;
} Call;
#define CALL(name) {#name, (void *)name}
extern const Call device_calls[], memory_calls[], exportable_calls[], stream_calls[], link_calls[],
    module_calls[], launch_calls[], graph_calls[];

/* settings.c */
const char *setting(const char *name);
long setting_number(const char *name, long otherwise);
/* In a setting of the form "a,b=2", the text after an item's name; NULL if it isn't listed. */
const char *setting_item(const char *name, const char *item);
void record(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* device.c */
enum {
  WARP = 32,
  MAX_THREADS = 1024,
  UNIT_THREADS = 2048,
  UNIT_TEAMS = 32,
  UNIT_REGISTERS = 65536,
  DEFAULT_SHARED = 48 << 10,
  MAX_SHARED = 99 << 10,
  RESERVED_SHARED = 1 << 10,
  UNIT_SHARED = MAX_SHARED + RESERVED_SHARED,
};
typedef struct {
  int sm, units, serial;
  size_t memory;
} Device;
/* The device of the process's one context. */
extern const Device *device;
extern size_t stack_limit, printf_limit;
/* Fails unless this thread has a context, and the process is not spoiled. */
Status enter(void);

/* queue.c */
typedef struct Stream Stream;
typedef struct Work {
  struct Work *next;
  Stream *stream;
  void (*run)(struct Work *);
  /* It starts only once nothing else is running. */
  bool needs_quiet;
  /* A wait is logged only while there is such work. */
  bool is_client_kernel;
} Work;
Stream *new_stream(int priority);
int stream_priority(const Stream *);
/* Takes over `work`, which begins a block from malloc. */
void submit(Stream *, Work *work);
Status query(Stream *);
Status wait_for_stream(Stream *);
/* Waits for all submitted work, and holds up other threads' submissions meanwhile. */
Status wait_for_quiet(const char *call);
Status sticky_error(void);
void spoil(Status);

/* budget.c */
bool has_budget(void);
/* A file of that size, which counts against the device until it is closed everywhere; or -1. */
int charge_budget(size_t size);
/* With pid 0, by all processes. */
size_t budget_used(int serial, int pid);
/* Lists the process of each allocation, and gives their number. */
unsigned budget_holders(int serial, int *pids, unsigned most);

/* memory.c */
enum { GRANULE = 2 << 20, JUNK = 0xA5 };
typedef enum { ALLOCATED = 1, MAPPED = 2, GLOBAL = 4, PINNED = 8, RESERVED = 16, UNREADY = 32 } Use;
#define ON_DEVICE (ALLOCATED | MAPPED | GLOBAL)
void add_range(Use, void *start, size_t size);
/* The size of the range that began there, or 0. */
size_t remove_range(Use, void *start);
/* Whether ranges with these uses hold all of those bytes. */
bool covered(int uses, const void *start, size_t size);
bool overlaps(int uses, const void *start, size_t size);
size_t free_bytes(void);
/* Rises whenever a range is removed. */
long ranges_removed(void);
/* Whether the range that holds the address was there when `ranges_removed` gave `count`. */
bool there_since(const void *address, long count);

/* image.c, ptx.c and cubin.c */
typedef enum { KERNEL, FUNCTION, VARIABLE, NEEDED } SymbolKind;
typedef struct Symbol {
  struct Symbol *next;
  SymbolKind kind;
  char *name;
  int unit;
  /* A variable's size, or that of a kernel's parameters. */
  size_t size;
  int registers, max_threads, static_shared, dynamic_shared_limit, stack;
  /* Zeros if the kernel has no such requirement. */
  unsigned required_threads[3], cluster[3];
  bool needs_cluster, allows_large_clusters;
  struct {
    unsigned short offset, size;
  } *params;
  int param_count;
  /* A variable's first value: the bytes from a cubin, or the text from PTX. */
  void *initial_bytes;
  char *initial_text;
  size_t element_size;
  /* Set as the module is loaded. */
  struct Module *module;
  void *address;
  bool owns_memory;
} Symbol;
typedef struct {
  Symbol *symbols;
  int units;
  char log[1024];
} Image;
Symbol *add_symbol(Image *, SymbolKind, const char *name, size_t length);
void set_param(Symbol *kernel, int index, size_t offset, size_t size);
Symbol *find_symbol(const Image *, SymbolKind, const char *name);
Status complain(Image *, Status, const char *format, ...) __attribute__((format(printf, 3, 4)));
Status check_references(Image *);
void free_image(Image *);
Status read_ptx(Image *, const char *text);
Status read_cubin(Image *, const void *elf);

/* link.c */
/* Reads whatever cuModuleLoadData accepts: a cubin, PTX, or the result of a link. */
Status read_code(Image *, const void *code);

/* twins.c */
typedef struct Twin Twin;
/* A private copy of the shared object that has most of the image's kernels, or NULL. */
Twin *open_twin(const Image *);
void close_twin(Twin *);
void *twin_variable(const Twin *, const char *name);
bool twin_has_kernel(const Twin *, const char *name);
void run_twin(const Twin *, const simcuda_launch *);

/* kernel.c */
struct offload_kernel;
/* Runs the plain twin if there is one, and otherwise the other. */
void run_kernel(void (*plain)(const simcuda_launch *), const struct offload_kernel *from_header,
                const simcuda_launch *);

/* module.c */
typedef struct Module {
  Image image;
  Twin *twin;
  long graph_nodes;
} Module;
/* How many such teams the device runs at once. */
int resident_teams(const Symbol *kernel, int threads, size_t shared_bytes);
/* The back end runs this kernel, which does nothing, in every context. The log leaves it out. */
#define WARM_UP_KERNEL "offloadd_warm_up"
#define COPY_KERNEL "offloadd_copy"

/* launch.c */
typedef struct {
  int id;
  union {
    _Alignas(8) int value;
    char pad[64];
  };
} Attribute;
typedef struct {
  unsigned teams[3], threads[3], shared_bytes;
  Stream *stream;
  const Attribute *attributes;
  unsigned attribute_count;
} Config;
static inline long product(const unsigned dims[3]) { return (long)dims[0] * dims[1] * dims[2]; }
Status check_geometry(const Config *, const Symbol *kernel);
bool service_is_set_up(const char *name);
Status find_params(const Symbol *kernel, void **extra, const void **params, size_t *size);
Status launch_kernel(const Config *, const Symbol *kernel, const void *params, size_t size);

/* stream.c */
enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };
int clamp_priority(int priority);
bool can_fill(const void *target, size_t width, size_t count);
Status fill(void *target, uint32_t value, size_t width, size_t count, Stream *);
Status cuMemcpyDtoDAsync(void *target, const void *source, size_t size, Stream *);

/* output.c */
/* What stands in for one of the C library's printing functions in a twin, or NULL. */
void *output_function(const char *name);
void flush_output(void);
