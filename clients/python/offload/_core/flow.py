"""Takes jobs to the daemon by the right carrier in the right order, and brings results back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from threading import Thread
from typing import Any

import msgspec

from offload._core.carriers import INTERRUPTS, Carrier, RingCarrier
from offload._core.link import Link
from offload._core.mail import Mail, cost
from offload._core.precedence import Precedence
from offload._core.staging import Staging
from offload._core.ticket import Ticket, ahead_of
from offload_protocol import codec
from offload_protocol import messages as m
from offload_protocol.codec import encode
from offload_protocol.errors import CallbackError, InvalidArgument, JobCancelled, OffloadError
from offload_protocol.ordering import dependency_failed

_ROUTES_KEPT = 4096

decode_ran = msgspec.msgpack.Decoder(m.Ran).decode


@dataclass(eq=False)
class _Route:
    ring: RingCarrier | None = None
    depth: int = 0
    waiting: dict[Ticket, None] = field(default_factory=dict)
    """Jobs held until the daemon names the ring."""


class Flow:
    """Callers hold the link's lock."""

    def __init__(self, link: Link, *, rings: bool, serve_calls: Callable[[Ticket], Thread]) -> None:
        self.link = link
        self.tickets: dict[int, Ticket] = {}
        self.staging = Staging()
        self.precedence = Precedence()
        self.full: set[Ticket] = set()
        """Jobs whose kernels are paused until their events are read."""
        self.ways: dict[Hashable, Any] = {}
        """How simple jobs went. It is replaced by whatever could send them elsewhere."""
        self._use_rings = rings
        self._serve_calls = serve_calls
        self._routes: dict[Hashable, _Route] = {}
        self._woken: deque[Ticket] = deque()

    def advance(self, ticket: Ticket) -> None:
        """Sends the job, unless something holds it back. That will then call this again."""
        if ticket.follows or ticket.holds:
            for earlier in ticket.after:
                if isinstance(earlier.outcome, OffloadError):
                    self.end(ticket, dependency_failed(earlier.submit.id))
                    return
            if ticket.late:
                _stage_late(ticket)
            for earlier in ticket.holds:
                if not earlier.retired:
                    _wait_for(earlier, ticket)
                    return
        carrier = self._carrier(ticket)
        if carrier is None:
            return
        for earlier in ticket.follows:
            if not earlier.retired and (earlier.outcome or earlier.carrier is not carrier):
                _wait_for(earlier, ticket)
                return
        if ticket.filling and (ticket.submit.filled is None or carrier is self.link.socket):
            return
        if ticket.after:
            ticket.submit.after = tuple({job.submit.id for job in ticket.after if not job.outcome})
        body = encode(ticket.submit)
        ticket.carrier = carrier
        try:
            carrier.send(body)
        except INTERRUPTS:
            if not (isinstance(carrier, RingCarrier) and carrier.sent_last(body)):
                ticket.carrier = None
            raise
        carrier.jobs += 1
        if ticket.waiters:
            self._wake(ticket.waiters)

    def enter_sent(self, ticket: Ticket) -> None:
        """For the only job, which is on its carrier already."""
        assert ticket.carrier
        self.tickets[ticket.submit.id] = ticket
        if ticket.ordered:
            self.precedence.add(ticket, alone=True)
        ticket.carrier.jobs += 1
        self.link.attended = True

    def cancel(self, ticket: Ticket) -> None:
        if ticket.outcome is None and not ticket.cancelled:
            ticket.cancelled = True
            if ticket.carrier:
                ticket.carrier.send(encode(m.Cancel(ticket.submit.id)))
            else:
                self.end(ticket, _cancelled(ticket))
                self.link.notify()

    def tell(self, ticket: Ticket, message: m.Return | m.Credit | m.Filled) -> None:
        if ticket.carrier and ticket.outcome is None:
            ticket.carrier.send(encode(message))

    def end(self, ticket: Ticket, outcome: m.Done | OffloadError) -> None:
        """Up to the outcome, it can be repeated after an interrupt."""
        if ticket.carrier:
            ticket.carrier.jobs -= 1
        if ticket.stage:
            if isinstance(outcome, m.Done):
                outcome = _unpack(ticket, ticket.stage.address) or outcome
            if not ticket.filling:
                self.unstage(ticket)
        if ticket.buffers and ticket.image and isinstance(outcome, m.Done):
            ring = ticket.carrier
            device = (
                ring.device if isinstance(ring, RingCarrier) else decode_ran(outcome.ran).device
            )
            for buffer, _ in ticket.buffers:
                if buffer.device != device:
                    buffer.device = device
                    self.ways = {}
        if ticket.mail:
            self.full.discard(ticket)
        # Once the outcome shows, the program is free to overwrite what this job wrote.
        if ticket.waiters and all(job.retired for job in (*ticket.holds, *ticket.follows)):
            for reader in ticket.waiters:
                if reader.late:
                    _stage_late(reader, ending=ticket)
        ticket.outcome = outcome
        del self.tickets[ticket.submit.id]
        try:
            if ticket.listeners:
                ticket.tell_listeners()
            self._retire(ticket)
            if ticket.waiters:
                self._wake(ticket.waiters)
        except INTERRUPTS:
            self._woken.append(ticket)
            raise

    def unstage(self, ticket: Ticket) -> None:
        if stage := ticket.stage:
            ticket.stage = None
            self.staging.give_back(stage)

    def recover(self, unsubmitted: Ticket | None = None) -> None:
        """An interrupt may have left the books half-done, so they are made anew from the jobs."""
        if unsubmitted and unsubmitted.carrier is None and unsubmitted.outcome is None:
            self.tickets.pop(unsubmitted.submit.id, None)
            unsubmitted.outcome, unsubmitted.stage = _cancelled(unsubmitted), None
        unfinished = list(self.tickets.values())
        self.precedence.rebuild(unfinished)
        self.staging.abandon()
        self._routes = {key: route for key, route in self._routes.items() if route.ring}
        for ring in self.link.rings.values():
            ring.jobs = sum(ticket.carrier is ring for ticket in unfinished)
        for ticket in unfinished:
            if ticket.stage:
                ticket.stage = ticket.stage._replace(size=0)
        jobs = ahead_of(unfinished).union(unfinished, self._woken)
        jobs.update(*(ticket.waiters or () for ticket in self._woken))
        self._woken.clear()
        self._wake(dict.fromkeys(sorted(jobs, key=lambda job: job.submit.id)))

    def on_reply(self, reply: m.JobReply) -> None:
        if isinstance(reply, m.Done):
            if ticket := self.tickets.get(reply.id):
                self.end(ticket, reply)
        elif isinstance(reply, m.Call):
            if ticket := self.tickets.get(reply.job):
                mail = ticket.mail = ticket.mail or Mail()
                mail.server = mail.server or self._serve_calls(ticket)
                mail.calls.append(reply)
                if ticket.listeners:
                    ticket.tell_listeners()
        elif isinstance(reply, m.Failed):
            if ticket := self.tickets.get(reply.id):
                error = reply.error()
                if isinstance(error, CallbackError) and ticket.mail:
                    error = ticket.mail.explain(error)
                self.end(ticket, error)
        elif ticket := self.tickets.get(reply.job):
            self._on_news(ticket, reply)

    def on_interrupt(self, reply: m.JobReply | None) -> None:
        self.recover()
        if isinstance(reply, m.Event | m.Call) and (ticket := self.tickets.get(reply.job)):
            mail = ticket.mail = ticket.mail or Mail()
            if mail.events and mail.events[-1] is reply:
                mail.events.pop()
                mail.unread = sum(map(cost, mail.events))
            elif mail.calls and mail.calls[-1] is reply:
                return
        if reply:
            self.on_reply(reply)

    def on_ring_closed(self, ring: RingCarrier) -> None:
        unanswered = [ticket for ticket in self.tickets.values() if ticket.carrier is ring]
        for ticket in unanswered:
            ticket.carrier, ticket.again = None, True
        for ticket in unanswered:
            if ticket.cancelled and ticket.outcome is None:
                self.end(ticket, _cancelled(ticket))
        self._wake(dict.fromkeys(unanswered))

    def on_reroute(self) -> None:
        self.ways = {}
        self._routes = {key: route for key, route in self._routes.items() if route.ring is None}

    def on_idle(self) -> None:
        self.staging.trim()

    def on_end(self, error: OffloadError) -> None:
        self.ways = {}
        for ticket in self.tickets.values():
            ticket.waiters = None
        for ticket in list(self.tickets.values()):
            if ticket.outcome is None:
                self.end(ticket, type(error)(*error.args))
        self.staging.trim(keep=0)
        self._routes.clear()

    def _on_news(self, ticket: Ticket, news: m.Event | m.Progress) -> None:
        if isinstance(news, m.Progress):
            if ticket.stage:
                for piece in ticket.outputs:
                    piece.unpack(ticket.stage.address, ticket.unpacked, news.size)
                ticket.unpacked = news.size
            return
        mail = ticket.mail = ticket.mail or Mail()
        mail.add(news)
        if mail.full:
            self.full.add(ticket)
        ticket.tell_listeners()

    def _carrier(self, ticket: Ticket) -> Carrier | None:
        if ticket.again or not self._use_rings:
            return self.link.socket
        if ticket.with_parent and ticket.parent:
            return ticket.parent.carrier if not ticket.parent.outcome else self.link.socket
        key: Hashable = ticket.route
        for buffer, _ in ticket.buffers:
            key = key, buffer.device
        route = self._routes.get(key) or self._ask_for_route(key, ticket)
        ring = route.ring
        if ring is None:
            route.waiting[ticket] = None
            return None
        if ticket.parent and ticket.parent.carrier is not ring:
            return self.link.socket  # Only the supervisor can vouch for a parent in another worker.
        if route.depth and ring.jobs >= route.depth and not ticket.submit.stream:
            return ring if any(not e.retired for e in ticket.follows) else self.link.socket
        return ring

    def _ask_for_route(self, key: Hashable, ticket: Ticket) -> _Route:
        if len(self._routes) >= _ROUTES_KEPT:
            self.on_reroute()
        route = self._routes[key] = _Route()
        buffers = tuple(buffer.handle for buffer, _ in ticket.buffers)
        image, kernel, device, memory = ticket.route
        request = partial(m.Route, image=image, kernel=kernel, device=device, buffers=buffers)
        request = partial(request, memory=memory, ring=True)
        self.link.post(request, partial(self._routed, key, route, ticket))
        return route

    def _routed(self, key: Hashable, route: _Route, asker: Ticket, answer: codec.Reply) -> None:
        if isinstance(answer, m.Routed):
            route.ring, route.depth = self.link.rings.get(answer.ring), answer.depth
        if route.ring is None:
            self._routes.pop(key, None)
        if isinstance(answer, m.Failed):
            # With buffers, the refusal may concern only the job whose buffers were named.
            for ticket in [asker] if asker.buffers else list(route.waiting):
                if ticket.outcome is None and ticket.carrier is None:
                    self.end(ticket, answer.error())
        self._wake(route.waiting)

    def _retire(self, ticket: Ticket) -> None:
        """A job that ended early still stands for the earlier ones in the order of later ones."""
        if ticket.follows or ticket.holds:
            for earlier in (*ticket.holds, *ticket.follows):
                if not earlier.retired:
                    _wait_for(earlier, ticket)
                    return
        ticket.retired = True
        ticket.image, ticket.args = None, ()
        if ticket.ordered:
            self.precedence.remove(ticket)

    def _wake(self, waiters: dict[Ticket, None]) -> None:
        """Without recursion, as a chain of jobs may be as long as the window."""
        outermost = not self._woken
        self._woken.extend(waiters)
        waiters.clear()
        while outermost and self._woken:
            ticket = self._woken[0]
            if ticket.outcome is None:
                if ticket.carrier is None and not self.link.ended:
                    self.advance(ticket)
            elif not ticket.retired:
                self._retire(ticket)
                if ticket.retired and ticket.waiters:
                    self._wake(ticket.waiters)
            self._woken.popleft()


def _wait_for(earlier: Ticket, ticket: Ticket) -> None:
    if earlier.waiters is None:
        earlier.waiters = {}
    earlier.waiters[ticket] = None


def _stage_late(ticket: Ticket, ending: Ticket | None = None) -> None:
    """Takes each input as soon as it is written, whatever else the job must wait for."""
    unwritten = []
    for piece, writers in ticket.late:
        if pending := {job for job in writers if not job.retired and job is not ending}:
            unwritten.append((piece, pending))
            for job in pending:
                _wait_for(job, ticket)
        elif ticket.stage:
            piece.pack(ticket.stage.address)
    ticket.late = unwritten


def _cancelled(ticket: Ticket) -> JobCancelled:
    return JobCancelled(f"job {ticket.submit.id} was cancelled")


def _unpack(ticket: Ticket, stage: int) -> OffloadError | None:
    try:
        for piece in ticket.outputs:
            piece.unpack(stage, ticket.unpacked)
    except ValueError as error:
        return InvalidArgument(f"an array was changed while its job ran: {error}")
    return None
