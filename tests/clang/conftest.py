"""Real clang programs, run by `offload exec` through the drop-in driver and a real daemon."""

import os
import subprocess
import sys

import pytest

from tests import simcuda
from tests.clang import toolchain
from tests.rig.builds import once_per_run
from tests.rig.daemon import PATIENCE
from tests.rig.shared import SharedDaemons
from tests.rig.targets import GPU, SIMULATED


class Site:
    def __init__(self, daemon):
        self.daemon = daemon

    def command(self, program, *args, options=("--share",), through=()):
        """A shared worker is warm already. `through` is a command that starts the program."""
        simcuda.add_twin(self.daemon.directory, program.twin)
        own = ["exec", "--socket", self.daemon.path, *options]
        return [sys.executable, "-m", "offload", *own, "--", *through, program.path, *args]

    def run(self, program, *args, env=None, **how):
        return subprocess.run(
            self.command(program, *args, **how),
            env=os.environ | (env or {}),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def check(self, program, *args, **how):
        """The program must use the daemon. Returns what it printed before its "ok"."""
        before = self.jobs_done()
        done = self.run(program, *args, **how)
        assert (done.returncode, done.stderr) == (0, "")
        assert self.jobs_done() > before
        assert done.stdout.endswith("ok\n")
        return done.stdout.removesuffix("ok\n")

    def jobs_done(self):
        return sum(device.jobs_done for device in self.daemon.status().devices)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @once_per_run
    def build(name, *flags):
        return toolchain.build(name, tmp_path_factory.mktemp("clang"), flags)

    return build


@pytest.fixture
def openmp(build):
    return build("openmp.c", *toolchain.for_nvidia("sm_80,sm_90"))


@pytest.fixture(scope="module")
def _site_daemons():
    with SharedDaemons(devices=["sm_90", "sm_80"]) as daemons:
        yield daemons


@pytest.fixture(params=[SIMULATED, GPU])
def site(request, _site_daemons):
    with _site_daemons.lend(request.param) as daemon:
        yield Site(daemon)


@pytest.fixture
def simulated(_site_daemons):
    """With an sm_90 device and an sm_80 one."""
    with _site_daemons.lend(SIMULATED) as daemon:
        yield Site(daemon)
