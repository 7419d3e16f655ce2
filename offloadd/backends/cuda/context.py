"""One device's context: its streams, code and memory."""

import ctypes
import mmap
import re
from collections.abc import Mapping, Sequence

from offload_protocol.errors import InvalidArgument, OffloadError, OutOfMemory
from offload_protocol.images.model import Variant
from offload_protocol.messages import InputKind, LimitName
from offloadd.backends.cuda import native, nvml, resident
from offloadd.backends.cuda.devices import Device
from offloadd.backends.cuda.driver import Driver
from offloadd.backends.cuda.linker import link
from offloadd.backends.cuda.module import CudaModule
from offloadd.backends.cuda.own_kernels import OwnKernels
from offloadd.backends.cuda.status import Status, failure
from offloadd.backends.cuda.stream import CudaStream, create_streams

# About 165,000 short lines.
_PRINTF_BYTES = 32 << 20
_REGISTER_DEVICE_MAP = 2
# The driver loads such PTX, but its linker refuses it. Version 3.1 means the same by the same text.
_TOO_OLD_TO_LINK = re.compile(rb"\.version\s+(?:2\.\d|3\.0)\b")
_LIMITS: dict[LimitName, int] = {"stack": 0, "output": 1, "heap": 2}


class CudaContext:
    def __init__(self, driver: Driver, device: Device, uuid: str = "") -> None:
        self._driver = driver
        self._device = device
        self._uuid = uuid
        self._pinned: dict[int, tuple[int, int]] = {}
        """By host address, the device's address for each registration and its size."""
        action = "create a context"
        self._handle = driver.call(action, "cuDevicePrimaryCtxRetain", device.handle)
        driver.call(action, "cuCtxSetCurrent", self._handle)
        # The size is fixed once a kernel that prints has run. Past it, the oldest lines are lost.
        fifo = driver.api.CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE
        driver.call("reserve room for kernels' output", "cuCtxSetLimit", fifo, _PRINTF_BYTES)
        self._resident = resident.reserve(driver, device)
        self.keeps_addresses = self._resident is not None

        self._flags = mmap.mmap(-1, mmap.PAGESIZE)
        host = ctypes.addressof(ctypes.c_char.from_buffer(self._flags))
        self._unused_streams = create_streams(
            driver, int(self._handle), host, self.register(host, mmap.PAGESIZE)
        )
        self.max_streams = len(self._unused_streams)
        self._own_kernels = OwnKernels(driver, device, self._unused_streams[0])
        driver.call(action, "cuCtxSynchronize")

    def stream(self) -> CudaStream:
        if not self._unused_streams:
            raise InvalidArgument(f"all {self.max_streams} streams of this context are taken")
        return self._unused_streams.pop(0)

    def free_memory(self) -> int:
        free, _ = self._driver.call("read the free memory", "cuMemGetInfo")
        return int(free)

    def memory_by_process(self) -> dict[int, int]:
        return nvml.memory_by_process(self._uuid)

    def explain(self, status: int, action: str) -> OffloadError:
        return failure(status, action)

    def compile(self, variant: Variant) -> bytes:
        # The compiler neither waits for kernels nor holds up launches from other threads.
        # A context is current per thread, and it tells the compiler which ISA to emit.
        self._driver.call(f"compile {variant.label}", "cuCtxSetCurrent", self._handle)
        units = [_TOO_OLD_TO_LINK.sub(b".version 3.1", unit, count=1) for unit in variant.units]
        return link(self._driver, variant.label, [("ptx", unit) for unit in units])[0]

    def link(
        self,
        inputs: Sequence[tuple[InputKind, bytes]],
        options: Mapping[int, int],
        *,
        check_only: bool,
    ) -> tuple[bytes, str]:
        self._driver.call("link", "cuCtxSetCurrent", self._handle)
        return link(self._driver, "the program's code", inputs, options, check_only=check_only)

    def limits(self) -> dict[LimitName, int]:
        driver = self._driver
        return {
            name: driver.call(f"read the {name} limit", "cuCtxGetLimit", driver.api.CUlimit(number))
            for name, number in _LIMITS.items()
        }

    def set_limit(self, name: LimitName, value: int) -> None:
        limit = self._driver.api.CUlimit(_LIMITS[name])
        self._driver.call(f"set the {name} limit to {value} bytes", "cuCtxSetLimit", limit, value)

    def load(self, variant: Variant, code: bytes) -> CudaModule:
        self._own_kernels.prepare_heap_for(code)
        return CudaModule(self._driver, self._device, variant, code)

    def allocate(self, size: int) -> int:
        return int(self._driver.call(f"allocate {size} bytes", "cuMemAlloc", size))

    def free(self, address: int, size: int) -> None:
        native.library().offload_cuda_forget_memory(address, size)
        self._driver.call(f"free {size} bytes at {address:#x}", "cuMemFree", address)

    def create_resident(self, address: int, size: int) -> tuple[int, int | None]:
        if self._resident is None:
            return self.allocate(size), None
        return address, self._resident.create(address, size)

    def map_resident(self, descriptor: int, address: int, size: int) -> None:
        if self._resident is None:
            raise OffloadError("can't map resident memory: this context has no exportable memory")
        self._resident.map(descriptor, address, size)

    def unmap_resident(self, address: int, size: int) -> None:
        if self._resident is None:
            self.free(address, size)
        else:
            native.library().offload_cuda_forget_memory(address, size)
            self._resident.unmap(address, size)

    def register(self, host: int, size: int) -> int:
        action = f"pin {size} bytes of host memory"
        self._driver.call(action, "cuCtxSetCurrent", self._handle)  # For any other thread.
        status, _ = self._driver.attempt("cuMemHostRegister", host, size, _REGISTER_DEVICE_MAP)
        if status == Status.OUT_OF_MEMORY:
            raise OutOfMemory(
                f"can't {action}: the host has too little memory that can be pinned; free some, "
                f"or raise the daemon's memory limit (CUDA error {status})"
            )
        if status:
            raise failure(status, action)
        address = int(self._driver.call(action, "cuMemHostGetDevicePointer", host, 0))
        self._pinned[host] = address, size
        return address

    def unregister(self, host: int) -> None:
        if pinned := self._pinned.pop(host, None):
            native.library().offload_cuda_forget_memory(*pinned)
        self._driver.call(f"unpin host memory at {host:#x}", "cuMemHostUnregister", host)
