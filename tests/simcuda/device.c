/* Start-up, devices and the process's one context. */
#include "machine.h"

#include <unistd.h>

enum { FIRST_PCI_BUS = 0x10 };

static Device devices[MOST_DEVICES];
static int device_count;
static __thread bool has_context;

const Device *device;
size_t stack_limit = 1024, printf_limit = 1 << 20;

/* Only by index. */
static void choose_devices(const Device *all, int count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  while (!visible && device_count < count) {
    devices[device_count] = all[device_count];
    device_count++;
  }
  for (int index, used; visible && device_count < count; visible += used + (visible[used] == ',')) {
    if (sscanf(visible, "%d%n", &index, &used) != 1 || index < 0 || index >= count)
      break;
    devices[device_count++] = all[index];
  }
}

static Status cuInit(unsigned flags) {
  /* A real driver too remembers a failure: only a new process can find a device that came late. */
  static Status failure;
  if (flags)
    return INVALID_VALUE;
  if (device_count || failure)
    return failure;
  record("init");
  if ((failure = setting_number("SIMCUDA_INIT_ERROR", SUCCESS)))
    return failure;
  const char *marker = setting("SIMCUDA_PRESENT_IF");
  const char *list = marker && access(marker, F_OK) ? NULL : setting("SIMCUDA_DEVICES");
  Device all[MOST_DEVICES];
  choose_devices(all, read_devices(list, all));
  return failure = device_count ? SUCCESS : NO_DEVICE;
}

static Status check_device(int ordinal) {
  if (!device_count)
    return NOT_INITIALIZED;
  return ordinal >= 0 && ordinal < device_count ? SUCCESS : INVALID_DEVICE;
}

static Status cuDeviceGetCount(int *count) {
  *count = device_count;
  return check_device(0);
}

static Status cuDeviceGet(int *handle, int ordinal) {
  *handle = ordinal;
  return check_device(ordinal);
}

static Status cuDeviceGetName(char *name, int length, int ordinal) {
  TRY(check_device(ordinal));
  snprintf(name, length, "simulated sm_%d GPU%s", devices[ordinal].sm,
           is_mig_instance(&devices[ordinal]) ? " MIG 1g.10gb" : "");
  return SUCCESS;
}

static Status cuDeviceGetUuid(unsigned char uuid[16], int ordinal) {
  TRY(check_device(ordinal));
  memcpy(uuid, "simulated device", 16);
  uuid[15] = devices[ordinal].serial;
  return SUCCESS;
}

static Status cuDeviceTotalMem(size_t *bytes, int ordinal) {
  TRY(check_device(ordinal));
  *bytes = devices[ordinal].memory;
  return SUCCESS;
}

static Status cuDeviceGetAttribute(int *value, int attribute, int ordinal) {
  TRY(check_device(ordinal));
  const Device *asked = &devices[ordinal];
  const int values[][2] = {
      {1, MAX_THREADS},
      {2, 1024}, /* the largest team, in x, y and z */
      {3, 1024},
      {4, 64},
      {5, INT32_MAX}, /* the largest grid */
      {6, 65535},
      {7, 65535},
      {8, DEFAULT_SHARED},
      {9, 64 << 10}, /* constant memory */
      {38, 1 << 20}, /* the L2 cache */
      {10, WARP},
      {12, UNIT_REGISTERS}, /* of a team */
      {13, 1000000},        /* the clock, in kHz */
      {16, asked->units},
      {19, 1}, /* it can map host memory */
      {33, FIRST_PCI_BUS + gpu_serial(asked)},
      {34, 0}, /* PCI device */
      {39, UNIT_THREADS},
      {41, 1}, /* unified addressing */
      {50, 0}, /* PCI domain */
      {75, asked->sm / 10},
      {76, asked->sm % 10},
      {81, UNIT_SHARED},
      {82, UNIT_REGISTERS},
      {97, MAX_SHARED},
      {83, 1},  /* managed memory */
      {91, 1},  /* registered memory has its host address on the device */
      {95, 1},  /* cooperative launches */
      {102, 1}, /* virtual memory management */
      {103, 1}, /* export as a file descriptor */
      {106, UNIT_TEAMS},
      {111, RESERVED_SHARED},
  };
  for (size_t i = 0; i < COUNT(values); i++)
    if (values[i][0] == attribute) {
      *value = values[i][1];
      return SUCCESS;
    }
  return INVALID_VALUE;
}

static Status cuDevicePrimaryCtxRetain(const Device **context, int ordinal) {
  TRY(check_device(ordinal));
  TRY(sticky_error());
  TRY(setting_number("SIMCUDA_CONTEXT_ERROR", SUCCESS));
  if (ordinal == 0 && setting("SIMCUDA_BROKEN_IF") && !access(setting("SIMCUDA_BROKEN_IF"), F_OK))
    return 999; /* CUDA_ERROR_UNKNOWN */
  if (device && device != &devices[ordinal])
    return NOT_SUPPORTED;
  *context = device = &devices[ordinal];
  record("context %d", ordinal);
  return SUCCESS;
}

static Status cuCtxSetCurrent(const Device *context) {
  if (context && context != device)
    return INVALID_CONTEXT;
  has_context = context;
  return SUCCESS;
}

Status enter(void) { return has_context ? sticky_error() : INVALID_CONTEXT; }

static size_t *find_limit(int which) {
  static size_t heap_limit = 8 << 20;
  size_t *limits[] = {&stack_limit, &printf_limit, &heap_limit};
  return which >= 0 && which < (int)COUNT(limits) ? limits[which] : NULL;
}

static Status cuCtxGetLimit(size_t *value, int which) {
  TRY(enter());
  if (!find_limit(which))
    return INVALID_VALUE;
  *value = *find_limit(which);
  return SUCCESS;
}

static Status cuCtxSetLimit(int which, size_t value) {
  TRY(enter());
  if (!find_limit(which))
    return INVALID_VALUE;
  if ((which == 1 && service_is_set_up("vprintf")) || (which == 2 && service_is_set_up("malloc")))
    return INVALID_VALUE;
  TRY(wait_for_quiet("cuCtxSetLimit"));
  *find_limit(which) = value;
  return SUCCESS;
}

static Status cuCtxSynchronize(void) {
  TRY(enter());
  TRY(wait_for_quiet("cuCtxSynchronize"));
  flush_output();
  return SUCCESS;
}

const Call device_calls[] = {
    CALL(cuInit),
    CALL(cuDeviceGetCount),
    CALL(cuDeviceGet),
    CALL(cuDeviceGetName),
    CALL(cuDeviceGetUuid),
    CALL(cuDeviceTotalMem),
    CALL(cuDeviceGetAttribute),
    CALL(cuDevicePrimaryCtxRetain),
    CALL(cuCtxSetCurrent),
    CALL(cuCtxGetLimit),
    CALL(cuCtxSetLimit),
    CALL(cuCtxSynchronize),
    {0},
};
