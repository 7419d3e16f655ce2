"""Programs that a container or a cgroup limits to some GPUs, and daemons that enforce that."""

import os
import sys
from pathlib import Path

import pytest

import offload
from tests import simhsa
from tests.allocation.machine import DEVICE_CGROUPS, cgroup_without, places, with_nodes
from tests.rig.daemon import Daemon
from tests.rig.raw import Raw, frame
from tests.rig.targets import GPU, HOST, SIMULATED
from tests.rig.users import needs_root
from tests.simcuda import Device

pytestmark = needs_root

HERE = Path(__file__).parent
NODES = FIRST, SECOND, THIRD = ["/dev/nvidia10", "/dev/nvidia11", "/dev/nvidia12"]
ENFORCING = "[access]\nrequire_device_nodes = true"
PYTHON = [sys.executable, HERE / "places.py"]


def three_gpus(config):
    options = {"devices": ["sm_90"] * 3, "nvml": True, "under": with_nodes(NODES)}
    daemon = Daemon(SIMULATED, config=config, **options)
    yield daemon
    daemon.stop()


@pytest.fixture(scope="module")
def trusting():
    yield from three_gpus("spares = 0")


@pytest.fixture(scope="module")
def enforcing():
    yield from three_gpus(f"spares = 0\n{ENFORCING}")


@pytest.fixture(params=["trusting", "enforcing"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["python", "c"])
def program(request):
    if request.param == "python":
        return PYTHON
    return [request.getfixturevalue("sanitized")(HERE / "places.c")]


def test_indices_count_only_the_gpus_of_a_container(either, program):
    command = [*with_nodes([SECOND, THIRD]), *program]
    assert places(either, command) == ["cuda:1", "cuda:2"]
    assert places(either, command, CUDA_VISIBLE_DEVICES="1") == ["cuda:2"]
    assert places(either, command, CUDA_VISIBLE_DEVICES="") == []


# The second version of cgroups limits devices by a BPF program, with the same effect.
if os.access(DEVICE_CGROUPS, os.W_OK):

    def test_a_batch_job_gets_the_gpu_of_its_cgroup_and_a_job_with_none_gets_none(either, program):
        with cgroup_without([FIRST, SECOND]) as job:
            command = [*with_nodes(NODES), *job, *program]
            assert places(either, command, CUDA_VISIBLE_DEVICES="0") == ["cuda:2"]
            assert places(either, command, CUDA_VISIBLE_DEVICES="0,1,2") == ["cuda:2"]
        with cgroup_without(NODES) as job:
            assert places(either, [*with_nodes(NODES), *job, *program]) == []


def test_a_program_with_no_nodes_has_every_gpu_unless_they_are_required(
    trusting, enforcing, program
):
    command = [*with_nodes([]), *program]
    assert places(trusting, command) == ["cuda:0", "cuda:1", "cuda:2"]
    assert places(enforcing, command) == []


@pytest.mark.parametrize(
    ("node", "flags", "accepted"),
    [
        (SECOND, os.O_RDWR, True),
        (SECOND, os.O_RDONLY, False),
        (SECOND, os.O_PATH, False),
        (FIRST, os.O_RDWR, False),
        (None, 0, False),
    ],
)
def test_only_an_open_descriptor_of_the_node_itself_is_proof(enforcing, node, flags, accepted):
    with Raw(enforcing.path, hello=False) as raw:
        assert "prove" in raw.ask("hello", versions=[1], nodes=[SECOND])["features"]
        raw.send("allocate", size=8, device="cuda:1")
        if node:
            descriptor = os.open(f"/proc/{enforcing.process.pid}/root{node}", flags)
            raw.send("prove", [descriptor], node=SECOND, opened=True)
            os.close(descriptor)
        else:
            raw.socket.sendall(frame({"op": "prove", "node": SECOND, "opened": True}))
        reply = raw.receive()
    assert reply["op"] == ("created" if accepted else "failed")
    assert accepted or f"this program can't open {SECOND}" in reply["message"]


def test_a_client_that_knows_nothing_of_proof_is_refused_with_the_reason(enforcing):
    with Raw(enforcing.path) as raw:
        assert "access.require_device_nodes is set" in raw.ask("allocate", size=8)["message"]


def test_a_path_that_is_no_device_node_is_refused(enforcing):
    with Raw(enforcing.path, hello=False) as raw:
        assert raw.ask("hello", versions=[1], nodes=["/dev/null"])["code"] == "protocol"


def test_a_gpu_whose_node_is_unknown_is_closed_when_nodes_are_required(start_daemon):
    client = start_daemon(SIMULATED, config=f"spares = 0\n{ENFORCING}").connect()
    with pytest.raises(offload.NoMatchingDevice, match="can't tell this GPU's node"):
        client.zeros(8, "u1")


def test_mig_instances_go_by_their_own_uuids_and_nodes(start_daemon):
    caps = [f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in (12, 13, 21, 22)]
    minors = "gpu10/gi1/access 12\ngpu10/gi1/ci0/access 13\n"
    minors += "gpu10/gi2/access 21\ngpu10/gi2/ci0/access 22\n"
    machine = with_nodes([FIRST, *caps], {"/proc/driver/nvidia-caps/mig-minors": minors})
    gpus = {"devices": [Device(serial=1), Device(serial=2)], "mig": {1: 0, 2: 0}, "nvml": True}
    daemon = start_daemon(SIMULATED, config=f"spares = 0\n{ENFORCING}", under=machine, **gpus)
    first, second = (device.info for device in daemon.status().devices)
    gpu = "GPU-73696d75-6c61-7465-6420-646576696300"
    assert second.uuid == "MIG-73696d75-6c61-7465-6420-646576696302"
    assert (first.pci, first.smi_index) == (second.pci, second.smi_index) == ("0000:10:00.0", 0)

    whole = [*machine, *PYTHON]
    assert places(daemon, whole, CUDA_VISIBLE_DEVICES=second.uuid) == ["cuda:1"]
    assert places(daemon, whole, CUDA_VISIBLE_DEVICES=f"MIG-{gpu}/2/0") == ["cuda:1"]
    assert places(daemon, whole, CUDA_VISIBLE_DEVICES=gpu) == ["cuda:0"]
    assert places(daemon, [*with_nodes([FIRST, *caps[2:]]), *PYTHON]) == ["cuda:1"]


def test_amd_gpus_go_by_their_render_nodes(start_daemon, tmp_path):
    topology = {
        f"/sys/class/kfd/kfd/topology/nodes/{node}/properties": (
            f"simd_count 8\nlocation_id {0xC0 + node << 8}\ndomain 0\ndrm_render_minor {minor}\n"
        )
        for node, minor in [(1, 129), (2, 128)]
    }
    machine = with_nodes(["/dev/dri/renderD128", "/dev/dri/renderD129"], topology)
    options = {"env": simhsa.environment(tmp_path), "under": machine}
    daemon = start_daemon(HOST, backends=["hsa"], config=f"spares = 0\n{ENFORCING}", **options)
    assert daemon.status().devices[1].info.pci == "0000:c2:00.0"
    job = [*with_nodes(["/dev/dri/renderD128"]), *PYTHON]
    assert places(daemon, job, ROCR_VISIBLE_DEVICES="0") == ["hsa:1"]


@pytest.mark.gpu
def test_on_a_real_gpu_the_node_is_the_proof(start_daemon, program):
    daemon = start_daemon(GPU, config=ENFORCING)
    assert "cuda:0" in places(daemon, program)
    assert places(daemon, [*with_nodes([]), *program]) == []
