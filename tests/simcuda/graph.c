/* Graphs that are a single line of kernels and writes. */
#include "sim.h"

enum { MAX_NODES = 256, WRITE_VALUE_32 = 2 };

typedef struct {
  Symbol *kernel;
  unsigned geometry[7];
  void **separate_params, **extra, *from_library, *context;
} KernelParams;

typedef struct {
  void *context;
  unsigned count;
  const struct {
    int operation;
    void *address;
    uint32_t value, high, flags;
  } *writes;
} WriteParams;

typedef struct {
  Symbol *kernel; /* or NULL for a write */
  unsigned geometry[7];
  void *data; /* the kernel's parameters, or the word to write */
  size_t size;
  uint32_t value;
} Node;

typedef struct Graph {
  size_t count;
  const struct Graph *source;
  Node nodes[MAX_NODES];
} Graph;

static Status cuGraphCreate(Graph **graph, unsigned flags) {
  TRY(enter());
  *graph = calloc(1, sizeof **graph);
  return flags ? INVALID_VALUE : SUCCESS;
}

static Status append(Node **node, Graph *graph, Node **after, size_t count) {
  TRY(enter());
  bool in_line = graph->count ? count == 1 && *after == &graph->nodes[graph->count - 1] : !count;
  if (!in_line || graph->count == MAX_NODES)
    return NOT_SUPPORTED;
  *node = &graph->nodes[graph->count++];
  return SUCCESS;
}

static void *duplicate(const void *data, size_t size) {
  return size ? memcpy(malloc(size), data, size) : NULL;
}

static Status set_kernel(Node *node, const KernelParams *params) {
  const void *data;
  size_t size;
  TRY(find_params(params->kernel, params->extra, &data, &size));
  free(node->data);
  *node = (Node){.kernel = params->kernel, .data = duplicate(data, size), .size = size};
  memcpy(node->geometry, params->geometry, sizeof node->geometry);
  return SUCCESS;
}

static Status cuGraphAddKernelNode(Node **node, Graph *graph, Node **after, size_t count,
                                   const KernelParams *params) {
  TRY(append(node, graph, after, count));
  TRY(set_kernel(*node, params));
  params->kernel->module->graph_nodes++;
  return SUCCESS;
}

static Status cuGraphAddBatchMemOpNode(Node **node, Graph *graph, Node **after, size_t count,
                                       const WriteParams *params) {
  TRY(append(node, graph, after, count));
  if (!params->context || params->count != 1 || params->writes->operation != WRITE_VALUE_32 ||
      params->writes->flags)
    return INVALID_VALUE;
  **node = (Node){.data = params->writes->address, .value = params->writes->value};
  return SUCCESS;
}

/* A real driver waits only when its pool of memory for graphs must grow. */
static Status cuGraphInstantiateWithFlags(Graph **executable, const Graph *graph,
                                          unsigned long long flags) {
  TRY(enter());
  if (flags || setting_item("SIMCUDA_REFUSED", "cuGraphInstantiateWithFlags"))
    return OUT_OF_MEMORY;
  TRY(wait_for_quiet("cuGraphInstantiateWithFlags"));
  Graph *copy = *executable = duplicate(graph, sizeof *graph);
  copy->source = graph;
  for (Node *node = copy->nodes; node < copy->nodes + copy->count; node++)
    if (node->kernel) {
      node->data = duplicate(node->data, node->size);
      node->kernel->module->graph_nodes++;
    }
  record("graph %zu", graph->count);
  return SUCCESS;
}

static Status cuGraphExecKernelNodeSetParams(Graph *executable, const Node *original,
                                             const KernelParams *params) {
  TRY(enter());
  size_t index = original - executable->source->nodes;
  /* A real driver takes another function, but may then run it wrongly. We refuse it. */
  if (index >= executable->count || params->kernel != original->kernel)
    return INVALID_VALUE;
  return set_kernel(&executable->nodes[index], params);
}

static Status cuGraphLaunch(Graph *executable, Stream *stream) {
  TRY(enter());
  record("replay %zu", executable->count);
  for (Node *node = executable->nodes; node < executable->nodes + executable->count; node++) {
    Config config = {.stream = stream};
    memcpy(&config, node->geometry, sizeof node->geometry);
    Status status = node->kernel ? launch_kernel(&config, node->kernel, node->data, node->size)
                                 : cuMemsetD32Async(node->data, node->value, 1, stream);
    /* A graph is queued as a whole, so a fault of one of its kernels can't refuse it. */
    if (status)
      return node == executable->nodes ? status : SUCCESS;
  }
  return SUCCESS;
}

static Status cuGraphDestroy(Graph *graph) {
  for (Node *node = graph->nodes; node < graph->nodes + graph->count; node++)
    if (node->kernel) {
      node->kernel->module->graph_nodes--;
      free(node->data);
    }
  free(graph);
  return SUCCESS;
}

const Call graph_calls[] = {
    CALL(cuGraphCreate),
    CALL(cuGraphAddKernelNode),
    CALL(cuGraphAddBatchMemOpNode),
    CALL(cuGraphInstantiateWithFlags),
    CALL(cuGraphExecKernelNodeSetParams),
    CALL(cuGraphLaunch),
    CALL(cuGraphDestroy),
    {"cuGraphExecDestroy", (void *)cuGraphDestroy},
    {0},
};
