"""Turns the arguments of `submit` into a launch, a block of values and a layout of the stage."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from offload._buffer import BaseBuffer, BufferForm
from offload._core.arrays import Piece, check_byte_order, same_view, shared_memory
from offload._core.link import Lease, Link
from offload._core.ticket import checked_launch
from offload._maps import Mapping, Scratch
from offload._values import SCALARS, Values, value_form
from offload_protocol import messages as m
from offload_protocol import signatures
from offload_protocol.arena import round_up
from offload_protocol.errors import InvalidArgument
from offload_protocol.images.model import KernelInfo
from offload_protocol.limits import MAP_ALIGNMENT

# Below this, outputs get a place of their own, so that a job's inputs survive to be run again.
# Above it, memory matters more.
_IN_PLACE_FROM = 1 << 20
# Jobs whose maps differ in size by less than this can share a route.
_ROUTE_STEP = 8 << 20


class Given:
    """One job's arguments, sorted by kind. The launch depends only on `forms` and `places`."""

    __slots__ = ("arrays", "buffers", "forms", "places")

    def __init__(
        self, args: Sequence[Any], link: Link, kernel: KernelInfo, const: set[int]
    ) -> None:
        """`const` has the positions of the kernel's pointers to const."""
        self.arrays: list[Piece] = []
        self.buffers: list[tuple[Lease, bool]] = []
        """Each with whether the job may write it."""
        self.places: tuple[tuple[int, int, int], ...] = ()
        """The argument, segment and offset of each shared array."""
        forms: list[Any] = []
        for arg in args:
            kind = type(arg)
            if kind in SCALARS:
                forms.append(kind)
                continue
            data, writes = (arg._data, arg._writes) if kind is Mapping else (arg, True)
            if isinstance(data, BaseBuffer):
                writes = writes and len(forms) not in const
                self.buffers.append((data._lease_on(link), writes))
                forms.append(data._forms[writes])
            elif kind is Mapping:
                forms.append(self._map(len(forms), arg, link, kernel))
            else:
                forms.append(value_form(arg, kernel, len(forms)))
        for piece in self.arrays:  # Only now, as an array given twice goes both its ways.
            array, shared = piece.array, piece.shared
            forms[piece.index] = piece.reads, piece.writes, array.dtype, array.nbytes
            if shared is not None:
                self.places += ((piece.index, shared.lease.handle, piece.start - shared.address),)
        self.forms = tuple(forms)

    def aliased(self) -> set[int]:
        """The arguments whose array is given again."""
        return {form.argument for form in self.forms if isinstance(form, _AliasForm)}

    def _map(self, index: int, mapping: Mapping, link: Link, kernel: KernelInfo) -> Hashable:
        data = mapping._data
        if not isinstance(data, np.ndarray):
            return data
        piece = Piece(data, index, mapping._reads, mapping._writes)
        for other in self.arrays:
            if piece.start < other.end and other.start < piece.end:
                if same_view(piece, other):
                    other.reads |= mapping._reads
                    other.writes |= mapping._writes
                    return _AliasForm(other.index)
                if (mapping._writes or other.writes) and np.shares_memory(data, other.array):
                    raise InvalidArgument(
                        f"{signatures.position(kernel, index)} partly overlaps argument "
                        f"{other.index + 1}, and one of them is copied back; map the whole array "
                        "once, or pass a copy"
                    )
        if data.base is not None:
            piece.shared = shared_memory(piece, link)
        self.arrays.append(piece)
        return None


class _AliasForm(NamedTuple):
    argument: int


class Recipe:
    """What is the same for all jobs whose arguments have the same forms."""

    def __init__(
        self, kernel: KernelInfo, given: Given, launch: m.Launch, strides: dict[int, int]
    ) -> None:
        """An argument in `strides` has a stack of arrays, one for each of the launch's runs."""
        signatures.check_count(kernel, len(given.forms))
        self.values = Values()
        self.sources: dict[int, int] = {}
        self.targets: dict[int, int] = {}
        self.stage_size = 0
        self._strides = strides
        self._sizes = {
            piece.index: strides.get(piece.index, 0) * launch.runs or piece.array.nbytes
            for piece in given.arrays
        }
        self._lay_out([piece for piece in given.arrays if piece.shared is None])
        arrays = {piece.index: piece for piece in given.arrays}
        launch.args = tuple(
            self._map(arrays[index]) if index in arrays else self._other(kernel, index, form)
            for index, form in enumerate(given.forms)
        )
        self.parameters_size = signatures.block_size(signatures.parameters(kernel, launch.args))
        self.launch = checked_launch(launch)
        memory = launch.mapped_bytes() // _ROUTE_STEP * _ROUTE_STEP
        self.route = launch.image, launch.kernel, launch.device, memory

    def _lay_out(self, staged: list[Piece]) -> None:
        """In the worker's order, `to`, `tofrom`, `from`, so that neighbours share one copy."""
        staged.sort(key=lambda piece: (not piece.reads, piece.writes))
        in_place = sum(self._sizes[piece.index] for piece in staged) >= _IN_PLACE_FROM
        for piece in staged:
            if piece.reads:
                self.sources[piece.index] = self._place(piece)
        for piece in staged:
            if piece.writes:
                reuse = in_place and piece.reads
                self.targets[piece.index] = (
                    self.sources[piece.index] if reuse else self._place(piece)
                )

    def _place(self, piece: Piece) -> int:
        offset = self.stage_size
        self.stage_size += round_up(max(self._sizes[piece.index], 1), MAP_ALIGNMENT)
        return offset

    def _map(self, piece: Piece) -> m.Map:
        array, shared = piece.array, piece.shared
        check_byte_order(array.dtype)
        arg = m.Map(self._sizes[piece.index], element=_element(array.dtype))
        arg.stride = self._strides.get(piece.index, 0)
        if shared is None:
            arg.source, arg.target = self.sources.get(piece.index), self.targets.get(piece.index)
        else:
            arg.segment, offset = shared.lease.handle, piece.start - shared.address
            arg.source, arg.target = (
                offset if piece.reads else None,
                offset if piece.writes else None,
            )
        return arg

    def _other(
        self, kernel: KernelInfo, index: int, form: Any
    ) -> m.Value | m.Map | m.Resident | m.Alias:
        match form:
            case _AliasForm():
                return m.Alias(form.argument)
            case Scratch():
                return m.Map(form.size, element=_element(form.dtype))
            case BufferForm():
                return m.Resident(
                    form.handle, readonly=not form.writes, element=_element(form.dtype)
                )
        return self.values.add(kernel, index, form)


def _element(dtype: np.dtype[Any] | None) -> str:
    """Records and strings are taken on trust."""
    return f"{dtype.kind}{dtype.itemsize}" if dtype is not None and dtype.kind in "biufc" else ""
