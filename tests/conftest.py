"""Fixtures that start real daemons: on the host, on the simulated CUDA driver, and on a GPU."""

import os
import tempfile
from contextlib import ExitStack

import pytest

from tests.rig import builds
from tests.rig.daemon import Daemon
from tests.rig.shared import SharedDaemons
from tests.rig.targets import GPU, HOST, SIMULATED
from tests.rig.two_devices import pair, pair_daemon  # noqa: F401


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail any test that is skipped, unless for a GPU"
    )


def _refuse_skip(node, report):
    if node.config.getoption("no_skips") and report.skipped:
        # Unmarked, a test that needs a GPU would be left out by `-m gpu`, and so never run at all.
        excused = "no GPU" in str(report.longrepr) and node.get_closest_marker("gpu")
        report.outcome = "skipped" if excused else "failed"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip(item, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip(collector, (yield))


def pytest_itemcollected(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(value is GPU for value in values):
        item.add_marker("gpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs hardware; the `real-cuda` target implies it")
    config.addinivalue_line(
        "markers",
        "own_daemon(**options): on a module, keeps its `daemon` apart from other modules' tests",
    )
    # No test may reach a daemon, a cache or a store that it did not make.
    if not hasattr(config, "workerinput"):
        scratch = tempfile.TemporaryDirectory(prefix="offloadd-tests-")
        config.add_cleanup(scratch.cleanup)
        os.environ["XDG_CACHE_HOME"] = scratch.name
        os.environ["XDG_STATE_HOME"] = os.path.join(scratch.name, "state")
        os.environ.pop("STATE_DIRECTORY", None)
        os.environ["OFFLOAD_SOCKET"] = os.path.join(scratch.name, "no-daemon")
        os.environ[builds.DIRECTORY_VARIABLE] = tempfile.mkdtemp(dir=scratch.name)
        # NumPy would start threads that spin for a while, in each of hundreds of short processes.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Pytest groups all tests by `target`, which would set up each module's fixtures repeatedly."""
    items.sort(key=lambda item: item.path)


@pytest.fixture(scope="session", params=[HOST, SIMULATED, GPU])
def target(request):
    return request.param


@pytest.fixture(scope="session")
def _common_daemons():
    with SharedDaemons() as daemons:
        yield daemons


@pytest.fixture(scope="module")
def _daemons(request, _common_daemons):
    if mark := request.node.get_closest_marker("own_daemon"):
        with SharedDaemons(check_release=True, **mark.kwargs) as daemons:
            yield daemons
    else:
        yield _common_daemons


@pytest.fixture
def daemon(_daemons, target):
    """Shared with other tests: all that need no settings, or those of an `own_daemon` module."""
    with _daemons.lend(target) as lent:
        yield lent


@pytest.fixture
def start_daemon():
    """Takes the arguments of `Daemon`."""
    started = []

    def start(target, **options):
        started.append(Daemon(target, **options))
        return started[-1]

    yield start
    with ExitStack() as stack:
        for each in started:
            stack.callback(each.stop)


@pytest.fixture(params=["ring", "socket"])
def ring(request):
    return request.param == "ring"


@pytest.fixture
def client(daemon, ring):
    return daemon.connect(ring=ring)


@pytest.fixture
def plain(daemon, client):
    return daemon.load(client, "plain.c")


@pytest.fixture
def talking(daemon, client):
    return daemon.load(client, "talking.c")
