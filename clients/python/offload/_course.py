"""The course of one `map`: how many items each job takes, and which job to wait for next."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from offload._batch import Items
from offload._core.ticket import Ticket
from offload._job import Result
from offload_protocol import messages as m
from offload_protocol.errors import InvalidArgument, OffloadError
from offload_protocol.limits import MAX_RUNS

# Long enough that a job's own cost hardly counts, and short enough to spread over the streams.
_JOB_NS = 1_000_000
_MOST_RUNNING = 32


class Course:
    """It never waits, so that the blocking and the async client share it."""

    def __init__(
        self,
        jobs: Iterable[Sequence[Any]],
        batch: int | None,
        ticket_for: Callable[[Items], tuple[Ticket, int] | None],
    ) -> None:
        """`ticket_for` makes a job of the first so many items, or None if they must go singly."""
        self._items = _listed(jobs)
        self._ticket_for = ticket_for
        self._adapts = batch is None
        self._size = min(batch or 1, MAX_RUNS)
        self._next = self._collected = self._singly_until = self._failed_at = 0
        self._results: list[Result] = []
        self._error: OffloadError | None = None
        self._counts: deque[int] = deque()
        self.running: deque[Ticket] = deque()

    def __iter__(self) -> Iterator[tuple[Ticket, bool]]:
        """Each job that is to be submitted, with True, or awaited, with False."""
        while (more := self._next < len(self._items) and not self._error) or self.running:
            has_ended = self.running and self.running[0].outcome
            if has_ended or not more or len(self.running) >= _MOST_RUNNING:
                yield self.running[0], False
                self._collect()
                continue
            try:
                ticket, count = self._take()
            except OffloadError as error:
                self._fail(error, self._next, 1)
                continue
            self.running.append(ticket)
            self._counts.append(count)
            self._next += count
            yield ticket, True

    def refused(self, error: OffloadError) -> None:
        """The last job could not be submitted."""
        self.running.pop()
        count = self._counts.pop()
        self._fail(error, self._next - count, count)

    def results(self) -> list[Result]:
        if self._error:
            raise self._error
        return self._results

    def _take(self) -> tuple[Ticket, int]:
        while True:
            size = self._size if self._next >= self._singly_until else 1
            if made := self._ticket_for(self._items[self._next : self._next + size]):
                return made
            self._singly_until = self._next + size

    def _collect(self) -> None:
        outcome, count = self.running.popleft().outcome, self._counts.popleft()
        first = self._collected
        self._collected += count
        if not isinstance(outcome, m.Done):
            assert outcome
            self._fail(outcome, first, count)
            return
        self._results += [Result(outcome)] * count
        if self._adapts:
            # A power of two, so that the worker meets launches that it knows.
            fitting = _JOB_NS * count // max(outcome.run_ns, 1)
            self._size = min(1 << max(fitting.bit_length() - 1, 0), MAX_RUNS)

    def _fail(self, error: OffloadError, first: int, count: int) -> None:
        if self._error is None or first < self._failed_at:
            where = f"item {first}" if count == 1 else f"items {first} to {first + count - 1}"
            error.add_note(f"in {where} of the map")
            self._error, self._failed_at = error, first


def _listed(jobs: Iterable[Sequence[Any]]) -> Items:
    if not isinstance(jobs, Iterable):
        raise InvalidArgument(f"map takes tuples of arguments, not one {type(jobs).__name__}")
    items = list(jobs)
    for index, args in enumerate(items):
        if not isinstance(args, tuple | list):
            raise InvalidArgument(
                f"item {index} of the map is of type {type(args).__name__}; "
                "give each job's arguments as a tuple, such as (n,) for one"
            )
    return items
