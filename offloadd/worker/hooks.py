"""The decisions that the executor leaves to Python. `struct hooks` in native/model.h lists them.

A hook that raises an OffloadError fails the job at hand. A DeviceFault ends the worker.
"""

from typing import NoReturn

from offload_protocol import signatures
from offload_protocol.arena import round_up
from offload_protocol.codec import decode_launch, launch_or_nothing
from offload_protocol.errors import DeviceFault
from offload_protocol.messages import Launch, Map, Step
from offloadd import evicted_reads, link
from offloadd.backends.base import GRANULE, Stranded
from offloadd.policy import geometry
from offloadd.worker._executor import MOST_PARAMETERS, SLOT_SCRATCH
from offloadd.worker.deferred import DeferredCalls
from offloadd.worker.model import KnownKernel, WorkerContext
from offloadd.worker.pinned import Pinned
from offloadd.worker.printed import Printed
from offloadd.worker.scratch import Scratch
from offloadd.worker.text_records import format_record
from offloadd.worker.tracing import Tracer


class Hooks:
    """A `launch` comes encoded, and `part` is an index into its `parts()`."""

    def __init__(
        self,
        worker: WorkerContext,
        deferred: DeferredCalls,
        scratch: Scratch,
        printed: Printed,
        tracer: Tracer,
    ) -> None:
        self._worker = worker
        self._scratch = scratch
        self._printed = printed
        self._pinned: list[Pinned] = []
        self.on_quiet = deferred.run
        self.trace = tracer.add
        self.format_text = format_record

    def provide(
        self, session: int, launch: bytes, part: int, job: int, stage: int, only_copies: int
    ) -> None:
        whole = decode_launch(launch)
        named = whole.parts()[part]
        buffers, segments = tuple(whole.buffers()), tuple((whole.segments() | {stage}) - {0})
        need = link.Need(session, job, named.image, named.kernel, whole.device, buffers, segments)
        if only_copies:
            need.copies = whole.copies
        need.written, need.runs_kernel = tuple(whole.written_buffers()), bool(whole.kernels())
        if evicted_reads.only_reads(whole):
            need.reads = whole.reads
        if waiting := self._worker.waiting_job(session, job):
            need.nested = waiting.nested
        maps = sum(arg.size for arg in whole.args if isinstance(arg, Map))
        if need.runs_kernel and SLOT_SCRATCH < maps <= self._scratch.most:
            need.scratch = round_up(maps, GRANULE)
        self._worker.uplink.send(need)

    def lay_out(self, session: int, launch: bytes, part: int) -> tuple[int, list[int]]:
        named, known = self._kernel(session, launch, part)
        params = signatures.parameters(known.info, named.args)
        # An image can claim any size. The executor refuses one that is over its limit.
        too_large = MOST_PARAMETERS + 1
        offsets = [min(param.offset, too_large) for param in params]
        return min(signatures.block_size(params), too_large), offsets

    def choose_geometry(self, session: int, launch: bytes, part: int) -> geometry.Geometry:
        named, known = self._kernel(session, launch, part)
        return geometry.choose(named, known.kernel.limits, known.kernel.occupancy)

    def _kernel(self, session: int, launch: bytes, part: int) -> tuple[Launch | Step, KnownKernel]:
        named = decode_launch(launch).parts()[part]
        return named, self._worker.sessions[session].kernels[named.image, named.kernel]

    def reserve_scratch(self, session: int, job: int, size: int, nested: bool) -> None:
        self._scratch.reserve((session, job), size, nested=nested)

    def release_scratch(self, session: int, job: int) -> None:
        self._scratch.release((session, job))

    def pin(self, size: int) -> tuple[int, int]:
        self._pinned.append(pinned := Pinned.allocate(self._worker.context, size))
        return pinned.host, pinned.device

    def explain(self, status: int, action: str) -> NoReturn:
        raise self._worker.context.explain(status, action)

    def strand(self, status: int) -> NoReturn:
        error = self._worker.context.explain(status, "signal a fence")
        raise error if isinstance(error, DeviceFault) else Stranded(str(error))

    def take_printed(self, slot: int, last_writer: bool) -> bytes:
        if slot >= 0:
            self._worker.streams[slot].flush_output()
        return self._printed.take(last_writer=last_writer)

    def to_utf8(self, text: bytes, most: int) -> bytes:
        return text.decode(errors="replace").encode()[:most].decode(errors="ignore").encode()

    def send(self, session: int, body: bytes, final_for: int, succeeded: bool) -> None:
        self._worker.uplink.send(link.Reply(session, body, final_for, succeeded))

    def report_damage(self, session: int, launch: bytes, cause: str) -> None:
        """Whoever names these buffers next must ask the supervisor, which by then knows."""
        written = tuple(launch_or_nothing(launch).written_buffers())
        self._worker.uplink.send(link.Damaged(session, written, cause.partition("\n")[0][:300]))
        for handle in written:
            self._worker.executor.recall(session, handle)

    def report_misuse(self, session: int, reason: str) -> None:
        self._worker.uplink.send(link.Misbehaved(session, reason))
