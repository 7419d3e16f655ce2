"""Relays one running job's events and calls to its client, in order and under back-pressure."""

from collections import deque
from collections.abc import Callable
from time import monotonic_ns

from offload_protocol import _native
from offload_protocol.codec import encode
from offload_protocol.errors import CallbackError
from offload_protocol.messages import EVENT_OVERHEAD, Call, Event, Return
from offloadd.worker._watch import Watch, relay_calls
from offloadd.worker.channel import Channel, Record, notice
from offloadd.worker.patterns import WIDE, Pattern, pattern, wide_hole
from offloadd.worker.ports import RESERVE, RingPort
from offloadd.worker.state import Job

# Records relayed before other jobs get a turn.
_BATCH = 32
_TEXT_PIECE = 32 << 10
# A run of like calls goes on in native code after this many, if each has at most that much data.
_RELAY_AFTER = 4
_MOST_RELAYED = 4 << 10


class Events:
    def __init__(
        self,
        job: Job,
        channel: Channel | None,
        watch: Watch,
        on_ready: Callable[[], None],
        on_effect: Callable[[], None],
    ) -> None:
        self._job = job
        self._channel = channel
        self._watch = watch
        self._on_ready = on_ready
        self._on_effect: Callable[[], None] | None = on_effect
        self._credit = job.plan.launch.event_window or float("inf")
        self._pending: deque[Record] = deque()
        self._calls: dict[int, tuple[Record, int]] = {}
        self._last_call = 0
        self._progress_ns = 0
        self._answered = Record("call", b"")
        self._like_calls = 0
        self._exchange: tuple[bytes, tuple[bytes, int], Pattern] | None = None
        self._sent_ahead = False
        """Native code has sent the call that is next in the channel."""
        self.drained = True
        """Whether the last `pump` left nothing behind."""

    @property
    def stalled(self) -> bool:
        return bool(self._pending)

    def add_text(self, text: bytes) -> None:
        for at in range(0, len(text), _TEXT_PIECE):
            self._pending.append(Record("text", text[at : at + _TEXT_PIECE], "", 0))
        self._progress_ns = monotonic_ns()

    def pump(self) -> None:
        """Raises CallbackError if the kernel misused its channel."""
        for _ in range(_BATCH):
            fresh = not self._pending
            if fresh:
                record = self._channel.take() if self._channel else None
            else:
                record = self._pending.popleft()
            if record is None:
                break
            delivered = self._deliver(record)
            if fresh or delivered:
                self._progress_ns = monotonic_ns()
            if not delivered:
                self._pending.appendleft(record)
                break
        self._watch.discard(self._on_ready)
        if self._channel and not self._pending:
            self.drained = not _native.load32(self._channel.watch)
            self._watch.word(self._on_ready, self._channel.watch, 0)
        else:
            self.drained = not self._pending

    def grant(self, credit: int) -> None:
        self._credit += credit
        self._progress_ns = monotonic_ns()

    def answer(self, reply: Return) -> tuple[str, int]:
        """Resumes a caller. Gives the callback's name and when it was called."""
        if reply.call not in self._calls or self._channel is None:
            raise CallbackError(f"the client answered call {reply.call}, which is not open")
        record, called_ns = self._calls.pop(reply.call)
        if reply.error is not None:
            raise CallbackError(f"callback {record.name!r} failed: {reply.error}")
        if len(reply.data) != len(record.data):
            raise CallbackError(
                f"callback {record.name!r} was given {len(record.data)} bytes "
                f"and returned {len(reply.data)}"
            )
        self._channel.answer(record.mailbox, reply.data)
        self._progress_ns = monotonic_ns()
        last, self._answered = self._answered, record
        alike = last.name == record.name and len(last.data) == len(record.data) <= _MOST_RELAYED
        if alike and not self._calls:  # Native code would make calls that overlap take turns.
            self._like_calls += 1
        else:
            self._like_calls, self._exchange = 1, None
        return record.name, called_ns

    @property
    def repetitive(self) -> bool:
        """Whether the next record is likely to be another call like the last, and none is open."""
        return self._like_calls >= _RELAY_AFTER and not self._calls and not self._pending

    def relay_natively(self, patience_ns: int, until_ns: int) -> Callable[[], object] | None:
        """As `Watch.wait`, for a job on a ring that is `repetitive`. `pump` must follow."""
        port, channel = self._job.port, self._channel
        assert channel and isinstance(port, RingPort)
        exchange = self._exchange = self._exchange or _exchange(self._job.submit.id, self._answered)
        self._watch.discard(self._on_ready)
        token, count, self._sent_ahead = relay_calls(
            self._watch,
            port.ring,
            RESERVE,
            channel.state,
            exchange,
            self._last_call,
            patience_ns,
            until_ns,
        )
        if count:
            channel.skip_calls(count, exchange[0])
            self._last_call += count
            self._progress_ns = monotonic_ns()
        else:  # Its client may well encode answers in another way.
            self._like_calls = 0
        return token

    def check_overdue(self, now_ns: int, seconds: float) -> None:
        if now_ns - self._progress_ns < seconds * 1e9:
            return
        for record, _ in self._calls.values():
            raise CallbackError(f"callback {record.name!r} did not return within {seconds:g} s")
        if self._pending:
            raise CallbackError(f"the client took none of the job's events for {seconds:g} s")

    def abort(self) -> None:
        """Releases a kernel that waits on its channel, and drops what it has yet to say."""
        self.close()
        if self._channel:
            self._channel.abort()
        self._channel = None
        self._pending.clear()
        self._calls.clear()
        self.drained = True

    def close(self) -> None:
        self._watch.discard(self._on_ready)

    def _deliver(self, record: Record) -> bool:
        job = self._job
        is_call = record.kind == "call"
        size = len(record.data) + len(record.name) + EVENT_OVERHEAD
        sent, self._sent_ahead = self._sent_ahead and is_call, False
        if not (sent or job.port.has_room(size)) or (self._credit <= 0 and not is_call):
            return False
        if self._on_effect:
            self._on_effect()
            self._on_effect = None
        if is_call:
            self._last_call += 1
            if not sent:
                call = Call(job.submit.id, self._last_call, record.name, record.data)
                job.port.send(encode(call))
            self._calls[self._last_call] = record, monotonic_ns()
        else:
            self._credit -= size
            job.port.send(encode(Event(job.submit.id, record.kind, record.data)))
        return True


def _exchange(job: int, record: Record) -> tuple[bytes, tuple[bytes, int], Pattern]:
    call = Call(job, WIDE, record.name, record.data)
    answer = Return(job, 1, record.data)
    return notice(record), (encode(call), wide_hole(call, "call")), pattern(answer, "call", "data")
