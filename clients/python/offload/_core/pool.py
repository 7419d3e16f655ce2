"""Gives handles back to the daemon, and keeps closed buffers for new ones of about their size.

A kept buffer's handle is *parked* in the pool page, from which the daemon takes it whenever its
memory is wanted. So the pool costs its user no quota.
"""

import mmap
import os
from functools import partial

from offload._core._native import Lease
from offload._core.connection import Connection
from offload._core.request import Allocation, Home, Queue, Request
from offload._core.transport import RingTransport
from offload_protocol import _native, codec, memfd
from offload_protocol import messages as m
from offload_protocol.limits import POOL_SLOTS

_WORD = 8
# The daemon can't give parked memory to programs that use the device without it.
_MOST_PARKED = 1 << 30
# Below this, each power of two is one class of size, so that sizes that vary still find a buffer.
_FINE_FROM = 1 << 20
# From there on it is eight, so that a reused buffer is at most an eighth too large.
_FINE_BITS = 4


def _size_class(selector: str, size: int) -> tuple[str, int]:
    shift = max(size.bit_length() - (1 if size < _FINE_FROM else _FINE_BITS), 0)
    return selector, size >> shift << shift


class Pool:
    """Callers hold the connection's lock."""

    def __init__(self, connection: Connection, queue: Queue) -> None:
        self._closed_in_use: dict[Allocation, None] = {}
        """Closed buffers that unretired requests still name."""
        self._connection = connection
        self._queue = queue
        self._page: mmap.mmap | None = None
        self._address = 0
        """Of the page, once the daemon has it."""
        self._epoch = 0
        self._reusable: dict[tuple[str, int], dict[Allocation, None]] = {}
        self._parked: dict[Allocation, int] = {}
        """The address of each one's word, oldest first."""
        self._parked_bytes = 0
        self._free_words: list[int] = []

    def is_releasing(self) -> bool:
        return _released in self._connection.answers.values()

    def launches_in_the_way(self) -> list[Request]:
        """The commands that keep closed buffers from being freed."""
        users = (user for allocation in self._closed_in_use for user in allocation.all_users())
        return [user for user in users if isinstance(user.stream, Queue)]

    def open(self) -> None:
        """A client that can't make the page does without, and tries again with its next buffer."""
        if self._page:
            return
        try:
            descriptor = Lease(memfd.create("offload-pool", POOL_SLOTS * _WORD), os.close)
            page = mmap.mmap(descriptor.item, POOL_SLOTS * _WORD)
        except OSError:
            return
        self._connection.post(m.OpenPool, partial(self._on_open, page), [descriptor])
        self._page = page

    def adopt(self, created: m.Created, size: int, selector: str) -> Lease:
        home = Home(_size_class(selector, size), created.device, self._epoch)
        return self._connection.lease(Allocation(created.handle, size, created.device, home))

    def take(self, size: int, selector: str, *, queued: bool) -> Lease | None:
        """A used buffer, with its old contents. With `queued`, commands may still be using it."""
        candidates = self._reusable.get(_size_class(selector, size), {})
        while old := self._newest(candidates, size, queued):
            new = Allocation(old.handle, old.capacity, old.device, old.home)
            new.encoded = old.encoded
            if old in self._parked:
                lease = self._connection.lease(new) if self._unpark(old) else None
                self._forget(old)
            else:
                del candidates[old]
                lease = self._take_in_use(old, new) if self._may_be_reused(old) else None
            if lease:
                return lease
        return None

    def sweep(self) -> None:
        """Deals with the leases that have ended."""
        dropped = self._connection.dropped
        while dropped and not self._connection.ended:
            item = dropped[0]
            if type(item) is Allocation:
                self._close(item)
            elif type(item) is int:
                self._release(item)
            dropped.popleft()

    def empty(self) -> None:
        """Releases what is parked. No buffer that exists by now will be reused.

        This also repairs the pool, as it is harmless to release a handle twice.
        """
        self._epoch += 1
        self._reusable = {}
        for allocation in list(self._parked):
            self._unpark(allocation)
            self._release(allocation.handle)
            del self._parked[allocation]
        self._parked_bytes = 0
        if self._address:
            self._free_words = [self._address + _WORD * slot for slot in range(POOL_SLOTS)]

    def trim(self) -> None:
        """Releases what is parked, for a program that has gone idle."""
        while self._parked:
            self._evict()

    def close(self) -> None:
        self._page, self._address = None, 0
        self._parked, self._reusable, self._closed_in_use = {}, {}, {}

    def _newest(
        self, candidates: dict[Allocation, None], size: int, queued: bool
    ) -> Allocation | None:
        for allocation in reversed(candidates):
            if allocation.capacity < size:
                continue
            if allocation in self._parked:
                return allocation
            # Only on a ring does a refusal of the new contents spare the commands ahead of them.
            if queued and type(allocation.user.transport) is RingTransport:
                return allocation
        return None

    def _on_open(self, page: mmap.mmap, answer: codec.Reply) -> None:
        if not isinstance(answer, m.Ok):
            self._page = None
        elif not self._address:
            self._page, self._address = page, _native.address(page)
            self._free_words = [self._address + _WORD * slot for slot in range(POOL_SLOTS)]

    def _close(self, allocation: Allocation) -> None:
        only_queued = allocation.stream is self._queue
        allocation.closed, allocation.stream = True, None
        if allocation.parts:
            only_queued = False
            for part in allocation.parts:
                part.stream = None
        self._closed_in_use.pop(allocation, None)
        if allocation.taken_over:
            return
        reusable = self._may_be_reused(allocation)
        if user := allocation.unretired_user():
            self._closed_in_use[allocation] = None
            user.keeps = user.keeps, self._connection.lease(allocation)  # So it comes here again.
            if reusable and only_queued:
                self._reusable.setdefault(allocation.home.size_class, {})[allocation] = None
        elif reusable and allocation.capacity <= _MOST_PARKED:
            self._park(allocation)
        else:
            self._reusable.get(allocation.home.size_class, {}).pop(allocation, None)
            self._release(allocation.handle)

    def _may_be_reused(self, allocation: Allocation) -> bool:
        home = allocation.home
        return (
            not allocation.suspect
            and home.epoch == self._epoch
            and home.device == allocation.device
            and bool(self._address)
        )

    def _take_in_use(self, old: Allocation, new: Allocation) -> Lease:
        new.user = new.writer = new.inherited_user = old.user
        new.stream = self._queue
        lease = self._connection.lease(new)
        old.taken_over = True
        self._closed_in_use.pop(old, None)
        return lease

    def _park(self, allocation: Allocation) -> None:
        while not self._free_words or self._parked_bytes + allocation.capacity > _MOST_PARKED:
            self._evict()
        word = self._parked[allocation] = self._free_words.pop()
        self._parked_bytes += allocation.capacity
        _native.exchange64(word, allocation.handle)
        self._reusable.setdefault(allocation.home.size_class, {})[allocation] = None

    def _unpark(self, allocation: Allocation) -> bool:
        """False if the daemon has taken it."""
        return bool(_native.exchange64(self._parked[allocation], 0))

    def _evict(self) -> None:
        oldest = next(iter(self._parked))
        if self._unpark(oldest):
            self._release(oldest.handle)
        self._forget(oldest)

    def _forget(self, allocation: Allocation) -> None:
        del self._reusable[allocation.home.size_class][allocation]
        self._parked_bytes -= allocation.capacity
        self._free_words.append(self._parked.pop(allocation))

    def _release(self, handle: int) -> None:
        if not self._connection.ended:
            self._connection.post(partial(m.Release, handle=handle), _released)


def _released(_: codec.Reply) -> None:
    pass
