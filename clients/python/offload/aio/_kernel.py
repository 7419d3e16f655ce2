"""Loaded images and their kernels."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Self

from anyio.lowlevel import checkpoint

from offload import _job
from offload import _kernel as blocking
from offload._binder import Dims
from offload._course import Course
from offload._job import Result
from offload._options import Callbacks, Options
from offload.aio._driver import Driver
from offload.aio._job import Job
from offload_protocol.errors import InvalidArgument, OffloadError
from offload_protocol.images.model import Param


class Module:
    """An image that the daemon holds for this client, with globals of its own."""

    def __init__(self, driver: Driver, module: blocking.Module) -> None:
        self._driver = driver
        self._blocking = module

    @property
    def kernels(self) -> tuple[str, ...]:
        return self._blocking.kernels

    def kernel(self, name: str) -> "Kernel":
        return Kernel(self._driver, self._blocking.kernel(name))

    async def aclose(self) -> None:
        """Frees the image, once the jobs already submitted have ended."""
        self._blocking._lease = None  # Even if this is cancelled, the link's thread frees it.
        await self._driver.finish_releases()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Kernel:
    def __init__(self, driver: Driver, kernel: blocking.Kernel) -> None:
        self._driver = driver
        self._blocking = kernel

    @property
    def name(self) -> str:
        return self._blocking.name

    @property
    def params(self) -> tuple[Param, ...] | None:
        """What the image tells of the parameters, if anything."""
        return self._blocking.params

    def __repr__(self) -> str:
        return f"<offload.aio.Kernel {self.name}>"

    async def submit(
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
        """Starts a job. It waits only while too many are unanswered, or to copy large inputs."""
        await checkpoint()
        kernel = self._blocking
        ticket, _ = kernel._binder.bind(args, (teams, threads, shared_bytes, device))
        if stream is not None or after is not None or priority or timeout is not None or callbacks:
            earlier = _blocking_jobs(after)
            Options(kernel._engine, stream, earlier, priority, timeout, callbacks).apply(ticket)
        await self._driver.submit(ticket)
        return Job(self._driver, _job.Job(kernel._client, ticket))

    async def map(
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
        await checkpoint()
        driver, where = self._driver, (teams, threads, shared_bytes, device)
        earlier = _blocking_jobs(after)
        options = Options(driver.engine, stream, earlier, priority, timeout, callbacks)
        course = Course(self._blocking._binder, items, max_batch, where, options)
        try:
            for ticket, is_new in course:
                if not is_new:
                    await driver.wait(ticket)
                    continue
                try:
                    await driver.submit(ticket)
                except OffloadError as error:
                    course.refused(error)
                await checkpoint()
                driver.engine.poll()
        except BaseException:
            course.abandon(driver.engine)
            raise
        return course.results()


def _blocking_jobs(after: Job | Iterable[Job] | None) -> list[_job.Job] | None:
    if after is None:
        return None
    jobs = list(after) if isinstance(after, Iterable) else [after]
    if not all(isinstance(job, Job) for job in jobs):
        raise InvalidArgument("`after` takes jobs of the same client")
    return [job._blocking for job in jobs]
