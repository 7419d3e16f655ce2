"""Resident buffers: cut from chunks whose descriptors are held here, and lent to workers."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import trio

from offload_protocol import memfd
from offload_protocol import messages as m
from offload_protocol.arena import Arena, round_up
from offload_protocol.errors import (
    BufferDamaged,
    InvalidArgument,
    OutOfMemory,
    QuotaExceeded,
    WorkerLost,
)
from offload_protocol.limits import MAP_ALIGNMENT
from offloadd import link
from offloadd.backends.base import GRANULE
from offloadd.policy.ledger import Claim
from offloadd.supervisor import pieces
from offloadd.supervisor.memory import Claims
from offloadd.supervisor.model import Buffer, Chunk, Handle, Machine, Session, Variable, Worker
from offloadd.supervisor.residency import Moved, Residency, at_hand
from offloadd.supervisor.worker_pool import WorkerPool

# Each chunk costs a descriptor and a millisecond, so many small buffers get growing chunks.
_LARGEST_SHARED_CHUNK = 64 << 20
_MOVE_PIECE = 64 << 20

Place = tuple[Worker, int]
"""A worker, and an address that is mapped there."""


class Buffers:
    def __init__(
        self, machine: Machine, workers: WorkerPool, claims: Claims, residency: Residency
    ) -> None:
        self._machine = machine
        self._workers = workers
        self._claims = claims
        self._residency = residency

    async def allocate(self, session: Session, worker: Worker, size: int, *, fixed: bool) -> Buffer:
        chunk, address = await self._cut(session, worker, size, fixed=fixed)
        buffer = Buffer(size=size, address=address, chunk=chunk, fixed=fixed)
        session.add(buffer)
        chunk.buffers.add(buffer)
        if not chunk.lost and worker.usable:  # Its first job then has no need to ask.
            lend(session, buffer, worker)
        return buffer

    async def free(self, buffer: Buffer) -> None:
        """For a buffer that no worker holds."""
        buffer.chunk.buffers.discard(buffer)
        await self._give_back(buffer.chunk, buffer.address)

    async def bring(self, session: Session, buffer: Buffer | Variable, worker: Worker) -> None:
        """Moves the buffer, unless the worker can reach its chunk. The caller holds its lock."""
        check_intact(buffer)
        if isinstance(buffer, Variable):
            if buffer.worker is not worker:
                raise InvalidArgument(f"variable {buffer.number} lives in another worker")
        elif buffer.chunk.lost or not buffer.chunk.reachable_from(worker):
            if buffer.fixed:
                raise InvalidArgument(
                    f"buffer {buffer.number} is fixed where it is, on {buffer.chunk.device.name}, "
                    f"and this job's worker on {worker.device.name} can't reach it"
                )
            await self._move(session, buffer, worker)

    @asynccontextmanager
    async def writing(self, session: Session, buffer: Buffer | Variable) -> AsyncIterator[Worker]:
        """Gives a worker that can write the buffer where it is. The caller holds its lock."""
        if isinstance(buffer, Variable):
            check_intact(buffer)
            yield buffer.worker
            return
        worker = await self._workers.for_piece(buffer.chunk, buffer.chunk.pieces[0])
        await self.bring(session, buffer, worker)
        chunks = [buffer.chunk]
        while not at_hand(chunks):
            await self._residency.restore(session, worker, chunks, Moved(), written=chunks)
        with self._residency.holding(chunks):
            self._residency.note_write(chunks)
            await pieces.map_in(buffer.chunk, worker)
            yield worker

    async def copy_from(
        self, buffer: Buffer | Variable, offset: int, size: int, target: Place
    ) -> None:
        """What is evicted comes straight from the host. The caller holds the buffer's lock."""
        start, (writer, write_at) = buffer.address + offset, target
        if isinstance(buffer, Variable):
            await copy_by_host((buffer.worker, start), target, size)
            return
        chunk = buffer.chunk
        async with self._residency.reading([chunk]):
            for piece in chunk.pieces if not chunk.lost else ():
                first = max(start, piece.address)
                count = min(start + size, piece.address + piece.size) - first
                to = write_at + first - start
                if count > 0 and piece.on_device:
                    reader = await self._workers.for_piece(chunk, piece)
                    check_intact(buffer)
                    await pieces.map_in(chunk, reader, only=piece)
                    await copy_by_host((reader, first), (writer, to), count)
                elif count > 0 and piece.block:
                    upload = link.CopyWithFile("upload", to, count, first - piece.address)
                    await writer.process.ask(upload, m.Ok, [piece.block.descriptor])

    async def _move(self, session: Session, buffer: Buffer, worker: Worker) -> None:
        await recall(session, buffer)
        check_intact(buffer)
        chunk, address = await self._cut(session, worker, buffer.size, fixed=False)
        try:
            with self._residency.holding([chunk]):
                await self.copy_from(buffer, 0, buffer.size, (worker, address))
        except Exception:
            session.client.spawn(self._give_back, chunk, address)
            raise
        buffer.chunk.buffers.discard(buffer)
        session.client.spawn(self._give_back, buffer.chunk, buffer.address)
        buffer.chunk, buffer.address, buffer.loss_accepted = chunk, address, False
        chunk.buffers.add(buffer)

    async def _cut(
        self, session: Session, worker: Worker, size: int, *, fixed: bool
    ) -> tuple[Chunk, int]:
        """Zeroed memory that is mapped in the worker."""
        if self._machine.settings.separate_buffers:
            chunk = await self._create(session, worker, max(size, 1), fixed=fixed, plain=True)
            chunk.arena.take(size)
            return chunk, chunk.arena.base
        if found := await self._cut_from_held(session, worker, size, fixed):
            return found
        try:
            chunk_size = self._chunk_size(session, worker, size)
            chunk = await self._create(session, worker, chunk_size, fixed=fixed)
        except (OutOfMemory, QuotaExceeded):
            # The claim has had parked buffers released, which may have left room in a chunk.
            if found := await self._cut_from_held(session, worker, size, fixed):
                return found
            raise
        address = chunk.arena.take(size)
        assert address is not None
        return chunk, address

    async def _cut_from_held(
        self, session: Session, worker: Worker, size: int, fixed: bool
    ) -> tuple[Chunk, int] | None:
        for chunk in session.chunks:
            if chunk.fixed != fixed or not chunk.reachable_from(worker):
                continue
            if (address := chunk.arena.take(size)) is None:
                continue
            if not at_hand([chunk]):
                chunk.arena.give_back(address)
                continue
            try:
                with self._residency.holding([chunk]):
                    self._residency.note_write([chunk])
                    await pieces.map_in(chunk, worker)
                    await worker.process.ask(link.Clear(address, size), m.Ok)
            except Exception:
                session.client.spawn(self._give_back, chunk, address)
                raise
            return chunk, address
        return None

    def _chunk_size(self, session: Session, worker: Worker, size: int) -> int:
        least, user = round_up(max(size, 1), GRANULE), session.user
        held = sum(chunk.arena.size for chunk in session.chunks if chunk.device is worker.device)
        roomy = min(held // 8 // GRANULE * GRANULE, _LARGEST_SHARED_CHUNK)
        claim = Claim(user.uid, roomy, user.limits.device_memory, resident=True)
        return roomy if roomy >= 4 * least and not worker.device.ledger.refusal(claim) else least

    async def _create(
        self,
        session: Session,
        worker: Worker,
        size: int,
        *,
        fixed: bool,
        plain: bool = False,
        driver_refused: bool = False,
    ) -> Chunk:
        device = worker.device
        await self._claims.resident(
            session, worker, size, fixed=fixed, driver_refused=driver_refused
        )
        reserved = device.addresses.take(size)
        try:
            if reserved is None:
                raise OutOfMemory(f"{device.name} has no range of {size} free addresses")
            new = pieces.split(worker, reserved, size, plain=plain)
            device.creating += 1
            try:
                await pieces.create_all(session.user, new, worker, plain=plain)
            finally:
                device.creating -= 1
        except Exception as error:
            if reserved is not None:
                device.addresses.give_back(reserved)
            self._claims.return_resident(session, device, size)
            if isinstance(error, OutOfMemory) and not driver_refused:
                return await self._create(
                    session, worker, size, fixed=fixed, plain=plain, driver_refused=True
                )
            raise
        chunk = Chunk(
            session=session,
            device=device,
            reserved=reserved,
            arena=Arena(new[0].address, size, 1 if plain else MAP_ALIGNMENT),
            pieces=new,
            exported=new[0].descriptor is not None,
            fixed=fixed,
            creator=worker,
        )
        session.chunks.append(chunk)
        return chunk

    async def _give_back(self, chunk: Chunk, address: int) -> None:
        chunk.arena.give_back(address)
        if not chunk.arena.empty:
            return
        session, device = chunk.session, chunk.device
        session.chunks.remove(chunk)
        while chunk.moving or chunk.holds or chunk.readers:
            await device.chunks_changed.park()
        self._residency.note_write([chunk])
        device.ledger.release_evicted(session.user.uid, chunk.evicted)
        size, on_device = chunk.on_device, [piece for piece in chunk.pieces if piece.on_device]
        chunk.pieces = []
        for piece in on_device:
            await pieces.destroy(session.user, piece)
        device.addresses.give_back(chunk.reserved)
        self._claims.return_resident(session, device, size)


def chunks_of(named: Iterable[Buffer | Variable]) -> set[Chunk]:
    return {buffer.chunk for buffer in named if isinstance(buffer, Buffer)}


async def copy_by_host(source: Place, target: Place, size: int) -> None:
    if not size:
        return
    (reader, read_at), (writer, write_at) = source, target
    piece = memfd.create("offloadd-move", min(size, _MOVE_PIECE))
    try:
        for at in range(0, size, _MOVE_PIECE):
            count = min(_MOVE_PIECE, size - at)
            download = link.CopyWithFile("download", read_at + at, count)
            await reader.process.ask(download, m.Ok, [piece])
            upload = link.CopyWithFile("upload", write_at + at, count)
            await writer.process.ask(upload, m.Ok, [piece])
    finally:
        os.close(piece)


async def recall(session: Session, handle: Handle) -> None:
    """Returns once no worker can use the handle without asking for it again."""
    async with trio.open_nursery() as nursery:
        for worker in handle.holders:
            nursery.start_soon(worker.process.ask_unless_gone, link.Drop(session.id, handle.number))
    handle.holders.clear()


def lend(session: Session, buffer: Buffer | Variable, worker: Worker) -> None:
    """Lets the worker's jobs use a buffer whose memory it can reach."""
    check_intact(buffer)
    buffer.holders.add(worker)
    facts = buffer.number, buffer.address, buffer.size, isinstance(buffer, Variable)
    has_copy = isinstance(buffer, Buffer) and any(piece.block for piece in buffer.chunk.pieces)
    worker.process.tell(link.AddBuffer(session.id, *facts, read_only=has_copy))


def damage(session: Session, number: int, cause: str) -> None:
    buffer = session.handles.get(number)
    if isinstance(buffer, Buffer | Variable):
        buffer.damage = cause
        for worker in buffer.holders:
            worker.process.tell(link.Drop(session.id, number))


def check_intact(buffer: Buffer | Variable) -> None:
    if isinstance(buffer, Variable):
        if death := buffer.worker.process.death:
            raise WorkerLost(f"the image's globals were lost with its worker: {death.cause}")
    elif buffer.chunk.lost and (buffer.fixed or not buffer.loss_accepted):
        raise BufferDamaged(
            f"buffer {buffer.number} was lost with its worker, as the runtime of "
            f"{buffer.chunk.device.name} can't keep memory beyond a process; "
            + ("allocate another" if buffer.fixed else "overwrite it, or accept it as zeros")
        )
    if buffer.damage is not None:
        raise BufferDamaged(
            f"buffer {buffer.number} is damaged, as a job that could write it did not finish "
            f"({buffer.damage}); overwrite it, or accept it as it is"
        )


async def accept(buffer: Buffer | Variable) -> None:
    # A failure on a ring can reach the client before the news of its damage arrives here.
    for worker in list(buffer.holders):
        await worker.process.ask_unless_gone(link.Ping())
    buffer.damage = None
    if isinstance(buffer, Buffer):
        buffer.loss_accepted = buffer.chunk.lost
