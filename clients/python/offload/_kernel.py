"""Loaded images and their kernels."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Self

from offload._batch import Items
from offload._binder import Binder, Dims, Where, whole
from offload._core.link import Lease
from offload._core.ticket import Ticket
from offload._course import Course
from offload._job import Job, Result
from offload._rush import Rush
from offload_protocol import messages as m
from offload_protocol.errors import InvalidArgument, OffloadError
from offload_protocol.images.model import KernelInfo, Param
from offload_protocol.signatures import unknown_kernel

if TYPE_CHECKING:
    from offload._client import Client

Callbacks = Mapping[str, Callable[[memoryview], Any]]

_LONGEST_TIMEOUT = 1e9


class Module:
    """An image that the daemon holds for this client, with globals of its own."""

    def __init__(self, client: "Client", loaded: m.Loaded) -> None:
        self._client = client
        self._handle = loaded.handle
        self._lease: Lease | None = Lease(client._engine.link, loaded.handle)
        self._kernels = {kernel.name: kernel for kernel in loaded.kernels}

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._kernels)

    def kernel(self, name: str) -> "Kernel":
        if name not in self._kernels:
            raise unknown_kernel(name, self._kernels)
        return Kernel(self, self._kernels[name])

    def close(self) -> None:
        """Frees the image, once the jobs already submitted have ended."""
        self._lease = None
        self._client._engine.link.finish_releases()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Kernel:
    def __init__(self, module: Module, info: KernelInfo) -> None:
        self._info = info
        self._client = module._client
        self._engine = module._client._engine
        self._binder = Binder(module, info)
        self._rush = Rush(module, info.name, self._binder)

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def params(self) -> tuple[Param, ...] | None:
        """What the image tells of the parameters, if anything."""
        return self._info.params

    def __repr__(self) -> str:
        return f"<offload.Kernel {self.name}>"

    def submit(
        self,
        *args: Any,
        teams: Dims = None,
        threads: Dims = None,
        shared_bytes: int = 0,
        device: str | None = None,
        stream: Hashable = None,
        after: Job | Iterable[Job] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        callbacks: Callbacks | None = None,
    ) -> Job:
        """Starts a job. It blocks only while too many are unanswered. See docs/python-api.md."""
        where = teams, threads, shared_bytes, device
        if stream is None and after is None and not priority and timeout is None and not callbacks:
            return Job(self._client, self._rush.submit(args, where))
        ticket = self._binder.ticket(args, where)
        self._set_options(ticket, stream, after, priority, timeout, callbacks)
        self._engine.submit(ticket)
        return Job(self._client, ticket)

    def map(
        self,
        jobs: Iterable[Sequence[Any]],
        *,
        batch: int | None = None,
        teams: Dims = None,
        threads: Dims = None,
        shared_bytes: int = 0,
        device: str | None = None,
        stream: Hashable = None,
        after: Job | Iterable[Job] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        callbacks: Callbacks | None = None,
    ) -> list[Result]:
        """Runs the kernel with each tuple of arguments, and waits. Short runs share a job."""
        engine, where = self._engine, (teams, threads, shared_bytes, device)
        course = self._course(jobs, batch, where, stream, after, priority, timeout, callbacks)
        for ticket, is_new in course:
            if not is_new:
                engine.wait(ticket)
                continue
            try:
                engine.submit(ticket)
            except OffloadError as error:
                course.refused(error)
            engine.poll()
        return course.results()

    def _course(
        self,
        jobs: Iterable[Sequence[Any]],
        batch: int | None,
        where: Where,
        stream: Hashable,
        after: Job | Iterable[Job] | None,
        priority: int,
        timeout: float | None,
        callbacks: Callbacks | None,
    ) -> Course:
        if batch is not None and (batch := whole(batch, "batch")) < 1:
            raise InvalidArgument(f"batch must be at least 1, not {batch}")
        # A callback can name only one run's maps, and a time-out can't tell runs apart.
        if callbacks or (timeout is not None and batch is None):
            batch = 1
        earlier = list(after) if isinstance(after, Iterable) else after

        def ticket_for(items: Items) -> tuple[Ticket, int] | None:
            if len(items) == 1:
                made: tuple[Ticket, int] | None = self._binder.ticket(items[0], where), 1
            else:
                try:
                    made = self._binder.batch(items, where)
                except InvalidArgument:
                    return None  # It will be met again, at the very item.
            if made:
                self._set_options(made[0], stream, earlier, priority, timeout, callbacks)
            return made

        return Course(jobs, batch, ticket_for)

    def _set_options(
        self,
        ticket: Ticket,
        stream: Hashable,
        after: Job | Iterable[Job] | None,
        priority: int,
        timeout: float | None,
        callbacks: Callbacks | None,
    ) -> None:
        submit = ticket.submit
        if stream is not None:
            if not isinstance(stream, Hashable):
                raise InvalidArgument("a stream is named by any hashable value, such as 1 or 'io'")
            ticket.stream, ticket.ordered = stream, True
        if after is not None:
            jobs = list(after) if isinstance(after, Iterable) else [after]
            if not all(isinstance(job, Job) and job._engine is self._engine for job in jobs):
                raise InvalidArgument("`after` takes jobs of the same client")
            ticket.after, ticket.ordered = [job._ticket for job in jobs], True
        if priority:
            submit.priority = whole(priority, "priority")
            if not -100 <= submit.priority <= 100:
                raise InvalidArgument(f"priority must be from -100 to 100, not {priority}")
        if timeout is not None:
            if not isinstance(timeout, Real) or not timeout > 0:
                raise InvalidArgument(
                    f"timeout must be a positive number of seconds, not {timeout!r}"
                )
            submit.timeout = min(float(timeout), _LONGEST_TIMEOUT)
        if callbacks:
            if not isinstance(callbacks, Mapping) or not all(map(callable, callbacks.values())):
                raise InvalidArgument("`callbacks` maps names to functions")
            ticket.callbacks = dict(callbacks)
