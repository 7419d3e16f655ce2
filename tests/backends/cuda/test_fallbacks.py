"""Each optional driver call has a way round it. The contract suite runs with all of them absent."""

import os
import struct
from collections.abc import Callable

import pytest

from offload_protocol.errors import DeviceFault
from offloadd.backends.base import GRANULE, RESIDENT_BASE, Stranded
from offloadd.backends.cuda.driver import OPTIONAL
from tests.backends.contract.cases import each_target, in_child
from tests.backends.contract.child import Child
from tests.backends.contract.rig import ONE, Rig, finish, try_bound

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


def meet_a_fault_at_the_mark(rig: Rig) -> None:
    stream, out = rig.stream, rig.pinned()
    prepared = rig.module.kernel("store").prepare(ONE, ONE, 0)
    stream._set_words = lambda *_: 700  # As when the kernel faults before its mark is queued.
    stream.repeat(prepared, struct.pack("P", out.device), False)
    with pytest.raises(DeviceFault, match="700") as fault:
        stream.check()
    assert not isinstance(fault.value, Stranded)
    stream._query = lambda _: 999  # This one does not say that the kernels have stopped.
    with pytest.raises(Stranded, match="999"):
        stream.check()


def test_a_repeat_whose_mark_fails_does_not_pass_for_one_that_never_started(
    simulated: Simulated,
) -> None:
    simulated(refused=["cuStreamWriteValue32"]).run(meet_a_fault_at_the_mark)


def refuse_a_bound_launch(rig: Rig) -> None:
    stream, source, target = rig.stream, rig.pinned(1 << 20), rig.pinned(1 << 20)
    source.bytes[:] = 1
    too_wide = rig.module.kernel("store").prepare(ONE, (2048, 1, 1), 0)
    upload = target.device, source.host, 1 << 20
    bound = stream.bind(too_wide, struct.pack("P", target.device), [upload], [])
    assert try_bound(stream, bound, True)
    assert target.bytes[-1], "the upload could land after the job had been run another way"
    finish(stream)
    stream.check()


def test_a_bound_launch_that_is_refused_after_its_uploads_is_no_fault(simulated: Simulated) -> None:
    simulated().run(refuse_a_bound_launch)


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
