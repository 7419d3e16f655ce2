"""The options of a job that say when it runs, for how long, and whom it may call."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Real
from typing import Any

from offload._binder import whole
from offload._core.engine import Engine
from offload._core.ticket import Ticket
from offload._job import Job
from offload_protocol.errors import InvalidArgument

Callbacks = Mapping[str, Callable[[memoryview], Any]]

_LONGEST_TIMEOUT = 1e9


class Options:
    __slots__ = ("_after", "_priority", "_stream", "callbacks", "timeout")

    def __init__(
        self,
        engine: Engine,
        stream: Hashable,
        after: Job | Iterable[Job] | None,
        priority: int,
        timeout: float | None,
        callbacks: Callbacks | None,
    ) -> None:
        if not isinstance(stream, Hashable):
            raise InvalidArgument("a stream is named by any hashable value, such as 1 or 'io'")
        self._stream = stream
        self._after = () if after is None else _tickets(after, engine)
        self._priority = whole(priority, "priority") if priority else 0
        if not -100 <= self._priority <= 100:
            raise InvalidArgument(f"priority must be from -100 to 100, not {priority}")
        self.timeout = 0.0 if timeout is None else _seconds(timeout)
        self.callbacks = _functions(callbacks) if callbacks else None

    def apply(self, ticket: Ticket) -> None:
        ticket.stream, ticket.after, ticket.callbacks = self._stream, self._after, self.callbacks
        if self._stream is not None or self._after:
            ticket.ordered = True
        if self._priority:
            ticket.submit.priority = self._priority
        if self.timeout:
            ticket.submit.timeout = self.timeout


def _tickets(after: Job | Iterable[Job], engine: Engine) -> tuple[Ticket, ...]:
    jobs = list(after) if isinstance(after, Iterable) else [after]
    if not all(isinstance(job, Job) and job._engine is engine for job in jobs):
        raise InvalidArgument("`after` takes jobs of the same client")
    return tuple(job._ticket for job in jobs)


def _seconds(timeout: float) -> float:
    if not isinstance(timeout, Real) or not timeout > 0:
        raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
    return min(float(timeout), _LONGEST_TIMEOUT)


def _functions(callbacks: Callbacks) -> Callbacks:
    if not isinstance(callbacks, Mapping) or not all(map(callable, callbacks.values())):
        raise InvalidArgument("`callbacks` maps names to functions")
    return dict(callbacks)
