"""Buffers that a client parks in its pool page never cost anybody memory."""

import mmap
import os
import signal
from contextlib import ExitStack

import pytest

from offload_protocol import memfd
from tests.daemon.support import MIB, simulated, workers
from tests.rig.daemon import eventually
from tests.rig.raw import Raw
from tests.rig.users import ADA, BOB, dial_as, needs_root
from tests.simcuda import Device

pytestmark = [
    simulated,
    pytest.mark.own_daemon(
        devices=[Device(memory=128 * MIB)],
        config=f'[users.{ADA}]\ndevice_memory = "64MiB"',
        constants={"offloadd.supervisor.pool_page._MOST_HANDLES": 4},
    ),
]


class Pooling(Raw):
    def open_pool(self):
        descriptor = memfd.create("pool", 4096)
        self.words = memoryview(mmap.mmap(descriptor, 4096)).cast("Q")
        assert self.ask("open_pool", descriptors=[descriptor])["op"] == "ok"
        os.close(descriptor)
        return self

    def allocate(self, size, **fields):
        return self.ask("allocate", size=size, **fields)["handle"]


def needing(image, size):
    args = [{"kind": "map", "size": size}, {"kind": "map", "size": 8}]
    return {"image": image, "kernel": "address_of", "teams": [1], "threads": [1], "args": args}


@pytest.fixture
def connect(daemon):
    with ExitStack() as stack:

        def connect(uid=None):
            where = daemon.path if uid is None else dial_as(daemon.path, uid)
            return stack.enter_context(Pooling(where)).open_pool()

        yield connect


@needs_root
def test_a_quota_takes_back_only_the_users_own_buffers_and_only_when_it_is_reached(connect):
    parker, asker, bob = connect(ADA), connect(ADA), connect(BOB)
    hers = parker.words[511] = parker.allocate(40 * MIB)
    his = bob.words[0] = bob.allocate(2 * MIB)
    asker.allocate(10 * MIB)
    assert parker.words[511] == hers
    asker.allocate(40 * MIB)
    assert (parker.words[511], bob.words[0]) == (0, his)
    assert parker.ask("release", handle=hers)["code"] == "invalid_argument"
    assert "50 MiB used" in asker.ask("allocate", size=20 * MIB)["message"]


@needs_root
def test_a_full_device_takes_back_another_users_buffers(connect):
    parker, asker = connect(), connect(BOB)
    parker.words[3] = parker.allocate(100 * MIB)
    asker.allocate(100 * MIB)
    assert parker.words[3] == 0


@needs_root
def test_a_buffer_that_is_parked_while_a_job_waits_for_memory_is_found(daemon, connect):
    parker, asker = connect(), connect(BOB)
    buffer = parker.allocate(100 * MIB)
    asker.send("submit", launch=needing(asker.load(daemon), 100 * MIB))
    eventually(lambda: any(job.get("device") for job in parker.ask("jobs")["jobs"]))
    parker.words[0] = buffer
    assert asker.receive()["op"] == "done"


@needs_root
def test_room_that_a_parked_buffer_leaves_in_a_shared_chunk_is_used(connect):
    client = connect(ADA)
    client.allocate(62 * MIB)
    client.allocate(MIB)
    client.words[0] = client.allocate(MIB)
    client.allocate(MIB)
    assert client.words[0] == 0


def test_a_report_leaves_out_parked_memory(daemon, connect):
    client = connect()
    before = daemon.status().devices[0].memory_used
    client.words[0] = client.allocate(40 * MIB)
    assert daemon.status().devices[0].memory_used <= before


def test_parked_buffers_make_way_at_the_limit_on_handles(connect):
    client = connect()
    handles = [client.allocate(8) for _ in range(4)]
    assert client.ask("allocate", size=8)["code"] == "quota_exceeded"
    client.words[0] = handles[0]
    client.allocate(8)


def test_buffers_that_a_dead_worker_may_have_spoiled_are_taken_back(daemon, connect):
    client = connect()
    buffer = client.allocate(8)
    (pid,) = workers(daemon, user=daemon.connect().status().connections[0].user)
    client.words[0] = buffer
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: client.words[0] == 0)


def test_words_that_name_no_buffer_harm_nothing(daemon, connect):
    client = connect()
    image, buffer = client.load(daemon), client.allocate(8)
    for slot, word in enumerate([image, 2**64 - 1, 999, buffer, buffer]):
        client.words[slot] = word
    daemon.status()
    assert not any(client.words)
    assert client.ask("submit", launch={"image": image, "kernel": "nothing"})["op"] == "done"


@pytest.mark.parametrize(("size", "words"), [(8, "holds 8 bytes"), (8192, "exactly 4096")])
def test_a_page_of_another_size_is_refused(daemon, size, words):
    with Pooling(daemon.path) as client:
        descriptor = memfd.create("pool", size)
        assert words in client.ask("open_pool", descriptors=[descriptor])["message"]
        assert "needs a memfd" in client.ask("open_pool")["message"]
        client.open_pool()
        assert "already" in client.ask("open_pool", descriptors=[descriptor])["message"]
        os.close(descriptor)


def test_parked_buffers_make_way_when_the_driver_has_less_than_the_daemon_counts(
    start_daemon, target
):
    overestimate = {"offloadd.supervisor.model._SHARE_FOR_JOBS": 4}
    daemon = start_daemon(
        target,
        devices=[Device(memory=128 * MIB)],
        config="eviction = false",
        constants=overestimate,
    )
    with Pooling(daemon.path).open_pool() as client:
        client.words[0] = client.allocate(100 * MIB)
        buffer = client.allocate(100 * MIB)
        launch = needing(client.load(daemon), 100 * MIB)
        assert client.ask("allocate", size=100 * MIB)["code"] == "out_of_memory"
        assert client.ask("submit", launch=launch)["code"] == "out_of_memory"
        client.words[0] = buffer
        assert client.ask("submit", launch=launch)["op"] == "done"


@pytest.mark.parametrize("op", [{"op": "submit"}, {"op": "enqueue", "queue": 1}])
@pytest.mark.parametrize(
    "flaw",
    [
        {"segment": 99},
        {"launch": {"device": "nowhere"}},
        {"launch": {"reads": [{"size": 1, "argument": 3}]}},
    ],
    ids=["on arrival", "when placed", "in the worker"],
)
def test_a_refused_job_damages_only_a_buffer_that_it_was_to_initialize(connect, op, flaw):
    client = connect()
    buffer = client.allocate(8)
    launch = {"fills": [{"size": 8, "buffer": buffer}]} | flaw.get("launch", {})
    refused, read = op | flaw | {"launch": launch}, {"reads": [{"size": 8, "buffer": buffer}]}
    assert client.ask(**refused)["op"] == "failed"
    assert client.ask("submit", launch=read)["data"] == bytes(8)
    launch["initializes"] = True
    assert client.ask(**refused)["op"] == "failed"
    assert client.ask("submit", launch=read)["code"] == "buffer_damaged"


def test_a_malformed_job_that_initializes_is_only_refused(connect):
    client = connect()
    reply = client.ask("submit", launch={"initializes": True, "fills": [{"size": "eight"}]})
    assert reply["code"] == "invalid_argument"
    assert client.ask("submit", launch={})["op"] == "done"
