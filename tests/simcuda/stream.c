/* Streams, and the copies and writes that go on them. */
#include "sim.h"

typedef struct {
  Work work;
  void *target;
  const void *source;
  size_t count;
  uint32_t value;
} Transfer;

static void run_copy(Work *work) {
  Transfer *transfer = (Transfer *)work;
  memmove(transfer->target, transfer->source, transfer->count);
}

static void run_set_bytes(Work *work) {
  Transfer *transfer = (Transfer *)work;
  memset(transfer->target, transfer->value, transfer->count);
}

static void run_set_words(Work *work) {
  Transfer *transfer = (Transfer *)work;
  for (size_t i = 0; i < transfer->count; i++)
    __atomic_store_n((uint32_t *)transfer->target + i, transfer->value, __ATOMIC_RELEASE);
}

static Status enqueue(Stream *stream, bool valid, Transfer transfer) {
  TRY(enter());
  if (!stream)
    return INVALID_HANDLE;
  if (!valid)
    return INVALID_VALUE;
  Transfer *copy = malloc(sizeof *copy);
  *copy = transfer;
  submit(stream, &copy->work);
  return SUCCESS;
}

/* A real driver takes host memory that isn't pinned, but may then block. We refuse it. */
static Status copy(void *target, int target_uses, const void *source, int source_uses, size_t size,
                   Stream *stream) {
  return enqueue(stream, covered(target_uses, target, size) && covered(source_uses, source, size),
                 (Transfer){{.run = run_copy}, target, source, size, 0});
}

static Status cuMemcpyHtoDAsync(void *target, const void *source, size_t size, Stream *stream) {
  return copy(target, ON_DEVICE | PINNED, source, PINNED, size, stream);
}

static Status cuMemcpyDtoHAsync(void *target, const void *source, size_t size, Stream *stream) {
  return copy(target, PINNED, source, ON_DEVICE | PINNED, size, stream);
}

static Status cuMemcpyDtoDAsync(void *target, const void *source, size_t size, Stream *stream) {
  return copy(target, ON_DEVICE | PINNED, source, ON_DEVICE | PINNED, size, stream);
}

static Status cuMemsetD8Async(void *target, unsigned char value, size_t size, Stream *stream) {
  return enqueue(stream, covered(ON_DEVICE | PINNED, target, size),
                 (Transfer){{.run = run_set_bytes}, target, NULL, size, value});
}

Status cuMemsetD32Async(void *target, uint32_t value, size_t count, Stream *stream) {
  bool valid = (uintptr_t)target % 4 == 0 && covered(ON_DEVICE | PINNED, target, 4 * count);
  return enqueue(stream, valid, (Transfer){{.run = run_set_words}, target, NULL, count, value});
}

static Status cuStreamWriteValue32(Stream *stream, void *target, uint32_t value, unsigned flags) {
  if (setting_item("SIMCUDA_REFUSED", "cuStreamWriteValue32"))
    return NOT_SUPPORTED;
  return flags ? INVALID_VALUE : cuMemsetD32Async(target, value, 1, stream);
}

static Status cuStreamCreate(Stream **stream, unsigned flags) {
  TRY(enter());
  /* Only non-blocking streams are simulated. */
  if (flags != 1)
    return NOT_SUPPORTED;
  TRY(wait_for_quiet("cuStreamCreate"));
  *stream = new_stream();
  return SUCCESS;
}

static Status cuStreamQuery(Stream *stream) {
  TRY(enter());
  return stream ? query(stream) : INVALID_HANDLE;
}

static Status cuStreamSynchronize(Stream *stream) {
  TRY(enter());
  TRY(stream ? wait_for_stream(stream) : INVALID_HANDLE);
  flush_output();
  return SUCCESS;
}

const Call stream_calls[] = {
    CALL(cuStreamCreate),    CALL(cuStreamQuery),        CALL(cuStreamSynchronize),
    CALL(cuMemcpyHtoDAsync), CALL(cuMemcpyDtoHAsync),    CALL(cuMemcpyDtoDAsync),
    CALL(cuMemsetD8Async),   CALL(cuStreamWriteValue32), CALL(cuMemsetD32Async),
    {0},
};
