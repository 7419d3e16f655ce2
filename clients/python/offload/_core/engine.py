"""The blocking operations on jobs: submit under back-pressure, wait, and read events."""

import socket
import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, Literal

from offload._core import callbacks, staging
from offload._core.carriers import INTERRUPTS, RingCarrier
from offload._core.flow import Flow
from offload._core.link import Link
from offload._core.mail import EVENT_WINDOW, Mail
from offload._core.ticket import Ticket, ahead_of
from offload_protocol import _native
from offload_protocol import messages as m
from offload_protocol.errors import DaemonUnavailable, OffloadError, QuotaExceeded
from offload_protocol.limits import NESTED_WINDOW, VERSION

if TYPE_CHECKING:
    from offload._core.arrays import Piece

# A sleeper wakes some 200 us late, which after this long is under 1%.
_SPIN_ON_GPU_NS = 25_000_000
# The host device needs the core that spinning takes.
_SPIN_ON_HOST_NS = 100_000
# Inputs of at least two such pieces go to the device while the rest is still being staged.
PIECE = 16 << 20
# Beyond this much staged data, `submit` waits for earlier jobs.
_MOST_STAGED = 1 << 30
# Inputs up to this size are copied without letting go of the lock.
_QUICK_COPY = 64 << 10
# The daemon fails a paused job whose reader it hasn't heard from, so even a slow one must be heard.
_PAY_AT_LEAST_EVERY = 0.05


class Engine:
    def __init__(
        self,
        connection: socket.socket,
        *,
        isolation: Literal["shared", "private"],
        name: str,
        rings: bool,
    ) -> None:
        self.link = link = Link(connection)
        self.flow = Flow(link, rings=rings, serve_calls=partial(callbacks.serve, self))
        link.start(self.flow)
        try:
            hello = partial(m.Hello, versions=(VERSION,), isolation=isolation, name=name)
            welcome = link.ask(hello, m.Welcome)
        except BaseException:
            link.close()
            raise
        self.connection = welcome.connection
        self.window = welcome.window

    def submit(self, ticket: Ticket) -> None:
        try:
            while not self.try_submit(ticket):
                self._make_room(ticket)
            if ticket.filling:
                self._fill(ticket)
        except INTERRUPTS:
            with self.link.lock:
                self.flow.recover(unsubmitted=ticket)
                if ticket.submit.filled is not None:  # The daemon may await the rest of its inputs.
                    self.flow.cancel(ticket)
                ticket.filling = False
                self.link.notify()
            raise

    def try_submit(self, ticket: Ticket) -> bool:
        """False if it needs room first. If it leaves the ticket `filling`, call `_fill`."""
        link, flow, submit = self.link, self.flow, ticket.submit
        with link.lock:
            if link.ended or link.closing:
                link.check()
                if not ticket.parent:
                    raise DaemonUnavailable(link.closing)
            if len(flow.tickets) >= self.window and self._window_full(ticket):
                return False
            try:
                if ticket.stage_size:
                    stage = ticket.stage = flow.staging.take(ticket.stage_size)
                    if stage is None:
                        return False
                    submit.segment, submit.offset = stage.memory.lease.handle, stage.offset
                submit.id = next(link.ids)
                flow.tickets[submit.id] = ticket
                if ticket.ordered:
                    flow.precedence.add(ticket, alone=len(flow.tickets) == 1)
                if ticket.stage_size > _QUICK_COPY:
                    ticket.filling = True
                    submit.filled = (
                        0 if ticket.stage_size >= 2 * PIECE and not ticket.late else None
                    )
                elif ticket.stage:
                    for piece in ticket.inputs:
                        piece.pack(ticket.stage.address)
                flow.advance(ticket)
            except INTERRUPTS:
                flow.recover(unsubmitted=ticket)
                raise
            link.attended = True
        return True

    def poll(self) -> None:
        """Takes the replies that have come."""
        with self.link.lock:
            self.link.drain()

    def wait(self, ticket: Ticket, timeout: float | None = None) -> bool:
        """Until the job ends, printing its text unless another thread reads its events."""
        if ticket.outcome is None:
            # A job with callbacks has a thread of its own that spins.
            spin = 0 if ticket.callbacks else self.spin_for(ticket)
            self.link.spin(ticket.ended_or_chatty, within(spin, timeout))
        if ticket.outcome is None or ticket.mail:
            return self.wait_until(ticket.ended, timeout, printing=ticket)
        return True

    def wait_until(
        self,
        until: Callable[[], object],
        timeout: float | None = None,
        printing: Ticket | None = None,
    ) -> bool:
        """While it waits, it frees the kernels that unread events have paused.

        Those are this thread's own, and any that `printing` is ordered after.
        """
        deadline = None if timeout is None else monotonic() + timeout

        me = get_ident()

        def unread() -> list[Ticket]:
            full = self.flow.full
            ahead = ahead_of([printing]) if printing and full else set()
            mine = [ticket for ticket in full if ticket.thread == me or ticket in ahead]
            mine += [printing] if printing else []
            return [t for t in mine if t.mail and t.mail.events and t.mail.reader in (0, me)]

        def worth_waking() -> object:
            chatty = printing and printing.mail and printing.mail.events
            return until() or ((chatty or self.flow.full) and unread())

        while True:
            left = None if deadline is None else deadline - monotonic()
            self.link.wait(worth_waking, left)
            with self.link.lock:
                finished = bool(until())
                text = "".join(self.set_aside(t) for t in unread() if t is printing or not finished)
            if text:
                print_text(text)
            if finished or (deadline is not None and monotonic() >= deadline):
                return finished

    def settle(self, piece: "Piece") -> None:
        """Waits for the jobs that have yet to write this array."""
        if callbacks.parent_on(self) is None:
            self.wait_until(lambda: not self.flow.precedence.writers(piece.start, piece.end))

    def spin_for(self, ticket: Ticket) -> int:
        carrier = ticket.carrier
        if carrier is None:  # It waits for an earlier job, which is likely to be on a ring.
            carrier = next(iter(tuple(self.link.rings.values())), None)
        if not isinstance(carrier, RingCarrier):
            return 0
        return _SPIN_ON_HOST_NS if carrier.device == "host" else _SPIN_ON_GPU_NS

    def take_event(self, ticket: Ticket) -> m.Event | None:
        """Doesn't wait. The caller holds the lock."""
        mail = ticket.mail
        if mail is None or not mail.has_events:
            return None
        if mail.dropped:
            dropped, mail.dropped = mail.dropped, 0
            raise OffloadError(
                f"{dropped} emitted records were dropped while the job was awaited with nobody "
                "reading them; read events() before waiting"
            )
        event = mail.take()
        self._pay(ticket, mail)
        return event

    def set_aside(self, ticket: Ticket) -> str:
        """The caller holds the lock."""
        assert ticket.mail
        text = ticket.mail.set_aside()
        self._pay(ticket, ticket.mail)
        return text

    def cancel(self, ticket: Ticket) -> None:
        with self.link.lock:
            try:
                self.flow.cancel(ticket)
            except INTERRUPTS:
                self.flow.recover()
                raise

    def _pay(self, ticket: Ticket, mail: Mail) -> None:
        overdue = mail.full and monotonic() - mail.paid_at > _PAY_AT_LEAST_EVERY
        if overdue or mail.owed >= EVENT_WINDOW // 16:
            self.flow.tell(ticket, m.Credit(ticket.submit.id, mail.owed))
            mail.owed, mail.paid_at = 0, monotonic()
            if not mail.full:
                self.flow.full.discard(ticket)

    def _window_full(self, ticket: Ticket) -> bool:
        return len(self.flow.tickets) >= self.window + (NESTED_WINDOW if ticket.parent else 0)

    def _make_room(self, ticket: Ticket) -> None:
        if self._window_full(ticket):

            def has_room() -> bool:
                return not self._window_full(ticket)

            if not self.link.spin(has_room, self.spin_for(ticket)):
                self.wait_until(has_room)
            return
        stages = self.flow.staging
        used = stages.used
        if not self.try_to_grow(ticket, used):
            self.wait_until(lambda: stages.used < used or not stages.used)

    def try_to_grow(self, ticket: Ticket, used: int) -> bool:
        """Makes room for its stage. False if earlier jobs must give back some of `used` first."""
        can_wait = used > 0 and not ticket.parent
        if can_wait and used + ticket.stage_size > _MOST_STAGED:
            return False
        try:
            self._grow(ticket.stage_size)
        except QuotaExceeded:
            if not can_wait:
                raise
            return False
        return True

    def _grow(self, size: int) -> None:
        link, stages = self.link, self.flow.staging
        with link.lock:
            stages.trim()
            wanted = stages.growth_for(size)
        try:
            memory = staging.share(link, wanted)
        except QuotaExceeded:
            with link.lock:
                stages.trim(keep=0)
            memory = staging.share(link, max(size, staging.SLOT))
        with link.lock:
            stages.add(memory)

    def _fill(self, ticket: Ticket) -> None:
        assert ticket.stage
        stage, submit, complete = ticket.stage.address, ticket.submit, False
        try:
            for piece in sorted(ticket.inputs, key=lambda piece: piece.source):
                if submit.filled is None or not piece.plain:
                    piece.pack(stage)
                    continue
                for at in range(0, piece.array.nbytes, PIECE):
                    size = min(PIECE, piece.array.nbytes - at)
                    _native.copy(stage + piece.source + at, piece.start + at, size)
                    with self.link.lock:
                        self._filled(ticket, piece.source + at + size)
            complete = True
        finally:
            with self.link.lock:
                ticket.filling = False
                if ticket.outcome:
                    self.flow.unstage(ticket)
                elif not complete:
                    self.flow.cancel(ticket)
                else:
                    if submit.filled is not None:
                        self._filled(ticket, ticket.stage_size)
                    if ticket.carrier is None:
                        self.flow.advance(ticket)
                self.link.notify()

    def _filled(self, ticket: Ticket, size: int) -> None:
        ticket.submit.filled = size
        self.flow.tell(ticket, m.Filled(ticket.submit.id, size))


def within(spin_ns: int, timeout: float | None) -> int:
    return spin_ns if timeout is None else int(min(spin_ns, max(timeout * 1e9, 0)))


def print_text(text: str) -> None:
    if sys.stdout is not None:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
        sys.stdout.flush()
