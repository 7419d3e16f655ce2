"""Checks a launch once, and works out all that running it again will need."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Raw

from offload_protocol import signatures
from offload_protocol.arena import round_up
from offload_protocol.codec import encode
from offload_protocol.errors import InvalidArgument
from offload_protocol.limits import MAP_ALIGNMENT, MAX_RUN_PARAMETERS
from offload_protocol.messages import Alias, Launch, Map, Ran, Resident, Transfer, Value
from offloadd.backends.base import Copies
from offloadd.policy import geometry
from offloadd.worker import shortcut
from offloadd.worker.shortcut import Shortcut
from offloadd.worker.state import Entry, Job, Region, Session

# Leaves room for the rest of a `done` within ports.MAX_FINAL_REPLY.
_MAX_NOTE = 400


class Move(NamedTuple):
    """A copy. Each side is absolute, or, where its flag is 1, relative to the job's own memory."""

    device: int
    in_scratch: int
    host: int
    on_stage: int
    size: int


def inward(moves: list[Move], base: int, stage: int) -> Copies:
    return [(m.device + m.in_scratch * base, m.host + m.on_stage * stage, m.size) for m in moves]


def outward(moves: list[Move], base: int, stage: int) -> Copies:
    return [(m.host + m.on_stage * stage, m.device + m.in_scratch * base, m.size) for m in moves]


class Plan:
    """Raises InvalidArgument. The session must hold every handle that the launch names."""

    def __init__(self, launch: Launch, session: Session, device: str, parent: Job | None) -> None:
        self.launch = launch
        self.handles = launch.buffers() | launch.segments() | {launch.image}
        self.written = launch.written_buffers()
        self.held: list[Region | Entry] = [session.buffers[h] for h in launch.buffers()]
        self.held += [session.segments[handle] for handle in launch.segments()]
        self.prepared: Any = None
        self.has_kernel = bool(launch.kernel)
        self.runs = launch.runs or 1
        self.prints = self.uses_channel = False
        self.scratch = self.values_size = 0
        self.maps: dict[int, Region] = {}
        """By argument, with addresses relative to the job's scratch memory."""
        self.uploads: list[Move] = []
        self.downloads: list[Move] = []
        self.copies: list[tuple[int, int, int]] = []
        self.value_places: list[tuple[int, int, int]] = []
        """Where each value goes in the parameters, where it is among the values, and its size."""
        self._map_pointers: list[tuple[int, int, int]] = []
        """Where each goes in the parameters, its offset in the scratch memory, and its stride."""
        self._base = -1
        self._values: bytes | None = None
        self._packed = b""
        """What `parameters` last gave, for those `_values`."""

        ran = Ran(device)
        if self.has_kernel:
            self._plan_kernel(session, ran)
        elif launch.args or self.runs > 1:
            raise InvalidArgument("a job with arguments or several runs must name a kernel")
        self.ran = Raw(encode(ran))
        self.uploads += [_transfer(write, session, parent) for write in launch.writes]
        self.downloads += [_transfer(read, session, parent) for read in launch.reads]
        self._plan_copies(session)

        self.reusable = all(t.argument is None for t in launch.writes + launch.reads)
        self.stage_in, self.stage_out = _stage_end(self.uploads), _stage_end(self.downloads)
        self.stage_end = max(self.stage_in, self.stage_out)
        self.overwrites_input = _overlap(self.uploads, self.downloads)
        steps = len(launch.writes) + len(launch.copies) + len(launch.reads)
        self.has_effects = bool(self.written) and (self.has_kernel or steps > 1)
        """Whether running it twice could differ from running it once. A lone copy can't."""
        self.uploads = [move for move in self.uploads if move.size]
        self.downloads = [move for move in self.downloads if move.size]
        self.in_one_go = not (self.uses_channel or self.prints or self.overwrites_input)
        """Whether all of it can be queued at once, with nothing to do until it ends."""
        moves = self.scratch or self.stage_end or self.uploads or self.downloads or self.copies
        self.simple = self.has_kernel and self.runs == 1 and not (self.uses_channel or self.prints)
        """Whether it is one run of a kernel that has nothing to say."""
        self.bare = self.simple and not moves
        """Whether it is nothing but a launch."""
        self.proven = False
        """The driver has accepted its launch before."""
        self.lone_runs = 0
        """How often it ran as its connection's only job, since repeats were last forgotten."""
        self.shortcut: Shortcut | None = None
        if self.simple and not launch.buffers():
            self.shortcut = Shortcut() if 0 < self.scratch <= shortcut.SIZE else None

    @property
    def stale(self) -> bool:
        return any(item.leaving for item in self.held)

    def parameters(self, values: bytes, base: int) -> bytes:
        """The kernel's parameter block, for a job whose maps lie at `base`."""
        if base != self._base:
            self._base, self._values = base, None
            for at, offset, _ in self._map_pointers:
                self._block[at : at + 8] = (base + offset).to_bytes(8, "little")
        if values != self._values:
            for at, start, size in self.value_places:
                self._block[at : at + size] = values[start : start + size]
            self._values, self._packed = values, bytes(self._block)
        return self._packed

    def parameters_of_runs(self, values: bytes, base: int) -> list[bytes]:
        block, blocks = bytearray(self.parameters(values, base)), []
        moving = [pointer for pointer in self._map_pointers if pointer[2]]
        each = len(values) // self.runs
        for run in range(self.runs):
            for at, offset, stride in moving:
                block[at : at + 8] = (base + offset + run * stride).to_bytes(8, "little")
            for at, start, size in self.value_places:
                start += run * each
                block[at : at + size] = values[start : start + size]
            blocks.append(bytes(block))
        return blocks

    def _plan_kernel(self, session: Session, ran: Ran) -> None:
        launch = self.launch
        entry = session.kernels[launch.image, launch.kernel, launch.device]
        self.held.append(entry)
        self.prints = entry.variant.prints
        self.uses_channel = entry.variant.uses_channel and entry.info.from_header
        self._plan_maps(session)
        self._plan_parameters(session, entry)
        teams, threads = geometry.choose(launch, entry.kernel.limits, entry.kernel.occupancy)
        self.prepared = entry.kernel.prepare(teams, threads, launch.shared_bytes)
        ran.variant, ran.note = entry.variant.label[:100], entry.note[:_MAX_NOTE]
        ran.teams, ran.threads = teams, threads

    def _plan_maps(self, session: Session) -> None:
        """Lays out `to`, `tofrom` and `from` in that order, so that neighbours share a copy."""
        maps = [(i, arg) for i, arg in enumerate(self.launch.args) if isinstance(arg, Map)]
        maps.sort(key=lambda item: (item[1].source is None, item[1].target is not None))
        for index, arg in maps:
            at = self.scratch
            self.maps[index] = Region(at, arg.size)
            self.scratch += round_up(max(arg.size, 1), MAP_ALIGNMENT)
            for offset, moves in (arg.source, self.uploads), (arg.target, self.downloads):
                if offset is not None:
                    host, on_stage = _host(session, arg.segment, offset, arg.size)
                    _append_merging(moves, Move(at, 1, host, on_stage, arg.size))

    def _plan_parameters(self, session: Session, entry: Entry) -> None:
        params = signatures.parameters(entry.info, self.launch.args)
        size = signatures.block_size(params)
        if self.runs > 1 and self.runs * size > MAX_RUN_PARAMETERS:
            raise InvalidArgument(
                f"{self.runs} runs have {self.runs * size} bytes of parameters; "
                f"the limit is {MAX_RUN_PARAMETERS}, so split them among several jobs"
            )
        self._block = bytearray(size)
        for index, param in enumerate(params):
            self._plan_argument(session, index, param.offset)
        self.values_size *= self.runs

    def _plan_argument(self, session: Session, index: int, at: int) -> None:
        args = self.launch.args
        arg = args[index]
        if isinstance(arg, Alias):
            if arg.argument >= index or not isinstance(args[arg.argument], Map):
                raise InvalidArgument("an alias must name an earlier argument that is a map")
            index, arg = arg.argument, args[arg.argument]
        if isinstance(arg, Map):
            _within(self.maps[index], (self.runs - 1) * arg.stride, 0, "map")
            self._map_pointers.append((at, self.maps[index].address, arg.stride))
        elif isinstance(arg, Resident):
            address = _within(session.buffers[arg.buffer], arg.offset, 0, "buffer")
            self._block[at : at + 8] = address.to_bytes(8, "little")
        elif isinstance(arg, Value):
            self.value_places.append((at, self.values_size, arg.size))
            self.values_size += arg.size

    def _plan_copies(self, session: Session) -> None:
        for copy in self.launch.copies:
            target = _within(session.buffers[copy.target], copy.target_offset, copy.size, "buffer")
            source = _within(session.buffers[copy.source], copy.source_offset, copy.size, "buffer")
            if abs(target - source) < copy.size:
                raise InvalidArgument("the two ends of a copy overlap")
            self.copies.append((target, source, copy.size))


def _within(region: Region, offset: int, size: int, noun: str) -> int:
    if offset + size > region.size:
        raise InvalidArgument(
            f"bytes {offset} to {offset + size} lie outside a {noun} of {region.size} bytes"
        )
    return region.address + offset


def _host(session: Session, segment: int, offset: int, size: int) -> tuple[int, int]:
    if segment:
        return _within(session.segments[segment], offset, size, "segment"), 0
    return offset, 1


def _transfer(transfer: Transfer, session: Session, parent: Job | None) -> Move:
    if transfer.argument is not None:
        if parent is None or transfer.argument not in parent.plan.maps:
            raise InvalidArgument(
                f"argument {transfer.argument} is not a map of a parent job that is still running"
            )
        region = parent.plan.maps[transfer.argument]
        device = parent.base + _within(region, transfer.offset, transfer.size, "map")
    elif transfer.buffer:
        device = _within(session.buffers[transfer.buffer], transfer.offset, transfer.size, "buffer")
    else:
        raise InvalidArgument("a transfer must name a buffer or an argument")
    return Move(
        device, 0, *_host(session, transfer.segment, transfer.at, transfer.size), transfer.size
    )


def _append_merging(moves: list[Move], move: Move) -> None:
    last = moves[-1] if moves else None
    if last is not None and last.on_stage and move.on_stage:
        distance = move.host - last.host
        if distance == move.device - last.device and 0 <= distance - last.size < MAP_ALIGNMENT:
            moves[-1] = last._replace(size=distance + move.size)
            return
    moves.append(move)


def _stage_end(moves: Iterable[Move]) -> int:
    return max((move.host + move.size for move in moves if move.on_stage), default=0)


def _overlap(inputs: list[Move], outputs: list[Move]) -> bool:
    sides = enumerate((inputs, outputs))
    ranges = sorted((m.on_stage, m.host, m.size, side) for side, moves in sides for m in moves)
    ends = [(0, 0), (0, 0)]
    for on_stage, start, size, side in ranges:
        if size and ends[1 - side] > (on_stage, start):
            return True
        ends[side] = max(ends[side], (on_stage, start + size))
    return False
