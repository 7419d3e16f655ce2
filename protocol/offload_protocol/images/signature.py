"""Reads what `OFFLOAD_KERNEL` records of a kernel's parameters. KERNEL_ABI.md has the format.

The parameters returned are the caller's. On NVIDIA the entry has one more, the channel's address.
"""

import re

from offload_protocol.errors import InvalidImage
from offload_protocol.images.model import KernelInfo, Param, ParamKind

_VERSION = "1"
_MAX_BYTES = 16384
_MAX_PARAMS = 64
# The most that any device takes: NVIDIA's limit from Volta on.
_MAX_BLOCK = 32764
_POINTER_SIZE = 8

_LAYOUT = re.compile(r"offload(?P<version>\d{1,6});(?P<rest>.*)", re.DOTALL)
_FIELD = re.compile(r"([vpcsex])([bBhHiIqQfdtcx])([a-p]{4})([a-p]{4})")
_FIELD_SIZE = 10
_HEXADECIMAL = str.maketrans("abcdefghijklmnop", "0123456789abcdef")
# Plain char and bool are left out: a pointer to either is often meant for bytes of any kind.
_ELEMENTS = {
    "b": "i1", "B": "u1", "h": "i2", "H": "u2", "i": "i4", "I": "u4", "q": "i8", "Q": "u8",
    "f": "f4", "d": "f8",
}  # fmt: skip
_TOKEN = re.compile(r"\w+|\S")
_CLOSERS = {"(": ")", "[": "]"}
_NOT_NAMES = {"const", "volatile", "restrict", "__restrict", "__restrict__", "__attribute__"}


def parse(name: str, data: bytes) -> KernelInfo:
    """`data` is text up to a NUL, which may be missing. What follows the NUL is ignored."""
    try:
        return KernelInfo(name=name, params=_parse(data), from_header=True)
    except ValueError as error:
        raise InvalidImage(
            f"the signature of kernel {name!r} can't be read: {error}. "
            "Rebuild the image with this version's <offloadd/kernel.h>"
        ) from None


def _parse(data: bytes) -> tuple[Param, ...]:
    text = data[: _MAX_BYTES + 1].partition(b"\0")[0]
    if len(text) > _MAX_BYTES:
        raise ValueError(f"it is longer than {_MAX_BYTES} bytes")
    layout = _LAYOUT.fullmatch(text.decode(errors="replace"))
    if not layout:
        raise ValueError("it does not start with a format version")
    if layout["version"] != _VERSION:
        raise ValueError(f"it has format {layout['version']}, and only {_VERSION} is known here")
    fields, separator, source = layout["rest"].partition(";")
    declarations = _split(source)
    if not separator or len(fields) != _FIELD_SIZE * len(declarations):
        raise ValueError("its layout does not match its declarations")
    if len(declarations) > _MAX_PARAMS:
        raise ValueError(f"it has {len(declarations)} parameters; the limit is {_MAX_PARAMS}")

    params = []
    end = 0
    for index, tokens in enumerate(declarations):
        param = _param(fields[index * _FIELD_SIZE : (index + 1) * _FIELD_SIZE], tokens, end)
        end = param.offset + param.size
        params.append(param)
    if end > _MAX_BLOCK:
        raise ValueError(f"its parameters take over {_MAX_BLOCK} bytes; pass big ones by pointer")
    return tuple(params)


def _split(source: str) -> list[list[str]]:
    """The tokens of each declaration, less the contents of array bounds and attributes."""
    if not source:
        return []
    declarations: list[list[str]] = [[]]
    # For each open bracket, its closer and whether what it holds is left out.
    brackets: list[tuple[str, bool]] = []
    for token in _TOKEN.findall(source):
        tokens = declarations[-1]
        hidden = bool(brackets) and brackets[-1][1]
        if token in _CLOSERS:
            is_operand = tokens[-1:] in (["__attribute__"], ["alignas"], ["_Alignas"], [")"])
            brackets.append((_CLOSERS[token], hidden or token == "[" or is_operand))
        elif token in _CLOSERS.values() and (not brackets or brackets.pop()[0] != token):
            raise ValueError("its brackets do not match")
        if token == "," and not brackets:
            declarations.append([])
        elif not hidden:
            tokens.append(token)
    if brackets or not all(declarations):
        raise ValueError("a declaration is cut short")
    return declarations


def _param(field: str, tokens: list[str], start: int) -> Param:
    match = _FIELD.fullmatch(field)
    if not match:
        raise ValueError(f"{field!r} describes no parameter")
    form, element = match[1], match[2]
    size, alignment = (int(digits.translate(_HEXADECIMAL), 16) for digits in match.groups()[2:])
    if form == "x":
        form = _form_from_text(tokens, size)
    if form in "pc" and "[" in tokens:
        # C measured the array as a member of a struct, where it does not decay.
        size = alignment = _POINTER_SIZE

    kind = _kind(form, element)
    expected = {"pointer": (_POINTER_SIZE,), "int": (1, 2, 4, 8), "float": (4, 8)}.get(kind)
    if alignment.bit_count() != 1 or size == 0 or (expected and size not in expected):
        raise ValueError(f"a parameter has size {size} and alignment {alignment}")
    names = [token for token in tokens[1:] if token.isidentifier() and token not in _NOT_NAMES]
    # Compilers disagree on whether an enum is signed.
    typed = kind == "pointer" or (kind == "int" and "enum" not in tokens)
    return Param(
        offset=start + -start % alignment,
        size=size,
        kind=kind,
        name=names[-1] if names else "",
        element=_ELEMENTS.get(element, "") if typed else "",
        const=form == "c",
    )


def _form_from_text(tokens: list[str], size: int) -> str:
    """C can't classify a type that it was not told of, but the declaration often shows it."""
    levels = [index for index, token in enumerate(tokens) if token in "*["]
    if levels:
        return "c" if len(levels) == 1 and "const" in tokens[: levels[0]] else "p"
    # A typedef of these sizes could be a half-precision number or a pointer.
    if "struct" in tokens or "union" in tokens or size not in (2, _POINTER_SIZE):
        return "s"
    return "x"


def _kind(form: str, element: str) -> ParamKind:
    if form in "pc":
        return "pointer"
    if form == "s":
        return "struct"
    if form == "e":
        return "int"
    if form == "x" or element == "x":
        return "unknown"
    return "float" if element in "fd" else "int"
