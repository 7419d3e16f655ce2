"""Admits requests, and sends each by the right transport once nothing holds it back.

native/sending.c has the path that every request takes, and calls here for each decision.
"""

from time import monotonic

from offload._core._native import QUICK_COPY, advance, register, retire
from offload._core.completion import Completion
from offload._core.connection import Connection
from offload._core.dependencies import Dependencies
from offload._core.events import EVENT_WINDOW, EventQueue
from offload._core.request import HostData, Queue, Request, ahead_of, contents_lost
from offload._core.routes import Routes
from offload._core.transport import Transport
from offload_protocol import messages as m
from offload_protocol.codec import encode
from offload_protocol.errors import JobCancelled, OffloadError
from offload_protocol.limits import MAX_FOLLOWS, NESTED_WINDOW
from offload_protocol.messages import Enqueue
from offload_protocol.ordering import dependency_failed

PIECE = 16 << 20
"""Inputs of at least two such pieces go to the device while the rest is still being staged."""
# A request that would have the daemon wait for more than this is held in the client instead.
_MOST_AWAITED = 32
# The daemon fails a paused job whose reader it hasn't heard from, so even a slow one must be heard.
_PAY_AT_LEAST_EVERY = 0.05


@register
class Submitter:
    """Callers hold the connection's lock."""

    __slots__ = (
        "_commands",
        "_jobs",
        "_sending",
        "completion",
        "connection",
        "dependencies",
        "routes",
    )

    def __init__(
        self,
        connection: Connection,
        dependencies: Dependencies,
        completion: Completion,
        routes: Routes,
    ) -> None:
        self.connection = connection
        self.dependencies = dependencies
        self.completion = completion
        self.routes = routes
        self._jobs, self._commands = dependencies.jobs, dependencies.commands
        self._sending: tuple[Request, Transport, bytes] | None = None

    def has_room(self, request: Request) -> bool:
        """Whether the connection's window can take it."""
        window, completion = self.connection.window, self.completion
        if type(request.message) is Enqueue:
            return len(self._commands) + len(completion.markers) < window
        nested = NESTED_WINDOW if request.parent else 0
        return len(self._jobs) - len(completion.lingering) < window + nested

    def may_admit(self, request: Request) -> bool:
        connection = self.connection
        is_open = not connection.ended and (not connection.closing or request.may_follow_closing())
        return is_open and self.has_room(request)

    def stage_inputs(self, request: Request, host: HostData) -> None:
        """For strided inputs. Large ones are left to the caller, to copy without the lock."""
        if host.size > QUICK_COPY:
            host.filling = True
            if isinstance(request.message, m.Submit) and host.size >= 2 * PIECE and not host.late:
                request.message.filled = 0
        elif host.stage:
            for piece in host.inputs:
                piece.pack(host.stage.address)

    def is_held(self, request: Request) -> bool:
        """Whether it must wait in the client, or has failed with a job in its `after`."""
        host = request.host
        if host and host.late:
            self.completion.stage_late_inputs(request, host, None)
        for earlier in request.after:
            if isinstance(earlier.outcome, OffloadError):
                self.completion.fail(request, dependency_failed(earlier.message.id))
                return True
        fits_message = type(request.message) is m.Submit and len(request.after) <= MAX_FOLLOWS
        for earlier in (*(() if fits_message else request.after), *(host.holds if host else ())):
            if not earlier.retired:
                self.completion.wait_for(earlier, request)
                return True
        return False

    def order_in_daemon(self, request: Request, transport: Transport) -> bool:
        """Sets the message's `follows`, `wait` and `after`. False if it must wait in the client.

        A request that is refused or cancelled ends before those that it was to wait for. So the
        message names these too, and not only the requests that it directly comes after.
        """
        message = request.message
        direct = [e for e in (*request.predecessors, *request.after) if not e.retired]
        for earlier in direct:
            if earlier.transport is not transport or earlier.outcome:
                self.completion.wait_for(earlier, request)
                return False
        jobs = [e for e in request.predecessors if not e.retired and type(e.message) is m.Submit]
        awaits = {*request.predecessors, *ahead_of(jobs, _MOST_AWAITED)}
        awaits.update(request.awaits)
        for earlier in request.predecessors:
            awaits.update(earlier.awaits)
        awaits = {e for e in awaits if not e.retired and e.stream is not request.stream}
        if len(awaits) > _MOST_AWAITED or (awaits and not self.connection.queues):
            self.completion.wait_for(min(awaits, key=lambda each: each.message.id), request)
            return False
        request.awaits = awaits
        queues: dict[int, int] = {}
        for earlier in awaits:
            if isinstance(queue := earlier.stream, Queue):
                queues[queue.number] = max(queues.get(queue.number, 0), earlier.message.id)
        message.wait = tuple(queues.items())
        message.follows = tuple(e.message.id for e in awaits if type(e.message) is m.Submit)
        if isinstance(message, m.Submit):
            message.after = tuple({job.message.id for job in request.after if not job.outcome})
        return True

    def can_overlap(self, request: Request) -> bool:
        """Only a job on a ring can start before all its inputs are staged."""
        message = request.message
        return isinstance(message, m.Submit) and message.filled is not None and not request.moves

    def send_later(self, request: Request, transport: Transport, body: bytes) -> None:
        """For the socket, or a full ring. A repair must be able to tell whether it was taken."""
        self._sending = request, transport, body
        transport.send(body)
        request.transport = transport
        self._sending = None

    def advance_ready(self) -> None:
        ready = self.completion.ready
        while ready:
            request = ready.popleft()
            if request.retired:
                continue
            if request.outcome:
                self.completion.retire_when_clear(request)
            elif request.cancelled and request.transport is None:
                self._carry_out_cancel(request)
            elif request.transport is None and not self.connection.ended:
                if request.names_uninitialized():
                    self.completion.fail(request, contents_lost())
                else:
                    advance(self, request)

    def cancel(self, request: Request) -> None:
        if request.admitted and request.outcome is None and not request.cancelled:
            request.cancelled = True
            self._carry_out_cancel(request)
            self.advance_ready()
            self.connection.notify()

    def tell(self, request: Request, message: m.Return | m.Credit | m.Filled | m.Cancel) -> None:
        if request.transport and request.outcome is None and not self.connection.ended:
            request.transport.send(encode(message))

    def answer_call(self, request: Request, answer: m.Return) -> None:
        """The call leaves its queue only now, so that it is known if it is delivered again."""
        request.event_queue().calls.popleft()
        self.tell(request, answer)

    def pay(self, request: Request, events: EventQueue) -> None:
        """Gives the daemon credit for the events that have been taken."""
        overdue = events.full and monotonic() - events.paid_at > _PAY_AT_LEAST_EVERY
        if overdue or events.owed >= EVENT_WINDOW // 16:
            self.tell(request, m.Credit(request.message.id, events.owed))
            events.owed, events.paid_at = 0, monotonic()
            if not events.full:
                self.completion.paused.discard(request)

    def report_filled(self, request: Request, size: int) -> None:
        if isinstance(request.message, m.Submit) and request.message.filled is not None:
            request.message.filled = size
            self.tell(request, m.Filled(request.message.id, size))

    def finish_filling(self, request: Request, host: HostData) -> None:
        if request.abandoned:
            return
        self.report_filled(request, host.size)
        host.filling = False
        if request.outcome and host.stage:
            self.completion.staging.give_back(host.stage)
        else:
            self.completion.ready.append(request)
            self.advance_ready()
        self.connection.notify()

    def resend_jobs(self, ring: Transport) -> None:
        """The ring has closed. The daemon knows which of its jobs had started."""
        unanswered = [j for j in self._jobs.values() if j.transport is ring and not j.outcome]
        for job in unanswered:
            job.transport, job.again = None, True
            job.message.follows = job.message.wait = ()
        self.completion.ready.extend(unanswered)

    def repair(self) -> None:
        """Rebuilds, from the requests themselves, all that an exception may have left half done."""
        completion = self.completion
        if self._sending:
            request, transport, body = self._sending
            if transport.open and transport.has_taken(body):
                request.transport = transport
            self._sending = None
        requests = self.dependencies.requests()
        void = [request for request in requests if request.retired or not request.admitted]
        requests = [request for request in requests if request.admitted and not request.retired]
        self.dependencies.rebuild(requests, void)
        for request in void:
            request.host = None  # The rebuilt index knows nothing of its arrays.
            retire(completion, request)
        completion.staging.abandon()
        completion.markers.clear()
        completion.lingering.clear()
        completion.paused.clear()
        self.routes.repair()
        for ring in self.connection.rings.values():
            ring.jobs = sum(j.transport is ring and not j.outcome for j in self._jobs.values())
        for request in requests:
            self._repair_request(request)
        completion.ready.extend(requests)

    def _repair_request(self, request: Request) -> None:
        if request.abandoned and request.host and request.host.filling:
            request.cancelled, request.host.filling = True, False
        if events := request.events:
            events.recount()
            if events.full and request.outcome is None:
                self.completion.paused.add(request)
        if request.cancelled:
            self.tell(request, m.Cancel(request.message.id))
        request.tell_listeners()

    def _carry_out_cancel(self, request: Request) -> None:
        if request.transport:
            self.tell(request, m.Cancel(request.message.id))
        else:
            self.completion.fail(request, JobCancelled(f"job {request.message.id} was cancelled"))
