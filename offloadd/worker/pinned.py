"""The worker's own pinned memory, for channels, small maps and inline data."""

import mmap
from typing import NamedTuple

from offload_protocol import _native
from offloadd.backends.base import Context


class Pinned(NamedTuple):
    """Kept for the worker's life, as unregistering would wait for every running kernel."""

    memory: memoryview
    host: int
    device: int

    @classmethod
    def allocate(cls, context: Context, size: int) -> "Pinned":
        memory = mmap.mmap(-1, size)
        host = _native.address(memory)
        return cls(memoryview(memory), host, context.register(host, size))

    def part(self, at: int, size: int) -> "Pinned":
        return Pinned(self.memory[at : at + size], self.host + at, self.device + at)
