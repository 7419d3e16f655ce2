"""Packs the arguments that a kernel takes by value."""

import ctypes
import struct
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import starmap
from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np

from offload._core.arrays import plain_dtype
from offload_protocol import messages as m
from offload_protocol import signatures
from offload_protocol.errors import InvalidArgument
from offload_protocol.images.model import KernelInfo, Param

Packer = Callable[[Any], bytes]
Kind = Literal["", "int", "float"]

SCALARS = frozenset(
    {int, float, bool, type(None), *(np.dtype(code).type for code in "?bhilqBHILQefdgFDGMm")}
)
"""Types that by themselves say all about how an argument is passed."""

_CTYPES = (ctypes.Structure, ctypes.Union, ctypes._SimpleCData)
_KINDS: dict[str, Kind] = {"i": "int", "u": "int", "b": "int", "f": "float"}
_STRUCT_CODES = {
    **{("int", struct.calcsize(f"<{code}")): code for code in "bhiq"},
    **{("float", struct.calcsize(f"<{code}")): code for code in "efd"},
}


class _BytesForm(NamedTuple):
    size: int
    type: Kind


class Values:
    """The by-value arguments of one recipe."""

    def __init__(self) -> None:
        self._packers: list[tuple[int, Packer]] = []
        self._pick: Callable[[Sequence[Any]], Any] = itemgetter(slice(0))
        self._struct: struct.Struct | None = struct.Struct("<")
        """For packing them all in one call, as long as all are plain numbers."""

    def add(self, kernel: KernelInfo, index: int, form: Any) -> m.Value:
        param = kernel.params[index] if kernel.params else None
        where = signatures.position(kernel, index)
        packer: Packer = _value_bytes
        if isinstance(form, _BytesForm):
            value = m.Value(form.size, form.type)
        elif issubclass(form, np.generic):
            if param and param.kind == "pointer" and kernel.from_header:
                raise _mismatch(where, param, form)
            packer = np.generic.tobytes
            value = m.Value(np.dtype(form).itemsize, _KINDS.get(np.dtype(form).kind, ""))
        else:
            packer, value = _python_number(form, param, where)
        self._packers.append((index, packer))
        indexes = [index for index, _ in self._packers]
        self._pick = (
            itemgetter(*indexes) if len(indexes) > 1 else itemgetter(slice(index, index + 1))
        )
        code = _STRUCT_CODES.get((value.type, value.size))
        if code and param and param.kind == "int" and param.element.startswith("u"):
            code = code.upper()
        if code and self._struct and form in SCALARS and form is not np.bool_:
            self._struct = struct.Struct(self._struct.format + code)
        else:
            self._struct = None
        return value

    def pack(self, args: Sequence[Any]) -> bytes:
        if not self._packers:
            return b""  # Only this very object counts as the default, which a message leaves out.
        if self._struct:
            try:
                return self._struct.pack(*self._pick(args))
            except (struct.error, OverflowError):
                pass  # The packers know which numbers may be read either way, and name any misfit.
        return b"".join([pack(args[index]) for index, pack in self._packers])

    def pack_each(self, items: Sequence[Sequence[Any]]) -> bytes:
        if self._struct:
            with suppress(struct.error, OverflowError):
                return b"".join(starmap(self._struct.pack, map(self._pick, items)))
        return b"".join(map(self.pack, items))


def value_form(arg: Any, kernel: KernelInfo, index: int) -> Hashable:
    """For an argument whose type is not among SCALARS."""
    if isinstance(arg, int | float):
        return int if isinstance(arg, int) else float
    where = signatures.position(kernel, index)
    if isinstance(arg, np.ndarray) and arg.ndim:
        raise InvalidArgument(
            f"{where} is an array; say which way it goes with offload.to, from_ or tofrom"
        )
    kind: Kind = ""
    if isinstance(arg, np.ndarray | np.void):
        kind = _KINDS.get(plain_dtype(arg.dtype).kind, "")
    elif isinstance(arg, ctypes._SimpleCData):
        kind = _KINDS.get(np.dtype(type(arg)).kind, "") if not _is_pointer(arg) else "int"
    elif not isinstance(arg, (bytes, *_CTYPES)):
        raise InvalidArgument(
            f"{where} is a {type(arg).__name__}; pass a NumPy scalar, a struct, a map or a buffer"
        )
    return _BytesForm(len(_value_bytes(arg)), kind)


def _is_pointer(arg: object) -> bool:
    return isinstance(arg, ctypes.c_void_p | ctypes.c_char_p | ctypes.c_wchar_p)


def _value_bytes(arg: Any) -> bytes:
    if isinstance(arg, np.ndarray | np.void):
        return np.asarray(arg, plain_dtype(arg.dtype)).tobytes()
    return bytes(arg)


def _python_number(kind: type, param: Param | None, where: str) -> tuple[Packer, m.Value]:
    """Python's numbers have no size, so the kernel's signature must give it."""
    if kind is type(None):
        if param and param.kind == "float":
            raise InvalidArgument(f"{where} is a float, so it can't be None")
        return lambda _: bytes(signatures.POINTER_SIZE), m.Value(signatures.POINTER_SIZE, "int")
    if param and param.kind == "float" and param.size in (2, 4, 8):
        packer: Packer = struct.Struct({2: "<e", 4: "<f", 8: "<d"}[param.size]).pack
        return partial(_packed, packer, where), m.Value(param.size, "float")
    if param and param.kind == "int" and issubclass(kind, int):
        size, signed = param.size, {"i": True, "u": False}.get(param.element[:1])

        def integer(number: int) -> bytes:
            return number.to_bytes(size, "little", signed=number < 0 if signed is None else signed)

        return partial(_packed, integer, where), m.Value(size, "int")
    if param and param.kind != "unknown":
        raise _mismatch(where, param, kind)
    raise InvalidArgument(
        f"the image doesn't tell the type of {where}; pass a NumPy scalar such as np.int32(n)"
    )


def _mismatch(where: str, param: Param, kind: type) -> InvalidArgument:
    return InvalidArgument(
        f"{where} must be {signatures.wanted(param)}, not a value of type {kind.__name__}"
    )


def _packed(packer: Packer, where: str, number: float) -> bytes:
    try:
        return packer(number)
    except (OverflowError, struct.error):
        raise InvalidArgument(f"{number} is out of range for {where}") from None
