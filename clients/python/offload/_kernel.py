"""Loaded images and their kernels."""

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from offload._binder import Binder, Dims
from offload._core.link import Lease
from offload._course import Course
from offload._job import Job, Result
from offload._options import Callbacks, Options
from offload._rush import Rush
from offload_protocol import messages as m
from offload_protocol.errors import OffloadError
from offload_protocol.images.model import KernelInfo, Param
from offload_protocol.signatures import unknown_kernel

if TYPE_CHECKING:
    from offload._client import Client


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
        ticket, _ = self._binder.bind(args, where)
        Options(self._engine, stream, after, priority, timeout, callbacks).apply(ticket)
        self._engine.submit(ticket)
        return Job(self._client, ticket)

    def map(
        self,
        items: Iterable[Sequence[Any]],
        /,
        *,
        max_batch: int | None = None,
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
        options = Options(engine, stream, after, priority, timeout, callbacks)
        course = Course(self._binder, items, max_batch, where, options)
        try:
            for ticket, is_new in course:
                if not is_new:
                    engine.wait(ticket)
                    continue
                try:
                    engine.submit(ticket)
                except OffloadError as error:
                    course.refused(error)
                engine.poll()
        except BaseException:
            course.abandon(engine)
            raise
        return course.results()
