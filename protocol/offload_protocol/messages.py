"""The messages that programs exchange with the daemon. SPEC.md gives their meaning."""

from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct

from offload_protocol import errors
from offload_protocol.allocation import NODE_PATTERN
from offload_protocol.images.model import KernelInfo
from offload_protocol.limits import (
    MAX_ARGUMENTS,
    MAX_FOLLOWS,
    MAX_INLINE,
    MAX_NAME,
    MAX_QUEUE,
    MAX_RUNS,
    MAX_STEPS,
)

Id = Annotated[int, Meta(ge=1, le=(1 << 62))]
Natural = Annotated[int, Meta(ge=0, le=(1 << 62))]
Name = Annotated[str, Meta(max_length=MAX_NAME)]
Inline = Annotated[bytes, Meta(max_length=MAX_INLINE)]
Queue = Annotated[int, Meta(ge=1, le=MAX_QUEUE)]
Priority = Annotated[int, Meta(ge=-100, le=100)]
Timeout = Annotated[float, Meta(ge=0, le=1e9)]
Follows = Annotated[tuple[Id, ...], Meta(max_length=MAX_FOLLOWS)]
Waits = Annotated[tuple[tuple[Queue, Id], ...], Meta(max_length=MAX_QUEUE)]
InputKind = Literal["cubin", "ptx", "fatbin", "object", "library"]
LimitName = Literal["stack", "output", "heap"]
Dims = Annotated[tuple[Natural, ...], Meta(max_length=3)]
Node = Annotated[str, Meta(pattern=NODE_PATTERN)]
Nodes = Annotated[tuple[Node, ...], Meta(max_length=4096)]


class Part(Struct, omit_defaults=True, gc=False):
    """A map inside a message."""


class Message(Struct, tag_field="op", omit_defaults=True, gc=False):
    """A whole frame."""


# What a job does.


class Pointer(Part):
    """A place in a value that gets an address in a buffer."""

    at: Natural
    buffer: Id
    offset: Natural = 0
    readonly: bool = False


class Argument(Part, tag_field="kind"):
    pass


class Value(Argument, tag="value"):
    size: Annotated[int, Meta(ge=1, le=1 << 15)]
    type: Literal["", "int", "float", "block"] = ""
    pointers: tuple[Pointer, ...] = ()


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


class Fill(Part):
    size: Natural
    buffer: Id
    offset: Natural = 0
    pattern: Annotated[bytes, Meta(max_length=16)] = b""


Arguments = Annotated[tuple[Value | Map | Resident | Alias, ...], Meta(max_length=MAX_ARGUMENTS)]


def _into_buffers(args: Arguments) -> list[Resident | Pointer]:
    found: list[Resident | Pointer] = []
    for arg in args:
        if isinstance(arg, Value):
            found += arg.pointers
        elif isinstance(arg, Resident):
            found.append(arg)
    return found


class Step(Part):
    """One part of a captured sequence: fills, then copies, then a kernel if one is named."""

    image: Natural = 0
    kernel: Name = ""
    teams: Dims = ()
    threads: Dims = ()
    shared_bytes: Natural = 0
    args: Arguments = ()
    copies: tuple[Copy, ...] = ()
    uses: tuple[Id, ...] = ()
    fills: tuple[Fill, ...] = ()
    size: Dims = ()
    cooperative: bool = False


class Launch(Part):
    """What a job does, apart from the values of its arguments."""

    image: Natural = 0
    kernel: Name = ""
    device: Name = ""
    teams: Dims = ()
    threads: Dims = ()
    shared_bytes: Natural = 0
    args: Arguments = ()
    writes: tuple[Transfer, ...] = ()
    copies: tuple[Copy, ...] = ()
    reads: tuple[Transfer, ...] = ()
    uses: tuple[Id, ...] = ()
    event_window: Natural = 0
    runs: Annotated[int, Meta(ge=0, le=MAX_RUNS)] = 0
    fills: tuple[Fill, ...] = ()
    steps: Annotated[tuple[Step, ...], Meta(max_length=MAX_STEPS)] = ()
    size: Dims = ()
    cooperative: bool = False
    initializes: bool = False

    def parts(self) -> "tuple[Launch | Step, ...]":
        return (self, *self.steps)

    def kernels(self) -> list[tuple[int, str]]:
        """The image and name of each kernel that it runs, in order."""
        return [(part.image, part.kernel) for part in self.parts() if part.kernel]

    def buffers(self) -> set[int]:
        named = self.written_buffers()
        named.update(transfer.buffer for transfer in self.reads if transfer.buffer)
        for part in self.parts():
            named.update(pointer.buffer for pointer in _into_buffers(part.args))
            named.update(copy.source for copy in part.copies)
        return named

    def written_buffers(self) -> set[int]:
        named = {transfer.buffer for transfer in self.writes if transfer.buffer}
        for part in self.parts():
            named.update(each.buffer for each in _into_buffers(part.args) if not each.readonly)
            named.update(copy.target for copy in part.copies)
            named.update(fill.buffer for fill in part.fills)
            named.update(part.uses)
        return named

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


# From a client, on either transport.


class Submit(Message, tag="submit"):
    id: Id
    launch: Raw
    """A `Launch`, left encoded, so that a client can encode it once for many jobs."""
    values: bytes = b""
    segment: Natural = 0
    offset: Natural = 0
    stream: Natural = 0
    after: tuple[Id, ...] = ()
    priority: Priority = 0
    timeout: Timeout = 0.0
    parent: Natural = 0
    filled: Natural | None = None
    data: Inline = b""
    follows: Follows = ()
    wait: Waits = ()


class Enqueue(Message, tag="enqueue"):
    """A command. Its fields mean what those of `Submit` do."""

    id: Id
    queue: Queue
    launch: Raw
    values: bytes = b""
    segment: Natural = 0
    offset: Natural = 0
    priority: Priority = 0
    timeout: Timeout = 0.0
    data: Inline = b""
    follows: Follows = ()
    wait: Waits = ()
    reply: bool = False
    held: bool = False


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


class Proceed(Message, tag="proceed"):
    job: Id


JobRequest = Submit | Enqueue | Cancel | Return | Credit | Filled | Proceed


# From a client, on the socket.


class Hello(Message, tag="hello"):
    id: Id
    versions: tuple[int, ...]
    isolation: Literal["shared", "private"] = "shared"
    name: Annotated[str, Meta(max_length=256)] = ""
    wake_page: bool = False
    environment: Annotated[dict[Name, Name], Meta(max_length=16)] = {}
    nodes: Nodes = ()
    closed_nodes: Nodes = ()
    lost_handles: Annotated[int, Meta(ge=0, le=1 << 61)] = 0


class Prove(Message, tag="prove"):
    """Comes with a descriptor of the device node, if that could be opened."""

    node: Node
    opened: bool = False


class Upload(Message, tag="upload"):
    id: Id
    data: Inline
    upload: Natural = 0


class Load(Message, tag="load"):
    id: Id
    files: Annotated[tuple[bytes | Id, ...], Meta(min_length=1, max_length=1024)]
    link: bool = False
    handle: Natural = 0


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
    fixed: bool = False


class Locate(Message, tag="locate"):
    id: Id
    segment: Id
    image: Natural = 0
    device: Name = ""


class Match(Message, tag="match"):
    """Asks which AMD devices can run a GCC program."""

    id: Id
    header: Annotated[bytes, Meta(max_length=64)] = b""
    has_ptx: bool = False


class OpenPool(Message, tag="open_pool"):
    """Comes with the descriptor of the connection's pool page."""

    id: Id


class Release(Message, tag="release"):
    id: Id
    handle: Id


class Accept(Message, tag="accept"):
    id: Id
    buffer: Id


class Attach(Message, tag="attach"):
    id: Id
    device: Name = ""


class SetLimit(Message, tag="set_limit"):
    id: Id
    name: LimitName
    value: Natural
    device: Name = ""


class LinkInput(Part):
    kind: InputKind
    size: Id


class Link(Message, tag="link"):
    """Comes with the descriptor of a file that holds the inputs, and takes the result."""

    id: Id
    inputs: Annotated[tuple[LinkInput, ...], Meta(max_length=1024)]
    options: Annotated[tuple[tuple[Natural, Natural], ...], Meta(max_length=64)] = ()
    check_only: bool = False
    device: Name = ""


# From the daemon.


class Welcome(Message, tag="welcome"):
    id: int
    version: int
    connection: int
    window: int
    queues: int = 0
    features: tuple[str, ...] = ()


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
    left_out: tuple[str, ...] = ()
    """What else the files hold that no device can load, each with the reason."""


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
    params: tuple[tuple[int, int], ...] | None = None
    """The offset and size of each, or None where the image doesn't tell."""
    driver_attributes: tuple[int | None, ...] = ()
    required_threads: tuple[int, ...] = ()


class Attached(Message, tag="attached"):
    id: int
    limits: dict[LimitName, int]


class Linked(Message, tag="linked"):
    id: int
    size: int
    log: str = ""


class Matched(Message, tag="matched"):
    id: int
    misfits: dict[str, str]


class Done(Message, tag="done"):
    id: int
    ran: Raw
    """A `Ran`, left encoded, as it is the same for every job of one launch."""
    queued_ns: int
    run_ns: int
    data: bytes = b""
    ended_ns: int = 0
    restored: int = 0
    evicted: int = 0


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
    wake_page: bool = False


class RingClosed(Message, tag="ring_closed"):
    ring: int
    code: str = ""
    message: str = ""
    """With `code`, the error of the commands that the ring left unfinished."""


class Reroute(Message, tag="reroute"):
    pass


class Closing(Message, tag="closing"):
    message: str


JobReply = Done | Failed | Event | Call | Progress

FEATURES = ("size", "cooperative", "pointers", "allocation", "lost_handles")
"""What a daemon would ignore if its `welcome` did not list it."""

EVENT_OVERHEAD = 64
"""What an event costs in credit, beyond its data."""
