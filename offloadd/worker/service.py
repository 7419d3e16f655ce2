"""A stream for the daemon's own work: clearing memory, and moving buffers between devices."""

import os
from collections import deque
from collections.abc import Callable, Iterator

from offloadd.backends.base import Context
from offloadd.worker._watch import Watch
from offloadd.worker.pinned import Pinned

_PIECE = 4 << 20


class Service:
    def __init__(self, context: Context, watch: Watch) -> None:
        self.stream = context.stream()
        self.tasks: deque[tuple[Iterator[None], Callable[[], None]]] = deque()
        self._context = context
        self._watch = watch
        self._bounce: Pinned | None = None

    def clear(self, address: int, size: int, then: Callable[[], None]) -> None:
        def steps() -> Iterator[None]:
            self.stream.clear(address, size)
            yield

        self._add(steps(), then)

    def shuttle(
        self, upload: bool, address: int, size: int, file: int, then: Callable[[], None]
    ) -> None:
        """Copies between device memory and the start of a file."""
        bounce = self._bounce = self._bounce or Pinned.allocate(self._context, _PIECE)
        file = os.dup(file)

        def steps() -> Iterator[None]:
            for at in range(0, size, _PIECE):
                piece = bounce.memory[: size - at]
                if upload:
                    os.preadv(file, [piece], at)
                    self.stream.upload(address + at, bounce.host, len(piece))
                    yield
                else:
                    self.stream.download(bounce.host, address + at, len(piece))
                    yield
                    os.pwrite(file, piece, at)
            os.close(file)

        self._add(steps(), then)

    def _add(self, steps: Iterator[None], then: Callable[[], None]) -> None:
        self.tasks.append((steps, then))
        if len(self.tasks) == 1:
            self._advance()

    def _advance(self) -> None:
        """Each yield of a task asks for a mark."""
        steps, then = self.tasks[0]
        for _ in steps:
            self._watch.word(self._advance, self.stream.flag)
            self.stream.mark()
            return
        self.tasks.popleft()
        if self.tasks:
            self._advance()
        then()
