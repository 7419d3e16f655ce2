"""Jobs and commands on the socket: admitted, ordered, placed, relayed, and answered once."""

from collections import deque
from contextlib import nullcontext, suppress
from functools import partial

import trio
from msgspec import Raw
from msgspec.structs import replace

from offload_protocol import errors
from offload_protocol import messages as m
from offload_protocol.codec import MALFORMED, decode_launch, encode, launch_or_nothing
from offload_protocol.errors import InvalidArgument, OffloadError, QuotaExceeded
from offload_protocol.limits import MAX_SUBMIT, NESTED_WINDOW, REPLY_WINDOW
from offload_protocol.ordering import dependency_failed
from offload_protocol.units import size_text
from offloadd import evicted_reads, link
from offloadd.supervisor import buffers, metering
from offloadd.supervisor.client_link import reportable
from offloadd.supervisor.handles import Handles
from offloadd.supervisor.host_reads import HostReads, lacks_worker
from offloadd.supervisor.model import Device, Machine, Segment, Session, SocketJob, Worker
from offloadd.supervisor.placement import Placement, name_work
from offloadd.supervisor.retries import RetryDecision
from offloadd.supervisor.worker_pool import WorkerPool, persist, require_usable, set_allowances

# A user's inline inputs are held here until their jobs end, in case a worker dies.
_MOST_INLINE = 32 << 20
# A connection that is this far behind gets no more events, and starts no more jobs.
THROTTLE_AT = 1 << 20

_Steps = list[tuple[SocketJob, OffloadError | None]]
"""Jobs to fail with the error beside them, or with none to start."""


class Jobs:
    def __init__(
        self,
        machine: Machine,
        workers: WorkerPool,
        placement: Placement,
        handles: Handles,
        host_reads: HostReads,
    ) -> None:
        self._machine = machine
        self._workers = workers
        self._placement = placement
        self._handles = handles
        self._host_reads = host_reads

    def submit(self, session: Session, submit: m.Submit | m.Enqueue) -> None:
        if submit.id in session.jobs:
            raise errors.ProtocolError(f"job id {submit.id} is in use")
        decision = session.decisions.pop(submit.id, None)
        try:
            job = self._admit(session, submit, again=decision is not None)
        except OffloadError as error:
            if isinstance(submit, m.Submit):
                session.ordering.finish(submit.id, False)
            _refuse(session, submit, decision, error)
            return
        job.decision = decision
        ordering, held_by = session.ordering, (submit.follows, submit.wait)
        try:
            if isinstance(submit, m.Submit):
                ready = ordering.add(submit.id, submit.stream, submit.after, *held_by)
            else:
                ready = ordering.add_command(submit.id, submit.queue, *held_by)
        except OffloadError as error:
            self.fail(session, job, error)
            return
        if ready:
            self._proceed(session, [(job, None)])

    def steer(self, session: Session, request: m.Return | m.Credit | m.Filled | m.Proceed) -> None:
        job = session.jobs.get(request.job)
        if job and job.worker:
            job.worker.process.tell(link.Relay(session.id, encode(request)))

    def cancel(self, session: Session, id: int) -> None:
        job = session.jobs.get(id)
        if job is None:  # It may be on a ring.
            for worker in session.rings:
                worker.process.tell(link.Relay(session.id, encode(m.Cancel(id))))
            return
        if job.queue:
            return
        job.cancelled = errors.JobCancelled(f"job {id} was cancelled")
        if job.worker:
            job.worker.process.tell(link.Relay(session.id, encode(m.Cancel(id))))
        else:
            self.fail(session, job, job.cancelled)

    def reply(self, session: Session, worker: Worker, reply: link.Reply) -> None:
        session.client.transport.send(reply.body)
        if session.client.transport.backlog > THROTTLE_AT and not session.throttled:
            self._throttle(session, True)
            session.client.spawn(self._unthrottle_later, session)
        job = session.jobs.get(reply.final_for)
        if job and job.worker is worker:
            self._proceed(session, self._forget(session, job, reply.succeeded))

    def fail(self, session: Session, job: SocketJob, error: OffloadError) -> None:
        """For a job that is in no worker."""
        self._proceed(session, [(job, error)])

    def abandon(self, session: Session, *, workers_left: bool = False) -> None:
        """The connection has closed. Until they have left it, workers answer for their jobs."""
        gone = errors.JobCancelled("its client closed the connection")
        jobs = [job for job in session.jobs.values() if workers_left or not job.worker]
        self._proceed(session, [(job, gone) for job in jobs])

    def take_back(self, session: Session, jobs: list[SocketJob]) -> None:
        """Their worker has died. Each has its decision by now, if it was running."""
        for job in jobs:
            self._set_worker(session, job, None)
        self._proceed(session, [(job, None) for job in jobs])

    def _admit(self, session: Session, submit: m.Submit | m.Enqueue, *, again: bool) -> SocketJob:
        nested = isinstance(submit, m.Submit) and submit.parent
        if self._machine.stopping and not (nested or again or _only_reads(submit)):
            raise errors.DaemonUnavailable(self._machine.stopping)
        _check_limits(session, submit)
        # A Raw would keep the whole frame alive, inline data and all.
        submit.launch = Raw(bytes(submit.launch))
        body = encode(_for_worker(submit))
        if len(body) > MAX_SUBMIT:
            raise InvalidArgument(f"a job's description may take at most {MAX_SUBMIT} bytes")
        launch = decode_launch(submit.launch)
        work = name_work(session, launch, launch.buffers())._replace(mapped=launch.mapped_bytes())
        segments = (launch.segments() | {submit.segment}) - {0}
        pinned = work.handles + [session.find(number, Segment) for number in segments]
        self._handles.pin(pinned)
        job = session.jobs[submit.id] = SocketJob(submit, launch, work, body, pinned)
        if isinstance(submit, m.Enqueue):
            job.queue = session.queues[submit.queue]
            session.commands += 1
        session.user.held_jobs += 1
        session.user.inline_bytes += len(submit.data)
        return job

    def _proceed(self, session: Session, steps: _Steps) -> None:
        """Starts or fails each job, and then those that this frees or dooms."""
        queue = deque(steps)
        while queue:
            job, error = queue.popleft()
            if session.jobs.get(job.submit.id) is not job:
                continue
            error = error or self._start(session, job)
            if error:
                _refuse(session, job.submit, job.decision, error)
                queue += self._forget(session, job, False)
            else:
                queue += _next_in_queue(session, job)

    def _start(self, session: Session, job: SocketJob) -> OffloadError | None:
        decision = job.decision
        if decision and decision.error and not decision.isolation:
            return decision.error
        if job.cancelled or session.client.closed:
            return job.cancelled or errors.JobCancelled("its client closed the connection")
        if decision and (decision.alone or decision.error):
            session.client.spawn(self._place_slowly, session, job)
            return None
        if not (job.work.kernels or job.work.buffers) and (worker := _implied_worker(session, job)):
            self._relay(session, job, worker)
            return None
        with suppress(errors.NoMatchingDevice, errors.WorkerLost):  # The slow path reports these.
            choice = self._placement.choose(session, job.work, _queue_device(job))
            if worker := self._placement.known_worker(session, job.work, choice.device):
                self._relay(session, job, worker)
                return None
        session.client.spawn(self._place_slowly, session, job)
        return None

    async def _place_slowly(self, session: Session, job: SocketJob) -> None:
        def wanted() -> bool:
            return session.jobs.get(job.submit.id) is job

        async def attempt() -> None:
            choice = await self._placement.choose_patiently(session, job.work, _queue_device(job))
            choice.device.placed += 1
            try:
                worker = await self._placement.worker(session, job.work, choice.device)
            finally:
                choice.device.placed -= 1
            await require_usable(worker)
            if wanted():
                self._relay(session, job, worker)
                self._proceed(session, _next_in_queue(session, job))

        async def read_from_host() -> None:
            """Commands that are ahead of it in its queue would have to end first."""
            if job.queue and job.queue.relayed:
                return
            done = await self._host_reads.without_worker(session, job)
            if done and wanted():
                session.client.send(done)
                metering.count_success(session)
                self._proceed(session, self._forget(session, job, True))

        if not wanted():
            return
        try:
            with self._handles.pinned(session, job.pinned):
                if job.decision and job.decision.error:
                    raise await job.decision.final_error()
                if lacks_worker(session, job.work.buffers) and evicted_reads.only_reads(job.launch):
                    await read_from_host()
                    if not wanted():
                        return
                if job.decision and job.decision.alone:
                    await persist(partial(self._run_alone, session, job))
                else:
                    await persist(attempt)
        except Exception as error:
            self.fail(session, job, reportable(error))

    async def _run_alone(self, session: Session, job: SocketJob) -> None:
        """In a worker of its own, so that a second fault costs nobody else anything."""
        lock = session.user.quarantine
        with session.client.until_closed():
            await lock.acquire()
        try:
            if session.jobs.get(job.submit.id) is not job:
                return
            device = self._placement.choose(session, job.work).device
            isolation = job.decision.isolation if job.decision else None
            with isolation.clock_stopped() if isolation else nullcontext():
                worker = self._workers.quarantine(session, device)
                await self._workers.join(session, worker)
            if session.jobs.get(job.submit.id) is job:
                job.left_worker = trio.Event()
                self._relay(session, job, worker)
                await job.left_worker.wait()
        finally:
            if not lock.statistics().tasks_waiting:
                self._workers.end_quarantine(session.user)
            lock.release()

    def _relay(self, session: Session, job: SocketJob, worker: Worker) -> None:
        if queue := job.queue:
            if queue.relayed and queue.worker is not worker:
                queue.blocked = job
                return
            queue.worker = worker
            queue.relayed.add(job.submit.id)
        self._set_worker(session, job, worker)
        nested = bool(job.parent) and _is_running(session, job.parent)
        worker.process.tell(link.Relay(session.id, job.body, job.submit.data, nested))
        set_allowances(session.user)

    def _set_worker(self, session: Session, job: SocketJob, worker: Worker | None) -> None:
        if job.worker:
            job.worker.relayed -= 1
            session.user.held_jobs += 1
        job.worker = worker
        if worker:
            worker.relayed += 1
            session.user.held_jobs -= 1
        elif job.left_worker is not None:
            job.left_worker.set()

    def _forget(self, session: Session, job: SocketJob, succeeded: bool) -> _Steps:
        id = job.submit.id
        del session.jobs[id]
        self._set_worker(session, job, None)
        session.user.held_jobs -= 1
        session.user.inline_bytes -= len(job.submit.data)
        set_allowances(session.user)
        self._handles.unpin(session, job.pinned)
        if job.decision and job.decision.alone and job.decision.isolation:
            job.decision.isolation.report(passed=succeeded)
        ready, doomed = session.ordering.finish(id, succeeded)
        steps: _Steps = [(session.jobs[other], dependency_failed(id)) for other in doomed]
        if queue := job.queue:
            session.commands -= 1
            queue.relayed.discard(id)
            if not queue.relayed:
                steps += [(queue.blocked, None)] if queue.blocked else []
                queue.worker = queue.blocked = None
        return steps + [(session.jobs[other], None) for other in ready]

    def _throttle(self, session: Session, on: bool) -> None:
        session.throttled = on
        for worker in session.workers:
            worker.process.tell(link.Throttle(session.id, on))

    async def _unthrottle_later(self, session: Session) -> None:
        await session.client.transport.backlog_below(THROTTLE_AT // 2)
        self._throttle(session, False)


def _only_reads(submit: m.Submit | m.Enqueue) -> bool:
    launch = decode_launch(submit.launch)
    return not launch.kernels() and not launch.written_buffers()


def _refuse(
    session: Session,
    submit: m.Submit | m.Enqueue,
    decision: RetryDecision | None,
    error: OffloadError,
) -> None:
    # A job that its worker's death failed was counted then, as its client may never resend it.
    if not (decision and decision.error):
        metering.count_failures(session)
    if (launch := launch_or_nothing(submit.launch)).initializes:
        for number in launch.written_buffers():
            buffers.damage(session, number, str(error))
    session.client.send(m.Failed.of(submit.id, error))


def _check_limits(session: Session, submit: m.Submit | m.Enqueue) -> None:
    user = session.user
    if isinstance(submit, m.Submit):
        slack = NESTED_WINDOW if submit.parent else 0
        held, what = len(session.jobs) - session.commands, "jobs may be unanswered"
    else:
        slack = REPLY_WINDOW if submit.reply else 0
        held, what = session.commands, "commands may be unfinished"
    if held >= session.window + slack:
        raise QuotaExceeded(f"{session.window} {what} on a connection")
    if (queued := set_allowances(user)) >= user.limits.queued_jobs + slack:
        limit = user.limits.queued_jobs
        raise QuotaExceeded(f"queued jobs: {queued} used, 1 asked, limit {limit}")
    if user.inline_bytes + len(submit.data) > _MOST_INLINE:
        raise QuotaExceeded(
            f"a user's unanswered jobs may hold {size_text(_MOST_INLINE)} of inline data; "
            "wait for some, or use a segment"
        )


def _for_worker(submit: m.Submit | m.Enqueue) -> m.Submit | m.Enqueue:
    """Without its data, which travels beside it, and without the order that is kept here."""
    if isinstance(submit, m.Submit):
        submit = replace(submit, stream=0, after=(), filled=None)
    return replace(submit, data=b"", follows=(), wait=())


def _implied_worker(session: Session, job: SocketJob) -> Worker | None:
    """For work that names no kernel or buffer: the worker of its queue, or of its parent's maps."""
    if job.queue:
        return job.queue.worker if job.queue.worker and job.queue.worker.usable else None
    parent = session.jobs.get(job.parent)
    return parent.worker if parent else None


def _queue_device(job: SocketJob) -> Device | None:
    return job.queue.worker.device if job.queue and job.queue.worker else None


def _next_in_queue(session: Session, job: SocketJob) -> _Steps:
    """Once a command is in its worker, the one after it need not wait for its end."""
    if not (job.queue and job.worker):
        return []
    return [(session.jobs[id], None) for id in session.ordering.dispatched(job.submit.id)]


def _is_running(session: Session, id: int) -> bool:
    """A client must not get ahead of other users just by naming a parent."""
    for job in (job for worker in session.workers for job in worker.process.status_page.running()):
        with suppress(*MALFORMED):  # The worker may be rewriting another job's slot.
            if job.session == session.id and job.decoded().id == id:
                return True
    return False
