"""Ends and retires requests, and says which later ones may then go on.

native/ending.c takes a `done` to its request's retirement, and calls here for what is unusual.
Every step up to a request's `outcome` can be repeated. Every step after it is redone by a repair.
"""

import sys
from collections import deque

import msgspec

from offload._core._native import end, finish_queue, register, retire
from offload._core.connection import Connection
from offload._core.dependencies import Dependencies
from offload._core.failures import Failures
from offload._core.request import HostData, Queue, Request
from offload._core.staging import Staging
from offload_protocol import messages as m
from offload_protocol.codec import encode
from offload_protocol.errors import InvalidArgument, OffloadError
from offload_protocol.messages import Enqueue, Submit

decode_ran = msgspec.msgpack.Decoder(m.Ran).decode

_NO_WORK = msgspec.Raw(encode(m.Launch()))


@register
class Completion:
    """Callers hold the connection's lock."""

    __slots__ = (
        "_connection",
        "dependencies",
        "failures",
        "lingering",
        "markers",
        "paused",
        "ready",
        "staging",
    )

    def __init__(self, connection: Connection, dependencies: Dependencies) -> None:
        self.staging = Staging()
        self.failures = Failures(connection)
        self.ready: deque[Request] = deque()
        """Requests for the submitter to look at again. A chain is too long for recursion."""
        self.lingering: set[Request] = set()
        """Jobs that have ended but not retired. They take no place in the window."""
        self.paused: set[Request] = set()
        """Jobs whose kernels are paused until their events are read."""
        self.markers: dict[int, Queue] = {}
        """Unanswered empty commands, by id. Each tells when its queue has got that far."""
        self._connection = connection
        self.dependencies = dependencies

    def unpack(self, request: Request, host: HostData) -> bool:
        """Copies large or strided outputs out of the stage. False if the request fails instead."""
        assert host.stage
        try:
            for piece in host.outputs:
                piece.unpack(host.stage.address, host.unpacked)
        except ValueError as error:
            self.fail(request, InvalidArgument(f"an array was changed while its job ran: {error}"))
            return False
        return True

    def prepare_success(self, request: Request, done: m.Done) -> None:
        if request.moves and request.route.image:
            for allocation in request.buffers:
                allocation.moved_to(sys.intern(decode_ran(done.ran).device))
        self._stage_readers(request)

    def announce_end(self, request: Request) -> None:
        self.paused.discard(request)
        request.tell_listeners()

    def fail(self, request: Request, error: OffloadError) -> None:
        if request.waiters and not request.earlier():
            self._stage_readers(request)
        self.failures.record(request, error)
        end(self, request, error)
        self.wake_waiters(request)
        if any(allocation.initializer is request for allocation in request.buffers):
            # The daemon may not know of this failure, so what is still unsent must fail here.
            unsent = (each for each in self.dependencies.requests() if each.transport is None)
            self.ready.extend(filter(Request.names_uninitialized, unsent))
        self.retire_when_clear(request)

    def retire_when_clear(self, request: Request) -> None:
        """A request that ended early still stands for earlier ones, in the order of later ones."""
        if earlier := request.earlier():
            if type(request.message) is Submit:
                self.lingering.add(request)
            self.wait_for(earlier[0], request)
            return
        self.lingering.discard(request)
        self.dependencies.remove(request)
        retire(self, request)
        if isinstance(request.stream, Queue):
            finish_queue(self, request.stream, request.stream.finished)

    def wait_for(self, earlier: Request, request: Request) -> None:
        """Has `request` looked at again when `earlier` is sent, ends or retires."""
        if earlier.waiters is None:
            earlier.waiters = {}
        earlier.waiters[request] = None
        self.expect_reply(earlier)

    def expect_reply(self, request: Request) -> None:
        """Makes sure that some reply tells when the request has ended."""
        message, queue = request.message, request.stream
        if type(message) is not Enqueue or not isinstance(queue, Queue) or request.retired:
            return
        if request.transport is None:
            message.reply = True
        elif not message.reply:
            self._send_marker(queue)
            if request is not queue.last_sent and self._connection.waker.asleep:
                # A later command may run for long, so the background thread must watch `finished`.
                self._connection.waker.wake()

    def wake_waiters(self, request: Request) -> None:
        if request.waiters:
            self.ready.extend(request.waiters)
            request.waiters = None

    def stage_late_inputs(self, request: Request, host: HostData, ending: Request | None) -> None:
        """Takes each input as soon as it is written, whatever else the request must wait for."""
        unwritten = []
        for piece, writers in host.late:
            if pending := {other for other in writers if not other.retired and other is not ending}:
                unwritten.append((piece, pending))
                for other in pending:
                    self.wait_for(other, request)
            elif host.stage:
                piece.pack(host.stage.address)
        host.late = unwritten

    def _send_marker(self, queue: Queue) -> None:
        last = queue.last_sent
        id, transport = last.message.id + 1, last.transport
        answers = last.outcome is None and last.wants_reply()
        if transport and transport.open and not answers and id > queue.marked:
            queue.marked = id
            self.markers[id] = queue
            transport.send(encode(Enqueue(id, queue.number, _NO_WORK, reply=True)))

    def _stage_readers(self, ending: Request) -> None:
        """Once the outcome shows, the program is free to overwrite what the request wrote."""
        for reader in list(ending.waiters or ()):
            if reader.host and reader.host.late:
                self.stage_late_inputs(reader, reader.host, ending)
