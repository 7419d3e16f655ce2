"""Requests that show and steer the daemon."""

from contextlib import suppress

import trio

from offload_protocol import messages as m
from offload_protocol import reports as r
from offload_protocol.errors import (
    AccessDenied,
    DaemonUnavailable,
    InvalidArgument,
    JobCancelled,
    OffloadError,
    WorkerLost,
)
from offload_protocol.images import amdgcn
from offload_protocol.matching import gcc_amd_misfit
from offloadd import link
from offloadd.supervisor import audit, free_memory, reporting
from offloadd.supervisor.discovery import Discovery
from offloadd.supervisor.drains import Drains
from offloadd.supervisor.history import History
from offloadd.supervisor.jobs import THROTTLE_AT, Jobs
from offloadd.supervisor.model import Machine, Session, Worker
from offloadd.supervisor.pool_page import PoolPages
from offloadd.supervisor.worker_pool import WorkerPool

Request = m.Match | r.Request
# A worker can wait seconds for the driver while other processes make or end their contexts.
_FLUSH_TIME = 10.0
_RELEASE_TIME = 30.0


class Admin:
    def __init__(
        self,
        machine: Machine,
        workers: WorkerPool,
        jobs: Jobs,
        discovery: Discovery,
        pool_pages: PoolPages,
        drains: Drains,
        history: History,
    ) -> None:
        self._machine = machine
        self._workers = workers
        self._jobs = jobs
        self._discovery = discovery
        self._pool_pages = pool_pages
        self._drains = drains
        self._history = history

    async def answer(self, session: Session, request: Request) -> m.Message:
        machine = self._machine
        match request:
            case r.GetDevices():
                if not any(d.info.is_gpu and not d.trouble for d in machine.devices.values()):
                    await self._discovery.look_again()
                await self._pool_pages.reclaim_all()
                if not request.cached:
                    await free_memory.measure_for_report(machine)
                return reporting.devices_of(machine, session, request.id)
            case m.Match():
                return _match(machine, request)
            case r.GetStatus():
                await self._pool_pages.reclaim_all()
                await free_memory.measure_for_report(machine)
                return reporting.status(machine, session, request.id)
            case r.GetJobs():
                return await reporting.jobs(machine, session, request.id)
            case r.GetUsage():
                uid = None if session.rights.operator else session.user.uid
                return await self._history.usage(request, uid)
            case r.CancelJob():
                owner = await self._cancel(session, request)
                job = f"{request.connection}.{request.job}"
                audit.acted(session, "cancelled", job=job, owner=owner.user.name)
            case r.Disconnect():
                await self._disconnect(session, request.connection)
            case r.Drain() | r.Resume():
                drained = isinstance(request, r.Drain)
                await self._drains.set_drained(session, request.device, drained)
            case r.Trace():
                await self._trace(session, request.on)
        return m.Ok(request.id)

    def forward(self, worker: Worker, spans: r.Spans) -> None:
        for session in self._machine.sessions.values():
            keeping_up = session.client.transport.backlog < 16 * THROTTLE_AT
            if session.tracing and keeping_up and reporting.visible(worker.user, session):
                session.client.send(spans)

    async def _cancel(self, viewer: Session, request: r.CancelJob) -> Session:
        """Returns the job's connection."""
        missing = InvalidArgument(f"you have no job {request.connection}.{request.job} to cancel")
        session = self._find(viewer, request.connection, missing)
        job = session.jobs.get(request.job)
        if job and not job.queue:
            self._jobs.cancel(session, request.job)
            return session
        if job and not job.worker:
            self._jobs.fail(session, job, JobCancelled(f"command {request.job} was cancelled"))
            return session
        for worker in [job.worker] if job and job.worker else list(session.rings):
            with suppress(InvalidArgument, WorkerLost):
                await worker.process.ask(link.CancelJob(session.id, request.job), m.Ok)
                return session
        raise missing

    async def _disconnect(self, viewer: Session, connection: int) -> None:
        missing = InvalidArgument(f"you have no connection {connection}; see `offload status`")
        session = self._find(viewer, connection, missing)
        audit.acted(viewer, "disconnected", target=connection, owner=session.user.name)
        reason = f"{viewer.user.name} closed this connection with `offload disconnect`"
        session.client.hang_up(DaemonUnavailable(reason))
        with viewer.client.until_closed(), trio.move_on_after(_RELEASE_TIME):
            await session.released.wait()
        if not session.released.is_set():
            raise OffloadError(
                f"connection {connection} is closed, but its memory is not free yet; a kernel "
                "that shares its worker is stopped only after the other jobs there have ended"
            )

    def _find(self, viewer: Session, connection: int, missing: InvalidArgument) -> Session:
        """Another user's connection is refused just as one that doesn't exist."""
        if (session := self._machine.sessions.get(connection)) is None:
            raise missing
        if not reporting.visible(session.user, viewer):
            denied = AccessDenied(f"connection {connection} is {session.user.name}'s")
            audit.failed(viewer, m.Failed.of(0, denied))
            raise missing
        return session

    async def _trace(self, session: Session, on: bool) -> None:
        async def flush(worker: Worker) -> None:
            with suppress(OffloadError):
                running = await worker.process.ask(link.FlushSpans(), link.RunningSpans)
                session.client.send(r.Spans(running.spans))

        workers = [
            w for w in self._machine.workers() if w.sessions and reporting.visible(w.user, session)
        ]
        was_tracing = session.tracing
        session.tracing |= on
        with trio.move_on_after(_FLUSH_TIME):
            async with trio.open_nursery() as nursery:
                for worker in workers:
                    if was_tracing:
                        nursery.start_soon(flush, worker)
                    else:
                        nursery.start_soon(worker.process.ask_unless_gone, link.SetTracing(True))
        session.tracing = on
        for worker in workers:
            self._workers.configure(worker)


def _match(machine: Machine, request: m.Match) -> m.Matched:
    code = amdgcn.read_header(request.header) if request.header else None
    reasons = {
        device.name: gcc_amd_misfit(code, device.info, has_ptx=request.has_ptx)
        for device in machine.devices.values()
        if device.info.backend == "hsa"
    }
    return m.Matched(request.id, {name: reason for name, reason in reasons.items() if reason})
