"""Chains that keep coming back become graphs, which must change nothing but the time taken."""

import ctypes
import struct
from pathlib import Path

import pytest

from offload_protocol.errors import DeviceFault
from offload_protocol.images import reader
from tests import simcuda
from tests.backends.contract.child import Child
from tests.backends.contract.rig import ONE, finish, start_bound, try_bound
from tests.backends.contract.targets import build, hardware_isa

OFTEN = 80
CLUSTERS = Path(__file__).with_name("clusters.cu")


def append_in_chains(rig, times, *, runs=5, quiet=True, module=None):
    out = rig.pinned(4 * (times * runs + 1))
    prepared = (module or rig.module).kernel("append").prepare(ONE, ONE, 0)
    # Some values change from one time to the next, and some don't.
    chains = [[time // (run + 1) for run in range(runs)] for time in range(times)]
    for values in chains:
        blocks = [struct.pack("Pi", out.device, value) for value in values]
        rig.stream.launch_each(prepared, blocks, 0, quiet)
        finish(rig.stream)
    assert out.ints[1 : times * runs + 1].tolist() == [value for each in chains for value in each]


def append_bound(rig, times, *, quiet=True):
    out = rig.pinned()
    prepared = rig.module.kernel("append").prepare(ONE, ONE, 0)
    bound = rig.stream.bind(prepared, struct.pack("Pi", out.device, 0), [], [])
    for time in range(times):
        ctypes.memmove(bound.params + 8, struct.pack("i", time // 2), 4)
        start_bound(rig.stream, bound, quiet)
        assert out.ints[: time + 2].tolist() == [time + 1, *(n // 2 for n in range(time + 1))]


def use_both(rig, times=OFTEN, quiet=True):
    append_in_chains(rig, times, quiet=quiet)
    append_bound(rig, times, quiet=quiet)


def sizes(directory, kind):
    return [int(nodes) for _, nodes in simcuda.events(directory, kind)]


def test_only_a_chain_that_keeps_coming_back_gets_a_graph(simulated, tmp_path):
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
    "lack", [{"missing": ["cuGraphLaunch"]}, {"refused": ["cuGraphInstantiateWithFlags"]}]
)
def test_chains_run_without_graphs(simulated, tmp_path, lack):
    child = simulated(**lack)
    child.run(use_both, 2 * OFTEN)
    assert sizes(tmp_path, "replay") == []


def meet_anothers_fault(rig):
    out = rig.pinned()
    prepared = rig.module.kernel("store").prepare(ONE, ONE, 0)
    stream, other = rig.streams(2)
    bound = stream.bind(prepared, struct.pack("P", out.device), [], [])
    for _ in range(OFTEN):
        start_bound(stream, bound, True)
    with pytest.raises(DeviceFault):
        rig.launch("store", "P", 16, stream=other)
        finish(other)
    assert try_bound(stream, bound, False), "it would pass for a suspect"


def test_a_graph_that_meets_an_earlier_fault_is_refused(simulated, tmp_path):
    simulated().run(meet_anothers_fault)
    assert sizes(tmp_path, "graph") == [2]


def make_graphs_of_every_length(rig):
    module = rig.load(rig.variant)
    for stream in rig.streams(4):
        prepared = module.kernel("count").prepare(ONE, ONE, 0)
        for runs in range(2, 65):
            for _ in range(9):
                stream.launch_each(prepared, [b""] * runs, 0, True)
            finish(stream)
    module.unload()


def test_graphs_are_limited_and_go_with_their_module(simulated, tmp_path):
    child = simulated()
    child.run(make_graphs_of_every_length)
    made = sizes(tmp_path, "graph")
    assert 100 < len(made) < 4 * 63
    child.run(make_graphs_of_every_length)
    assert sizes(tmp_path, "graph") == 2 * made


def raise_the_stack_limit(rig):
    """As a later module with deeper kernels does."""
    driver = rig.context._driver
    driver.call("grow stacks", "cuCtxSetLimit", driver.api.CUlimit.CU_LIMIT_STACK_SIZE, 8192)


def run_clusters(rig, image):
    module, out = rig.load(*reader.read(image.read_bytes())), rig.pinned()
    for _ in range(OFTEN):
        for name, size in ("alone", 1), ("in_pairs", 2):
            prepared = module.kernel(name).prepare((2, 1, 1), ONE, 0)
            bound = rig.stream.bind(prepared, struct.pack("P", out.device), [], [])
            start_bound(rig.stream, bound, True)
            assert out.ints[0] == size
    assert all(chain.graph for chain in prepared.chains._chains.values())
    module.unload()


def test_on_hardware_graphs_keep_their_clusters_and_wait_for_no_other_kernel(tmp_path):
    isa = hardware_isa("cuda")
    (tmp_path / "image").write_bytes(build(isa))
    with Child("cuda", tmp_path / "image", {}) as child:
        child.run(use_both)
        child.run(use_beside_a_running_kernel)
        child.run(raise_the_stack_limit)
        child.run(use_beside_a_running_kernel)
        if int(isa.removeprefix("sm_")) >= 90:
            (tmp_path / "clusters").write_bytes(build(isa, CLUSTERS))
            child.run(run_clusters, tmp_path / "clusters")
        child.run(meet_anothers_fault)
