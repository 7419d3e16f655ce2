"""The messages that programs exchange with the daemon. SPEC.md gives their meaning."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from offload_protocol import errors
from offload_protocol.images.model import KernelInfo
from offload_protocol.limits import MAX_ARGUMENTS, MAX_INLINE, MAX_NAME, MAX_RUNS

Id = Annotated[int, Meta(ge=1, le=(1 << 62))]
Natural = Annotated[int, Meta(ge=0, le=(1 << 62))]
Name = Annotated[str, Meta(max_length=MAX_NAME)]
Inline = Annotated[bytes, Meta(max_length=MAX_INLINE)]
Dims = Annotated[tuple[Natural, ...], Meta(max_length=3)]


class Part(Struct, omit_defaults=True, gc=False):
    """A map inside a message."""


class Message(Struct, tag_field="op", omit_defaults=True, gc=False):
    """A whole frame."""


# What a job does.


class Argument(Part, tag_field="kind"):
    pass


class Value(Argument, tag="value"):
    size: Annotated[int, Meta(ge=1, le=1 << 15)]
    type: Literal["", "int", "float"] = ""


class Map(Argument, tag="map"):
    size: Natural
    source: Natural | None = None
    target: Natural | None = None
    segment: Natural = 0
    element: Name = ""
    stride: Natural = 0


class Resident(Argument, tag="buffer"):
    buffer: Id
    offset: Natural = 0
    readonly: bool = False
    element: Name = ""


class Alias(Argument, tag="alias"):
    argument: Natural


class Transfer(Part):
    size: Natural
    buffer: Natural = 0
    argument: Natural | None = None
    offset: Natural = 0
    segment: Natural = 0
    at: Natural = 0


class Copy(Part):
    size: Natural
    source: Id
    target: Id
    source_offset: Natural = 0
    target_offset: Natural = 0


class Launch(Part):
    """All of a job that stays the same when it is repeated."""

    image: Natural = 0
    kernel: Name = ""
    device: Name = ""
    teams: Dims = ()
    threads: Dims = ()
    shared_bytes: Natural = 0
    args: Annotated[tuple[Value | Map | Resident | Alias, ...], Meta(max_length=MAX_ARGUMENTS)] = ()
    writes: tuple[Transfer, ...] = ()
    copies: tuple[Copy, ...] = ()
    reads: tuple[Transfer, ...] = ()
    uses: tuple[Id, ...] = ()
    event_window: Natural = 0
    runs: Annotated[int, Meta(ge=0, le=MAX_RUNS)] = 0

    def buffers(self) -> set[int]:
        named = {arg.buffer for arg in self.args if isinstance(arg, Resident)}
        named.update(transfer.buffer for transfer in self.writes + self.reads if transfer.buffer)
        named.update(handle for copy in self.copies for handle in (copy.source, copy.target))
        return named.union(self.uses)

    def written_buffers(self) -> set[int]:
        named = {arg.buffer for arg in self.args if isinstance(arg, Resident) and not arg.readonly}
        named.update(transfer.buffer for transfer in self.writes if transfer.buffer)
        named.update(copy.target for copy in self.copies)
        return named.union(self.uses)

    def mapped_bytes(self) -> int:
        maps = sum(arg.size for arg in self.args if isinstance(arg, Map))
        return min(maps + sum(transfer.size for transfer in self.writes + self.reads), 1 << 62)

    def segments(self) -> set[int]:
        named = {arg.segment for arg in self.args if isinstance(arg, Map)}
        return named.union(transfer.segment for transfer in self.writes + self.reads) - {0}


class Ran(Part):
    """Where and how a job ran."""

    device: str
    variant: str = ""
    teams: tuple[int, ...] = ()
    threads: tuple[int, ...] = ()
    note: str = ""


# From a client, on either carrier.


class Submit(Message, tag="submit"):
    id: Id
    launch: Raw
    """A `Launch`, left encoded: its bytes are the key under which a worker keeps its checks."""
    values: bytes = b""
    segment: Natural = 0
    offset: Natural = 0
    stream: Natural = 0
    after: tuple[Id, ...] = ()
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    timeout: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    parent: Natural = 0
    filled: Natural | None = None
    data: Inline = b""


class Cancel(Message, tag="cancel"):
    job: Id


class Return(Message, tag="return"):
    job: Id
    call: Natural
    data: Annotated[bytes, Meta(max_length=1 << 16)] = b""
    error: Annotated[str, Meta(max_length=1 << 14)] | None = None


class Credit(Message, tag="credit"):
    job: Id
    size: Natural


class Filled(Message, tag="filled"):
    job: Id
    size: Natural


JobRequest = Submit | Cancel | Return | Credit | Filled


# From a client, on the socket.


class Hello(Message, tag="hello"):
    id: Id
    versions: tuple[int, ...]
    isolation: Literal["shared", "private"] = "shared"
    name: Annotated[str, Meta(max_length=256)] = ""


class Upload(Message, tag="upload"):
    id: Id
    data: Inline
    upload: Natural = 0


class Load(Message, tag="load"):
    id: Id
    files: Annotated[tuple[bytes | Id, ...], Meta(min_length=1, max_length=1024)]
    link: bool = False


class Route(Message, tag="route"):
    id: Id
    image: Natural = 0
    kernel: Name = ""
    device: Name = ""
    buffers: tuple[Id, ...] = ()
    ring: bool = False
    memory: Natural = 0


class Describe(Message, tag="describe"):
    id: Id
    image: Id
    kernel: Name
    device: Name = ""
    shared_bytes: Annotated[int, Meta(ge=0, le=1 << 30)] = 0
    most_threads: Annotated[int, Meta(ge=0, le=1 << 30)] = 0


class Variable(Message, tag="variable"):
    id: Id
    image: Id
    name: Name
    device: Name = ""


class Allocate(Message, tag="allocate"):
    id: Id
    size: Natural
    device: Name = ""
    fixed: bool = False


class Share(Message, tag="share"):
    id: Id
    size: Id


class Locate(Message, tag="locate"):
    id: Id
    segment: Id
    image: Id
    device: Name = ""


class Release(Message, tag="release"):
    id: Id
    handle: Id


class Accept(Message, tag="accept"):
    id: Id
    buffer: Id


# From the daemon.


class Welcome(Message, tag="welcome"):
    id: int
    version: int
    connection: int
    window: int


class Ok(Message, tag="ok"):
    id: int


class Failed(Message, tag="failed"):
    id: int
    code: str
    message: str

    @classmethod
    def of(cls, id: int, error: errors.OffloadError) -> "Failed":
        return cls(id, error.code, str(error))

    def error(self) -> errors.OffloadError:
        return errors.from_code(self.code, self.message)


class Created(Message, tag="created"):
    id: int
    handle: int
    size: int = 0
    address: int = 0
    device: str = ""


class Loaded(Message, tag="loaded"):
    id: int
    handle: int
    variants: tuple[str, ...]
    kernels: tuple[KernelInfo, ...]


class Routed(Message, tag="routed"):
    id: int
    device: str
    ring: int = 0
    depth: int = 0


class Described(Message, tag="described"):
    id: int
    device: str
    max_threads: int
    registers: int
    static_shared: int
    teams: int
    threads: int


class Done(Message, tag="done"):
    id: int
    ran: Raw
    """A `Ran`, left encoded, as it is the same for every job of one launch."""
    queued_ns: int
    run_ns: int
    data: bytes = b""


class Event(Message, tag="event"):
    job: int
    kind: str
    data: bytes


class Call(Message, tag="call"):
    job: int
    call: int
    name: str
    data: bytes


class Progress(Message, tag="progress"):
    job: int
    size: int


class RingOpened(Message, tag="ring_opened"):
    ring: int
    device: str


class RingClosed(Message, tag="ring_closed"):
    ring: int


class Reroute(Message, tag="reroute"):
    pass


class Closing(Message, tag="closing"):
    message: str


JobReply = Done | Failed | Event | Call | Progress

EVENT_OVERHEAD = 64
"""What an event costs in credit, beyond its data."""
