"""One client's connection, from the handshake to the release of all that it held."""

import logging
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio

from offload_protocol import codec, handover
from offload_protocol import messages as m
from offload_protocol import reports as r
from offload_protocol.errors import (
    AccessDenied,
    DaemonUnavailable,
    ProtocolError,
    QuotaExceeded,
)
from offload_protocol.limits import MAX_FRAME, MAX_QUEUE, VERSION
from offload_protocol.ordering import Ordering
from offloadd import link
from offloadd.policy import access
from offloadd.policy.descriptors import Account, Budget
from offloadd.supervisor import admin, audit, images, metering, pool_page, requests
from offloadd.supervisor.allocation import Allocation
from offloadd.supervisor.client_link import ClientLink, reportable
from offloadd.supervisor.driver_api import DriverApi
from offloadd.supervisor.handles import Handles
from offloadd.supervisor.jobs import THROTTLE_AT, Jobs
from offloadd.supervisor.model import Machine, Session, User
from offloadd.supervisor.peers import Directory, credentials
from offloadd.supervisor.succession import Succession
from offloadd.supervisor.transport import Transport
from offloadd.supervisor.worker_pool import WorkerPool

log = logging.getLogger("offloadd.clients")

_FRAME_TIME = 10.0
_REQUESTS_AT_ONCE = 64
_LOOK_FOR_HANG_UP = 0.5
_STOP_READING_AT = 4 * THROTTLE_AT
_REPORTS = r.GetDevices, r.GetStatus, r.GetJobs, r.GetUsage


@dataclass
class Connections:
    machine: Machine
    workers: WorkerPool
    handles: Handles
    jobs: Jobs
    requests: requests.Requests
    driver_api: DriverApi
    succession: Succession
    directory: Directory
    descriptors: Budget

    async def serve(self, connection: socket.socket, number: int) -> None:
        transport = Transport(connection, MAX_FRAME, frame_time=_FRAME_TIME)
        try:
            # Before the user's name is looked up, which can take long.
            _, uid, _ = credentials(connection)
            account = transport.account = self.descriptors.account(uid)
            with account.holding():
                await self._admit(transport, account, number)
        except Exception as error:  # A fault in serving one client must not end the others.
            transport.send(codec.encode(m.Failed.of(0, reportable(error))))
        finally:
            transport.close()

    async def _admit(self, transport: Transport, account: Account, number: int) -> None:
        machine = self.machine
        peer = await self.directory.identify(transport.socket)
        try:
            user = _let_in(machine, peer, account)
        except (AccessDenied, QuotaExceeded) as error:
            audit.turned_away(peer, error)
            raise
        user.connections += 1
        try:
            hello = await _read_hello(transport)
        finally:
            user.connections -= 1
        if hello is None:
            return
        window = min(machine.settings.window, user.limits.queued_jobs)
        # Again, in case of a reload while the daemon waited for `hello`.
        rights = access.rights(peer, machine.settings.access, os.geteuid())
        needs_proof = machine.settings.access.require_device_nodes
        async with trio.open_nursery() as nursery:
            session = Session(
                id=number,
                client=ClientLink(transport, nursery),
                peer=peer,
                rights=rights,
                allocation=Allocation(hello, needs_proof=needs_proof),
                user=user,
                name=hello.name,
                private=hello.isolation == "private",
                window=window,
                ordering=Ordering(window),
                uses_wake_page=hello.wake_page,
                lost_handles=hello.lost_handles,
                last_handle=hello.lost_handles,
            )
            machine.allocate_devices(session)
            features = (*m.FEATURES, "prove") if needs_proof else m.FEATURES
            welcome = m.Welcome(hello.id, VERSION, session.id, window, MAX_QUEUE, features)
            session.client.send(welcome)
            if machine.stopping:
                session.client.send(m.Closing(machine.stopping))
            session.client.on_failure = partial(audit.failed, session)
            try:
                await self._run(session)
            finally:  # Also as the daemon ends, when the connection is still in its workers.
                for worker in list(session.accounts):
                    metering.close_account(session, worker)
                audit.closed(session)
            metering.save_within(machine, 0)
            session.released.set()

    async def _run(self, session: Session) -> None:
        user = session.user
        self.machine.sessions[session.id] = session
        user.connections += 1
        try:
            async with trio.open_nursery() as sending:
                sending.start_soon(session.client.transport.keep_sending)
                await self._read(session)
                sending.cancel_scope.cancel()
        except Exception:
            log.exception("a connection failed")
        session.client.close()
        user.connections -= 1
        del self.machine.sessions[session.id]
        await self._wind_up(session)

    async def _wind_up(self, session: Session) -> None:
        session.user.releasing += 1
        for device in self.machine.devices.values():
            device.sessions.discard(session)
        pool_page.close_page(session)
        self.jobs.abandon(session)
        await self.workers.collect_spans(session)
        async with trio.open_nursery() as leaving:
            for worker in session.workers:
                if worker.owner is session:
                    self.workers.retire(worker)
                leaving.start_soon(worker.process.ask_unless_gone, link.Leave(session.id))
        # A worker never answers a job whose id was also in use on the ring.
        self.jobs.abandon(session, workers_left=True)
        # A request that was under way may yet add a handle.
        while session.handles or session.client.tasks:
            self.handles.release_all(session)
            await session.client.wait_for_tasks()
        for worker in list(session.workers):
            self.workers.part(session, worker)
        if session.tracing:
            for worker in self.machine.workers():
                self.workers.configure(worker)
        self.handles.finished_releasing(session.user)

    async def _read(self, session: Session) -> None:
        transport = session.client.transport
        slots, image_slot = trio.Semaphore(_REQUESTS_AT_ONCE), trio.Semaphore(1)
        # A daemon that is stopping lets clients in only so that they can see and cancel its jobs.
        too_late = self.machine.stopping
        try:
            while (body := await transport.receive()) is not None:
                try:
                    request = codec.decode_request(body)
                    if too_late and not isinstance(request, admin.Request | m.Prove):
                        raise DaemonUnavailable(too_late)
                    await self._dispatch(session, request, slots, image_slot)
                    del request
                except codec.BadRequest as error:
                    session.client.send(m.Failed.of(error.id, error))
                del body  # An idle connection must not keep its last frame, which may be large.
                await transport.backlog_below(_STOP_READING_AT)
        except (DaemonUnavailable, ProtocolError, QuotaExceeded) as error:
            session.client.hang_up(error)

    async def _dispatch(
        self,
        session: Session,
        request: codec.Request,
        slots: trio.Semaphore,
        image_slot: trio.Semaphore,
    ) -> None:
        work: Callable[[], Awaitable[m.Message]]
        match request:
            case m.Submit() | m.Enqueue():
                self.jobs.submit(session, request)
                return
            case m.Cancel():
                self.jobs.cancel(session, request.job)
                return
            case m.Return() | m.Credit() | m.Filled() | m.Proceed():
                self.jobs.steer(session, request)
                return
            case m.Hello():
                raise codec.BadRequest(request.id, "hello was already sent")
            case m.Prove():
                await self._take_proof(session, request)
                return
            case m.Upload() | m.Load():
                # These go in turn: pieces must keep their order, and their frames are large.
                slots, work = image_slot, partial(images.take, session, request)
            case m.Attach():
                work = partial(self.driver_api.attach, session, request)
            case m.SetLimit():
                work = partial(self.driver_api.set_limit, session, request)
            case m.Share() | m.OpenPool() | m.Link():
                await self._take_memory(session, request, slots)
                return
            case _ if isinstance(request, _REPORTS) and session.client.transport.hung_up:
                # The socket may hold thousands of these, which would delay the client's release.
                return
            case _ if isinstance(request, admin.Request):
                work = partial(self.succession.answer_admin, session, request)
            case handover.Relay():
                work = partial(self.succession.obey, session, request)
            case handover.HandOver():
                await self.succession.hand_over(session, request)
                return
            case _:
                work = partial(self.requests.answer, session, request)
        await _take_slot(session.client.transport, slots)
        session.client.spawn(_answer, session, request.id, work, slots.release)

    async def _take_proof(self, session: Session, proof: m.Prove) -> None:
        descriptors, descriptor = session.client.transport.descriptors, None
        if proof.opened and descriptors:
            with suppress(OSError):  # The daemon had no room for it, so the node stays unproved.
                (descriptor,) = descriptors.take(1)
        await session.allocation.take_proof(proof.node, descriptor)
        self.machine.allocate_devices(session)

    async def _take_memory(
        self, session: Session, request: m.Share | m.OpenPool | m.Link, slots: trio.Semaphore
    ) -> None:
        client = session.client
        if not client.transport.descriptors:
            op = request.__struct_config__.tag
            raise codec.BadRequest(request.id, f"{op} needs a memfd as SCM_RIGHTS")
        await _take_slot(client.transport, slots)
        try:
            (descriptor,) = client.transport.descriptors.take(1)
        except OSError as error:
            slots.release()
            client.send(m.Failed.of(request.id, reportable(error)))
            return
        work: Callable[[], Awaitable[m.Message]]
        if isinstance(request, m.Share):
            work = partial(self.handles.share, session, request, descriptor)
        elif isinstance(request, m.Link):
            work = partial(self.driver_api.link, session, request, descriptor)
        else:
            work = partial(pool_page.open_page, session, request, descriptor)
        client.spawn(_answer, session, request.id, work, slots.release)


def _let_in(machine: Machine, peer: access.Peer, account: Account) -> User:
    access.rights(peer, machine.settings.access, os.geteuid())
    if (user := machine.users.get(peer.uid)) is None:
        limits = access.limits(peer.uid, peer.name, machine.settings)
        user = machine.users[peer.uid] = User(peer.uid, peer.name, limits, account)
    if user.connections >= user.limits.connections:
        raise QuotaExceeded(
            f"connections: {user.connections} used, 1 asked, limit {user.limits.connections}"
        )
    return user


async def _take_slot(transport: Transport, slots: trio.Semaphore) -> None:
    """Every slot may be waiting for memory, and the socket isn't read meanwhile."""
    if slots.value:
        slots.acquire_nowait()
        return
    while True:
        with trio.move_on_after(_LOOK_FOR_HANG_UP):
            await slots.acquire()
            return
        if transport.hung_up:
            raise ProtocolError("the connection has closed")


async def _answer(
    session: Session,
    id: int,
    work: Callable[[], Awaitable[m.Message]],
    then: Callable[[], None] = lambda: None,
) -> None:
    try:
        session.client.send(await work())
    except Exception as error:
        session.client.send(m.Failed.of(id, reportable(error)))
    then()


async def _read_hello(transport: Transport) -> m.Hello | None:
    with trio.move_on_after(_FRAME_TIME):
        body = await transport.receive()
        if body is None:
            return None
        hello = codec.decode_request(body)
        if not isinstance(hello, m.Hello):
            raise ProtocolError("the first message must be hello")
        if VERSION not in hello.versions:
            raise ProtocolError(
                f"the client speaks versions {list(hello.versions[:8])} of the protocol, "
                f"and this daemon version {VERSION}"
            )
        return hello
    raise ProtocolError(f"no hello came within {_FRAME_TIME:g} s")
