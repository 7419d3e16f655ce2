"""Streams. Every job passes through here, so calls are direct and their arguments are reused."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p

from offload_protocol.errors import DeviceFault, InvalidArgument, OffloadError
from offload_protocol.images.model import KernelInfo
from offloadd.backends.base import Bound, Copies, Stranded
from offloadd.backends.cuda import launcher
from offloadd.backends.cuda.driver import Driver
from offloadd.backends.cuda.status import Status, failure

# Each flag has a cache line to itself, so that polling one doesn't slow the write to another.
_FLAG_STRIDE = 64
_MAX_PARAM_BYTES = 32764
# Never 0, which a flag is set to before a bound launch, nor the value that one leaves.
_MOST_MARKS = 0x7FFF_FFFF
_STREAM_NON_BLOCKING = 1
_PARAM_END, _PARAM_BUFFER_POINTER, _PARAM_BUFFER_SIZE = range(3)

# A 64-bit value in the form that ctypes passes on with no further work.
_argument = c_void_p.from_param


_libc = ctypes.CDLL(None)
_stdout = c_void_p.in_dll(_libc, "stdout")


class Prepared:
    __slots__ = ("argument", "chains", "config", "function", "kernel", "launch")

    def __init__(
        self, launch: launcher.Launch, kernel: KernelInfo, chains: launcher.Chains
    ) -> None:
        self.launch = launch
        self.kernel = kernel
        self.chains = chains
        self.config = launch.config
        self.argument = ctypes.byref(launch)
        """The driver takes it for the configuration, with which it starts."""
        self.function = _argument(launch.function)

    def block(self, params: bytes, channel: int) -> bytes:
        """The driver refuses a block that is longer than the kernel's, even by padding."""
        if len(params) > _MAX_PARAM_BYTES:
            raise InvalidArgument(
                f"{self.kernel.name!r} got {len(params)} bytes of parameters; "
                f"the limit is {_MAX_PARAM_BYTES}"
            )
        if not self.kernel.from_header:
            return params
        return params + bytes(-len(params) % 8) + channel.to_bytes(8, "little")

    def refusal(self, status: int) -> OffloadError:
        return failure(status, f"launch kernel {self.kernel.name!r}")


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

    def __init__(self) -> None:
        # The channel's address may follow them, at the next multiple of 8.
        buffer = (ctypes.c_char * (_MAX_PARAM_BYTES + 16))()
        self._bytes = memoryview(buffer).cast("B")
        self._size = c_size_t()
        self._extra = (c_void_p * 5)(
            _PARAM_BUFFER_POINTER,
            ctypes.addressof(buffer),
            _PARAM_BUFFER_SIZE,
            ctypes.addressof(self._size),
            _PARAM_END,
        )

    def hold(self, block: bytes) -> int | None:
        """The address of the options, if there are to be any."""
        size = self._size.value = len(block)
        self._bytes[:size] = block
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
        self._parameters = _Parameters()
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
        if (params, prepared, channel) != self._packed:
            self._pack(prepared, params, channel)
        prepared.config.stream = self._address
        if status := self._launch(prepared.argument, prepared.function, None, self._extra_or_none):
            raise prepared.refusal(status)

    def launch_each(
        self, prepared: Prepared, runs: Sequence[bytes], channel: int, quiet: bool
    ) -> None:
        if self._native is None:
            for params in runs:
                self.launch(prepared, params, channel)
            return
        first = prepared.block(runs[0], channel)
        tail = first[len(runs[0]) :]
        chain = ctypes.byref(prepared.chains.get(self._address, None, len(runs), len(first)))
        prepared.config.stream = self._address
        blocks = tail.join(runs) + tail
        if status := self._native.start_chain(chain, prepared.argument, blocks, quiet):
            raise prepared.refusal(status)

    def repeat(self, prepared: Prepared, params: bytes, may_defer: bool) -> None:
        self._marks = value = self._marks % _MOST_MARKS + 1
        if self._native is None:
            self.launch(prepared, params, 0)
            # The kernel may be running by now, so this failure must not pass for a refused launch.
            if status := self._mark_by_filling(value):
                self._slot.status = status
            return
        if (params, prepared, 0) != self._packed:
            self._pack(prepared, params, 0)
        if status := self._native.repeat(self._slot_argument, prepared.argument, value, may_defer):
            raise prepared.refusal(status)

    def bind(
        self, prepared: Prepared, params: bytes, uploads: Copies, downloads: Copies
    ) -> Bound | None:
        if self._native is None:
            return None
        block = prepared.block(params, 0)
        own = ctypes.create_string_buffer(block)
        chain = ctypes.pointer(prepared.chains.get(self._address, self._slot.flag, 1, len(block)))
        address = ctypes.addressof(own)
        bound = launcher.Bound(prepared.launch, address, chain, ctypes.addressof(self._slot))
        bound.launch.config.stream = self._address
        bound.set_copies(uploads, downloads)
        return Bound(self._native.start_bound, ctypes.addressof(bound), address, (bound, own))

    def _pack(self, prepared: Prepared, params: bytes, channel: int) -> None:
        self._slot.extra = extra = self._parameters.hold(prepared.block(params, channel))
        self._extra_or_none = _argument(extra)
        self._packed = params, prepared, channel

    def mark(self) -> None:
        self._marks = value = self._marks % _MOST_MARKS + 1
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
