"""Streams. Every job passes through here, so calls are direct and their arguments are reused."""

import ctypes
import itertools
import struct
from collections.abc import Callable
from ctypes import c_size_t, c_void_p

from offload_protocol.errors import DeviceFault, InvalidArgument
from offload_protocol.images.model import KernelInfo
from offloadd.backends.base import Bound, Copies, Dim3, Stranded
from offloadd.backends.cuda import launcher
from offloadd.backends.cuda.driver import Driver
from offloadd.backends.cuda.status import Status, failure

# Each flag has a cache line to itself, so that polling one doesn't slow the write to another.
_FLAG_STRIDE = 64
_MAX_PARAM_BYTES = 32764
_STREAM_NON_BLOCKING = 1
_PARAM_END, _PARAM_BUFFER_POINTER, _PARAM_BUFFER_SIZE = range(3)

_put_address = struct.Struct("<Q").pack_into
# A 64-bit value in the form that ctypes passes on with no further work.
_argument = c_void_p.from_param


_libc = ctypes.CDLL(None)
_stdout = c_void_p.in_dll(_libc, "stdout")


Prepared = tuple[launcher.LaunchConfig, object, object, KernelInfo, launcher.Launch]
"""The configuration, it and the function as arguments for the driver, the kernel, and the whole."""


def prepare_launch(
    function: int, kernel: KernelInfo, teams: Dim3, threads: Dim3, shared_bytes: int
) -> Prepared:
    config = launcher.LaunchConfig(tuple(teams), tuple(threads), shared_bytes)
    launch = launcher.Launch(config, function)  # It starts with the configuration.
    return launch.config, ctypes.byref(launch), _argument(function), kernel, launch


def create_streams(
    driver: Driver, context: int, flags: int, flags_on_device: int
) -> list["CudaStream"]:
    """All of a context's streams, since creating one later could wait for every running kernel.

    `flags` is a zeroed page of pinned memory.
    """
    action = "create a stream"
    idle, *handles = [
        int(driver.call(action, "cuStreamCreate", _STREAM_NON_BLOCKING))
        for _ in range(driver.connections)
    ]
    write_value = None
    if "write_value" in driver.features:
        write_value = driver.direct("cuStreamWriteValue32")
        # A driver can have the call and refuse it for this device.
        if write_value(_argument(handles[0]), _argument(flags_on_device), 0, 0):
            write_value = None
    native = launcher.Launcher(driver, context) if write_value else None
    return [
        CudaStream(
            driver, handle, idle, flags + offset, flags_on_device + offset, write_value, native
        )
        for handle, offset in zip(handles, itertools.count(0, _FLAG_STRIDE))
    ]


class _Parameters:
    """A kernel's parameters, and the list of `extra` options that gives them to the driver."""

    def __init__(self, room: int) -> None:
        # The channel's address may follow them, at the next multiple of 8.
        buffer = (ctypes.c_char * (room + 16))()
        self.address = ctypes.addressof(buffer)
        self._bytes = memoryview(buffer).cast("B")
        self._size = c_size_t()
        self._extra = (c_void_p * 5)(
            _PARAM_BUFFER_POINTER,
            self.address,
            _PARAM_BUFFER_SIZE,
            ctypes.addressof(self._size),
            _PARAM_END,
        )

    def pack(self, kernel: KernelInfo, params: bytes, channel: int) -> int | None:
        """The address of the options, if there are to be any."""
        size = len(params)
        if size > _MAX_PARAM_BYTES:
            raise InvalidArgument(
                f"{kernel.name!r} got {size} bytes of parameters; the limit is {_MAX_PARAM_BYTES}"
            )
        self._bytes[:size] = params
        if kernel.from_header:
            size = (size + 7) & ~7
            _put_address(self._bytes, size, channel)
            size += 8
        # The driver refuses a block that is longer than the kernel's, even by padding.
        self._size.value = size
        return ctypes.addressof(self._extra) if size else None


class CudaStream:
    def __init__(
        self,
        driver: Driver,
        handle: int,
        idle_stream: int,
        flag: int,
        flag_on_device: int,
        write_value: Callable[..., int] | None,
        native: launcher.Launcher | None,
    ) -> None:
        self.flag = flag
        self._address = handle
        self._handle = _argument(handle)
        self._idle_stream = _argument(idle_stream)
        self._flag_on_device = _argument(flag_on_device)
        self._marks = 0

        self._launch = driver.direct("cuLaunchKernelEx")
        self._upload = driver.direct("cuMemcpyHtoDAsync")
        self._download = driver.direct("cuMemcpyDtoHAsync")
        self._copy = driver.direct("cuMemcpyDtoDAsync")
        self._set_bytes = driver.direct("cuMemsetD8Async")
        self._set_words = driver.direct("cuMemsetD32Async")
        self._query = driver.direct("cuStreamQuery")
        self._synchronize = driver.direct("cuStreamSynchronize")
        self._write_value = write_value
        self._native = native
        self._slot = launcher.Slot(handle, flag_on_device)
        self._slot_argument = ctypes.byref(self._slot)

        # The driver copies the parameters during the call, so one buffer serves every launch.
        self._parameters = _Parameters(_MAX_PARAM_BYTES)
        self._packed: tuple[bytes, Prepared | None, int] = b"", None, 0
        self._extra_or_none: object = None

    def upload(self, device: int, host: int, size: int) -> None:
        if status := self._upload(
            _argument(device), _argument(host), _argument(size), self._handle
        ):
            raise failure(status, f"copy {size} bytes to the device at {device:#x}")

    def download(self, host: int, device: int, size: int) -> None:
        if status := self._download(
            _argument(host), _argument(device), _argument(size), self._handle
        ):
            raise failure(status, f"copy {size} bytes from the device at {device:#x}")

    def copy(self, target: int, source: int, size: int) -> None:
        # This and a large `clear` need a multiprocessor, so they queue behind kernels that fill
        # the device. Uploads, downloads and marks don't.
        if status := self._copy(
            _argument(target), _argument(source), _argument(size), self._handle
        ):
            raise failure(status, f"copy {size} bytes from {source:#x} to {target:#x}")

    def clear(self, device: int, size: int) -> None:
        if status := self._set_bytes(_argument(device), 0, _argument(size), self._handle):
            raise failure(status, f"clear {size} bytes at {device:#x}")

    def launch(self, prepared: Prepared, params: bytes, channel: int) -> None:
        config, config_argument, function, kernel, _ = prepared
        if (params, prepared, channel) != self._packed:
            self._pack(kernel, params, channel)
            self._packed = params, prepared, channel
        config.stream = self._address
        if status := self._launch(config_argument, function, None, self._extra_or_none):
            raise failure(status, f"launch kernel {kernel.name!r}")

    def repeat(self, prepared: Prepared, params: bytes, may_defer: bool) -> None:
        self._marks = value = (self._marks + 1) & 0x7FFF_FFFF
        if self._native is None:
            self.launch(prepared, params, 0)
            # The kernel may be running by now, so this failure must not pass for a refused launch.
            if status := self._mark_by_filling(value):
                self._slot.status = status
            return
        if (params, prepared, 0) != self._packed:
            self._pack(prepared[3], params, 0)
            self._packed = params, prepared, 0
        if status := self._native.repeat(self._slot_argument, prepared[1], value, may_defer):
            raise failure(status, f"launch kernel {prepared[3].name!r}")

    def bind(
        self, prepared: Prepared, params: bytes, uploads: Copies, downloads: Copies
    ) -> Bound | None:
        if self._native is None:
            return None
        own = _Parameters(len(params))
        extra = own.pack(prepared[3], params, 0)
        bound = launcher.Bound(prepared[4], extra, ctypes.addressof(self._slot), self.flag)
        bound.launch.config.stream = self._address
        bound.set_copies(uploads, downloads)
        return Bound(self._native.start_bound, ctypes.addressof(bound), own.address, (bound, own))

    def _pack(self, kernel: KernelInfo, params: bytes, channel: int) -> None:
        self._slot.extra = extra = self._parameters.pack(kernel, params, channel)
        self._extra_or_none = _argument(extra)

    def mark(self) -> None:
        self._marks = value = (self._marks + 1) & 0x7FFF_FFFF
        if self._write_value is not None:
            # With flags 0 the write follows a fence, so all earlier results are visible with it.
            status = self._write_value(self._handle, self._flag_on_device, value, 0)
        else:
            status = self._mark_by_filling(value)
        if status:
            raise failure(status, "mark a stream")

    def _mark_by_filling(self, value: int) -> int:
        return self._set_words(self._flag_on_device, value, _argument(1), self._handle)

    def check(self) -> None:
        status = self._query(self._handle)
        if status and status != Status.NOT_READY:
            error = failure(status, "query a stream")
        elif self._slot.status:
            error = failure(self._slot.status, "launch a kernel")
        else:
            return
        raise error if isinstance(error, DeviceFault) else Stranded(str(error))

    def flush_output(self) -> None:
        # Synchronising any stream prints what the whole context has buffered, even while other
        # kernels run. An idle one can't wait for work that was queued behind the mark.
        if status := self._synchronize(self._idle_stream):
            raise failure(status, "collect a kernel's output")
        # The driver prints through C's stdout, which buffers a pipe or a file.
        _libc.fflush(_stdout)
