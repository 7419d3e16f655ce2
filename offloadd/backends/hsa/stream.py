"""A stream: kernels on a hardware queue of its own, and copies on the runtime's copy engines.

Each copy or kernel is a *step*, and has a signal that falls to zero when it ends. The next step
waits for that signal on the device, with two exceptions, where it waits in a backlog instead:

- All streams share the copy engines, which work in order. A copy that waited there for a kernel
  would hold up other streams, perhaps the very one for which that kernel's callback is waiting.
- A stream has a fixed number of signals and kernarg blocks, and all may be in use.

A thread sleeps on the signal that the backlog needs, so that no call has to.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from offload_protocol.errors import DeviceFault, InvalidArgument, OffloadError
from offloadd.backends.base import Copies
from offloadd.backends.hsa import api
from offloadd.backends.hsa.agents import Cpu, Gpu
from offloadd.backends.hsa.aql import Queue
from offloadd.backends.hsa.faults import Faults
from offloadd.backends.hsa.memory import ZEROS_SIZE, Memory
from offloadd.backends.hsa.module import KERNARG_ALIGNMENT, MAX_KERNARG_SIZE, Launch, put
from offloadd.backends.hsa.runtime import Runtime

SLOTS = 64
# The kernel header looks for its channel in the 8 bytes before the aligned kernarg block.
_CHANNEL_SIZE = 8
_BLOCK_SIZE = KERNARG_ALIGNMENT + MAX_KERNARG_SIZE
# Each mark takes one from the flag's signal.
_FLAG_START = 1 << 62
_FOREVER = (1 << 64) - 1


@dataclass(slots=True)
class _Copy:
    target: int
    target_agent: int
    source: int
    source_agent: int
    size: int


@dataclass(slots=True)
class _Dispatch:
    packet: bytes
    block: bytes
    """The channel's address, then the kernarg block."""


class _Mark:
    pass


_Work = _Copy | _Dispatch | _Mark


class Stream:
    def __init__(self, hsa: Runtime, cpu: Cpu, gpu: Gpu, memory: Memory, faults: Faults) -> None:
        self._hsa = hsa
        self._cpu = cpu.handle
        self._gpu = gpu.handle
        self._memory = memory
        self._faults = faults
        # A step is at most a barrier and a dispatch, and one mark may be pending.
        self._queue = Queue(hsa, gpu, faults, capacity=2 * SLOTS)
        self._blocks = memory.allocate_kernarg(SLOTS * _BLOCK_SIZE)
        self._signals = [self._new_signal(0, attributes=0) for _ in range(SLOTS)]
        # Only a signal that raises no interrupt lets us have the address of its value.
        self._marks = self._new_signal(_FLAG_START, attributes=api.HSA_AMD_SIGNAL_AMD_GPU_ONLY)
        self.flag: int = hsa.get(ctypes.c_void_p, hsa.hsa_amd_signal_value_pointer, self._marks)

        self._steps = 0
        self._last_was_copy = False
        self._backlog: deque[_Work] = deque()
        self._lock = threading.Condition()
        threading.Thread(target=self._drain_backlog, name="hsa-stream", daemon=True).start()

    def upload(self, device: int, host: int, size: int) -> None:
        if size:
            source = self._memory.seen_by_gpu(host, size)
            self._submit(_Copy(device, self._gpu, source, self._cpu, size))

    def download(self, host: int, device: int, size: int) -> None:
        if size:
            target = self._memory.seen_by_gpu(host, size)
            self._submit(_Copy(target, self._cpu, device, self._gpu, size))

    def copy(self, target: int, source: int, size: int) -> None:
        # The runtime accepts an empty copy and never signals its end.
        if size:
            self._submit(_Copy(target, self._gpu, source, self._gpu, size))

    def clear(self, device: int, size: int) -> None:
        # The runtime's fill blocks and takes no signals. So copy zeros in, then keep doubling them.
        cleared = min(size, ZEROS_SIZE)
        self.copy(device, self._memory.zeros, cleared)
        while cleared < size:
            more = min(cleared, size - cleared)
            self.copy(device + cleared, device, more)
            cleared += more

    def launch(self, prepared: Launch, params: bytes, channel: int) -> None:
        if any(params[prepared.params_size :]):
            raise InvalidArgument(
                f"the kernel takes {prepared.params_size} bytes of arguments, not {len(params)}"
            )
        params = params[: prepared.params_size]
        kernarg = bytearray(prepared.kernarg)
        kernarg[: len(params)] = params
        for each in prepared.from_queue:
            put(kernarg, each, self._queue.hidden_arguments[each.value_kind])
        self._submit(
            _Dispatch(prepared.packet, channel.to_bytes(_CHANNEL_SIZE, "little") + kernarg)
        )

    def launch_each(
        self, prepared: Launch, runs: Sequence[bytes], channel: int, quiet: bool
    ) -> None:
        for params in runs:
            self.launch(prepared, params, channel)

    def repeat(self, prepared: Launch, params: bytes, may_defer: bool) -> None:
        self.launch(prepared, params, 0)
        self.mark()

    def bind(self, prepared: Launch, params: bytes, uploads: Copies, downloads: Copies) -> None:
        return None

    def mark(self) -> None:
        self._submit(_Mark())

    def check(self) -> None:
        self._faults.check()

    def flush_output(self) -> None:
        """Kernels can print only through their channel, so there is nothing to move."""

    def _submit(self, work: _Work) -> None:
        with self._lock:
            if self._backlog or self._obstacle(work):
                self._backlog.append(work)
                self._lock.notify()
            else:
                self._issue(work)

    def _drain_backlog(self) -> None:
        try:
            while True:
                with self._lock:
                    while not self._backlog:
                        self._lock.wait()
                    obstacle = self._obstacle(self._backlog[0])
                    if not obstacle:
                        self._issue(self._backlog.popleft())
                        continue
                # Nothing is issued while there is a backlog, so the signal can't be recycled now.
                self._hsa.hsa_signal_wait_scacquire(
                    obstacle, api.HSA_SIGNAL_CONDITION_EQ, 0, _FOREVER, api.HSA_WAIT_STATE_BLOCKED
                )
        except OffloadError as error:
            self._faults.record(DeviceFault(f"a stream could not go on: {error}"))

    def _obstacle(self, work: _Work) -> int:
        """The signal that must fall to zero before the work can be issued, or 0."""
        if isinstance(work, _Mark):
            return 0
        if isinstance(work, _Copy) and not self._last_was_copy:
            return self._unfinished(self._steps - 1)
        # The slot's last user must have ended, and so must its successor, which reads its signal.
        return self._unfinished(self._steps - SLOTS + 1)

    def _unfinished(self, step: int) -> int:
        """The step's signal, or 0 if it has ended."""
        if step < 0:
            return 0
        signal = self._signals[step % SLOTS]
        return signal if self._hsa.hsa_signal_load_scacquire(signal) else 0

    def _issue(self, work: _Work) -> None:
        # The queue orders its own packets, so only a copy needs waiting for.
        after = self._unfinished(self._steps - 1) if self._last_was_copy else 0
        if isinstance(work, _Mark):
            self._queue.barrier(after=after, done=self._marks)
            return
        slot = self._steps % SLOTS
        done = self._signals[slot]
        self._hsa.hsa_signal_silent_store_relaxed(done, 1)
        if isinstance(work, _Copy):
            self._start_copy(work, after, done)
        else:
            kernarg = self._blocks + slot * _BLOCK_SIZE + KERNARG_ALIGNMENT
            ctypes.memmove(kernarg - _CHANNEL_SIZE, work.block, len(work.block))
            if after:
                self._queue.barrier(after=after)
            self._queue.dispatch(work.packet, kernarg, done)
        self._steps += 1
        self._last_was_copy = isinstance(work, _Copy)

    def _start_copy(self, copy: _Copy, after: int, done: int) -> None:
        dependencies = (1, ctypes.byref(api.Handle(after))) if after else (0, None)
        self._hsa.hsa_amd_memory_async_copy(
            *(copy.target, copy.target_agent, copy.source, copy.source_agent, copy.size),
            *dependencies,
            done,
        )

    def _new_signal(self, value: int, *, attributes: int) -> int:
        hsa = self._hsa
        return int(hsa.get(api.Handle, hsa.hsa_amd_signal_create, value, 0, None, attributes))
