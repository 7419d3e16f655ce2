"""The driver's hidden waits: the back end avoids them, and the simulator really has them."""

from collections.abc import Callable
from pathlib import Path

import pytest

from offload_protocol.errors import DeviceFault
from offload_protocol.images import reader
from offloadd.backends.base import GRANULE
from offloadd.backends.cuda import context
from tests import simcuda
from tests.backends.contract.child import Child
from tests.backends.contract.rig import Pinned, Rig, finish, wait_until
from tests.backends.contract.targets import build, hardware_isa

SERVICES = Path(__file__).with_name("services.cu")
TWINS = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include "twin.h"
#define OUT (**(int *const *)launch->params)
SIMCUDA_TWIN(use_printf) { printf("at %d\\n", ++OUT); }
SIMCUDA_TWIN(use_assert) { ++OUT; }
SIMCUDA_TWIN(use_malloc) { ++OUT; }
SIMCUDA_TWIN(use_free) { ++OUT; }

/* Runs until the driver has logged so many waits. */
SIMCUDA_TWIN(until_waited_for) {
  const struct { volatile int *state; int waits; } *p = launch->params;
  *p->state = 1;
  for (int seen = 0; seen < p->waits; usleep(1000)) {
    FILE *log = fopen(getenv("SIMCUDA_LOG"), "r");
    char line[100];
    for (seen = 0; fgets(line, sizeof line, log);) seen += !!strstr(line, " wait ");
    fclose(log);
  }
  *p->state = 2;
}
"""
WAITER = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry until_waited_for(.param .u64 state, .param .u32 waits) { ret; }
"""
# As a class with a virtual destructor does, it refers to `free` and not to `malloc`.
FREER = b"""
.version 7.0
.target sm_50
.address_size 64
.extern .func free(.param .b64 memory);
.visible .entry use_free(.param .u64 out)
{
    .reg .b64 %out, %null;
    ld.param.u64 %out, [out];
    ld.u64 %null, [%out];
    call free, (%null);
    st.u32 [%out], 1;
    ret;
}
"""

Simulated = Callable[..., Child]


@pytest.fixture
def services(tmp_path: Path) -> Path:
    simcuda.add_twin(tmp_path, simcuda.build_plain_twin(TWINS))
    (tmp_path / "services").write_bytes(build("ptx", SERVICES))
    return tmp_path / "services"


def use_services_beside_a_running_kernel(rig: Rig, services: Path) -> None:
    module, out = rig.load(*reader.read(services.read_bytes())), rig.pinned()
    stream, other = rig.streams(2)
    with rig.holding(other):
        for name in ("use_malloc", "use_assert", "use_printf"):
            rig.launch(name, "P", out.device, module=module)
        finish(stream)
        assert rig.take_output() == ""
        stream.flush_output()
        assert rig.take_output() == "at 3\n"


def test_first_printf_and_malloc_do_not_wait(
    simulated: Simulated, services: Path, tmp_path: Path
) -> None:
    simulated().run(use_services_beside_a_running_kernel, services)
    assert simcuda.events(tmp_path, "wait") == []


@pytest.mark.gpu
def test_first_printf_and_malloc_do_not_wait_on_hardware(services: Path, tmp_path: Path) -> None:
    (tmp_path / "image").write_bytes(build(hardware_isa("cuda")))
    with Child("cuda", tmp_path / "image", {}) as child:
        child.run(use_services_beside_a_running_kernel, services)


def free_beside_a_running_kernel(rig: Rig) -> None:
    module, out = rig.load(*reader.read(FREER)), rig.pinned()
    stream, other = rig.streams(2)
    with rig.holding(other):
        rig.launch("use_free", "P", out.device, module=module)
        finish(stream)
    assert out.ints[0] == 1


@pytest.mark.usefixtures("services")
def test_a_first_free_does_not_wait(simulated: Simulated, tmp_path: Path) -> None:
    simulated().run(free_beside_a_running_kernel)
    assert simcuda.events(tmp_path, "wait") == []


@pytest.mark.gpu
def test_a_first_free_does_not_wait_on_hardware(tmp_path: Path) -> None:
    (tmp_path / "image").write_bytes(build(hardware_isa("cuda")))
    with Child("cuda", tmp_path / "image", {}) as child:
        child.run(free_beside_a_running_kernel)


def provoke_every_wait(rig: Rig, services: Path) -> None:
    context.OwnKernels.prepare_heap_for = lambda *_: None
    module, out = rig.load(*reader.read(services.read_bytes())), rig.pinned()
    waiter = rig.load(*reader.read(WAITER))
    spare, scratch = rig.load(rig.variant), rig.context.allocate(GRANULE)
    pinned, code = Pinned(rig.context, 1), rig.context.compile(rig.variant)
    stream, other = rig.streams(2)

    def first_malloc() -> None:
        rig.launch("use_malloc", "P", out.device, module=module)
        finish(stream)

    calls = [
        first_malloc,
        lambda: rig.context.load(rig.variant, code),
        spare.unload,
        lambda: rig.context.free(scratch, GRANULE),
        lambda: rig.context.unregister(pinned.host),
    ]
    for count, call in enumerate(calls, 1):
        state = rig.pinned()
        rig.launch("until_waited_for", "Pi", state.device, count, module=waiter, stream=other)
        wait_until(state.ints.any, other)
        call()
        assert state.ints[0] == 2


def test_the_simulator_waits_where_a_real_driver_does(
    simulated: Simulated, services: Path, tmp_path: Path
) -> None:
    simulated().run(provoke_every_wait, services)
    assert [call for _, call in simcuda.events(tmp_path, "wait")] == [
        "first-launch",
        "cuModuleLoadData",
        "cuModuleUnload",
        "cuMemFree",
        "cuMemHostUnregister",
    ]


def overrun_an_allocation(rig: Rig) -> None:
    scratch = rig.context.allocate(GRANULE)
    resident, _ = rig.context.create_resident(rig.resident_address(), GRANULE)
    assert rig.read(scratch, GRANULE).all() and rig.read(resident, GRANULE).all()
    with pytest.raises(DeviceFault, match="illegal memory access"):
        rig.launch("store", "P", scratch + GRANULE)
        finish(rig.stream)
    for call in (
        rig.streams(2)[1].signal,
        lambda: rig.context.allocate(GRANULE),
        rig.module.unload,
    ):
        with pytest.raises(DeviceFault, match="illegal memory access"):
            call()


def test_simulated_memory_starts_dirty_and_a_fault_spoils_every_call(simulated: Simulated) -> None:
    simulated().run(overrun_an_allocation)
