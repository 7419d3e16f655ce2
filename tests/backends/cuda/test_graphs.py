"""Batches that keep coming back become graphs, which must change nothing but the time taken."""

import os
from pathlib import Path

import numpy as np
import pytest

from offload_protocol.errors import DeviceFault, InvalidArgument
from offload_protocol.images import reader
from offloadd.backends.base import GRANULE
from tests import simcuda
from tests.backends.contract.batch import Batch, constant
from tests.backends.contract.child import Child
from tests.backends.contract.rig import Pinned, finish, wait_for
from tests.backends.contract.targets import build, hardware_isa

OFTEN = 80
BUDGET = 512
CLUSTERS = Path(__file__).with_name("clusters.cu")


def append_in_runs(rig, times, *, runs=5, quiet=True):
    out, append = rig.pinned(4 * (times * runs + 1)), rig.module.kernel("append")
    # Some values change from one time to the next, and some don't.
    rows = [[time // (run + 1) for run in range(runs)] for time in range(times)]
    for values in rows:
        batch = Batch()
        for value in values:
            batch.launch(append, "Pi", out.device, value)
        batch.start(rig.stream, quiet=quiet)
        finish(rig.stream)
    assert out.ints[1 : times * runs + 1].tolist() == [value for row in rows for value in row]


def append_and_signal(rig, times, *, quiet=True):
    out, append = rig.pinned(), rig.module.kernel("append")
    for time in range(times):
        batch = Batch().launch(append, "Pi", out.device, time // 2)
        wait_for(rig.stream, batch.start(rig.stream, signal=True, quiet=quiet))
        assert out.ints[: time + 2].tolist() == [time + 1, *(n // 2 for n in range(time + 1))]


def use_both(rig, times=OFTEN, quiet=True):
    append_in_runs(rig, times, quiet=quiet)
    append_and_signal(rig, times, quiet=quiet)


def sizes(directory, kind):
    return [int(nodes) for _, nodes in simcuda.events(directory, kind)]


def test_only_a_batch_that_keeps_coming_back_gets_a_graph(simulated, tmp_path):
    child = simulated()
    child.run(use_both, 5)
    assert sizes(tmp_path, "graph") == []
    child.run(use_both)
    assert sizes(tmp_path, "graph") == [5, 2]
    assert sizes(tmp_path, "replay") == [5] * (OFTEN + 5 - 8) + [2] * (OFTEN + 5 - 64)


def use_beside_a_running_kernel(rig):
    with rig.holding(rig.streams(2)[1]):
        use_both(rig, quiet=False)


def test_a_graph_is_used_beside_a_running_kernel_but_never_made_there(simulated, tmp_path):
    child = simulated()
    child.run(use_beside_a_running_kernel)
    assert sizes(tmp_path, "graph") == []
    child.run(use_both, 1)
    child.run(use_beside_a_running_kernel)
    assert len(sizes(tmp_path, "replay")) == 2 * (1 + OFTEN)
    assert simcuda.events(tmp_path, "wait") == []


@pytest.mark.parametrize(
    "lack",
    [
        {"missing": ["cuGraphLaunch"]},
        {"refused": ["cuGraphInstantiateWithFlags"]},
        {"refused": ["cuStreamWriteValue32"]},
    ],
)
def test_batches_run_without_graphs(simulated, tmp_path, lack):
    child = simulated(**lack)
    child.run(use_both, 2 * OFTEN)
    assert sizes(tmp_path, "replay") == []


def piece(rig, address, value=0, *, priority=0):
    """Captured work of three nodes."""
    batch = Batch(captured=True).fill(address, 8, value, 4).copy(address + 8, address, 8)
    return batch.launch(rig.module.kernel("store"), "P", address, priority=priority)


def replay_two_pieces(rig):
    memory, (stream, other) = rig.context.allocate(GRANULE), rig.streams(2)
    first, second = piece(rig, memory, 5), piece(rig, memory, 6)
    with rig.holding(other):
        assert first.offer(stream, quiet=False) == constant("wants_quiet")
    assert first.offer(stream) == 0
    finish(stream)
    assert second.offer(stream) == 0
    with rig.holding(other):
        for batch, value in [(first, 5), (second, 6)] * 3:
            assert batch.offer(stream, quiet=False) == 0
            assert rig.read(memory, 16).view("i4").tolist() == [1, value, value, value]
    assert piece(rig, memory, 5, priority=1).offer(stream) == constant("declined")


def test_each_captured_piece_gets_its_own_graph_at_once(simulated, tmp_path):
    simulated().run(replay_two_pieces)
    assert sizes(tmp_path, "graph") == [3, 3]


def offer_a_piece_that_fails(rig):
    batch = piece(rig, rig.context.allocate(GRANULE))
    assert batch.offer(rig.stream) == constant("declined")
    assert batch.offer(rig.stream, quiet=False) == constant("declined")


def test_a_piece_whose_graph_failed_does_not_ask_for_quiet_again(simulated):
    simulated(refused=["cuGraphInstantiateWithFlags"]).run(offer_a_piece_that_fails)


def replace_the_memory_of_a_piece(rig):
    address, (stream, other) = rig.resident_address(), rig.streams(2)
    batch = piece(rig, address, 9)
    for _ in range(2):
        os.close(rig.context.create_resident(address, GRANULE)[1])
        assert batch.offer(stream) == 0
        assert rig.read(address, 16).view("i4").tolist() == [1, 9, 9, 9]
        with rig.holding(other):
            rig.context.unmap_resident(address, GRANULE)
    scratch, pinned = rig.context.allocate(GRANULE), Pinned(rig.context, 16)
    for batch, release in [
        (piece(rig, scratch), lambda: rig.context.free(scratch, GRANULE)),
        (piece(rig, pinned.device), lambda: rig.context.unregister(pinned.host)),
    ]:
        assert batch.offer(stream) == 0
        finish(stream)
        release()
        assert batch.offer(stream, quiet=False) == constant("wants_quiet")


def test_a_graph_goes_with_its_memory_and_is_destroyed_only_when_quiet(simulated, tmp_path):
    simulated().run(replace_the_memory_of_a_piece)
    assert sizes(tmp_path, "graph") == [3] * 4
    assert sizes(tmp_path, "destroy") == [3] * 3
    assert simcuda.events(tmp_path, "wait") == []


def refuse_an_update(rig):
    append_and_signal(rig, OFTEN)
    out = rig.pinned()
    too_wide = Batch().launch(rig.module.kernel("append"), "Pi", out.device, 1, threads=(64, 64, 1))
    with pytest.raises(InvalidArgument):
        too_wide.start(rig.stream, signal=True)
    finish(rig.stream)
    assert not out.ints.any()
    append_and_signal(rig, OFTEN)


def test_a_launch_that_its_graph_refuses_fails_alone(simulated):
    simulated().run(refuse_an_update)


def meet_anothers_fault(rig):
    stream, other = rig.streams(2)
    batch = Batch().launch(rig.module.kernel("store"), "P", rig.pinned().device)
    for _ in range(OFTEN):
        fence = batch.start(stream, signal=True)
        wait_for(stream, fence)
    with pytest.raises(DeviceFault):
        rig.launch("store", "P", 16, stream=other)
        finish(other)
    assert batch.offer(stream, signal=fence + 1, quiet=False) > 0, "it would pass for a suspect"
    assert stream.passed(fence) and not stream.passed(fence + 1)


def test_a_graph_that_meets_an_earlier_fault_is_refused(simulated, tmp_path):
    simulated().run(meet_anothers_fault)
    assert sizes(tmp_path, "graph") == [2]


def make_graphs_of_every_length(rig):
    module = rig.load(rig.variant)
    for stream in rig.streams(4):
        batch = Batch().launch(module.kernel("count"))
        for _ in range(63):
            batch.launch(module.kernel("count"))
            for _ in range(9):
                batch.offer(stream)
            finish(stream)
    module.unload()


def test_graphs_are_limited_and_go_with_their_module(simulated, tmp_path):
    child = simulated()
    child.run(make_graphs_of_every_length)
    made = sizes(tmp_path, "graph")
    assert 100 < len(made) < 4 * 63
    child.run(make_graphs_of_every_length)
    assert sizes(tmp_path, "graph") == 2 * made
    assert sorted(sizes(tmp_path, "destroy")) == sorted(2 * made)


def take_turns(rig, values, rounds, burst=1):
    """Offers a different piece for each value."""
    if not hasattr(rig, "memory"):
        rig.memory = rig.context.allocate(GRANULE)
    batches = [
        Batch(captured=True).fill(rig.memory, 4, n, 4).fill(rig.memory, 1, 0, 1) for n in values
    ]
    for _ in range(rounds):
        for batch in batches:
            for _ in range(burst):
                batch.offer(rig.stream)
    finish(rig.stream)


def test_more_batches_than_fit_do_not_thrash_and_idle_graphs_make_room(simulated, tmp_path):
    child = simulated()
    child.run(take_turns, range(2560), 4)
    assert len(sizes(tmp_path, "graph")) == BUDGET
    assert sizes(tmp_path, "destroy") == []
    child.run(take_turns, range(5000, 5010), 2)
    assert len(sizes(tmp_path, "graph")) == BUDGET + 10
    assert len(sizes(tmp_path, "destroy")) == 10


def test_batches_that_come_in_bursts_stop_evicting_each_other(simulated, tmp_path):
    child = simulated()
    child.run(take_turns, range(600), 3, 3)
    made = len(sizes(tmp_path, "graph"))
    child.run(take_turns, range(600), 6, 3)
    assert len(sizes(tmp_path, "graph")) == made


def raise_the_stack_limit(rig):
    """As a later module with deeper kernels does."""
    driver = rig.context._driver
    driver.call("grow stacks", "cuCtxSetLimit", driver.api.CUlimit.CU_LIMIT_STACK_SIZE, 8192)


def run_clusters(rig, image):
    module, out = rig.load(*reader.read(image.read_bytes())), rig.pinned()
    for _ in range(OFTEN):
        for name, size in ("alone", 1), ("in_pairs", 2):
            batch = Batch().launch(module.kernel(name), "P", out.device, teams=(2, 1, 1))
            fence = batch.start(rig.stream, signal=True)
            wait_for(rig.stream, fence)
            assert out.ints[0] == size
    assert batch.offer(rig.stream, signal=fence + 1) == 0, "it has no graph"
    wait_for(rig.stream, fence + 1)
    rig.stream.last_fence += 1
    module.unload()


@pytest.mark.gpu
def test_on_hardware_graphs_keep_their_clusters_and_wait_for_no_other_kernel(tmp_path):
    isa = hardware_isa("cuda")
    (tmp_path / "image").write_bytes(build(isa))
    with Child("cuda", tmp_path / "image", {}) as child:
        child.run(use_both)
        child.run(use_beside_a_running_kernel)
        child.run(replay_two_pieces)
        child.run(replace_the_memory_of_a_piece)
        child.run(raise_the_stack_limit)
        child.run(use_beside_a_running_kernel)
        if int(isa.removeprefix("sm_")) >= 90:
            (tmp_path / "clusters").write_bytes(build(isa, CLUSTERS))
            child.run(run_clusters, tmp_path / "clusters")
        child.run(meet_anothers_fault)


def copy_in_and_out(rig, size):
    """By way of device memory, between offsets that change, with a kernel in the middle."""
    source, target, out = rig.pinned(8192), rig.pinned(8192), rig.pinned()
    memory, append = rig.context.allocate(GRANULE), rig.module.kernel("append")
    for time in range(OFTEN):
        start, end = time % 5, time % 3
        source.bytes[:], target.bytes[:] = np.arange(time, time + 8192) % 255 + 1, 0
        batch = Batch().brief_copy(memory, source.host + start, size, to_host=False)
        batch.launch(append, "Pi", out.device, time)
        batch.brief_copy(target.host + end, memory, size, to_host=True)
        wait_for(rig.stream, batch.start(rig.stream, signal=True))
        assert target.bytes[end:][:size].tolist() == source.bytes[start:][:size].tolist()
        assert np.count_nonzero(target.bytes) == size


@pytest.mark.parametrize("size", [1, 1028, 4096, 4097])
def test_small_copies_become_kernels_and_join_the_graph(simulated, tmp_path, size):
    simulated().run(copy_in_and_out, size)
    # The last of the three kernels signals the fence, which so needs no node.
    assert sizes(tmp_path, "graph") == ([3] if size <= 4096 else [])
    assert set(sizes(tmp_path, "copy_kernel")) == ({size} if size <= 4096 else set())


def download_with_fences(rig):
    """Each download must be whole by the time that its fence is seen."""
    memory, target = rig.context.allocate(GRANULE), rig.pinned(4096)
    for time in range(1, 2000):
        size, byte = (4, 4095, 4096)[time % 3], time % 255 + 1
        rig.stream.fill(memory, size, byte, 1)
        fence = (
            Batch().brief_copy(target.host, memory, size, to_host=True).copy_and_signal(rig.stream)
        )
        wait_for(rig.stream, fence)
        assert (target.bytes[:size] == byte).all()


def test_a_small_download_signals_its_own_fence(simulated):
    simulated().run(download_with_fences)


@pytest.mark.gpu
def test_on_hardware_small_copies_are_whole_when_their_fence_passes(tmp_path):
    (tmp_path / "image").write_bytes(build(hardware_isa("cuda")))
    with Child("cuda", tmp_path / "image", {}) as child:
        child.run(download_with_fences)
        for size in 1, 1028, 4095, 4096:
            child.run(copy_in_and_out, size)
