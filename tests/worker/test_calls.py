"""Native code relays only repeats of a checked call, and Python can take over at any point."""

import mmap
import os
import socket
from types import SimpleNamespace

import pytest

from offload_protocol import _native, memfd
from offload_protocol import messages as m
from offload_protocol.codec import decode_reply, encode
from offload_protocol.errors import CallbackError
from offloadd.worker._watch import Watch
from offloadd.worker.events import Events
from offloadd.worker.ports import RingPort
from tests.worker.test_channel import CALL, CONSUMED, DATA, MAILBOXES, REPLIES, Block, notice
from tests.worker.test_watch import NEVER, ring_ends

JOB = 300


class Talk:
    """A job whose kernel has made enough like calls, all through Python."""

    def __init__(self, size=3, name=b"f"):
        self.block, self.watch, self.size, self.name = Block(), Watch(), size, name
        descriptor, bell = memfd.create("ring", _native.RING_SIZE), socket.socket(socket.AF_UNIX)
        with bell:
            self.port = RingPort(descriptor, bell.fileno(), set())
        self.port.bell.close()
        self.client, _ = ring_ends(mmap.mmap(descriptor, _native.RING_SIZE))
        os.close(descriptor)
        self.watch.ring(print, self.port.ring)
        plan = SimpleNamespace(launch=m.Launch())
        job = SimpleNamespace(plan=plan, port=self.port, submit=SimpleNamespace(id=JOB))
        self.events = Events(job, self.block.channel, self.watch, repr, lambda: None)
        self.position = self.calls = 0
        while not self.events.repetitive:
            self.exchange_in_python()

    def call(self, body=None, kind=CALL):
        """Publishes the next call, whose data depends on its number, and gives its `return`."""
        mailbox, self.calls = self.calls % 32, self.calls + 1
        at = MAILBOXES + mailbox * 65536
        self.block.memory[at : at + self.size] = bytes([self.calls % 256]) * self.size
        body = body or notice(mailbox, self.size, self.name)
        self.block.publish(self.position % 4096, kind, body)
        self.position += -(-len(body) // 64)
        return m.Return(JOB, self.calls, bytes([255 - self.calls % 256] * self.size))

    def exchange_in_python(self):
        answer = self.call()
        self.events.pump()
        self.events.answer(answer)
        self.check(answer)

    def relay(self, until=NEVER):
        token = self.events.relay_natively(0, until)
        self.events.pump()
        return token

    def check(self, answer):
        """The client got that call, and the kernel has its answer."""
        number, mailbox = answer.call, (answer.call - 1) % 32
        data = bytes([number % 256]) * self.size
        assert decode_reply(self.client.pop()) == m.Call(JOB, number, self.name.decode(), data)
        assert self.block.memory[MAILBOXES + mailbox * 65536 :][: self.size] == answer.data
        assert self.block.word(REPLIES + 128 * mailbox) == (number - 1 + 32) ^ mailbox


@pytest.mark.parametrize(("size", "name"), [(0, b"f"), (3, "é".encode() * 100), (4096, b"f")])
def test_native_code_and_python_take_turns_past_the_end_of_the_ring(size, name):
    talk = Talk(size, name)
    while talk.position < 5000:
        answers = [talk.call() for _ in range(5)]
        for answer in answers:
            talk.client.push(encode(answer))
        assert talk.relay() is None
        for answer in answers:
            talk.check(answer)
        assert talk.block.word(CONSUMED) == talk.block.word(CONSUMED + 128) == talk.position
        talk.exchange_in_python()


def test_a_call_that_is_open_when_python_takes_over_is_sent_only_once():
    talk = Talk()
    answer = talk.call()
    talk.client.push(other := encode(m.Cancel(JOB)))
    assert talk.relay() is print
    assert talk.port.ring.pop() == other
    talk.events.answer(answer)
    talk.check(answer)
    assert talk.client.pop() is None


@pytest.mark.parametrize(
    "change", [{"job": JOB + 1}, {"call": 1}, {"data": b"ab"}, {"data": b"abcd"}, {"error": "no"}]
)
def test_any_other_answer_is_left_to_python(change):
    talk = Talk()
    answer = talk.call()
    for field, value in change.items():
        setattr(answer, field, value)
    talk.client.push(encode(answer))
    assert talk.relay() is print
    assert talk.port.ring.pop() == encode(answer)
    assert not talk.block.word(REPLIES + 128 * (talk.calls - 1))


@pytest.mark.parametrize(
    ("body", "kind", "sent"),
    [
        (notice(4, 3, b"g"), CALL, m.Call(JOB, 5, "g", b"\5\5\5")),
        (notice(4, 2), CALL, m.Call(JOB, 5, "f", b"\5\5")),
        (notice(4, 3), DATA, m.Event(JOB, "data", notice(4, 3))),
    ],
)
def test_any_other_record_is_left_to_python(body, kind, sent):
    talk = Talk()
    talk.call(body, kind)
    talk.relay()
    assert [decode_reply(each) for each in talk.client] == [sent]


def test_a_mailbox_that_does_not_exist_is_never_read():
    talk = Talk()
    talk.call(notice(32, 3))
    with pytest.raises(CallbackError, match="mailbox 32"):
        talk.relay()
    assert talk.client.pop() is None


def test_a_call_waits_for_room_and_leaves_that_for_final_replies():
    talk = Talk()
    while talk.port.has_room(0):
        talk.port.send(b"unread" * 100)
    talk.call()
    talk.relay()
    assert talk.events.stalled
    assert set(talk.client) == {b"unread" * 100}


def test_a_kernel_that_never_stops_calling_leaves_time_for_chores():
    talk = Talk()
    answers = [talk.call(), talk.call()]
    for answer in answers:
        talk.client.push(encode(answer))
    assert talk.relay(until=0) is None
    talk.check(answers[0])
    assert talk.port.ring.pop() == encode(answers[1])


def test_calls_that_overlap_stay_in_python():
    talk = Talk()
    for _ in range(5):
        answers = [talk.call(), talk.call()]
        talk.events.pump()
        for answer in answers:
            talk.events.answer(answer)
        assert not talk.events.repetitive


def test_large_calls_stay_in_python():
    talk = Talk()
    talk.size = 4097
    for _ in range(10):
        talk.exchange_in_python()
        assert not talk.events.repetitive
