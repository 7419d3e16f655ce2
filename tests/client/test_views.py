"""Views of buffers: NumPy's elements, program order where they overlap, and no waits elsewhere."""

import random

import numpy as np
import pytest

import offload
from tests.client.aio_rig import on_both
from tests.daemon.support import kill_shared_workers
from tests.rig.daemon import eventually
from tests.rig.jobs import ONE, state_of
from tests.rig.targets import SIMULATED

S = np.s_


def block():
    return np.arange(24, dtype=np.uint32).reshape(4, 3, 2)


class Held:
    """A job that counts as writing the view, and runs until it is released."""

    def __init__(self, client, plain, view):
        self._gate = client.zeros(1, np.int32)
        self.job = plain.kernel("hold").submit(self._gate, view.view(np.int32), **ONE)

    def release(self):
        self._gate.write(np.ones(1, np.int32), stream="gate")


def test_each_view_reads_writes_and_fills_what_numpy_would(client, plain):
    keys = [1, -1, S[1:3], S[2, 1:], S[3, 2, 1], S[...], S[2:2], S[9:], S[None, 1, ..., :]]
    keys += [S[1:2:5], S[np.int64(1), 0:1, 1], S[2:1:-1]]
    model = block()
    buffer = client.buffer(model)
    for k, key in enumerate(keys):
        view = buffer[key]
        np.testing.assert_array_equal(view.read(), model[key], strict=True)
        view.fill(k)
        plain.kernel("step").launch(view.size, view, 5, **ONE)
        model[key] = 31 * k + 5
        np.testing.assert_array_equal(buffer.read(), model)
        model[key] = block()[key]
        view.write(model[key])
        np.testing.assert_array_equal(buffer.read(), model)


def test_reshape_and_view_share_the_memory(client):
    buffer = client.buffer(block())
    for make in (
        lambda each: each.reshape(-1)[5:9],
        lambda each: each[1:].reshape((2, -1))[1][2:],
        lambda each: each[2].view(np.uint8)[1, 3:],
        lambda each: each.view(np.float64)[3],
    ):
        np.testing.assert_array_equal(make(buffer).read(), make(block()), strict=True)
    buffer.reshape(-1)[1:3].view(np.complex64).fill(1 + 2j)  # Aligned to only half an element.
    assert buffer.view(np.float32).read().ravel()[:3].tolist() == [0, 1, 2]


def test_large_views_are_copied_in_pieces_at_their_offset(client):
    data = np.arange(3 << 20, dtype=np.uint32)
    buffer = client.zeros(data.size + 2, np.uint32)
    buffer[1:-1].write(data)
    np.testing.assert_array_equal(buffer[2:].read(), np.pad(data[1:], (0, 1)))


def test_an_element_is_not_mistaken_for_its_value(client):
    flags = client.zeros(2, np.int32)
    for use in (lambda: bool(flags[0]), lambda: flags[0] == 0, lambda: 0 in flags):
        with pytest.raises(TypeError, match=r"read\(\)"):
            use()
    element = flags[1]
    assert flags and flags[:1] and element.reshape(1) and element in {element}
    assert element != flags[1] and element.read() == 0


def test_a_count_that_was_read_from_a_buffer_serves_as_a_size(client, plain):
    count = client.buffer(np.array([3], np.int32))[0].read()
    result = plain.kernel("nothing").submit(size=count, threads=count).result()
    assert (result.teams, result.threads) == ((1, 1, 1), (3, 1, 1))


def test_what_is_no_view_is_refused_with_advice(client):
    buffer = client.buffer(block())
    for attempt, words in [
        (lambda: buffer[:, 0], "not contiguous; take whole rows"),
        (lambda: buffer[::2], "not contiguous"),
        (lambda: buffer[::-1], "not contiguous"),
        (lambda: buffer[[0, 1]], "gather"),
        (lambda: buffer[True], "gather"),
        (lambda: buffer[::0], "whole numbers"),
        (lambda: buffer.reshape(5, -1), "can't take that shape"),
        (lambda: buffer.view(np.complex128), "whole number of complex128"),
        (lambda: buffer.reshape(-1).view(np.uint8)[1:5].view(np.float32), "not aligned"),
        (lambda: buffer[:2].write(buffer[1:3]), "overlap"),
    ]:
        with pytest.raises(offload.InvalidArgument, match=words):
            attempt()
    for key in 4, -5, S[0, 0, 0, 0]:
        with pytest.raises(IndexError):
            buffer[key]


@pytest.mark.parametrize("seed", range(2))
def test_overlapping_views_give_the_results_of_program_order(client, plain, seed):
    chance, step, copy = random.Random(seed), plain.kernel("step"), plain.kernel("copy_bytes")
    model = np.zeros(12, np.uint32)
    buffer = client.buffer(model)
    kept = {}

    def view(start, size):
        fresh = buffer[start : start + size]
        return kept.setdefault((start, size), fresh) if chance.random() < 0.7 else fresh

    for k in range(400):
        size = chance.choice([2, 4, 12])
        at, other = (chance.randrange(0, 13 - size, 2) for _ in range(2))
        target, expected = view(at, size), model[at : at + size]
        how = chance.choice(["submit", "submit", "launch"])
        match chance.randrange(12):
            case 0:
                np.testing.assert_array_equal(target.read(), expected)
            case 1:
                target.fill(k)
                expected[:] = k
            case 2 | 3 | 4 | 5 if abs(at - other) >= size:
                if k % 2:
                    target.write(view(other, size))
                else:
                    source = view(other, size).view(np.uint8)
                    getattr(copy, how)(4 * size, source, target.view(np.uint8), **ONE)
                expected[:] = model[other : other + size]
            case _:
                getattr(step, how)(size, target, k, **ONE)
                expected[:] = expected * 31 + k
    np.testing.assert_array_equal(buffer.read(), model)


def test_only_views_that_overlap_wait_for_each_other(client, plain):
    buffer, step = client.zeros(6, np.uint32), plain.kernel("step")
    step.submit(0, buffer, 0, **ONE).result()
    held = Held(client, plain, buffer[2:4])
    buffer[:2].write(np.uint32([5, 6]))
    assert buffer[:2].read().tolist() == [5, 6]
    overlapping = step.submit(4, buffer[:4], 1, **ONE)
    assert buffer[4:].read().tolist() == [0, 0]
    assert not overlapping.done()
    held.release()
    assert buffer.read().tolist() == [156, 187, 32, 1, 0, 0]


def test_a_graph_exchanges_rows_and_keeps_its_views(client):
    u, v = client.buffer(block()), client.zeros((4, 3, 2), np.uint32)
    with client.capture() as graph:
        v[0].write(u[-2])
        u[-2].fill(9)
    u.close()
    graph.launch()
    np.testing.assert_array_equal(v[0].read(), block()[-2])
    graph.launch()
    assert v.read().reshape(4, -1).sum(axis=1).tolist() == [54, 0, 0, 0]


def test_memory_is_not_reused_while_a_view_is_open_or_in_use(client, plain):
    buffer = client.buffer(np.uint32([1, 2]))
    view = buffer[1:]
    buffer.close()
    with pytest.raises(offload.InvalidArgument, match="closed"):
        buffer[0]
    first = client.zeros(2, np.uint32)
    assert view.read()[0] == 2
    held = Held(client, plain, view)
    last = plain.kernel("step").submit(1, view, 7, **ONE)
    view.close()
    second = client.zeros(2, np.uint32)
    held.release()
    last.result()
    assert first.read().tolist() == second.read().tolist() == [0, 0]


def test_a_view_of_a_variable_keeps_order_with_its_module(daemon, client):
    module = daemon.load(client, "globals.c")
    lowest = module.variable("total", np.uint8)[0]
    for amount, seconds in (0, 0.05), (258, 0.0):
        module.kernel("add_to_total").launch(amount, seconds, **ONE)
    assert lowest.read() == 3


def test_a_launch_on_a_view_fails_a_read_of_the_whole(client, plain):
    buffer = client.zeros(4, np.uint32)
    plain.kernel("step").launch(1, buffer[1:], 1, teams=1, threads=5000)
    with pytest.raises(offload.InvalidArgument):
        buffer.read()


def test_writing_a_part_does_not_mend_a_damaged_buffer(start_daemon):
    daemon = start_daemon(SIMULATED)
    client = daemon.connect()
    buffer = client.zeros(4, np.uint32)
    held = Held(client, daemon.load(client), buffer[:2])
    eventually(lambda: state_of(client, held.job) == "running")
    kill_shared_workers(daemon)
    with pytest.raises(offload.WorkerLost):
        held.job.result()
    with pytest.raises(offload.BufferDamaged):
        buffer[2:].write(np.uint32([1, 2]))
    buffer.reshape(2, 2).fill(3)
    assert buffer[1].read() == 3


def test_a_copy_from_a_damaged_buffer_neither_mends_nor_damages_its_target(client, talking):
    source, damaged, intact = (client.zeros(1, np.int64) for _ in range(3))
    for each in source, damaged:
        with pytest.raises(offload.CallbackError):
            talking.kernel("ask").submit(1, each, **ONE).result()
    intact.write(source)
    with pytest.raises(offload.BufferDamaged):
        client.synchronize()
    for each in damaged, intact:
        with pytest.raises(offload.BufferDamaged):
            each.write(source)
    assert intact.read()[0] == 0
    with pytest.raises(offload.BufferDamaged):
        damaged.read()


def test_views_follow_their_buffer_from_device_to_device(start_daemon):
    daemon = start_daemon(SIMULATED, devices=["sm_90", "sm_90"])
    client = daemon.connect()
    step = daemon.load(client).kernel("step")
    u, v = (client.zeros(4, np.uint32, device=f"cuda:{n}") for n in range(2))
    idle = u[2:]
    step.submit(2, u[:2], 1, **ONE, device="cuda:1").result()
    assert u.device == idle.device == "cuda:1"
    for _ in range(2):
        step.launch(2, idle, 2, **ONE, device="cuda:0")
        v[:2].write(u[1:3])
    assert (u.read().tolist(), v.read().tolist()) == ([1, 1, 64, 64], [1, 64, 0, 0])


@on_both
async def test_the_async_client_has_views(rig):
    buffer = await rig.client.buffer(block())
    await buffer[0].write(buffer[-1])
    await buffer.reshape(-1)[1:3].fill(0)
    await rig.submit("step", 1, buffer[0, 0], 1)
    assert (await buffer[0].view(np.int32).read()).ravel().tolist() == [559, 0, 0, 21, 22, 23]
