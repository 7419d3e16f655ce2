"""Each optional driver call has a way round it. The contract suite runs with all of them absent."""

import mmap
import os
from collections.abc import Callable

import pytest

from offload_protocol import _native, memfd
from offload_protocol.errors import OffloadError, OutOfMemory
from offloadd.backends.base import GRANULE, RESIDENT_BASE, Stranded
from offloadd.backends.cuda.driver import OPTIONAL
from tests.backends.contract.cases import each_target, in_child
from tests.backends.contract.child import Child
from tests.backends.contract.rig import Rig
from tests.backends.contract.targets import build, hardware_isa

Simulated = Callable[..., Child]


def run_on_resident_memory(rig: Rig) -> bool:
    """Whether the memory could be passed to another process."""
    address, descriptor = rig.context.create_resident(RESIDENT_BASE, GRANULE)
    teams, threads = rig.module.kernel("store").occupancy(0)
    rig.launch("store", "P", address, teams=(teams, 1, 1), threads=(threads, 1, 1))
    assert rig.read(address, 4).tolist() == [1, 0, 0, 0]
    rig.context.unmap_resident(address, GRANULE)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


@pytest.mark.parametrize("feature", OPTIONAL)
def test_one_missing_call_turns_off_its_whole_feature_and_no_other(
    simulated: Simulated, feature: str
) -> None:
    exported = simulated(missing=OPTIONAL[feature][-1:]).run(run_on_resident_memory)
    assert exported == (feature != "exportable_memory")


def test_calls_that_exist_and_refuse_fall_back_too(simulated: Simulated) -> None:
    child = simulated(refused=["cuStreamWriteValue32", "address-hint"])
    assert not child.run(run_on_resident_memory)


@pytest.mark.parametrize(("granularity", "exported"), [(64 << 10, True), (4 << 20, False)])
def test_resident_memory_works_whatever_the_drivers_granularity(
    simulated: Simulated, granularity: int, exported: bool
) -> None:
    assert simulated(granularity=granularity).run(run_on_resident_memory) == exported


def pin_too_much(rig: Rig) -> None:
    with pytest.raises(OutOfMemory, match="can't pin 4194304 bytes of host memory: the host has"):
        rig.pinned(4 << 20)
    rig.pinned(1 << 20)


def test_a_failed_pin_blames_the_host_and_not_the_device(simulated: Simulated) -> None:
    simulated(largest_pin=1 << 20).run(pin_too_much)


def pin_missing_pages(rig: Rig) -> None:
    """Pages past the end of a file can't be pinned, as if the host had run out of them."""
    descriptor = memfd.empty("shrunk")
    os.ftruncate(descriptor, 4 << 20)
    memory = mmap.mmap(descriptor, 4 << 20)
    os.ftruncate(descriptor, 0)
    with pytest.raises(OffloadError, match="can't pin 4194304 bytes of host memory") as caught:
        rig.context.register(_native.address(memory), len(memory))
    print(caught.value)
    assert "device" not in str(caught.value)
    rig.pinned(4 << 20)


@pytest.mark.gpu
def test_on_hardware_a_failed_pin_does_not_blame_the_device(tmp_path) -> None:
    (tmp_path / "image").write_bytes(build(hardware_isa("cuda")))
    with Child("cuda", tmp_path / "image", {}) as child:
        child.run(pin_missing_pages)


def meet_an_unknown_status(rig: Rig) -> None:
    rig.stream._query = lambda _: 999  # It does not say that the kernels have stopped.
    with pytest.raises(Stranded, match="999"):
        rig.stream.check()


def test_a_stream_that_cannot_be_queried_is_stranded(simulated: Simulated) -> None:
    simulated().run(meet_an_unknown_status)


def compare_geometries(rig: Rig) -> None:
    driver = rig.context._driver
    requests = [
        (rig.module.kernel(name), shared, threads, most)
        for name in ("saxpy", "exchange", "deep", "tell")
        for shared in (0, 5000, 40_000, 90_000, 1 << 20)
        for threads, most in ((0, 0), (0, 100), (0, 7), (1, 0), (96, 0), (200, 0))
    ]
    features = driver.features
    assert "occupancy" in features
    calculated = [kernel.occupancy(*request) for kernel, *request in requests]
    driver.features -= {"occupancy"}
    try:
        for (kernel, *request), expected in zip(requests, calculated, strict=True):
            estimated = kernel.occupancy(*request)
            assert estimated == expected
    finally:
        driver.features = features


@each_target(lambda target: target.name in ("simulated-cuda", "cuda-cubin"))
@in_child
def test_geometry_from_attributes_agrees_with_the_calculator(rig: Rig) -> None:
    compare_geometries(rig)


def heavy_kernel(rig: Rig) -> tuple[int, int, tuple[int, int]]:
    compare_geometries(rig)
    kernel = rig.module.kernel("saxpy")
    return kernel.limits.registers, kernel.limits.max_threads, kernel.occupancy(0)


def test_registers_limit_the_team(simulated: Simulated) -> None:
    child = simulated(registers={"saxpy": 128, "deep": 255, "tell": 40})
    assert child.run(heavy_kernel) == (128, 512, (2, 512))
