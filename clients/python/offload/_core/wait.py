"""How the program's threads wait: first by spinning on the rings, and then asleep.

A thread that waits reads the rings itself, since handing a reply from one thread to another takes
longer than a short job does. The background thread reads them whenever nobody else has for a while.
"""

import sys
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from threading import get_ident
from time import monotonic, monotonic_ns

from offload._core._native import Lock, drain
from offload._core.completion import Completion
from offload._core.connection import Connection
from offload._core.replies import Replies
from offload._core.request import Request, ahead_of
from offload._core.submit import Submitter
from offload_protocol import _native
from offload_protocol import messages as m
from offload_protocol.errors import OffloadError

Condition = Callable[[], object]

_SPIN_SLICE_NS = 100_000


class Waiter:
    """Callers don't hold the connection's lock, except where a method says so."""

    def __init__(
        self, connection: Connection, completion: Completion, submitter: Submitter, replies: Replies
    ) -> None:
        self.listening = False
        """Whether the background thread counts on being woken by the next reply."""
        self._connection = connection
        self._lock = connection.lock
        self._completion, self._paused = completion, completion.paused
        self._submitter = submitter
        self._replies = replies
        self.printing = Lock(connection.waker)
        """Held while launches' text is written out."""

    def wait(self, request: Request, timeout: float | None = None) -> bool:
        """Until it ends, printing its text unless another thread reads its events."""
        if request.outcome is None and not request.callbacks:  # Whose thread does the spinning.
            budget = request.transport.spin_ns if request.transport else self.spin_budget(request)
            self.spin(
                request.ended_or_has_events, budget if timeout is None else within(budget, timeout)
            )
        if request.outcome is None or request.events:
            return self.wait_until(request.ended, timeout, printing=request)
        if self._replies.unprinted:
            self.print_launches()
        return True

    def wait_until(
        self,
        until: Condition,
        timeout: float | None = None,
        *,
        printing: Request | None = None,
        behind: Collection[Request] = (),
    ) -> bool:
        """While it waits, it frees the kernels that unread events have paused.

        Those are this thread's own, those in `behind`, and any that these or `printing` come after.
        """
        deadline = None if timeout is None else monotonic() + timeout
        me, awaited = get_ident(), [printing] if printing else behind

        def unread() -> list[Request]:
            ahead = ahead_of(awaited).union(behind) if self._paused else ()
            mine = [job for job in self._paused if job.thread == me or job in ahead]
            mine += [printing] if printing else []
            return [j for j in mine if j.events and j.events.events and j.events.reader in (0, me)]

        def worth_waking() -> object:
            has_events = printing and printing.events and printing.events.events
            return until() or ((has_events or self._paused) and unread())

        def look() -> tuple[bool, str]:
            over = bool(until())
            return over, "".join(self.set_aside(j) for j in unread() if j is printing or not over)

        while True:
            self.sleep(worth_waking, None if deadline is None else deadline - monotonic())
            over, text = self._lock.run(look)
            self.print_launches()
            print_text(text)
            if over or (deadline is not None and monotonic() >= deadline):
                return over

    def wait_for_all(self, requests: Sequence[Request]) -> None:
        if not requests:
            return
        retired = self.all_retired(requests)
        budget = self.spin_budget(requests[-1])
        if not requests[-1].retired:
            self.spin(requests[-1].has_retired, budget)
        if not all(map(Request.has_retired, requests)):
            self.wait_until(retired, behind=requests)

    def all_retired(self, requests: Sequence[Request]) -> Condition:
        """Whether they have. It asks for the replies that will tell."""
        left = list(reversed(requests))

        def expect_replies() -> None:
            for request in left:
                self._completion.expect_reply(request)

        def condition() -> bool:
            while left and left[-1].retired:
                left.pop()
            return not left

        self._lock.run(expect_replies)
        return condition

    def spin_budget(self, request: Request) -> int:
        transport = request.transport
        if transport is None:  # It waits for an earlier request, which is likely to be on a ring.
            transport = next(iter(self._connection.rings.values()), None)
        return transport.spin_ns if transport else 0

    def spin(self, until: Condition, budget_ns: int) -> bool:
        """Reads the rings without sleeping. False if the caller should go on by sleeping."""
        if not budget_ns:
            return False
        connection, met, stop = self._connection, False, 0
        rings = connection.native_rings
        try:
            if self.listening:  # The background thread need not be woken for what this one sees.
                for ring in rings:
                    ring.arm(False)
            # Even if this first look finds nothing, the reply's path is then in the cache.
            news = 1
            while news >= 0:
                connection.attended = True
                if news:
                    self._lock.run(drain, self._replies)
                if until():
                    met = True
                    break
                now = monotonic_ns()
                stop = stop or now + budget_ns
                if now >= stop:
                    break
                news = _native.spin(connection.native_rings, _SPIN_SLICE_NS)
            if self.listening:
                for ring in rings:
                    if ring.arm(True):
                        self._lock.run(self.listen)
        except BaseException:
            self._lock.request_repair()  # The background thread then arms the rings again.
            raise
        return met

    def sleep(self, until: Condition, timeout: float | None = None) -> bool:
        """False if the time ran out. `until` is called with the lock held, from any thread."""
        deadline = None if timeout is None else monotonic() + timeout
        wakeups: SimpleQueue[None] = SimpleQueue()
        wake = partial(wakeups.put, None)
        try:
            while not self._lock.run(self.add_sleeper, wake, until):
                left = None if deadline is None else deadline - monotonic()
                if left is not None and left <= 0:
                    return False
                with suppress(Empty):
                    wakeups.get(timeout=None if left is None else min(left, threading.TIMEOUT_MAX))
        finally:
            self._connection.sleepers.pop(wake, None)
        return True

    def add_sleeper(self, wake: Callable[[], object], until: Condition) -> bool:
        """With the lock held. True if the condition holds; or else `wake` is called later."""
        self.listen()
        if until():
            return True
        self._connection.sleepers[wake] = until
        return False

    def listen(self) -> None:
        """With the lock held. Has the background thread woken by the next reply."""
        self._connection.attended, self.listening = False, True
        while [ring for ring in self._connection.native_rings if ring.arm(True)]:
            drain(self._replies)
            if self._connection.ended:
                return

    def take_event(self, request: Request) -> m.Event | None:
        """With the lock held. It doesn't wait."""
        events = request.events
        if events is None or not events.has_events:
            return None
        if events.dropped:
            dropped, events.dropped = events.dropped, 0
            raise OffloadError(
                f"{dropped} emitted records were dropped while the job was awaited with nobody "
                "reading them; read events() before waiting"
            )
        event = events.take()
        self._submitter.pay(request, events)
        return event

    def set_aside(self, request: Request) -> str:
        """With the lock held. Gives the job's unread text, and keeps its recent data."""
        events = request.event_queue()
        text = events.set_aside()
        self._submitter.pay(request, events)
        return text

    def print_launches(self) -> None:
        """One thread at a time, so that the text stays in order and is out when this returns."""

        def take_and_print() -> None:
            print_text(self._lock.run(self._replies.take_text))
            self._lock.run(self._replies.note_printed)

        if self._replies.unprinted and not self.printing.held():
            self.printing.run(take_and_print)


def within(spin_ns: int, timeout: float | None) -> int:
    return spin_ns if timeout is None else int(min(spin_ns, max(timeout * 1e9, 0)))


def print_text(text: str) -> None:
    if text and sys.stdout is not None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()
