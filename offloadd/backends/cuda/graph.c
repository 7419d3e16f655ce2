/* Turns a chain that keeps coming back into a CUDA graph, which the driver starts far sooner.
 *
 * Making a graph can wait for every running kernel, so that is done only on a quiet context. A
 * graph also keeps to one function: given another, it would run that with the first one's clusters. */
#include "launcher.h"

#include <stdlib.h>
#include <string.h>

enum {
  /* By then a graph would have saved about the time that it takes to make. */
  USES_OF_ONE_RUN = 64,
  USES_OF_SEVERAL = 8,
  /* In shares of some 110 KiB of device memory, which no quota counts. */
  BUDGET = 512,
  RUNS_PER_SHARE = 16,
  WRITE_VALUE_32 = 2,
};

struct kernel_node { /* CUDA_KERNEL_NODE_PARAMS_v2 */
  void *function;
  unsigned teams[3], threads[3], shared_bytes;
  void **params, **extra, *kernel, *context;
};

struct write { /* CUstreamBatchMemOpParams */
  int operation;
  void *address;
  uint64_t value, unused[3];
};

struct write_node { /* CUDA_BATCH_MEM_OP_NODE_PARAMS */
  void *context;
  unsigned count;
  struct write *writes;
  unsigned flags;
};

struct graph {
  void *source, *executable;
  struct config config; /* these two are what the nodes hold now */
  char *params;
  void *nodes[];
};

static struct calls {
  int (*create)(void **, unsigned);
  int (*add_kernel)(void **, void *, void **, size_t, const struct kernel_node *);
  int (*add_write)(void **, void *, void **, size_t, const struct write_node *);
  int (*instantiate)(void **, void *, unsigned long long);
  int (*set_kernel)(void *, void *, const struct kernel_node *);
  int (*launch)(void *, void *);
  int (*destroy_executable)(void *);
  int (*destroy)(void *);
} driver;

static void *context;
static size_t budget;

EXPORT void graph_enable(const struct calls *calls, void *current) {
  driver = *calls;
  context = current;
  budget = BUDGET;
}

static size_t shares(const struct chain *chain) { return 1 + chain->runs / RUNS_PER_SHARE; }

EXPORT void graph_drop(struct chain *chain) {
  struct graph *graph = chain->graph;
  chain->graph = NULL;
  chain->uses = 0;
  if (!graph) return;
  if (graph->executable) driver.destroy_executable(graph->executable);
  if (graph->source) driver.destroy(graph->source);
  free(graph);
  budget += shares(chain);
}

static struct kernel_node node_for(const struct launch *launch, void **extra) {
  struct kernel_node node = {
      .function = launch->function, .shared_bytes = launch->config.shared_bytes, .extra = extra};
  memcpy(node.teams, launch->config.teams, sizeof node.teams);
  memcpy(node.threads, launch->config.threads, sizeof node.threads);
  return node;
}

static bool make(struct chain *chain, const struct launch *launch, char *params) {
  size_t runs = chain->runs, size = chain->size;
  struct graph *graph = chain->graph = calloc(1, sizeof *graph + runs * (sizeof(void *) + size));
  if (!graph) return false;
  budget -= shares(chain);
  graph->config = launch->config;
  graph->params = memcpy(graph->nodes + runs, params, runs * size);
  if (driver.create(&graph->source, 0)) return false;
  void **last = NULL, *mark;
  for (size_t run = 0; run < runs; last = &graph->nodes[run++]) {
    struct kernel_node node = node_for(launch, EXTRA(params + run * size, size));
    if (driver.add_kernel(&graph->nodes[run], graph->source, last, last != NULL, &node))
      return false;
  }
  struct write write = {.operation = WRITE_VALUE_32, .address = chain->flag, .value = BOUND_MARK};
  struct write_node node = {context, 1, &write, 0};
  if (chain->flag && driver.add_write(&mark, graph->source, last, 1, &node)) return false;
  return !driver.instantiate(&graph->executable, graph->source, 0);
}

static bool update(struct chain *chain, const struct launch *launch, char *params) {
  struct graph *graph = chain->graph;
  size_t size = chain->size, geometry = offsetof(struct config, shared_bytes) + sizeof(unsigned);
  bool reshaped = memcmp(&graph->config, &launch->config, geometry);
  graph->config = launch->config;
  for (size_t run = 0; run < chain->runs; run++) {
    char *held = graph->params + run * size, *wanted = params + run * size;
    if (!reshaped && !memcmp(held, wanted, size)) continue;
    memcpy(held, wanted, size);
    struct kernel_node node = node_for(launch, EXTRA(wanted, size));
    if (driver.set_kernel(graph->executable, graph->nodes[run], &node)) return false;
  }
  return true;
}

int graph_start(struct chain *chain, const struct launch *launch, char *params, bool quiet) {
  if (!chain->graph) {
    if (chain->uses < (chain->runs == 1 ? USES_OF_ONE_RUN : USES_OF_SEVERAL)) {
      chain->uses++;
      return NO_GRAPH;
    }
    if (!quiet || budget < shares(chain)) return NO_GRAPH;
  }
  if (chain->graph ? update(chain, launch, params) : make(chain, launch, params))
    return driver.launch(chain->graph->executable, launch->config.stream);
  /* Plain launches will meet the error again, if it has to do with the kernel. */
  graph_drop(chain);
  return NO_GRAPH;
}
