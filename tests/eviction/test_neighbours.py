"""The daemon sees what programs outside it hold, and can make way for them."""

from contextlib import contextmanager

import numpy as np
import psutil
import pytest

import offload
from tests import simcuda
from tests.daemon.support import MIB, kill_shared_workers, workers
from tests.eviction.rig import Data, device, evicted, reload
from tests.rig.daemon import eventually
from tests.rig.jobs import check_saxpy
from tests.rig.raw import Raw
from tests.rig.targets import SIMULATED

pytestmark = pytest.mark.own_daemon(
    devices=[simcuda.Device(memory=128 * MIB)] * 2,
    shared_memory=True,
    nvml=True,
    refused=["device-nodes"],
)


@pytest.fixture
def target():
    return SIMULATED


def other_program(daemon, mebibytes, serial=0):
    return simcuda.other_program(daemon.directory, mebibytes * MIB, serial=serial)


def data_on_the_first_device(daemon, mebibytes, seed=1):
    return Data(daemon, daemon.connect(), mebibytes, seed, device="cuda:0")


@pytest.mark.parametrize("taken", [0, 1])
def test_work_goes_to_the_device_that_really_has_room(daemon, taken):
    with other_program(daemon, 100, serial=taken):
        eventually(lambda: daemon.status().devices[taken].memory_others >= 100 * MIB)
        assert daemon.connect().zeros(40 * MIB, np.uint8).device == f"cuda:{1 - taken}"


def test_buffers_are_evicted_by_the_real_free_memory_and_a_refusal_names_the_cause(daemon):
    first = data_on_the_first_device(daemon, 20)
    with other_program(daemon, 90):
        second = data_on_the_first_device(daemon, 20, seed=2)
        eventually(lambda: evicted(first.client) == 20)
        first.step()
        with pytest.raises(offload.OutOfMemory, match="other programs"):
            first.client.zeros(40 * MIB, np.uint8, device="cuda:0")
    second.step()
    assert evicted(first.client) == 0
    first.check()
    second.check()


def test_an_idle_time_gives_the_memory_back_to_the_driver(daemon):
    ours = data_on_the_first_device(daemon, 20)
    reload(daemon, 'evict_after = "200ms"')
    try:
        eventually(lambda: evicted(ours.client) == 20)
        assert device(daemon).memory_used == 0
        assert simcuda.memory_in_use(daemon.directory) < 10 * MIB
        with other_program(daemon, 115):
            ours.check()
            with pytest.raises(offload.OutOfMemory, match="other programs"):
                ours.look()
        # Pieces may have come back before the driver refused one. They are idle too.
        eventually(lambda: evicted(ours.client) == 20)
    finally:
        reload(daemon, "")
    assert ours.step().restored_bytes == 20 * MIB
    ours.check()


@pytest.mark.parametrize("measures", [True, False], ids=["refused", "cut short by the driver"])
def test_a_restore_that_another_program_leaves_no_room_for_is_completed_later(
    start_daemon, measures
):
    constants = {
        "offloadd.supervisor.free_memory.RECENT": 0 if measures else 1e6,
        "offloadd.supervisor.monitor._MEASURE_MEMORY_EVERY": 1e6,
    }
    devices = [simcuda.Device(memory=128 * MIB)]
    daemon = start_daemon(
        SIMULATED, config="spares = 0", constants=constants, devices=devices, shared_memory=True
    )
    ours = Data(daemon, daemon.connect(), 20)
    reload(daemon, 'spares = 0\nevict_after = "200ms"')
    eventually(lambda: evicted(ours.client) == 20)
    reload(daemon, "spares = 0")
    with other_program(daemon, 115):
        with pytest.raises(offload.OutOfMemory, match="other programs"):
            ours.look()
        ours.check()
    still_evicted = evicted(ours.client)
    assert (still_evicted == 20) == measures
    assert ours.step().restored_bytes == still_evicted * MIB > 0
    assert device(daemon).restored_bytes == 20 * MIB
    ours.check()


def test_an_evicted_buffer_goes_straight_to_another_device(daemon):
    ours = data_on_the_first_device(daemon, 20)
    _kept = daemon.connect().zeros(110 * MIB, np.uint8, device="cuda:0")
    eventually(lambda: evicted(ours.client) == 20)
    restores = device(daemon).restores
    part = ours.client.zeros(8, np.uint32, device="cuda:1")
    across_pieces = slice(6 * MIB // 4 - 4, 6 * MIB // 4 + 4)
    part.write(ours.buffer[across_pieces])
    assert np.array_equal(part.read(), ours.expected[across_pieces])
    ours.where = {}
    assert ours.step().device == "cuda:1"
    ours.check()
    assert device(daemon).restores == restores
    eventually(lambda: not device(daemon).memory_evicted)


def stop(pid):
    psutil.Process(pid).suspend()
    eventually(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)


@contextmanager
def stopped(pid):
    try:
        stop(pid)
        yield
    finally:
        psutil.Process(pid).resume()


def test_an_evicted_buffer_may_move_to_another_device_while_it_is_being_read(daemon):
    with Raw(daemon.path) as raw:
        buffer = raw.ask("allocate", size=20 * MIB, device="cuda:0")["handle"]
        word = [{"buffer": buffer, "size": 4}]
        raw.ask("submit", launch={"writes": word}, data=b"abcd")
        daemon.connect().zeros(110 * MIB, np.uint8, device="cuda:0").close()
        kill_shared_workers(daemon)  # So the next worker has to be given the evicted data.
        nothing = {"image": raw.load(daemon), "kernel": "nothing", "device": "cuda:0"}
        raw.ask("submit", launch=nothing)
        (pid,) = workers(daemon)
        launches = len(simcuda.events(daemon.directory, "launch"))

        # The worker stops once it has asked for the buffer, and before it hears the answer.
        with stopped(pid):
            read = raw.send("submit", launch={"reads": word})
            raw.send("submit", launch=nothing)
            raw.load(daemon)  # By its answer, both jobs have been passed on.
            with stopped(daemon.process.pid):
                psutil.Process(pid).resume()
                eventually(lambda: len(simcuda.events(daemon.directory, "launch")) > launches)
                stop(pid)
            raw.send("submit", launch=nothing | {"device": "cuda:1", "uses": [buffer]})
            while raw.receive()["id"] == read + 1:
                pass
        while (reply := raw.receive())["id"] != read:
            pass
    assert reply.get("data") == b"abcd", reply


def test_a_report_tells_ours_from_others_and_from_what_is_evicted(daemon):
    _first = data_on_the_first_device(daemon, 20)
    with other_program(daemon, 90):
        _second = data_on_the_first_device(daemon, 20)

        def is_still():
            report = device(daemon)
            figures = report.memory_used, report.memory_others, report.memory_evicted
            return figures == (20 * MIB, 90 * MIB, 20 * MIB) and report

        report = eventually(is_still)
    # A simulated context holds only its slots' memory.
    assert report.memory_overhead in range(2 * MIB, 10 * MIB, 2 * MIB)


def test_a_list_of_devices_asks_the_driver_unless_cached_figures_will_do(start_daemon):
    devices = [simcuda.Device(memory=128 * MIB)]
    daemon = start_daemon(SIMULATED, devices=devices, shared_memory=True, nvml=True)
    eventually(lambda: any(worker.ready for worker in daemon.status().workers))

    def held_by_others(**fields):
        [report] = raw.ask("devices", **fields)["devices"]
        return report.get("memory_others", 0)

    with Raw(daemon.path) as raw, other_program(daemon, 90):
        assert held_by_others(cached=True) == 0
        assert held_by_others() == 90 * MIB
        assert held_by_others(cached=True) == 90 * MIB


def test_idle_buffers_make_way_for_a_new_workers_context(start_daemon):
    devices = [simcuda.Device(memory=128 * MIB)]
    daemon = start_daemon(SIMULATED, config="spares = 0", devices=devices, shared_memory=True)
    idle = Data(daemon, daemon.connect(), 20)
    with simcuda.other_program(
        daemon.directory, 128 * MIB - simcuda.memory_in_use(daemon.directory)
    ):
        check_saxpy(daemon.load(daemon.connect(isolation="private")))
        eventually(lambda: evicted(idle.client) == 20)
    idle.step()
    idle.check()
