"""Data that stays on a device between jobs."""

import math
from collections.abc import Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from msgspec import Struct

from offload._core.arrays import Array, as_array, check_fits
from offload._core.copies import copy
from offload._core.link import Lease, Link
from offload_protocol import messages as m
from offload_protocol.errors import BufferDamaged, InvalidArgument

if TYPE_CHECKING:
    from offload._client import Client


class BufferForm(Struct, eq=False):
    """What a launch knows of a buffer. Each is made once, and so can be told by its identity."""

    handle: int
    writes: bool
    dtype: np.dtype[Any]


class BaseBuffer:
    """What the blocking and the async buffer have in common, which is all that a job needs."""

    def __init__(
        self, client: "Client", shape: tuple[int, ...], dtype: np.dtype[Any], device: str | None
    ) -> None:
        self.shape = shape
        self.dtype = dtype
        self._client = client
        self._engine = client._engine
        if not isinstance(device, str | None):
            raise InvalidArgument(
                f"device must be a name such as 'gpu' or 'cuda:0', not {device!r}"
            )
        request = partial(m.Allocate, size=self.nbytes, device=device or "")
        created = self._engine.link.ask(request, m.Created)
        self._lease: Lease | None = Lease(self._engine.link, created.handle, created.device)
        self._forms = tuple(BufferForm(created.handle, writes, dtype) for writes in (False, True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def device(self) -> str:
        """Where it was last used."""
        return self._lease_on(self._engine.link).device

    def __repr__(self) -> str:
        place = f"on {self._lease.device}" if self._lease else "closed"
        return f"<offload.Buffer {self.shape} {self.dtype}, {place}>"

    def _lease_on(self, link: Link) -> Lease:
        if self._lease is None:
            raise InvalidArgument("the buffer has been closed")
        if link is not self._engine.link:
            raise InvalidArgument("the buffer belongs to another client")
        return self._lease


class Buffer(BaseBuffer):
    """Made by `Client.buffer` or `Client.zeros`. Pass it to a kernel as it is.

    Reads, writes and jobs that name no stream take effect in the order in which they are made.
    """

    def read(self, *, out: Array | None = None, stream: Hashable = None) -> Array:
        """Its contents. With `stream`, it waits only for the jobs in that stream."""
        array = np.empty(self.shape, self.dtype) if out is None else as_array(out, True)
        check_fits(array, self.shape, self.dtype)
        copy(self._engine, array, self._lease_on(self._engine.link), write=False, stream=stream)
        return array

    def write(self, data: Any, *, stream: Hashable = None) -> None:
        """Replaces its contents, which also mends a damaged buffer."""
        array = as_array(data, False)
        check_fits(array, self.shape, self.dtype)
        lease = self._lease_on(self._engine.link)
        try:
            copy(self._engine, array, lease, write=True, stream=stream)
        except BufferDamaged:
            self.accept()
            copy(self._engine, array, lease, write=True, stream=stream)

    def accept(self) -> None:
        """Takes the contents as they are, after an interrupted job could have written them."""
        link = self._engine.link
        link.ask(partial(m.Accept, buffer=self._lease_on(link).handle), m.Ok)

    def close(self) -> None:
        """Frees it, once the jobs already submitted have ended."""
        self._lease = None
        self._engine.link.finish_releases()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
