"""The background thread. It reads the socket, and tends the rings while the program doesn't.

No signal handler runs on this thread, so it alone does what can't be repeated or repaired.
"""

import select
import threading
from contextlib import suppress
from time import monotonic

from offload._core._native import drain
from offload._core.callbacks import CallServer
from offload._core.completion import Completion
from offload._core.connection import Connection
from offload._core.dependencies import Dependencies
from offload._core.pool import Pool
from offload._core.replies import Replies
from offload._core.routes import Routes
from offload._core.submit import Submitter
from offload._core.transport import RingTransport
from offload._core.wait import Waiter
from offload_protocol import codec, cxx
from offload_protocol import messages as m
from offload_protocol.errors import DaemonUnavailable, OffloadError, WorkerLost
from offload_protocol.reports import Spans

# How long replies may lie unread after the program's own threads stop looking.
_TICK_MS = 5
_BUSY_WITHIN = 4 * _TICK_MS / 1000
_BACKLOG_MS = 1
_IDLE_MS = 10_000

CLOSED = "the client has been closed"


class Reader:
    def __init__(
        self,
        connection: Connection,
        dependencies: Dependencies,
        completion: Completion,
        routes: Routes,
        submitter: Submitter,
        replies: Replies,
        pool: Pool,
        waiter: Waiter,
        calls: CallServer,
    ) -> None:
        self.thread = threading.Thread(target=self._serve, name="offload", daemon=True)
        self._woken_at = 0.0
        self.ident = 0
        """Of the thread, while it runs."""
        self._connection = connection
        self._dependencies = dependencies
        self._completion = completion
        self._routes = routes
        self._submitter = submitter
        self._replies = replies
        self._pool = pool
        self._waiter = waiter
        self._calls = calls
        connection.lock.repair = self._repair

    def finish(self) -> None:
        """With the lock held, once the connection has ended. Fails all that is unfinished."""
        connection, completion = self._connection, self._completion
        error = connection.ended
        assert error
        connection.lock.repair = None
        rings = connection.rings
        connection.set_rings({})  # First, as a ring in `native_rings` is woken without the lock.
        for ring in rings.values():
            ring.close()
        connection.socket.close()
        connection.waker.close()
        for request in self._dependencies.requests():
            if request.outcome is None and not request.retired:
                if isinstance(error, DaemonUnavailable) and error.args == (CLOSED,):
                    request.cancelled, request.detached = True, False  # Nothing to warn of.
                completion.fail(request, type(error)(*error.args))
        self._submitter.advance_ready()
        while connection.answers:
            id, on_answer = connection.answers.popitem()
            on_answer(m.Failed.of(id, error))
        completion.staging.trim(keep=0)
        self._pool.close()
        connection.notify()

    def _repair(self) -> None:
        self._connection.repair()
        self._submitter.repair()
        self._pool.empty()
        drain(self._replies)

    def _serve(self) -> None:
        connection, self.ident = self._connection, threading.get_ident()
        try:
            timeout: int | None = None
            while not connection.ended:
                ready = dict(connection.lock.run(self._poller).poll(timeout))
                timeout = connection.lock.run(self._tend, ready, not ready and timeout == _IDLE_MS)
                with suppress(OSError, ValueError):  # The program has closed its standard output.
                    self._waiter.print_launches()
        except OffloadError as error:
            connection.end(error)
        except Exception as error:
            connection.lock.repair = None  # It may be what failed.
            connection.end(DaemonUnavailable(f"the client's thread failed: {error!r}"))
        connection.lock.run(self.finish)
        self.ident = 0

    def _poller(self) -> "select.poll":
        connection, poller = self._connection, select.poll()
        writing = select.POLLOUT if connection.socket.backlog else 0
        poller.register(connection.socket.socket, select.POLLIN | writing)
        poller.register(connection.waker.descriptor, select.POLLIN)
        for ring in connection.rings.values():
            if not ring.hung_up:
                poller.register(ring.wakeup, select.POLLIN)
        return poller

    def _tend(self, ready: dict[int, int], idle: bool) -> int | None:
        """Gives how long the thread may sleep, in milliseconds."""
        connection = self._connection
        connection.waker.asleep = False
        if connection.waker.descriptor in ready:
            connection.waker.drain()
        for ring in connection.rings.values():
            if ring.wakeup.fileno() in ready:
                ring.drain_wakeups()
        # Rings first: a job that was answered there before the daemon went has succeeded.
        self._replies.poll()
        if connection.socket.socket.fileno() in ready and not connection.ended:
            connection.socket.flush()
            for body in connection.socket.receive():
                self._on_message(codec.decode_reply(body))
            self._submitter.advance_ready()
        if idle:
            self._completion.staging.trim()
            self._pool.trim()
        attended, connection.attended = connection.attended, False
        # One stray wake-up is no reason to tick: a program may use many clients in turn.
        now, previous = monotonic(), self._woken_at
        self._woken_at, attended = now, attended and now - previous < _BUSY_WITHIN
        self._waiter.listening = False
        if not attended:
            self._waiter.listen()
        while self._replies.unserved:
            self._calls.start(self._replies.unserved.popitem()[0])
        ticking = attended or bool(self._dependencies.commands)
        connection.waker.asleep = not ticking  # First, so that no lease can end unnoticed.
        self._pool.sweep()
        connection.notify()
        if any(ring.backlog for ring in connection.rings.values()):
            return _BACKLOG_MS
        return _TICK_MS if ticking else None if idle else _IDLE_MS

    def _on_message(self, message: codec.Reply | None) -> None:
        connection = self._connection
        match message:
            case None:
                pass
            case m.Failed(id=0):
                connection.end(message.error())
            case m.RingOpened():
                self._open_ring(message)
            case m.RingClosed():
                self._close_ring(message)
            case m.Reroute():
                self._routes.forget()
                self._pool.empty()
            case m.Closing():
                connection.closing, connection.open_window = message.message, 0
            case Spans():
                for spans in connection.traces.values():
                    spans += message.spans
            case m.Event() | m.Call() | m.Progress() | m.Done():
                self._replies.on_reply(message)
            case _ if on_answer := connection.answers.pop(message.id, None):
                on_answer(message)
            case m.Failed():
                self._replies.on_reply(message)

    def _open_ring(self, opened: m.RingOpened) -> None:
        connection = self._connection
        try:
            descriptors = connection.socket.descriptors.take(3 if opened.wake_page else 2)
            ring = RingTransport(descriptors, opened.device, connection.waker)
        except OSError:
            self._routes.unusable.add(opened.ring)
        else:
            connection.set_rings(connection.rings | {opened.ring: ring})

    def _close_ring(self, closed: m.RingClosed) -> None:
        rings = dict(self._connection.rings)
        ring = rings.pop(closed.ring, None)
        self._connection.set_rings(rings)
        self._routes.unusable.discard(closed.ring)
        self._routes.forget()
        self._pool.empty()
        if ring:
            error = cxx.readable_error(closed.code or WorkerLost.code, closed.message)
            self._replies.on_ring_closed(ring, error)
