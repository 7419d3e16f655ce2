"""Jobs, their results and their events."""

import itertools
import math
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from threading import get_ident
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from offload._core.engine import Engine, print_text, within
from offload._core.flow import decode_ran
from offload._core.mail import Mail
from offload._core.ticket import Ticket
from offload_protocol import messages as m

if TYPE_CHECKING:
    from offload._client import Client

# One thread can sleep on only one client, so with several it looks at the others this often.
_POLL = 0.002


class Result:
    """Where and how a job ran."""

    __slots__ = ("_done", "_runs")

    def __init__(self, done: m.Done, runs: int = 1) -> None:
        self._done = done
        self._runs = runs

    @property
    def device(self) -> str:
        """Such as `cuda:0` or `host`."""
        return decode_ran(self._done.ran).device

    @property
    def variant(self) -> str:
        """Such as `sm_90 cubin`."""
        return decode_ran(self._done.ran).variant

    @property
    def teams(self) -> tuple[int, ...]:
        return decode_ran(self._done.ran).teams

    @property
    def threads(self) -> tuple[int, ...]:
        return decode_ran(self._done.ran).threads

    @property
    def note(self) -> str:
        """Why the job ran on the host. Empty if it ran on a GPU."""
        return decode_ran(self._done.ran).note

    @property
    def runs(self) -> int:
        """How many items of a map shared the job. The times are those of the whole job."""
        return self._runs

    @property
    def queued_time(self) -> float:
        """Seconds from its arrival in a worker to its start."""
        return self._done.queued_ns / 1e9

    @property
    def run_time(self) -> float:
        """Seconds from its first copy to its last."""
        return self._done.run_ns / 1e9

    def __repr__(self) -> str:
        note = f" ({self.note})" if self.note else ""
        return f"<offload.Result {self.variant} on {self.device}{note}, {self.run_time:.6f} s>"


class Event(NamedTuple):
    kind: str
    """`text` from `printf` and `offload_printf`, or `data` from `offload_emit`."""
    data: bytes

    @property
    def text(self) -> str:
        return self.data.decode(errors="replace")


class Job:
    __slots__ = ("__weakref__", "_client", "_engine", "_ticket")

    def __init__(self, client: "Client", ticket: Ticket) -> None:
        self._client = client
        self._engine = client._engine
        self._ticket = ticket

    @property
    def id(self) -> str:
        """Its name in `offload jobs` and `offload cancel`."""
        return f"{self._engine.connection}.{self._ticket.submit.id}"

    def done(self) -> bool:
        engine, ticket = self._engine, self._ticket
        if ticket.outcome is None:
            with engine.link.lock:
                engine.link.drain()
                paused = ticket in engine.flow.full and ticket.mail and not ticket.mail.reader
                text = engine.set_aside(ticket) if paused else ""  # Or polling would never end.
            if text:
                print_text(text)
        return ticket.outcome is not None

    def result(self, timeout: float | None = None) -> Result:
        """Waits for the job, and raises its error if it failed. Its text goes to standard output.

        After `timeout` seconds this raises TimeoutError, and the job goes on.
        """
        if not self._engine.wait(self._ticket, timeout):
            raise TimeoutError(f"job {self.id} has not ended after {timeout} s")
        return outcome_of(self._ticket)

    def events(self) -> Iterator[Event]:
        """What the kernel prints and emits, as it happens. At the end, raises if the job failed."""
        engine, ticket = self._engine, self._ticket
        with engine.link.lock:
            mail = ticket.mail = ticket.mail or Mail()
            mail.reader = get_ident()

        def news() -> object:
            return mail.has_events or ticket.outcome

        try:
            while True:
                if not news() and not engine.link.spin(news, engine.spin_for(ticket)):
                    engine.wait_until(news)
                with engine.link.lock:
                    event, ended = engine.take_event(ticket), ticket.outcome
                if event:
                    yield Event(event.kind, event.data)
                elif ended:
                    break
        finally:
            mail.reader = 0
        outcome_of(ticket)

    def cancel(self) -> None:
        """Asks for the job to be stopped. `result` then says whether that came in time."""
        self._engine.cancel(self._ticket)

    def __repr__(self) -> str:
        return f"<offload.Job {self.id}>"


def outcome_of(ticket: Ticket) -> Result:
    outcome = ticket.outcome
    if isinstance(outcome, m.Done):
        return Result(outcome)
    assert outcome is not None
    raise outcome


def as_completed(jobs: Iterable[Job], timeout: float | None = None) -> Iterator[Job]:
    """Yields each job as it ends, whether or not it succeeded."""
    deadline = None if timeout is None else monotonic() + timeout
    pending = OrderedDict.fromkeys(jobs)
    engines = list({job._engine for job in pending})
    ended: deque[Job] = deque()
    for job in pending:
        with job._engine.link.lock:
            job._ticket.thread = get_ident()
            job._ticket.when_ended(partial(ended.append, job))

    while pending:
        engine = engines[0]
        spin = within(engine.spin_for(next(iter(pending))._ticket), timeout)
        if not ended and not engine.link.spin(ended.__len__, spin):
            _sleep_until_one_ends(engines, ended, deadline, len(pending))
        del pending[ended[0]]
        yield ended.popleft()


def _sleep_until_one_ends(
    engines: list[Engine], ended: deque[Job], deadline: float | None, pending: int
) -> None:
    for engine in itertools.cycle(engines):
        left = math.inf if deadline is None else deadline - monotonic()
        if engine.wait_until(ended.__len__, left if len(engines) == 1 else min(left, _POLL)):
            return
        if left <= 0:
            raise TimeoutError(f"{pending} jobs have not ended in time")
