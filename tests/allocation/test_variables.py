"""The vendors' variables mean to the daemon what they mean to the vendors' runtimes."""

import json
import os
import subprocess
import sys

import msgspec
import pytest

import offload
from offload.cli.execute.environment import DROP_IN_DRIVER, put_first
from offload_protocol.messages import Hello
from offloadd.policy.access import Rights
from offloadd.supervisor.allocation import Allocation
from tests import simhsa
from tests.cli import shell
from tests.rig.daemon import Daemon
from tests.rig.raw import Raw
from tests.rig.targets import GPU, HOST, SIMULATED
from tests.service import reports
from tests.simcuda import Device

# CUDA puts the fastest first, which here is the last on the bus.
GPUS = [Device(serial=2), Device(serial=0), Device(serial=1)]
UUID = "GPU-73696d75-6c61-7465-6420-6465766963{:02x}".format

_ASK_CUDA = """
import ctypes
cuda, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
for ordinal in range(count.value):
    assert cuda.cuDeviceGetUuid_v2(uuid, ordinal) == 0
    print(uuid.raw.hex())
"""


def shown(daemon, **environment):
    with Raw(daemon.path, hello=False) as raw:
        raw.ask("hello", versions=[1], environment=environment)
        return [device["info"] for device in raw.ask("devices")["devices"]]


def names(daemon, **environment):
    return [info["name"] for info in shown(daemon, **environment)]


@pytest.fixture(scope="module")
def three():
    # With nodes that this machine lacks, they would be outside an allocation of its real GPUs.
    daemon = Daemon(
        SIMULATED, config="spares = 0", devices=GPUS, nvml=True, refused=["device-nodes"]
    )
    yield daemon
    daemon.stop()


@pytest.mark.parametrize(
    ("value", "numbers"),
    [
        ("1", [1]),
        ("2,0", [2, 0]),
        ("0,2,-1,1", [0, 2]),
        ("1,7,2", [1]),
        ("1,1", []),
        ("", []),
        ("NoDevFiles", []),
        (" 1gpu,+2", [1, 2]),
        (UUID(0), [1]),
        (UUID(0).upper() + "x", [1]),
        (UUID(0).lower(), []),
        (f"0,{UUID(0)}", [0]),
        (f"{UUID(0)},0", [1]),
        (f"{UUID(1)},{UUID(2)}", [2, 0]),
        (UUID(0)[:12], []),  # All three start so.
        (f"{UUID(1)},GPU-ffffffff,{UUID(2)}", [2]),
    ],
)
def test_cuda_visible_devices(three, value, numbers):
    assert names(three, CUDA_VISIBLE_DEVICES=value) == [f"cuda:{n}" for n in numbers]


def test_indices_follow_cuda_device_order(three):
    by_bus = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert names(three, **by_bus) == ["cuda:1", "cuda:2", "cuda:0"]
    assert names(three, CUDA_VISIBLE_DEVICES="0", **by_bus) == ["cuda:1"]


def test_a_job_goes_to_the_first_device_of_the_list_and_another_is_refused_with_the_reason(
    three, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,1")
    with three.connect() as client:
        nothing = three.load(client).kernel("nothing")
        assert nothing.submit().result().device == "cuda:2"
        with pytest.raises(offload.NoMatchingDevice, match=r"cuda:0.*VISIBLE_DEVICES is '2,1'"):
            nothing.submit(device="cuda:0").result()


def test_the_command_shows_addresses_and_indices_and_says_why_a_device_is_left_out(three):
    command = [sys.executable, "-m", "offload", "devices", "--socket", three.path]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "0"}
    header, row, _, *notes = subprocess.check_output(command, env=env, text=True).splitlines()
    cells = dict(zip(header.split(), row.split(), strict=False))
    assert (cells["DEVICE"], cells["PCI"], cells["SMI"]) == ("cuda:0", "0000:12:00.0", "2")
    assert notes[0].startswith("cuda:1 is not yours: this program's CUDA_VISIBLE_DEVICES is '0'")


def test_the_doctor_does_not_fail_a_gpu_for_being_somebody_elses(three):
    report = shell.report(three.path, "doctor", env={"CUDA_VISIBLE_DEVICES": ""})
    found = {check["check"]: check for check in report["checks"]}["cuda:1"]
    assert (found["verdict"], found["detail"].split(":")[0]) == ("ok", "not tried")


def test_the_drop_in_driver_numbers_the_programs_gpus_as_cuda_would(three):
    env = shell.environment(three.path, CUDA_VISIBLE_DEVICES="2,0")
    put_first(DROP_IN_DRIVER, env)
    listed = subprocess.check_output([sys.executable, "-c", _ASK_CUDA], env=env, text=True)
    assert listed.split() == [UUID(serial)[4:].replace("-", "") for serial in (1, 2)]


def test_indices_count_the_machines_gpus_when_the_daemon_serves_only_some(start_daemon):
    env = {"CUDA_VISIBLE_DEVICES": "1"}
    daemon = start_daemon(SIMULATED, config="spares = 0", devices=GPUS, env=env)
    assert [info["uuid"] for info in shown(daemon, **env)] == [UUID(0)]
    assert names(daemon, CUDA_VISIBLE_DEVICES="0") == []
    assert names(daemon, CUDA_VISIBLE_DEVICES="2,1") == ["cuda:0"]


def test_a_daemon_whose_other_gpus_are_broken_serves_programs_that_have_its_own_list(monkeypatch):
    """Its runtime starts only with that list, so it has no inventory to count by."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    gpu = msgspec.structs.replace(reports.device().info, uuid=UUID(7))
    for value, order in [("1", ["cuda:0"]), ("0", []), (UUID(7), ["cuda:0"])]:
        hello = Hello(1, (1,), environment={"CUDA_VISIBLE_DEVICES": value})
        allocation = Allocation(hello, needs_proof=False)
        allocation.update([gpu], {"cuda": ()}, Rights(operator=False, host=False))
        assert allocation.order == order


def test_an_index_keeps_its_meaning_for_a_connection_when_another_gpu_is_lost():
    gpus = [
        msgspec.structs.replace(reports.device(f"cuda:{n}").info, uuid=UUID(n)) for n in (0, 1, 2)
    ]
    hello = Hello(1, (1,), environment={"CUDA_VISIBLE_DEVICES": "1"})
    early, late = (Allocation(hello, needs_proof=False) for _ in range(2))
    rights = Rights(operator=False, host=False)
    early.update(gpus, {"cuda": gpus}, rights)
    for allocation in (early, late):
        allocation.update(gpus, {"cuda": gpus[1:]}, rights)
    assert (early.order, late.order) == (["cuda:1"], ["cuda:2"])


def test_a_late_device_is_judged_for_connections_that_are_already_open(
    start_daemon, tmp_path, monkeypatch
):
    fresh = {"offloadd.supervisor.discovery._FRESH_FOR": 0}
    options = {"devices": GPUS, "present_if": tmp_path / "driver", "constants": fresh}
    daemon = start_daemon(SIMULATED, config="spares = 0", **options)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    client = daemon.connect()
    (tmp_path / "driver").touch()
    assert [device.info.name for device in client.devices().devices] == ["cuda:1"]


_ASK_ROCR = """
import json
from offloadd.backends.hsa import agents, runtime
print(json.dumps([gpu.uuid for gpu in agents.find_gpus(runtime.start())]))
"""


def test_rocr_visible_devices_is_read_as_the_real_runtime_reads_it(start_daemon, tmp_path):
    env = simhsa.environment(tmp_path, devices=["gfx900", "gfx90a", "gfx90a"])
    daemon = start_daemon(HOST, backends=["hsa"], config="spares = 0", env=env)
    first, _, third = (info["uuid"] for info in shown(daemon))
    answers = set()
    for value in ["", "2,0", "1,1,0", " 0x2 ,1x,0", f"{third.upper()},1", f"{first[:-3]},GPU-00,1"]:
        chosen = {"ROCR_VISIBLE_DEVICES": value}
        command = [sys.executable, "-c", _ASK_ROCR]
        expected = json.loads(subprocess.check_output(command, env=os.environ | env | chosen))
        assert [info["uuid"] for info in shown(daemon, **chosen)] == expected, value
        answers.add(tuple(expected))
    assert len(answers) == 6


@pytest.mark.gpu
def test_on_a_real_gpu_the_variable_is_read_as_the_driver_reads_it(start_daemon):
    daemon = start_daemon(GPU, config="spares = 0")
    info = daemon.status().devices[0].info
    query = ["nvidia-smi", "--query-gpu=index,pci.bus_id", "--format=csv,noheader", "-i", info.uuid]
    index, address = subprocess.check_output(query, text=True).strip().split(", ")
    assert (info.smi_index, info.pci) == (int(index), address.lower()[4:])
    uuids = [info.uuid, info.uuid[:12], info.uuid.lower(), f"0,{info.uuid}", "GPU-ffffffff"]
    for value in ["0", "", "99", "0,0", "0,99", "0x", *uuids]:
        chosen = {"CUDA_VISIBLE_DEVICES": value}
        command = [sys.executable, "-S", "-c", _ASK_CUDA]
        listed = subprocess.check_output(command, env=os.environ | chosen, text=True).split()
        ours = [each["uuid"][4:].replace("-", "") for each in shown(daemon, **chosen)]
        assert ours == listed, value
