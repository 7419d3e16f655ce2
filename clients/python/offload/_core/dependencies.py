"""Which earlier requests a new one must come after, so that results are those of program order.

A callback's jobs are ordered only among themselves, as any other request may await their parent.
"""

import itertools
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, TypeVar

from offload._core._native import register
from offload._core.connection import Connection
from offload._core.hazards import Hazards
from offload._core.request import (
    DEFAULT_QUEUE,
    NOTHING,
    Allocation,
    HostData,
    Part,
    Queue,
    Request,
    Stream,
    contents_lost,
)
from offload_protocol.errors import InvalidArgument

if TYPE_CHECKING:  # Commands that need no NumPy start without it.
    from offload._core.arrays import Piece

S = TypeVar("S", bound=Stream)

# A table is cleared of retired requests only when it is this much larger than it need be.
_SLACK = 64


@register
class Dependencies:
    """Callers hold the connection's lock."""

    __slots__ = (
        "_connection",
        "_last_named",
        "_stream_numbers",
        "commands",
        "default_queue",
        "hazards",
        "jobs",
        "queues",
        "spare",
        "unindexed",
    )

    def __init__(self, connection: Connection) -> None:
        self.jobs: dict[int, Request] = {}
        self.commands: dict[int, Request] = {}
        """These two have every unretired request. All else here can be rebuilt from them."""
        self.default_queue = Queue(DEFAULT_QUEUE)
        self.queues = [self.default_queue]
        self._connection = connection
        self._stream_numbers = itertools.count(1)
        self.spare = Stream(next(self._stream_numbers), implicit=True)
        """The stream for a job whose buffers no other job is using, while it is idle."""
        self._last_named: dict[tuple[Request | None, Hashable], Request] = {}
        self.hazards: dict[Request | None, Hazards] = {}
        """By parent. One exists only while some request has arrays in it."""
        self.unindexed: Request | None = None
        """The only request with arrays. It is entered in `hazards` if a second one comes."""

    def requests(self) -> list[Request]:
        """All the jobs and commands, as a copy that can be walked while they retire."""
        return [*self.jobs.values(), *self.commands.values()]

    def new_spare(self) -> Stream:
        self.spare = Stream(next(self._stream_numbers), implicit=True)
        return self.spare

    def named_stream(self, job: Request) -> Stream:
        return self._named(job, Stream) or Stream(next(self._stream_numbers))

    def named_queue(self, command: Request) -> Queue:
        if queue := self._named(command, Queue):
            return queue
        for queue in self.queues[1:]:
            if not queue.pending:
                return queue
        if len(self.queues) < self._connection.queues:
            self.queues.append(Queue(len(self.queues) + 1))
            return self.queues[-1]
        return self.queues[hash(command.stream_name) % len(self.queues)]

    def add_arrays(self, request: Request, host: HostData) -> None:
        """For a request that is not the only one with arrays."""
        self._index()
        self._hazards_of(request.parent).enter(request, host)
        self._forget_if_empty(request.parent)

    def remove_arrays(self, request: Request, host: HostData) -> None:
        if host.claims and request.parent in self.hazards:
            self.hazards[request.parent].remove(request, host)
            self._forget_if_empty(request.parent)

    def remove(self, request: Request) -> None:
        """A retired request orders nothing, so this is needed only if it holds an error or events.

        Through a traceback, an error can keep any of the program's objects alive.
        """
        if (stream := request.stream) and stream.last is request:
            stream.last = NOTHING
        if self._last_named.get(key := (request.parent, request.stream_name)) is request:
            del self._last_named[key]
        for allocation in request.buffers:
            for table in allocation.users, allocation.writers:
                if table.get(stream) is request:
                    del table[stream]
            if allocation.user is request:
                allocation.user = NOTHING
            if allocation.writer is request:
                allocation.writer = NOTHING

    def users_of(self, piece: "Piece", *, readers: bool) -> set[Request]:
        """The requests, other than callbacks', that have yet to write the array or to read it."""
        self._index()
        return self.hazards[None].users(piece, readers=readers) if None in self.hazards else set()

    def last_of_images(self, images: set[int], parent: Request | None) -> list[Request]:
        """Once these have retired, so have all the requests with a kernel of those images."""
        last = {
            request.stream or request: request
            for request in self.requests()
            if request.route.image in images and request.parent is parent
        }
        return list(last.values())

    def rebuild(self, kept: Iterable[Request], forgotten: Iterable[Request]) -> None:
        """The kept requests keep the order that they have, and later ones follow them all."""
        requests = sorted(kept, key=_id)
        self._last_named, self.hazards, self.unindexed = {}, {}, None
        for request in (*forgotten, *requests):
            if request.stream:
                request.stream.last = NOTHING
            for allocation in request.buffers:
                allocation.stream, allocation.user, allocation.writer = None, NOTHING, NOTHING
                allocation.users, allocation.writers = {}, {}
        for queue in self.queues:
            queue.pending.clear()
        for request in requests:
            self._enter_again(request)

    def _enter_again(self, request: Request) -> None:
        if stream := request.stream:
            stream.last = request
        if isinstance(stream, Queue):
            stream.pending.append(request)
            if request.transport:
                stream.last_sent = request
        if request.stream_name is not None:
            self._last_named[request.parent, request.stream_name] = request
        for allocation in request.buffers:
            allocation.users[stream] = request
        for allocation in request.writes:
            allocation.writers[stream] = request
        if request.host:
            self._hazards_of(request.parent).claim(request, request.host, waits=False)
            self._forget_if_empty(request.parent)

    def change_stream(self, allocation: Allocation, request: Request) -> None:
        """Orders the request after the allocation's users in other streams."""
        if allocation.closed:  # By another thread, since the request was made.
            raise InvalidArgument("the buffer has been closed")
        if allocation.uninitialized:
            raise contents_lost()
        users, writers, stream = allocation.users, allocation.writers, request.stream
        if not allocation.user.retired:
            users[allocation.user.stream] = allocation.user
        if not allocation.writer.retired:
            writers[allocation.writer.stream] = allocation.writer
        if users or writers:
            self._follow_others(allocation, request)
        allocation.stream = None if users or writers else stream
        if allocation.parts is not None:
            self._follow_overlapping(allocation, allocation.parts, request)

    def _follow_overlapping(
        self, allocation: Allocation, parts: dict[Part, None], request: Request
    ) -> None:
        """Orders the request after the users of other views that share bytes with this one.

        A view keeps a `stream` only while all the users of all those views are in that stream.
        """
        whole, stream = allocation.whole(), request.stream
        for idle in [part for part in parts if part is not allocation and not part.own_users()]:
            idle.stream = None
            del parts[idle]
        if isinstance(allocation, Part):
            allocation.device = whole.device  # A part that isn't listed hears of no move.
            parts[allocation] = None
        conflicting: set[Request] = set()
        for other in whole, *parts:
            if other is allocation or not other.overlaps(allocation):
                continue
            if other.stream is not stream:
                other.stream = None
            users = other.own_users()
            if any(user.stream is not stream for user in users):
                allocation.stream = None
            writes = allocation in request.writes
            conflicting.update(users if writes else (other.writer, *other.writers.values()))
        earlier = {whole.initializer}
        if request.stream_name is None:
            earlier.update(each for each in conflicting if each.parent is request.parent)
        earlier = {each for each in earlier if not each.retired and each.stream is not stream}
        request.predecessors = tuple(earlier.union(request.predecessors))

    def _follow_others(self, allocation: Allocation, request: Request) -> None:
        users, writers, stream = allocation.users, allocation.writers, request.stream
        writes = allocation in request.writes
        earlier = [] if allocation.initializer.retired else [allocation.initializer]
        # Many readers may be at work at once, so a reader doesn't always look at all the others.
        every_user = writes or len(users) <= 2 or len(users) > 2 * self._unretired() + _SLACK
        for table in (users, writers) if every_user else (writers,):
            waits = request.stream_name is None and (writes or table is writers)
            for key, other in table.copy().items():
                follows = key is stream or (waits and other.parent is request.parent)
                if follows:
                    earlier.append(other)
                # Whoever comes after this request thereby comes after those that it stands for.
                if other.retired or (follows and (writes or (table is users and key is stream))):
                    del table[key]
        request.predecessors = (
            *request.predecessors,
            *{other for other in earlier if not other.retired and other.stream is not stream},
        )

    def _named(self, request: Request, kind: type[S]) -> S | None:
        """Under one name, jobs have a stream and commands a queue, which wait for each other."""
        if len(self._last_named) > 2 * self._unretired() + _SLACK:
            self._last_named = {k: last for k, last in self._last_named.items() if not last.retired}
        key = request.parent, request.stream_name
        last = self._last_named.get(key, NOTHING)
        self._last_named[key] = request
        if last.retired:
            return None
        if type(last.stream) is kind:
            return last.stream
        request.predecessors = (last,)
        return None

    def _index(self) -> None:
        if (request := self.unindexed) and request.host:
            self._hazards_of(request.parent).claim(request, request.host, waits=False)
            self._forget_if_empty(request.parent)
        self.unindexed = None

    def _hazards_of(self, parent: Request | None) -> Hazards:
        if parent not in self.hazards:
            self.hazards[parent] = Hazards()
        return self.hazards[parent]

    def _forget_if_empty(self, parent: Request | None) -> None:
        if not self.hazards[parent].starts:
            del self.hazards[parent]

    def _unretired(self) -> int:
        return len(self.jobs) + len(self.commands)


def _id(request: Request) -> int:
    return request.message.id
