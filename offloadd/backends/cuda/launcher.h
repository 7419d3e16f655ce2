/* What launcher.c and graph.c share. launcher.py mirrors the structures. */
#define _GNU_SOURCE 1
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* The marks that Python counts have the top bit clear, so the two kinds never meet. */
#define BOUND_MARK UINT32_C(0x80000000)

struct config { /* CUlaunchConfig */
  unsigned teams[3], threads[3], shared_bytes;
  void *stream, *attributes;
  unsigned attribute_count;
};

struct launch {
  struct config config;
  void *function;
};

/* The options by which the driver takes a block of parameters. */
#define EXTRA(params, size) ((size) ? (void *[]){(void *)1, params, (void *)2, &(size), NULL} : NULL)

/* Launches of one kernel on one stream, one after the other. */
struct chain {
  void *flag; /* on the device, if a mark is to follow */
  size_t runs, size;
  unsigned uses;
  struct graph *graph;
};

enum { NO_GRAPH = -1 };

/* Starts the whole chain with one call, or gives NO_GRAPH. `params` has `size` bytes for each run. */
int graph_start(struct chain *chain, const struct launch *launch, char *params, bool quiet);
