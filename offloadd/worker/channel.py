"""The worker's end of the channel by which a running kernel prints, emits and calls.

protocol/KERNEL_ABI.md has the format. A kernel can write anywhere in the block at any time, so
every position is kept here, and a record is copied out before it is checked.
"""

import struct
from typing import Literal

from msgspec import Struct

from offload_protocol._native import load32, store32
from offload_protocol.errors import CallbackError
from offloadd.worker.printf import Value, format_text

MAX_PAYLOAD = 64 << 10
MAILBOXES = 32

_UNIT = 64
_RING_UNITS = 4096
_MAX_NAME = 255
_MAX_VALUES = 32
_WORD = 0xFFFF_FFFF

# Each word that the device polls has a cache line, and a copy of the abort flag after it.
_LINE = 128
_CONSUMED = _LINE
_CONSUMED_FOR_CALLERS = 2 * _LINE
_GRANTS = 3 * _LINE
_REPLIES = _GRANTS + MAILBOXES * _LINE
_ABORT_FLAGS = range(_CONSUMED + 4, _REPLIES + MAILBOXES * _LINE, _LINE)
_HEADERS = 96 * _LINE
_RING = _HEADERS + 4 * _RING_UNITS
_MAILBOXES = _RING + _RING_UNITS * _UNIT + MAX_PAYLOAD
_END = _MAILBOXES + MAILBOXES * MAX_PAYLOAD
# Some aarch64 machines have pages this large.
_LARGEST_PAGE = 64 << 10
SIZE = _END + -_END % _LARGEST_PAGE

_TEXT, _DATA, _CALL, _MISUSE = 1, 2, 3, 4
_REAL, _STRING = 1, 3
_CALL_HEAD = struct.Struct("<II")
_MAILBOX_NUMBER = 4
_TEXT_HEAD = struct.Struct("<IIQ")
_MISUSE_BODY = struct.Struct("<QQ")
_MISUSES = {
    1: "offload_printf was given {size} bytes of format and arguments; the limit is {most}",
    2: "offload_emit was given {size} bytes; the limit is {most}, so send them in pieces",
    3: "offload_call was given {size} bytes; the limit is {most}, so pass more in device memory",
    4: f"offload_call needs a name of 1 to {_MAX_NAME} bytes",
}
_CLEARED = bytes(_RING)


class Record(Struct, gc=False):
    kind: Literal["text", "data", "call"]
    data: bytes
    """For text, formatted UTF-8."""
    name: str = ""
    mailbox: int = 0


class Channel:
    def __init__(self, memory: memoryview, address: int) -> None:
        """`memory` is `SIZE` zeroed bytes, and `address` is where this process has them."""
        if memory.nbytes < SIZE:
            raise ValueError(f"a channel needs {SIZE} bytes, not {memory.nbytes}")
        self._memory = memory
        self._address = address
        self._position = 0
        self._calls = 0
        self._answers = 0
        self._waiting: dict[int, int] = {}
        """The size of the call in each mailbox that awaits an answer."""

    @property
    def watch(self) -> int:
        """The address of a 32-bit word that is 0 while no record is ready. `take` moves it."""
        return self._address + _HEADERS + 4 * (self._position % _RING_UNITS)

    def take(self) -> Record | None:
        """The next record, whose room in the ring is freed. CallbackError must end the job."""
        watch = self.watch
        header = load32(watch)
        if not header:
            return None
        kind, size = header >> 24, header & 0xFF_FFFF
        if size > MAX_PAYLOAD:
            raise _corrupt(f"a record of {size} bytes")
        start = _RING + _UNIT * (self._position % _RING_UNITS)
        body = self._memory[start : start + size].tobytes()

        units = (size + _UNIT - 1) // _UNIT or 1
        if kind == _CALL:
            self._calls = (self._calls + 1) & _WORD
            # On the device the count of calls overflows into the position.
            units += self._calls == 0
        self._position = (self._position + units) & _WORD
        store32(watch, 0)
        store32(self._address + _CONSUMED, self._position)
        store32(self._address + _CONSUMED_FOR_CALLERS, self._position)

        if kind == _CALL:
            return self._call(body)
        if kind == _DATA:
            return Record("data", body)
        if kind == _TEXT:
            return Record("text", _text(body))
        if kind == _MISUSE:
            raise _misuse(body)
        raise _corrupt(f"a record of kind {kind}")

    def answer(self, mailbox: int, data: bytes) -> None:
        """Gives `data` to the thread that called, and lets it go on."""
        size = self._waiting.get(mailbox)
        if size is None:
            raise CallbackError(f"no call is waiting in mailbox {mailbox}")
        if len(data) != size:
            raise CallbackError(f"a call of {size} bytes was answered with {len(data)}")
        del self._waiting[mailbox]
        start = _MAILBOXES + mailbox * MAX_PAYLOAD
        self._memory[start : start + size] = data
        next_caller = (self._answers + MAILBOXES) & _WORD
        self._answers += 1
        store32(self._address + _REPLIES + _LINE * mailbox, next_caller ^ mailbox)

    @property
    def state(self) -> tuple[int, int, int, int]:
        """For native code: the address, the position, and the counts of calls and answers."""
        return self._address, self._position, self._calls, self._answers & _WORD

    def skip_calls(self, count: int, notice: bytes) -> None:
        """Catches up with native code, which has taken and answered them."""
        units = -(-(_MAILBOX_NUMBER + len(notice)) // _UNIT)
        self._position = (self._position + count * units) & _WORD
        self._calls += count
        self._answers += count

    def abort(self) -> None:
        """Ends each thread that is in a channel function, or enters one."""
        for offset in _ABORT_FLAGS:
            store32(self._address + offset, 1)

    def reset(self) -> None:
        """Makes the block ready for another job. No kernel may be using it."""
        self._memory[:_RING] = _CLEARED
        self._position = self._calls = self._answers = 0
        self._waiting.clear()

    def _call(self, body: bytes) -> Record:
        if not _CALL_HEAD.size < len(body) <= _CALL_HEAD.size + _MAX_NAME:
            raise _corrupt(f"a call notice of {len(body)} bytes")
        mailbox, size = _CALL_HEAD.unpack_from(body)
        if mailbox >= MAILBOXES or mailbox in self._waiting or size > MAX_PAYLOAD:
            raise _corrupt(f"a call of {size} bytes in mailbox {mailbox}")
        self._waiting[mailbox] = size
        start = _MAILBOXES + mailbox * MAX_PAYLOAD
        name = body[_CALL_HEAD.size :].decode(errors="replace")
        return Record("call", self._memory[start : start + size].tobytes(), name, mailbox)


def notice(call: Record) -> bytes:
    """The body of its record, but for the mailbox."""
    return _CALL_HEAD.pack(0, len(call.data))[_MAILBOX_NUMBER:] + call.name.encode()


def _text(body: bytes) -> bytes:
    if len(body) < _TEXT_HEAD.size:
        raise _corrupt("text that is cut short")
    count, template_size, kinds = _TEXT_HEAD.unpack_from(body)
    start = _TEXT_HEAD.size + 8 * count
    if count > _MAX_VALUES or start > len(body):
        raise _corrupt(f"text with {count} arguments")
    end = start + template_size
    template = body[start:end]
    values: list[Value] = []
    for index, word in enumerate(struct.unpack_from(f"<{count}Q", body, _TEXT_HEAD.size)):
        kind = kinds >> 2 * index & 3
        if kind == _REAL:
            values += struct.unpack_from("<d", body, _TEXT_HEAD.size + 8 * index)
        elif kind == _STRING:
            values.append(body[end : end + word])
            end += word
        else:
            values.append(word)
    if end != len(body):
        raise _corrupt("text whose parts do not add up")
    return format_text(template, values, MAX_PAYLOAD)


def _misuse(body: bytes) -> CallbackError:
    if len(body) == _MISUSE_BODY.size:
        what, size = _MISUSE_BODY.unpack(body)
        if what in _MISUSES:
            return CallbackError(_MISUSES[what].format(size=size, most=MAX_PAYLOAD))
    return _corrupt("an unknown report of misuse")


def _corrupt(found: str) -> CallbackError:
    return CallbackError(
        f"the kernel's channel to its client is damaged: it holds {found}. "
        "Look for a write through a stray pointer"
    )
