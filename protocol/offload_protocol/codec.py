"""Messages to bytes and back, with no I/O. The daemon and the clients both use it."""

import struct
from typing import Any

import msgspec

from offload_protocol import handover
from offload_protocol import messages as m
from offload_protocol import reports as r
from offload_protocol.errors import InvalidArgument, ProtocolError
from offload_protocol.limits import MAX_DEPTH, MAX_FRAME, MAX_ITEMS

Request = (
    m.JobRequest
    | m.Hello
    | m.Prove
    | m.Upload
    | m.Load
    | m.Route
    | m.Describe
    | m.Variable
    | m.Allocate
    | m.Share
    | m.Locate
    | m.Match
    | m.OpenPool
    | m.Release
    | m.Accept
    | m.Attach
    | m.SetLimit
    | m.Link
    | r.Request
    | handover.Request
)
Answer = (
    m.Welcome
    | m.Ok
    | m.Created
    | m.Loaded
    | m.Routed
    | m.Described
    | m.Matched
    | m.Attached
    | m.Linked
    | r.Devices
    | r.Status
    | r.Usage
    | r.Jobs
)
Notice = m.RingOpened | m.RingClosed | m.Reroute | m.Closing | r.Spans
Reply = m.JobReply | Answer | Notice | handover.HandedOver

MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""All that msgspec raises for bad bytes."""

encode = msgspec.msgpack.Encoder().encode

_LENGTH = struct.Struct("<I")
_requests = msgspec.msgpack.Decoder[Request](Request)
decode_known_reply = msgspec.msgpack.Decoder[Reply](Reply).decode
_launches = msgspec.msgpack.Decoder(m.Launch)
# An Unpacker can't say what comes next without reading it, but the first byte does.
_ARRAY_STARTS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MAP_STARTS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_REPLY_OPS = {kind.__struct_config__.tag for kind in Reply.__args__}


class BadRequest(ProtocolError):
    """A well-framed request that can't be understood. Only that request fails."""

    def __init__(self, id: int, message: str) -> None:
        super().__init__(message)
        self.id = id


class _Envelope(msgspec.Struct):
    op: str
    id: object = None


def frame(body: bytes) -> bytes:
    """A message as it travels on a socket."""
    return _LENGTH.pack(len(body)) + body


class FrameReader:
    """Cuts a byte stream into messages. It holds at most one frame and one `feed`."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self._limit = limit
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> bytes | None:
        if len(self._buffer) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._buffer)
        if length > self._limit:
            raise ProtocolError(f"a frame of {length} bytes is over the limit of {self._limit}")
        end = _LENGTH.size + length
        if len(self._buffer) < end:
            return None
        body = bytes(self._buffer[_LENGTH.size : end])
        del self._buffer[:end]
        return body


def decode_request(body: bytes) -> Request:
    """Raises BadRequest if the request has an id to answer, and ProtocolError if not."""
    check_shape(body)
    try:
        return _requests.decode(body)
    except MALFORMED as error:
        raise refusal(body, error) from None


def refusal(body: bytes, cause: Exception) -> ProtocolError:
    """The error for a request that did not decode."""
    envelope = _envelope(body)
    message = f"bad {envelope.op[:40]!r} request: {str(cause)[:300]}"
    id = envelope.id
    return BadRequest(id, message) if type(id) is int and id > 0 else ProtocolError(message)


def decode_reply(body: bytes) -> Reply | None:
    """None for a kind of message that only a newer daemon knows."""
    try:
        return decode_known_reply(body)
    except MALFORMED as error:
        if _envelope(body).op in _REPLY_OPS:
            raise ProtocolError(f"the daemon sent a bad message: {error}") from None
        return None


def encode_launch(launch: m.Launch) -> bytes:
    """As `encode`, but with the one-byte header of a small map, to which a caller can add keys.

    msgspec sizes the header for all of a struct's fields, and not for those that are set.
    """
    encoded = encode(launch)
    is_small = encoded[:2] == b"\xde\0" and encoded[2] < 16
    return bytes([0x80 | encoded[2]]) + encoded[3:] if is_small else encoded


def decode_launch(body: Any) -> m.Launch:
    try:
        return _launches.decode(body)
    except MALFORMED as error:
        raise InvalidArgument(f"bad launch: {str(error)[:300]}") from None


def launch_or_nothing(body: Any) -> m.Launch:
    """For a request that has failed. A malformed launch counts as one that does nothing."""
    try:
        return decode_launch(body)
    except InvalidArgument:
        return m.Launch()


def _envelope(body: bytes) -> _Envelope:
    try:
        return msgspec.msgpack.decode(body, type=_Envelope)
    except MALFORMED as error:
        raise ProtocolError(f"not a msgpack map with an 'op': {error}") from None


def check_shape(body: bytes) -> None:
    """Enforces the limits on nesting and count, which msgspec has no way to set.

    Only the headers of arrays and maps are read, so nothing is built, whatever sizes they claim.
    """
    import msgpack  # Only the supervisor gets here, and clients shouldn't wait for the import.

    unpacker = msgpack.Unpacker(max_buffer_size=len(body))
    unpacker.feed(body)
    values = 1
    unread = [1]  # For each container that is open, how many of its values are yet to come.
    try:
        while unread:
            if not unread[-1]:
                unread.pop()
                continue
            unread[-1] -= 1
            first = body[unpacker.tell()]
            if first in _ARRAY_STARTS:
                unread.append(unpacker.read_array_header())
            elif first in _MAP_STARTS:
                unread.append(2 * unpacker.read_map_header())
            else:
                unpacker.skip()
                continue
            values += unread[-1]
            if values > MAX_ITEMS:
                raise ProtocolError(f"a request may hold at most {MAX_ITEMS} values")
            if len(unread) - 1 > MAX_DEPTH:
                raise ProtocolError(f"a request may nest at most {MAX_DEPTH} deep")
    except (IndexError, ValueError, msgpack.UnpackException):
        raise ProtocolError("the frame is not valid msgpack") from None
