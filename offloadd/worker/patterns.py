"""Finds the holes in an encoded message, for native code that recognises or fills in its like."""

from msgspec.structs import replace

from offload_protocol.codec import encode
from offload_protocol.messages import Message

Pattern = tuple[bytes, int, int, int]
"""A message, the offset of its one-byte number, and the offset and size of its free bytes."""

WIDE = 1 << 40
"""Takes eight bytes in msgpack, as any id or time can."""
_WIDTH = 8


def pattern(message: Message, number: str, free: str | None) -> Pattern:
    """Matches any value of the field `number`, and any bytes as many as `free` has."""
    size = len(getattr(message, free)) if free else 0
    message = replace(message, **{number: 1})
    if free and size:
        message = replace(message, **{free: bytes(size)})
        bytes_at = _place(message, free, b"\1" * size)
    else:
        bytes_at = len(encode(message))
    return encode(message), _place(message, number, 2), bytes_at, size


def wide_hole(message: Message, field: str) -> int:
    """The offset of the eight bytes of a field that is WIDE."""
    return _place(message, field, WIDE + 1) + 1 - _WIDTH


def _place(message: Message, field: str, value: object) -> int:
    """Where its encoding first shows a change that leaves its length as it is."""
    before, after = encode(message), encode(replace(message, **{field: value}))
    assert len(before) == len(after) and before != after
    differing = int.from_bytes(before) ^ int.from_bytes(after)
    return len(before) - (differing.bit_length() + 7) // 8
