"""Which earlier jobs a new one must come after, so that results are those of program order."""

import itertools
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from offload._core.hazards import Hazards
from offload._core.ticket import Ticket, ahead_of

if TYPE_CHECKING:
    from offload._core.arrays import Piece

# More ids than this would not fit in a message, so the client waits for them itself.
_MOST_AFTER = 256
# Always the same, so that a worker sees such a job as a repeat of the one before.
LONE_STREAM = 1


class _Implicit:
    """A stream that chains the jobs which share a buffer and name no stream of their own."""

    __slots__ = ()


class _Scope:
    def __init__(self) -> None:
        self.hazards: Hazards[Ticket] = Hazards()
        self.last_in: dict[Hashable, Ticket] = {}


class Precedence:
    """A callback's jobs are ordered only among themselves, as any other may await its parent."""

    def __init__(self) -> None:
        self._top = _Scope()
        self._nested: WeakKeyDictionary[Ticket, _Scope] = WeakKeyDictionary()
        self._streams = itertools.count(LONE_STREAM + 1)
        self._lone: Ticket | None = None

    def add(self, ticket: Ticket, *, alone: bool) -> None:
        """Sets the ticket's `holds`, `follows`, `late` and stream."""
        if alone and ticket.stream is None and not ticket.after and not ticket.parent:
            # A program that awaits each job before the next never needs this one entered.
            if ticket.buffers:
                ticket.submit.stream = LONE_STREAM
            self._lone = ticket
            return
        self._enter_lone()
        self._enter(ticket)

    def _enter_lone(self) -> None:
        if self._lone:
            lone, self._lone = self._lone, None
            self._enter(lone)

    def _enter(self, ticket: Ticket) -> None:
        scope = self._nested.setdefault(ticket.parent, _Scope()) if ticket.parent else self._top
        claims: list[int] = []
        holds = self._claim_arrays(ticket, scope.hazards, claims)
        if ticket.buffers:
            sharers: set[Ticket] = set()
            for buffer, writes in ticket.buffers:
                claims.append(at := -2 * buffer.handle)  # Below every real address.
                waits = ticket.stream is None
                sharers |= scope.hazards.add(ticket, at, at + 1, writes=writes, waits=waits)
            if ticket.stream is None:
                # The daemon can then start it the moment that they end, with no round trip.
                chains = (other.stream for other in sharers if isinstance(other.stream, _Implicit))
                ticket.stream = next(chains, None) or _Implicit()
                holds |= {other for other in sharers if other.stream is not ticket.stream}
        ticket.claims, ticket.holds = claims, tuple(holds)
        ticket.follows = ticket.after
        if len(ticket.after) > _MOST_AFTER:
            ticket.holds = (*holds, *ticket.after)
        if ticket.stream is not None:
            last = scope.last_in.get(ticket.stream)
            scope.last_in[ticket.stream] = ticket
            known = last.submit.stream if last else ticket.submit.stream
            ticket.submit.stream = known or next(self._streams)
            if last:
                ticket.follows = (last, *ticket.after)

    def rebuild(self, unfinished: Iterable[Ticket]) -> None:
        """Forgets all but these jobs, which keep the order that they have."""
        self._top, self._nested, self._lone = _Scope(), WeakKeyDictionary(), None
        for ticket in unfinished:
            scope = self._nested.setdefault(ticket.parent, _Scope()) if ticket.parent else self._top
            pieces = [*ticket.in_place, *[(piece, True) for piece in ticket.outputs]]
            pieces += [(piece, False) for piece, _ in ticket.late]
            uses = [(p.start, p.end, writes) for p, writes in pieces if p.end > p.start]
            uses += [(-2 * held.handle, 1 - 2 * held.handle, w) for held, w in ticket.buffers]
            for start, end, writes in uses:
                scope.hazards.add(ticket, start, end, writes=writes, waits=False)
            ticket.claims = [start for start, _, _ in uses]
            if ticket.stream is not None:
                scope.last_in[ticket.stream] = ticket

    def writers(self, start: int, end: int) -> set[Ticket]:
        self._enter_lone()
        return self._top.hazards.writers(start, end)

    def remove(self, ticket: Ticket) -> None:
        """For a job that has retired. It lets go of all that it kept alive."""
        if ticket is self._lone:
            self._lone = None
            ticket.let_go()
            return
        scope = self._nested.get(ticket.parent, self._top) if ticket.parent else self._top
        for start in ticket.claims:
            scope.hazards.remove(ticket, start)
        if ticket.stream is not None and scope.last_in.get(ticket.stream) is ticket:
            del scope.last_in[ticket.stream]
        ticket.let_go()

    def _claim_arrays(
        self, ticket: Ticket, hazards: Hazards[Ticket], claims: list[int]
    ) -> set[Ticket]:
        uses = [*ticket.in_place, *[(piece, True) for piece in ticket.outputs]]
        if hazards.starts:  # Any other input is copied at once, so it is never in the way.
            late = {p: jobs for p in ticket.inputs if (jobs := hazards.writers(p.start, p.end))}
            late = {piece: jobs for piece, jobs in late.items() if _will_be_written(piece, jobs)}
            if late:
                ticket.late = list(late.items())
                ticket.inputs = [piece for piece in ticket.inputs if piece not in late]
                uses += [(piece, False) for piece in late]
        earlier: set[Ticket] = set()
        for piece, writes in uses:
            if piece.end > piece.start:
                claims.append(piece.start)
                earlier |= hazards.add(ticket, piece.start, piece.end, writes=writes)
        return earlier


def _will_be_written(piece: "Piece", writers: set[Ticket]) -> bool:
    """Hazards know only merged ranges, in which a writer also stands for those before it."""

    def writes(job: Ticket) -> bool:
        written = [*job.outputs, *[other for other, writes in job.in_place if writes]]
        return any(map(piece.meets, written))

    return any(map(writes, writers)) or any(map(writes, ahead_of(list(writers))))
