"""The host device's context and streams."""

import ctypes
import os
from collections.abc import Sequence

from offload_protocol.errors import DeviceFault, InvalidImage, OutOfMemory
from offload_protocol.images.model import Variant
from offloadd.backends.base import Copies
from offloadd.backends.host import memory, runtime
from offloadd.backends.host.module import HostModule


class HostStream:
    def __init__(self, cores: int) -> None:
        self._library = runtime.library()
        self._handle = self._library.offload_stream_create(cores)
        if self._handle is None:
            raise OutOfMemory("the host has no memory for another stream")
        self.flag: int = self._library.offload_stream_flag(self._handle)

    def copy(self, target: int, source: int, size: int) -> None:
        if error := self._library.offload_stream_copy(self._handle, target, source, size):
            raise _refused(error)

    def upload(self, device: int, host: int, size: int) -> None:
        self.copy(device, host, size)

    def download(self, host: int, device: int, size: int) -> None:
        self.copy(host, device, size)

    def clear(self, device: int, size: int) -> None:
        if error := self._library.offload_stream_clear(self._handle, device, size):
            raise _refused(error)

    def launch(self, prepared: runtime.Launch, params: bytes, channel: int) -> None:
        if error := self._library.offload_stream_launch(
            self._handle, prepared, bytes(params), len(params), channel
        ):
            raise _refused(error)

    def launch_each(
        self, prepared: runtime.Launch, runs: Sequence[bytes], channel: int, quiet: bool
    ) -> None:
        for params in runs:
            self.launch(prepared, params, channel)

    def repeat(self, prepared: runtime.Launch, params: bytes, may_defer: bool) -> None:
        self.launch(prepared, params, 0)
        self.mark()

    def bind(
        self, prepared: runtime.Launch, params: bytes, uploads: Copies, downloads: Copies
    ) -> None:
        return None

    def mark(self) -> None:
        if error := self._library.offload_stream_mark(self._handle):
            raise _refused(error)

    def check(self) -> None:
        if error := self._library.offload_stream_error(self._handle):
            raise DeviceFault(
                f"the host could not make room for a team's stacks ({os.strerror(error)}); "
                "use fewer threads a team, or smaller local arrays"
            )

    def flush_output(self) -> None:
        runtime.libc.fflush(ctypes.c_void_p.in_dll(runtime.libc, "stdout"))


def _refused(error: int) -> OutOfMemory:
    return OutOfMemory(
        f"the host can't queue work on a stream: {os.strerror(error)}; "
        "check the daemon's limits on memory and tasks"
    )


class HostContext:
    max_streams = 32
    runs_on_pinned_memory = True

    def __init__(self, cores: int) -> None:
        runtime.library()
        memory.reserve_resident_range()
        self._cores = cores

    def stream(self) -> HostStream:
        return HostStream(self._cores)

    def compile(self, variant: Variant) -> bytes:
        raise InvalidImage(
            f"the host device runs only shared objects and can't compile a {variant.label}; "
            "rebuild with: offload build SRC --arch host"
        )

    def load(self, variant: Variant, code: bytes) -> HostModule:
        return HostModule(variant, code, self._cores)

    def allocate(self, size: int) -> int:
        return memory.allocate(size)

    def free(self, address: int, size: int) -> None:
        memory.free(address, size)

    def create_resident(self, address: int, size: int) -> tuple[int, int | None]:
        return memory.create_resident(address, size)

    def map_resident(self, descriptor: int, address: int, size: int) -> None:
        memory.map_resident(descriptor, address, size)

    def unmap_resident(self, address: int, size: int) -> None:
        memory.unmap_resident(address, size)

    def register(self, host: int, size: int) -> int:
        return host

    def unregister(self, host: int) -> None:
        """Nothing was pinned."""
