"""The interface that every back end implements.

A worker calls it from one thread, except `Context.compile`. Addresses are integers. Failures are
`OffloadError`s; `DeviceFault` means that the context is spoiled and the process must end.

A call marked *waits* may block until every running kernel has ended, so the worker makes it only
on a quiet context. No other call may wait for a kernel: that kernel could be waiting for the
worker to answer a callback.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from offload_protocol.devices import DeviceInfo
from offload_protocol.errors import DeviceFault
from offload_protocol.images.model import Variant

Dim3 = tuple[int, int, int]

# Resident memory lies in this range, so that it has the same address in every worker.
RESIDENT_BASE = 0x2000_0000_0000
RESIDENT_SPAN = 1 << 40
# Resident and scratch memory is taken from a back end in multiples of this.
GRANULE = 2 << 20


class Unavailable(Exception):
    """The back end has no usable device. The message says why, and what would fix it."""


class Stranded(DeviceFault):
    """A mark will never come, since the driver refused some work. Kernels may still be running."""


class HardwareFault(DeviceFault):
    """The device itself failed, which no kernel can make it do."""


@dataclass(frozen=True)
class KernelLimits:
    """What a launch of one kernel on one device can't exceed."""

    max_threads: int
    """In a team of this kernel; below `device_max_threads` when registers or bounds limit it."""
    device_max_threads: int
    max_thread_dims: Dim3
    max_team_dims: Dim3
    registers: int
    """Used by each thread, or 0 if that has no meaning."""
    team_registers: int
    """Available to one team, or 0."""
    static_shared: int
    device_max_shared: int
    """Static plus dynamic shared memory of one team."""


class Kernel(Protocol):
    @property
    def limits(self) -> KernelLimits: ...

    def occupancy(self, shared_bytes: int, threads: int = 0, most: int = 0) -> tuple[int, int]:
        """(teams, threads) that fill the device. `threads` fixes a team's size; `most` caps it."""

    def prepare(self, teams: Dim3, threads: Dim3, shared_bytes: int) -> Any:
        """All that `Stream.launch` can know ahead. The geometry is already within `limits`."""


class Module(Protocol):
    def kernel(self, name: str) -> Kernel:
        """Raises InvalidArgument if there is none."""

    def variable(self, name: str) -> tuple[int, int]:
        """The address and size of a global. Raises InvalidArgument if there is none."""

    def unload(self) -> None:
        """*Waits.*"""


Copies = list[tuple[int, int, int]]
"""The target, source and size of each."""


class Bound(NamedTuple):
    """Work for one stream, which must be idle. The first three are addresses."""

    start: int
    """Of `int start(void *launch, int quiet)`, which needs no GIL. It *waits* only if `quiet`.

    The caller first sets the stream's flag to 0. Unless it gives 0, only uploads ran. Only
    `Stream.check` reports a failure that comes later.
    """
    launch: int
    params: int
    """Of the launch's own copy, which may be changed between starts."""
    owner: object
    """Keeps them valid."""


class Stream(Protocol):
    """An ordered queue of work. Calls return at once, and streams never hold each other up.

    Host addresses lie in memory given to `Context.register`.
    """

    @property
    def flag(self) -> int:
        """The host address of a 32-bit word that the device changes only as `mark` says."""

    def upload(self, device: int, host: int, size: int) -> None: ...

    def download(self, host: int, device: int, size: int) -> None: ...

    def copy(self, target: int, source: int, size: int) -> None: ...

    def clear(self, device: int, size: int) -> None: ...

    def launch(self, prepared: Any, params: bytes, channel: int) -> None:
        """Runs a kernel. `params` is laid out by `Param.offset`; `channel` may be 0."""

    def launch_each(self, prepared: Any, runs: Sequence[bytes], channel: int, quiet: bool) -> None:
        """`launch` with each of these parameters, which are of one size. *Waits* only if `quiet`.

        After a failure, some of them may have run.
        """

    def mark(self) -> None:
        """Changes `flag`, once, when all earlier work has ended. One mark is pending at a time."""

    def repeat(self, prepared: Any, params: bytes, may_defer: bool) -> None:
        """`launch` with no channel and then `mark`, on an idle stream, as quickly as can be.

        With `may_defer`, another thread may make the calls, and only `check` reports a failure.
        """

    def bind(
        self, prepared: Any, params: bytes, uploads: Copies, downloads: Copies
    ) -> Bound | None:
        """Uploads, a launch, downloads and a mark, for native code to start, if it can."""

    def check(self) -> None:
        """Raises DeviceFault if a pending mark will never come."""

    def flush_output(self) -> None:
        """After a mark has come, moves what kernels printed to file descriptor 1."""


class Context(Protocol):
    @property
    def max_streams(self) -> int:
        """How many streams can make progress independently of each other."""

    @property
    def runs_on_pinned_memory(self) -> bool:
        """Whether any kernel gives the same results on registered memory as on the device's."""

    def stream(self) -> Stream: ...

    def compile(self, variant: Variant) -> bytes:
        """Machine code for a PTX variant. Runs on another thread; InvalidImage carries the log."""

    def load(self, variant: Variant, code: bytes) -> Module:
        """*Waits.* `code` is the variant's one unit, or what `compile` made of it."""

    def allocate(self, size: int) -> int:
        """Scratch memory, which ends with the process. Its contents are arbitrary."""

    def free(self, address: int, size: int) -> None:
        """*Waits.*"""

    def create_resident(self, address: int, size: int) -> tuple[int, int | None]:
        """Memory that can outlive the process: its address, and a descriptor for `map_resident`.

        A back end that can't do that gives memory at any address, and no descriptor. The caller
        owns the descriptor. The contents are arbitrary.
        """

    def map_resident(self, descriptor: int, address: int, size: int) -> None:
        """Maps what any process made with `create_resident`. The caller keeps the descriptor."""

    def unmap_resident(self, address: int, size: int) -> None:
        """Undoes `create_resident` or `map_resident`. *Waits* only if there was no descriptor."""

    def register(self, host: int, size: int) -> int:
        """Pins whole pages of a shared mapping, and returns their address for kernels."""

    def unregister(self, host: int) -> None:
        """*Waits.*"""


class Backend(Protocol):
    """A module under `offloadd.backends`."""

    def discover(self) -> list[DeviceInfo]:
        """At least one device, or raises Unavailable."""

    def open_device(self, device: DeviceInfo, *, streams: int = 31) -> Context:
        """Called once in a process. Raises Unavailable.

        The worker will use no more than `streams`, should they cost anything.
        """
