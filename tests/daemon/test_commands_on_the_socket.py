"""The supervisor's part in queues: their order across workers, their limits, and their faults."""

import os
import signal
import struct

import pytest

from tests.daemon.support import on_host, simulated, workers
from tests.rig.daemon import eventually
from tests.rig.raw import Raw

WINDOW = 40
ONE = {"teams": [1], "threads": [1]}

pytestmark = pytest.mark.own_daemon(devices=["sm_90"] * 2, config=f"window = {WINDOW}")


class Queuing(Raw):
    """`state` and `gate` are buffers of one word."""

    def __init__(self, daemon):
        super().__init__(daemon.path)
        self.image = self.load(daemon)
        self.state, self.gate, self.count = (self.ask("allocate", size=4)["handle"] for _ in "abc")

    def kernel(self, name, *args, **more):
        described = [
            {"kind": "value", "size": len(arg)}
            if isinstance(arg, bytes)
            else {"kind": "buffer", "buffer": arg, "readonly": arg == self.gate}
            for arg in args
        ]
        launch = {"image": self.image, "kernel": name, "args": described, **ONE, **more}
        return {"launch": launch, "values": b"".join(a for a in args if isinstance(a, bytes))}

    def step(self, k, **more):
        return self.kernel("step", struct.pack("q", 1), self.state, struct.pack("I", k), **more)

    def hold(self, kernel="hold"):
        return self.kernel(kernel, self.gate, self.count)

    def read(self):
        return {"launch": {"reads": [{"size": 4, "buffer": self.state}]}}

    def open_gate(self):
        write = {"writes": [{"size": 4, "buffer": self.gate}]}
        return self.send("submit", launch=write, data=b"\1\0\0\0")

    def finals(self, *ids):
        replies = {}
        while not replies.keys() >= set(ids):
            reply = self.receive()
            assert reply["id"] not in replies
            replies[reply["id"]] = reply
        return [replies[id] for id in ids]


@pytest.fixture
def raw(daemon):
    with Queuing(daemon) as raw:
        yield raw


def stepped(*ks):
    state = 0
    for k in ks:
        state = (state * 31 + k) % 2**32
    return struct.pack("I", state)


def wait_until_one_runs(daemon):
    client = daemon.connect()
    eventually(lambda: any(job.state == "running" for job in client.jobs().jobs))


def start_holding(daemon, raw, kernel="hold", **fields):
    id = raw.send("enqueue", queue=1, **raw.hold(kernel), **fields)
    wait_until_one_runs(daemon)
    return id


def test_commands_run_in_order_and_a_refused_one_holds_up_nothing(raw):
    assert raw.welcome["queues"] == 63
    ids = [raw.send("enqueue", queue=1, **raw.step(k)) for k in range(1, 10)]
    refused = raw.send("enqueue", queue=1, **raw.kernel("step"))
    ids += [raw.send("enqueue", queue=1, **raw.step(10)), raw.send("enqueue", queue=1, launch={})]
    read = raw.send("submit", wait=[[1, ids[-1]]], **raw.read())
    failure, result, *rest = raw.finals(refused, read, *ids)
    assert failure["code"] == "invalid_argument"
    assert {reply["op"] for reply in rest} == {"done"}
    assert result["data"] == stepped(*range(1, 11))


@simulated
def test_a_queue_keeps_its_order_when_its_commands_go_to_different_devices(raw):
    ids = [
        raw.send("enqueue", queue=1, **raw.step(k, device=f"cuda:{k // 3 % 2}")) for k in range(12)
    ]
    result, *rest = raw.finals(raw.send("enqueue", queue=1, **raw.read()), *ids)
    assert [reply["ran"]["device"] for reply in rest] == [f"cuda:{k // 3 % 2}" for k in range(12)]
    assert result["data"] == stepped(*range(12))


def test_follows_and_wait_order_jobs_and_queues_and_cancel_spares_a_command(raw):
    held = raw.send("submit", **raw.hold())
    first = raw.send("enqueue", queue=1, follows=[held], **raw.step(1))
    second = raw.send("enqueue", queue=2, wait=[[1, first]], **raw.step(2))
    third = raw.send("submit", wait=[[2, second]], **raw.step(3))
    read = raw.send("enqueue", queue=3, follows=[third], **raw.read())
    raw.send("cancel", job=first)
    assert raw.ask("enqueue", queue=4, **raw.read())["data"] == stepped()
    raw.open_gate()
    assert raw.finals(read)[0]["data"] == stepped(1, 2, 3)


def test_steps_may_name_kernels_of_several_images(daemon, raw):
    one, two = raw.step(1), raw.step(2, image=raw.load(daemon))
    steps = {"steps": [one["launch"], two["launch"]], **raw.read()["launch"]}
    reply = raw.ask("enqueue", queue=1, launch=steps, values=one["values"] + two["values"])
    assert reply["data"] == stepped(1, 2)


@on_host
def test_commands_have_a_window_of_their_own_with_room_for_a_reply(raw):
    ids = [raw.send("enqueue", queue=1, **raw.hold())]
    ids += [raw.send("enqueue", queue=1, launch={}) for _ in range(WINDOW - 1)]
    assert raw.ask("enqueue", queue=1, launch={})["code"] == "quota_exceeded"
    ids += [raw.send("enqueue", queue=1, launch={}, reply=True), raw.open_gate()]
    assert {reply["op"] for reply in raw.finals(*ids)} == {"done"}


def test_a_fault_fails_the_commands_in_its_worker_and_names_the_kernel(daemon, raw):
    faulty = start_holding(daemon, raw, "bad_access")
    behind = raw.send("enqueue", queue=1, launch={})
    # The fault may come before the write's reply does.
    _, *replies = raw.finals(raw.open_gate(), faulty, behind)
    for reply in replies:
        assert (reply["code"], "'bad_access'" in reply["message"]) == ("device_fault", True)
    assert raw.ask("enqueue", queue=1, **raw.hold())["code"] == "buffer_damaged"
    assert raw.ask("enqueue", queue=1, **raw.step(1))["op"] == "done"


def test_a_command_is_never_run_again(daemon, raw):
    spinning = raw.send("enqueue", queue=1, **raw.kernel("spin", struct.pack("d", 60)))
    wait_until_one_runs(daemon)
    for pid in workers(daemon):
        os.kill(pid, signal.SIGKILL)
    (reply,) = raw.finals(spinning)
    assert (reply["code"], "'spin'" in reply["message"]) == ("worker_lost", True)


def test_a_time_out_and_an_operator_can_stop_a_command(daemon, raw):
    timed = raw.ask("enqueue", queue=1, timeout=0.05, **raw.kernel("spin", struct.pack("d", 60)))
    assert timed["code"] == "job_timeout"
    running = start_holding(daemon, raw)
    held = raw.send("enqueue", queue=2, wait=[[1, running]], launch={})
    for id in (held, running):
        cancel = raw.send("cancel_job", connection=raw.welcome["connection"], job=id)
        assert [r.get("code") for r in raw.finals(cancel, id)] == [None, "job_cancelled"]
