"""A closed buffer's memory serves a new one, and that never shows."""

from functools import partial

import numpy as np
import pytest

import offload
from offload_protocol import messages
from tests.client.test_launch import hold
from tests.daemon.support import kill_shared_workers
from tests.rig.daemon import eventually
from tests.rig.jobs import ONE, Gate
from tests.rig.targets import HOST, SIMULATED

pytestmark = pytest.mark.parametrize("ring", [True])


def handle(buffer):
    return buffer._argument[0].handle


def find_routes(client, plain):
    """From now on, launches of these kernels, and fills, go straight to the ring."""
    gate = client.buffer(np.ones(1024, np.int32))
    for _ in range(20):
        plain.kernel("hold").launch(gate, gate[1:], **ONE)
        plain.kernel("copy_bytes").launch(0, gate, None, **ONE)
        gate.fill(1)
        client.synchronize()


def test_a_closed_buffer_is_reused_for_one_of_about_its_size_with_new_contents(client):
    first = client.buffer(np.full(1000, 7, np.int32))
    old = handle(first)
    first.close()
    smaller, larger = client.zeros(10, np.int32), client.zeros(1001, np.int32)
    assert old not in (handle(smaller), handle(larger))
    with client.zeros(499, np.float64) as zeros:
        assert handle(zeros) == old and not zeros.read(stream="elsewhere").any()
    with client.buffer(np.arange(998, dtype=np.int32)) as counted:
        assert handle(counted) == old and (counted.read() == np.arange(998)).all()


def test_a_buffer_with_unfinished_launches_is_reused_behind_them(client, plain):
    found, first = client.zeros(8, np.uint8), client.buffer(np.full(8, 7, np.uint8))
    find_routes(client, plain)
    release, old = hold(client, plain), handle(first)
    plain.kernel("copy_bytes").launch(8, first, found, **ONE)
    first.close()
    second = client.zeros(8, np.uint8)
    job = plain.kernel("step").submit(2, offload.tofrom(np.zeros(2, np.uint32)), 1, **ONE)
    job.result()
    release()
    assert handle(second) == old
    assert not second.read(stream="elsewhere").any() and (found.read() == 7).all()


def test_a_buffer_whose_launch_is_still_held_in_the_client_is_not_reused(client, plain):
    found, first = client.zeros(8, np.uint8), client.buffer(np.full(8, 7, np.uint8))
    gate, old = Gate(client, plain), handle(first)
    # The kernel's first launch asks where to go only once the job has ended.
    plain.kernel("copy_bytes").launch(8, first, found, after=gate.start(), **ONE)
    first.close()
    second = client.zeros(8, np.uint8)
    gate.open()
    assert handle(second) != old
    assert (found.read() == 7).all() and not second.read().any()


def test_old_contents_never_show_if_the_new_ones_are_lost_with_a_worker(start_daemon, ring):
    daemon = start_daemon(HOST)
    client = daemon.connect()
    plain = daemon.load(client)
    copy, found = plain.kernel("copy_bytes"), np.zeros(8, np.uint8)
    old = [client.buffer(np.full(8, 7, np.uint8)) for _ in range(2)]
    copy.submit(8, old[0], offload.from_(found.copy()), **ONE).result()
    find_routes(client, plain)
    hold(client, plain)
    for each in old:
        copy.launch(0, each, None, **ONE)
        each.close()
    filled, accepted = client.zeros(8, np.uint8), client.zeros(8, np.uint8)
    job = copy.submit(8, filled, offload.from_(found), **ONE)
    eventually(lambda: len(client.jobs().jobs) >= 6, "the arrival of all that work")
    kill_shared_workers(daemon)

    with pytest.raises(offload.WorkerLost):
        client.synchronize()
    for use in (job.result, filled.read, filled[:4].read, lambda: copy.launch(0, filled, None)):
        with pytest.raises(offload.BufferDamaged, match="could not be written"):
            use()
    assert not found.any()
    filled.fill(1)
    accepted.accept()
    assert (filled.read() == 1).all() and (accepted.read() == 7).all()


def test_old_contents_never_show_if_the_new_ones_are_refused(daemon, client, plain, monkeypatch):
    copy, found = plain.kernel("copy_bytes"), np.zeros(8, np.uint8)
    with client.buffer(np.full(8, 7, np.uint8)) as old:
        copy.submit(8, old, offload.from_(found.copy()), **ONE).result()
        reused = handle(old)
    # A quota refuses the fill and admits the job only by chance, so this fill runs past the end.
    monkeypatch.setattr(messages, "Fill", partial(messages.Fill, offset=1 << 30))
    with daemon.suspended():
        zeros = client.zeros(8, np.uint8)
        job = copy.submit(8, zeros, offload.from_(found), **ONE)
    monkeypatch.undo()
    assert handle(zeros) == reused
    with pytest.raises(offload.BufferDamaged):
        job.result()
    assert not found.any()
    with pytest.raises(offload.InvalidArgument):
        client.synchronize()
    zeros.fill(1)
    assert (zeros.read() == 1).all()


def test_a_launch_that_is_held_in_the_client_sees_no_old_contents_either(start_daemon, ring):
    daemon = start_daemon(HOST)
    client = daemon.connect()
    plain = daemon.load(client)
    copy, gate = plain.kernel("copy_bytes"), Gate(client, plain)
    found, old = client.zeros(8, np.uint8), client.buffer(np.full(8, 7, np.uint8))
    find_routes(client, plain)
    slow, reused = gate.start(), handle(old)
    hold(client, plain)
    for _ in range(70):  # More than the device takes at once, so that the fill doesn't start.
        copy.launch(0, old, None, **ONE)
    old.close()
    zeros = client.zeros(8, np.uint8)
    copy.launch(0, found, None, after=slow, **ONE)
    copy.launch(8, zeros, found, **ONE)
    assert handle(zeros) == reused
    kill_shared_workers(daemon)
    gate.open()

    with pytest.raises(offload.WorkerLost):
        client.synchronize()
    assert not found.read().any()


@pytest.fixture
def unfilled(client, plain, monkeypatch):
    """A reused buffer of 8 bytes. Its fill runs past the end, and is refused after `release`."""
    old, count = client.buffer(np.full(8, 7, np.uint8)), client.zeros(1, np.int32)
    gate, reused = Gate(client, plain), handle(old)
    find_routes(client, plain)
    gate.start(count)
    plain.kernel("copy_bytes").launch(0, old, count, **ONE)  # It waits for that job.
    old.close()
    with monkeypatch.context() as patch:
        patch.setattr(messages, "Fill", partial(messages.Fill, offset=1 << 30))
        zeros = client.zeros(8, np.uint8)
    assert handle(zeros) == reused
    return zeros, gate.open


def test_a_fill_that_fails_does_not_mend_the_buffer(client, unfilled, monkeypatch):
    zeros, release = unfilled
    release()
    with pytest.raises(offload.InvalidArgument):
        client.synchronize()
    with monkeypatch.context() as patch, pytest.raises(offload.InvalidArgument):
        patch.setattr(messages, "Fill", lambda *_, fill=messages.Fill: fill(1 << 30, handle(zeros)))
        zeros.fill(1)
    with pytest.raises(offload.BufferDamaged):
        zeros.read()
    zeros.fill(2)
    assert (zeros.read() == 2).all()


def test_mending_a_buffer_shows_its_old_contents_to_no_earlier_job(client, plain, unfilled):
    (zeros, release), found = unfilled, np.zeros(8, np.uint8)
    copy = plain.kernel("copy_bytes")
    slow = plain.kernel("spin").submit(1.0, **ONE)
    job = copy.submit(8, zeros, offload.from_(found), after=slow, **ONE)
    release()
    eventually(lambda: job.done() or zeros._argument[0].uninitialized, "the fill's refusal")
    zeros.fill(1)
    with pytest.raises(offload.BufferDamaged):
        job.result()
    assert not found.any() and (zeros.read() == 1).all()
    with pytest.raises(offload.InvalidArgument):
        client.synchronize()


def test_a_buffer_with_an_unfinished_job_is_not_reused(client, plain):
    gate, count = Gate(client, plain), client.zeros(1, np.int32)
    job, old = gate.start(count), handle(count)
    count.close()
    assert handle(client.zeros(1, np.int32)) != old
    gate.open()
    job.result()


def test_memory_is_free_soon_after_its_launches_though_the_program_is_idle(start_daemon, ring):
    daemon = start_daemon(HOST, config='[limits]\ndevice_memory = "64MiB"')
    client, other = daemon.connect(), daemon.connect()
    plain, large = daemon.load(client), client.zeros(12 << 20, np.uint32)
    plain.kernel("spin").launch(0.2, **ONE)
    plain.kernel("step").launch(1, large, 1, **ONE)
    del large

    def fits():
        try:
            return other.zeros(48 << 20, np.uint8)
        except offload.QuotaExceeded:
            return None

    eventually(fits, "room for another connection's buffer")


def test_closed_buffers_of_queued_launches_never_use_up_the_quota(start_daemon, ring):
    daemon = start_daemon(HOST, config='[limits]\ndevice_memory = "64MiB"')
    client = daemon.connect()
    plain = daemon.load(client)
    found = client.zeros(4, np.uint32)
    for index, mebibytes in enumerate([20, 30, 40, 50]):
        plain.kernel("spin").launch(0.05, **ONE)
        with client.zeros(mebibytes << 18, np.uint32) as large:
            plain.kernel("step").launch(1, large, mebibytes, **ONE)
            plain.kernel("spin").launch(0.05, **ONE)
            found[index].write(large[0])
    assert found.read().tolist() == [20, 30, 40, 50]


def test_a_damaged_buffer_is_not_handed_on(client, talking):
    damaged = client.zeros(1, np.int64)
    with pytest.raises(offload.CallbackError):
        talking.kernel("ask").submit(1, damaged, **ONE).result()
    damaged.close()
    assert client.zeros(1, np.int64).read()[0] == 0


def test_a_buffer_is_reused_only_where_a_new_one_would_lie(start_daemon, ring):
    daemon = start_daemon(SIMULATED, devices=["sm_90", "sm_90"])
    client = daemon.connect()
    moved = client.zeros(1, np.uint32, device="cuda:0")
    daemon.load(client).kernel("step").submit(1, moved, 1, device="cuda:1", **ONE).result()
    moved.close()
    client.zeros(1, np.uint32, device="cuda:1").close()
    assert client.zeros(1, np.uint32, device="cuda:0").device == "cuda:0"
