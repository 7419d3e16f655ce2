"""What the supervisor and a worker say to each other. Both ends are always the same release.

An order with an `id` gets one answer with that id. `DESCRIPTORS` says how many file descriptors
travel with each kind of message.
"""

from typing import Literal

import msgspec

from offload_protocol import messages as m
from offload_protocol import reports
from offload_protocol.devices import DeviceInfo
from offload_protocol.messages import Message

MAX_FRAME = 8 << 20


class Order(Message, kw_only=True):
    id: int = 0


class Open(Order):
    device: DeviceInfo
    streams: int
    """The most kernels that it will be asked to run at once."""


class Configure(Order):
    streams: int
    callback_timeout: float
    run_time: float | None
    most_memory: int = 0
    """More than this will be refused whatever is freed."""


class Join(Order):
    """A connection starts to use this worker."""

    session: int
    window: int
    account: int
    """Where on the status page its usage is counted."""
    suspended: bool = False
    """As after a `Recall` with `fixed`."""


class Leave(Order):
    """A connection has closed. Answered once none of its jobs runs."""

    session: int


class Forget(Order):
    """A closed connection holds nothing here any more."""

    session: int


class AddRing(Order):
    """Comes with the ring's memory, its wake-up socket, and the worker's wake page."""

    session: int


class Relay(Order):
    """A job request that came over the socket."""

    session: int
    body: bytes
    data: bytes = b""
    nested: bool = False


class CancelJob(Order):
    """Unlike a relayed `cancel`, it fails if there is no such job."""

    session: int
    job: int


class Compile(Order):
    """Writes the first descriptor's variant to the second, with machine code as its one unit."""

    key: str
    cache_directory: str
    cache_size: int


class LoadModule(Order):
    """Its descriptor holds a variant whose one unit is machine code."""

    module: int
    patience: float


class UnloadModule(Order):
    module: int


class AddKernel(Order):
    session: int
    image: int
    kernel: str
    device: str
    module: int
    note: str
    called: str
    """The name that the connection's jobs give it, which may be its name in C++."""


class Describe(Order):
    module: int
    kernel: str
    shared_bytes: int
    most_threads: int


class FindVariable(Order):
    module: int
    name: str


class GetLimits(Order):
    pass


class SetLimit(Order):
    name: m.LimitName
    value: int


class Link(Order):
    """Comes with the client's file."""

    request: m.Link


class CreateChunk(Order):
    address: int
    size: int
    plain: bool = False
    """Asks for an ordinary allocation at any address, whose exact size a memory checker sees."""
    block: int | None = None
    """The pinned block that it is filled from. With none it is cleared."""


class MapChunk(Order):
    address: int
    size: int


class UnmapChunk(Order):
    address: int
    size: int
    exported: bool


class Clear(Order):
    address: int
    size: int


class CopyWithFile(Order):
    """Copies between device memory and a descriptor, from `offset` in that."""

    direction: Literal["upload", "download"]
    address: int
    size: int
    offset: int = 0


class AddBuffer(Order):
    session: int
    handle: int
    address: int
    size: int
    is_global: bool
    read_only: bool = False
    """The host has a copy, so a job that may write it must ask first."""


class AddSegment(Order):
    session: int
    handle: int
    size: int
    address: int = 0
    """Where to map it, or 0 for anywhere."""


class Drop(Order):
    """Forgets a buffer, segment or image. Answered once no running job uses it."""

    session: int
    handle: int


class MeasureMemory(Order):
    by_process: bool = False


class ListUse(Order):
    pass


class Recall(Order):
    """Takes buffers back for eviction. The answer is `Busy` while a running job may need them.

    Either way, no further job starts with them until they are lent again.
    """

    session: int
    buffers: tuple[int, ...]
    fixed: bool
    """Any of the connection's kernels may reach them, so those wait for `Resume`."""
    for_callback: bool
    """A callback of this connection awaits room too, so there is no use in waiting for its end."""


class Resume(Order):
    """All that the connection's kernels may reach by address is mapped here again."""

    session: int


class AddBlock(Order):
    """Comes with the descriptor of host memory for evicted data."""

    block: int
    size: int


class PinBlock(Order):
    block: int


class DropBlock(Order):
    block: int


class SavePiece(Order):
    """Fills a pinned block from device memory."""

    address: int
    block: int


class EvictedBuffer(msgspec.Struct, array_like=True):
    size: int
    blocks: tuple[tuple[int, int, int], ...]
    """Each one's number, its start as an offset in the buffer, which may be negative, and size."""


class ReadEvicted(Order):
    """The end of a `Need` for jobs that only read, if all their buffers are evicted."""

    session: int
    jobs: tuple[int, ...]
    device: str
    buffers: dict[int, EvictedBuffer]


class Copied(Order):
    """The end of a `Need` whose `copies` the supervisor has made."""

    session: int
    job: int


class Provided(Order):
    """The end of a `Need`."""

    session: int
    jobs: tuple[int, ...]
    error: m.Failed | None
    restored: int = 0
    evicted: int = 0


class Granted(Order):
    """The end of a `Reserve`."""

    size: int
    error: m.Failed | None
    evicted: int = 0


class Ping(Order):
    """Answered at once, and so after all the news that the worker has sent so far."""


class Trim(Order):
    """Somebody waits for device memory."""


class Gate(Order):
    """Whether it is this user's turn to start kernels."""

    open: bool


class Throttle(Order):
    """Whether a connection's socket is too far behind to take events."""

    session: int
    on: bool


class ListJobs(Order):
    most: int


class SetTracing(Order):
    on: bool


class FlushSpans(Order):
    """Sends the spans of the jobs that have ended, and answers with those of the running ones."""


class RunningSpans(Message):
    id: int
    spans: tuple[reports.Span, ...]


class Opened(Message):
    id: int
    keeps_addresses: bool


class FreeMemory(Message):
    id: int
    size: int | None
    processes: dict[int, int]
    """By pid, what each holds, if that was asked and the driver tells."""


class SessionUse(msgspec.Struct, array_like=True):
    has_work: bool
    awaits_supervisor: bool
    runs_kernel: bool
    may_call_back: bool
    kernel_ended_ns: int
    buffers: list[tuple[int, int, bool]]
    """Each one's handle, when a job last ended with it, and whether one runs with it now."""
    in_callback: bool = False
    """One of its kernels awaits a callback's return."""


class Use(Message):
    id: int
    sessions: dict[int, SessionUse]


class Compiled(Message):
    id: int
    cached: bool


class Busy(Message):
    """A module can't be loaded now, or buffers given up, as jobs are running."""

    id: int


class ChunkCreated(Message):
    id: int
    address: int
    exported: bool
    descriptor: int | None = None
    """Filled in by the receiver."""


class Reply(Message):
    """For a client whose job came over the socket."""

    session: int
    body: bytes
    final_for: int = 0
    succeeded: bool = False


class Need(Message):
    """A job names something that the worker has not been given."""

    session: int
    job: int
    image: int
    kernel: str
    device: str
    buffers: tuple[int, ...]
    segments: tuple[int, ...]
    copies: tuple[m.Copy, ...] = ()
    """The job's copies, if it does nothing else."""
    written: tuple[int, ...] = ()
    """Those of `buffers` that it may write."""
    runs_kernel: bool = False
    reads: tuple[m.Transfer, ...] = ()
    """The job's reads, if it does nothing else."""
    nested: bool = False
    scratch: int = 0
    """What its maps will take besides."""


class Reserve(Message):
    """Asks for scratch memory, in place of any open request. Size 0 just withdraws that."""

    size: int
    nested: bool = False
    """For a callback's job, which must not wait behind claims that wait for its caller."""
    driver_refused: bool = False
    """The last grant found the device full, so parked buffers should be released first."""
    session: int = 0
    buffers: tuple[int, ...] = ()
    """Of the job that needs it. Evicting them would not help."""


class Returned(Message):
    size: int


class Damaged(Message):
    session: int
    buffers: tuple[int, ...]
    cause: str


class Misbehaved(Message):
    session: int
    message: str


class Activity(Message):
    active: bool


class Dying(Message):
    """A worker's last words. Its status page says which jobs were running."""

    cause: str
    fault: bool
    aborted: tuple[tuple[int, m.Failed], ...]
    """The connection and final reply of each job that was being stopped."""
    hardware: bool = False


class Discovery(msgspec.Struct):
    """What a probe process writes."""

    devices: tuple[DeviceInfo, ...] = ()
    reason: str = ""


AnyOrder = (
    Open | Configure | Join | Leave | Forget | AddRing | Relay | Compile | LoadModule
    | UnloadModule | AddKernel | Describe | FindVariable | CreateChunk | MapChunk | UnmapChunk
    | Clear | CopyWithFile | AddBuffer | AddSegment | Drop | Copied | Provided | Granted | Trim
    | Gate | Throttle | Ping | CancelJob | ListJobs | SetTracing | FlushSpans
    | GetLimits | SetLimit | Link
    | MeasureMemory | ListUse | Recall | Resume | AddBlock | PinBlock | DropBlock | SavePiece
    | ReadEvicted
)  # fmt: skip
Answer = (
    m.Ok | m.Failed | m.Created | m.Described | m.Attached | m.Linked | reports.Jobs
    | RunningSpans | Opened | FreeMemory | Use | Compiled | Busy | ChunkCreated
)  # fmt: skip
News = Reply | Need | Reserve | Returned | Damaged | Misbehaved | Activity | Dying | reports.Spans

DESCRIPTORS: dict[type, int] = {
    AddRing: 3,
    Compile: 2,
    Link: 1,
    LoadModule: 1,
    MapChunk: 1,
    CopyWithFile: 1,
    AddSegment: 1,
    AddBlock: 1,
}

decode_order = msgspec.msgpack.Decoder[AnyOrder](AnyOrder).decode
decode_from_worker = msgspec.msgpack.Decoder[Answer | News](Answer | News).decode
