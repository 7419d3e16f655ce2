"""Real GCC programs, run through the plugin and a real daemon."""

import os
import subprocess
from pathlib import Path

import pytest

import offload
from tests import simcuda
from tests.libgomp import toolchain
from tests.rig.builds import once_per_run
from tests.rig.daemon import PATIENCE
from tests.rig.shared import SharedDaemons
from tests.rig.targets import GPU, SIMULATED

PLUGINS = Path(offload.__file__).parent / "lib" / "gomp"


class Site:
    """A daemon, and the way to run programs on it without `offload exec`'s start-up time."""

    def __init__(self, daemon, twins=None):
        self.daemon = daemon
        self._twins = twins or daemon.directory

    def offer(self, *programs):
        """All images have kernels such as main's first, and of equal twins the newest is taken."""
        for program in programs:
            if program.twin:
                simcuda.add_twin(self._twins, program.twin)

    def environment(self, **more):
        search_path = filter(None, [str(PLUGINS), os.environ.get("LD_LIBRARY_PATH")])
        ours = {"LD_LIBRARY_PATH": ":".join(search_path), "OFFLOAD_SOCKET": str(self.daemon.path)}
        # A shared worker is warm already.
        return os.environ | ours | {"OFFLOAD_SHARE": "1", "OMP_WAIT_POLICY": "passive"} | more

    def run(self, program, *args, **env):
        self.offer(program)
        return subprocess.run(
            [program.path, *args],
            env=self.environment(**env),
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def check(self, program, *args, **env):
        """The program must use the daemon. Returns what it printed before its "ok"."""
        before = self.jobs_done()
        done = self.run(program, *args, **env)
        assert (done.returncode, done.stderr) == (0, "")
        assert self.jobs_done() > before
        assert done.stdout.endswith("ok\n")
        return done.stdout.removesuffix("ok\n")

    def jobs_done(self):
        return sum(device.jobs_done for device in self.daemon.status().devices)

    def launches(self, program, *args, **env):
        """Runs it, and gives each launch's (pid, teams, lanes, warps, shared bytes, stacks)."""
        record = self.daemon.directory / "simcuda.log.shapes"
        record.unlink(missing_ok=True)
        self.check(program, *args, **env)
        return [tuple(map(int, line.split())) for line in record.read_text().splitlines()]


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    @once_per_run
    def build(name, release, *flags):
        return toolchain.build(name, release, tmp_path_factory.mktemp("gcc"), flags)

    return build


@pytest.fixture(params=[12, 14], ids="gcc{}".format)
def release(request):
    return request.param


@pytest.fixture
def openmp(build, release):
    return build("openmp.c", release)


@pytest.fixture
def acc(build, release):
    return build("acc.c", release)


@pytest.fixture
def amd_only(build):
    return build("openmp.c", 12, *toolchain.amdgcn("gfx906"))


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
    """Two devices of two multiprocessors each. Every kernel uses 32 registers."""
    with _site_daemons.lend(SIMULATED) as daemon:
        yield Site(daemon)


@pytest.fixture
def start_site(start_daemon):
    return lambda **options: Site(start_daemon(SIMULATED, **options))
