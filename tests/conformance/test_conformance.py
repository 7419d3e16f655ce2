"""One program of driver calls sees the same things on NVIDIA's driver and on ours.

answers/ has what each section printed on NVIDIA's driver 580 and an H200. To record a section,
run the program on that driver, and leave out the lines that start with a tilde.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from offload.cli.execute.environment import DROP_IN_DRIVER, put_first
from tests import simcuda
from tests.rig.daemon import PATIENCE
from tests.rig.shared import SharedDaemons
from tests.rig.targets import GPU, SIMULATED, require

HERE = Path(__file__).parent
SECTIONS = re.findall(r"\bX\((\w+)\)", (HERE / "program" / "sections.h").read_text())
# Two end their worker, and one sets a limit that can't change once a kernel has used `malloc`.
NEED_OWN_WORKER = ("illegal_address", "trap", "context_limits")


def nvcc(*words):
    subprocess.run(["nvcc", *words], check=True)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """A folder with the program and the images that it loads."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("conformance")
    for source in HERE.glob("*.ptx"):
        shutil.copy(source, folder)
    ptx = folder / "kernels.ptx"
    nvcc("-ptx", "-arch=compute_75", HERE / "kernels.cu", "-o", ptx)
    nvcc("-cubin", "-arch=sm_90", ptx, "-o", folder / "kernels.cubin")
    nvcc("-cubin", "-arch=sm_75", ptx, "-o", folder / "other_gpu.cubin")
    nvcc("-fatbin", "-arch=sm_90", ptx, "-o", folder / "kernels.fatbin")
    sources = sorted(HERE.glob("program/*.c"))
    warnings = "--compiler-options=-Wall,-Wextra,-Werror"
    nvcc("--cudart=none", warnings, *sources, "-ldl", "-lpthread", "-o", folder / "conformance")
    return folder


@pytest.fixture(scope="module")
def daemons():
    with SharedDaemons() as started:
        yield started


@pytest.fixture(scope="session")
def twin():
    return simcuda.build_plain_twin(f'#include "{HERE / "twins.c"}"')


def run(built, section, daemon=None):
    environment = dict(os.environ)
    if daemon:
        environment["OFFLOAD_SOCKET"] = str(daemon.path)
        environment["OFFLOAD_SHARE"] = "0" if section in NEED_OWN_WORKER else "1"
        put_first(DROP_IN_DRIVER, environment)
    done = subprocess.run(
        [built / "conformance", built, section],
        env=environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def for_any_gpu(lines):
    return [line for line in lines if not line.startswith("~")]


def answers(section):
    return (HERE / "answers" / f"{section}.txt").read_text().splitlines()


@pytest.mark.parametrize("section", SECTIONS)
def test_ours_on_the_simulated_driver_gives_the_recorded_answers(built, daemons, twin, section):
    with daemons.lend(SIMULATED) as daemon:
        simcuda.add_twin(daemon.directory, twin)
        assert for_any_gpu(run(built, section, daemon)) == answers(section)


@pytest.mark.parametrize("section", SECTIONS)
@pytest.mark.gpu
def test_ours_agrees_with_the_real_driver(request, daemons, section):
    require(GPU)
    with daemons.lend(GPU) as daemon:
        if daemon.status().devices[0].info.isa != "sm_90":
            pytest.skip("no GPU of the kind that the cubins are built for, sm_90")
        built = request.getfixturevalue("built")
        theirs = run(built, section)
        assert run(built, section, daemon) == theirs
    assert for_any_gpu(theirs) == answers(section)
