"""Jobs and commands as the client tracks them, with their streams and their buffers' memory."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Raw, Struct, structs

from offload._core._native import Fields, register
from offload._core.events import EventQueue
from offload._core.staging import Block
from offload._core.transport import Transport
from offload_protocol import messages as m
from offload_protocol.errors import BufferDamaged, OffloadError

if TYPE_CHECKING:  # Commands that need no NumPy start without it.
    from offload._core.arrays import Array, Piece

Callbacks = Mapping[str, Callable[[memoryview], Any]]


class RouteKey(Struct, eq=False, gc=False):
    """What the daemon places a request by. Each is made once, so that it is quick to look up."""

    image: int = 0
    kernel: str = ""
    device: str = ""
    memory: int = 0
    """The size of the maps, if they are large."""


COPIES = RouteKey()
DEFAULT_QUEUE = 1


@dataclass(slots=True, eq=False, repr=False)
class HostData:
    """The arrays that a request copies in and out, and the stage that they pass through."""

    size: int = 0
    inputs: tuple[Piece, ...] = ()
    outputs: tuple[Piece, ...] = ()
    in_place: Sequence[tuple[Piece, bool]] = ()
    """Shared arrays, each with whether the request writes it."""
    new_array: Array | None = None
    """In place of those: a contiguous output that nothing else has yet, and so orders nothing."""
    stage: Block | None = None
    late: Sequence[tuple[Piece, set[Request]]] = ()
    """Inputs that are not staged yet, each with the earlier requests that write it."""
    holds: Sequence[Request] = ()
    """Earlier requests on the same arrays. The client waits for them before it sends this one."""
    claims: Sequence[tuple[Piece, bool]] = ()
    """What it has entered in the index of hazards."""
    filling: bool = False
    """A thread is copying its inputs to the stage, without the lock."""
    unpacked: int = 0
    """The offset in the stage below which outputs have been copied out."""


@dataclass(slots=True, eq=False, repr=False)
class Request:
    """A job or a command."""

    message: m.Submit | m.Enqueue
    route: RouteKey
    buffers: tuple[Allocation, ...] = ()
    writes: tuple[Allocation, ...] = ()
    """Those of `buffers` that it may write."""
    keeps: object = None
    """Leases that must last until it has retired, such as its image's."""
    detached: bool = False
    """It has no Job and nobody awaits it, so `read` and `synchronize` report its failure."""
    host: HostData | None = None
    job: Callable[[], object] | None = None
    """A weak reference to its Job."""
    thread: int = 0
    stream_name: Hashable = None
    after: Sequence[Request] = ()
    callbacks: Callbacks | None = None
    args: Sequence[Any] = ()
    """Kept for its callbacks, which may reach its maps."""
    parent: Request | None = None
    with_parent: bool = False
    """It copies to or from its parent's maps, and so must reach the same worker."""

    stream: Stream | None = None
    previous: Request | None = None
    """The request before it in its stream, if that had not retired."""
    predecessors: Sequence[Request] = ()
    """Earlier requests of other streams that it must come after."""
    awaits: Collection[Request] = ()
    """The requests of other streams that the daemon was told to wait for, at any remove."""
    waiters: dict[Request, None] | None = None
    """Later requests that are to be looked at again when this one is sent, ends or retires."""

    admitted: bool = False
    transport: Transport | None = None
    """Set once it has been sent."""
    moves: bool = False
    """It may bring a buffer to another device."""
    again: bool = False
    """Its ring closed, so it goes on the socket."""
    cancelled: bool = False
    abandoned: bool = False
    """An exception ended the call that was submitting it."""

    outcome: m.Done | OffloadError | None = None
    """A command that succeeds without a reply retires with none."""
    retired: bool = False
    """It has ended, and so has every request that it was ordered after."""
    events: EventQueue | None = None
    listeners: Sequence[Callable[[], object]] = ()
    """Called, with the lock held, when it ends or has a new event or call. Perhaps twice."""

    def ended(self) -> object:
        return self.outcome

    def ended_or_has_events(self) -> object:
        return self.outcome or self.events

    def has_retired(self) -> bool:
        return self.retired

    def may_follow_closing(self) -> bool:
        """A daemon that is stopping still serves reads, and what its running jobs wait for."""
        return self.parent is not None or (self.route is COPIES and not self.writes)

    def names_uninitialized(self) -> bool:
        return any(allocation.uninitialized for allocation in self.buffers)

    def wants_reply(self) -> bool:
        return not isinstance(self.message, m.Enqueue) or self.message.reply

    def event_queue(self) -> EventQueue:
        """The caller holds the lock."""
        self.events = self.events or EventQueue()
        return self.events

    def earlier(self) -> list[Request]:
        """The unretired requests that it is directly ordered after."""
        holds = self.host.holds if self.host else ()
        direct = (self.previous, *self.predecessors, *self.after, *holds)
        return [request for request in direct if request and not request.retired]

    def when_ended(self, then: Callable[[], object]) -> None:
        """The caller holds the lock. After an exception, `then` may be called twice."""
        if self.outcome:
            then()
        else:
            self.listeners = [*self.listeners, lambda: then() if self.outcome else None]

    def tell_listeners(self) -> None:
        for listener in self.listeners:
            listener()


def _register_with_defaults(kind: Any) -> Callable[..., Any]:
    defaults = Fields(kind, {field.name: field.default for field in fields(kind)})
    register(kind, defaults)
    return defaults.make


new_host_data: Callable[..., HostData] = _register_with_defaults(HostData)
new_request: Callable[..., Request] = _register_with_defaults(Request)
"""As the classes, with positional arguments, and four times as fast."""

register(m.Done)
for message_type in m.Submit, m.Enqueue:
    _defaults = {field.name: field.default for field in structs.fields(message_type)}
    register(message_type, Fields(message_type, _defaults))

NOTHING = Request(m.Submit(0, Raw()), COPIES, retired=True)
"""Stands where there has been no request yet, which spares every user a test for None."""


@register
class Stream:
    """Requests that the daemon runs one at a time, in the order sent."""

    __slots__ = ("implicit", "last", "number")

    def __init__(self, number: int, implicit: bool = False) -> None:
        self.number = number
        self.implicit = implicit
        """It chains jobs that share a buffer and name no stream of their own."""
        self.last = NOTHING


@register
class Queue(Stream):
    """A stream of commands. It may pass from one transport to another while none is in flight."""

    __slots__ = ("finished", "last_sent", "marked", "pending", "reply_at")

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.pending: deque[Request] = deque()
        self.last_sent = NOTHING
        self.finished = 0
        """Its commands up to this id are known to have ended."""
        self.marked = 0
        """The id of its latest marker."""
        self.reply_at = 0
        """Its first command from this id on asks for a reply, which tells of room in the window."""


class Home(NamedTuple):
    """How the daemon placed a buffer. It is reused only for one that would be placed alike."""

    size_class: tuple[str, int]
    device: str
    epoch: int


@register
class Allocation:
    """A buffer's device memory, and the requests that use it."""

    __slots__ = (
        "capacity",
        "closed",
        "device",
        "encoded",
        "failure",
        "handle",
        "home",
        "inherited_user",
        "initializer",
        "parts",
        "stream",
        "suspect",
        "taken_over",
        "uninitialized",
        "user",
        "users",
        "writer",
        "writers",
    )

    route = COPIES
    """For its reads, writes and fills."""
    image = 0
    """The handle of the image whose kernels reach it without naming it."""
    start = 0
    """Its offset in the daemon's buffer."""

    def __init__(self, handle: int, capacity: int, device: str, home: Home) -> None:
        self.handle = handle
        self.capacity = capacity
        self.device = sys.intern(device)
        self.home = home
        self.encoded: tuple[object, bytes, bytes] = (None, b"", b"")
        """An element type, and the allocation as a read-only and a writable argument of that."""
        self.closed = False
        self.taken_over = False
        """A new buffer has its handle, so it must not be released."""
        self.suspect = False
        """A request that named it has failed, so the daemon may have marked it as damaged."""
        self.failure: Request | None = None
        """A failed launch that could have written it, for the next `read` to raise."""
        self.inherited_user = NOTHING
        """The last launch of the closed buffer that had its memory. A repair leaves this alone."""
        self.initializer = NOTHING
        """What gives it its first contents. Every use comes after that, whatever its stream."""
        self.uninitialized = False
        """Its initializer or a write to mend it has failed. The daemon may not have it marked."""
        self.stream: Stream | None = None
        """The stream of all its unretired users, if there is one. That stream needs no checks."""
        self.user = self.writer = NOTHING
        """The latest request that named it, and the latest that may write it."""
        self.users: dict[Stream | None, Request] = {}
        self.writers: dict[Stream | None, Request] = {}
        """The same for each stream, as of when the allocation last changed streams."""
        self.parts: dict[Part, None] | None = None
        """Once it has had a view: all the parts that unretired requests name, and perhaps more."""

    def whole(self) -> Allocation:
        return self

    def part(self, start: int, size: int) -> Part:
        """The caller holds the lock. A part that is in use is shared, so that they stay few."""
        if self.parts is None:
            self.parts = {}
        same = (part for part in self.parts if (part.start, part.capacity) == (start, size))
        return next(same, None) or Part(self, start, size)

    def overlaps(self, other: Allocation) -> bool:
        """For two pieces of one buffer."""
        end = min(self.start + self.capacity, other.start + other.capacity)
        return max(self.start, other.start) < end

    def own_users(self) -> list[Request]:
        """The unretired requests that stand for all that name it, not counting its other parts."""
        users = self.user, self.inherited_user, *self.users.values()
        return [user for user in users if not user.retired]

    def all_users(self) -> list[Request]:
        """The same for a whole buffer and its parts."""
        return [user for each in (self, *(self.parts or ())) for user in each.own_users()]

    def mark_uninitialized(self) -> None:
        """With no `stream`, its next use takes the slow path, which refuses it."""
        for each in self, *(self.parts or ()):
            each.stream = None
        self.uninitialized = True

    def moved_to(self, device: str) -> None:
        for each in self.whole(), *(self.parts or ()):
            each.device = device

    def unretired_user(self) -> Request | None:
        if not self.user.retired:
            return self.user
        for user in self.users.values():
            if not user.retired:
                return user
        if self.parts or not self.inherited_user.retired:
            return next(iter(self.all_users()), None)
        return None


def contents_lost() -> BufferDamaged:
    return BufferDamaged(
        "this buffer's contents could not be written; write or fill all of it, or make a new one"
    )


def _of_the_whole(name: str) -> Any:
    return property(
        lambda part: getattr(part.whole(), name),
        lambda part, value: setattr(part.whole(), name, value),
    )


class Part(Allocation):
    """The bytes of a view. It has users of its own, so that disjoint views don't wait."""

    __slots__ = ("_whole", "start")

    closed = _of_the_whole("closed")
    failure = _of_the_whole("failure")
    image = _of_the_whole("image")
    initializer = _of_the_whole("initializer")
    route = _of_the_whole("route")
    suspect = _of_the_whole("suspect")
    uninitialized = _of_the_whole("uninitialized")

    def __init__(self, whole: Allocation, start: int, size: int) -> None:
        # The base class's constructor would reset what the part shares with the whole.
        self._whole, self.start, self.capacity = whole, start, size
        self.handle, self.device, self.parts = whole.handle, whole.device, whole.parts
        self.encoded = None, b"", b""
        self.stream = None
        self.user = self.writer = self.inherited_user = NOTHING
        self.users, self.writers = {}, {}

    def whole(self) -> Allocation:
        return self._whole


class Variable(Allocation):
    """A global of an image."""

    __slots__ = ("image", "route")

    def __init__(self, created: m.Created, image: int) -> None:
        never_reused = Home(("", 0), created.device, -1)
        super().__init__(created.handle, created.size, created.device, never_reused)
        self.image = image
        # Only one worker can reach it, so what was learned of other buffers' routes won't do.
        self.route = RouteKey()


def ahead_of(requests: Iterable[Request], most: int | None = None) -> set[Request]:
    """The unretired requests that these are ordered after, at any remove. It stops past `most`."""
    found: set[Request] = set()
    unseen = list(requests)
    while unseen and (most is None or len(found) <= most):
        for earlier in unseen.pop().earlier():
            if earlier not in found:
                found.add(earlier)
                unseen.append(earlier)
    return found
