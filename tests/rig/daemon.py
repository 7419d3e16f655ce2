"""A real daemon process with a socket of its own."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import offload
from tests.rig import targets

PATIENCE = 60

# A GPU makes contexts one at a time, and holds few. Both get worse with each stream that they have.
_SMALL_ON_A_GPU = {"streams": 6, "spares": 0}

WITH_CONSTANTS = """
import json, runpy, sys, unittest.mock
for name, value in json.loads(sys.argv.pop(1)).items():
    unittest.mock.patch(name, value).start()
runpy.run_module("offloadd", run_name="__main__")
"""


def eventually(probe, what="the condition"):
    """For state that announces no change, such as another process's descriptors."""
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, f"{what} never came about"
        time.sleep(0.005)
    return found


class Daemon:
    """`config` is TOML text. `simulator` goes to `tests.simcuda.environment`.

    `constants` replaces some of the supervisor's, by dotted name, for waits that no setting cuts.
    `descriptors` is the most that each of its processes may have open.
    `under` is a command that ends by running the daemon in its own place.
    """

    def __init__(
        self,
        target,
        *,
        config="",
        backends=None,
        env=None,
        cache=None,
        constants=None,
        descriptors=None,
        under=(),
        **simulator,
    ):
        targets.require(target)
        self.target = target
        # Short, for the socket's sake, and open, for the tests that connect as other users.
        self.directory = Path(tempfile.mkdtemp(prefix="offloadd-test-", dir="/tmp"))
        self.directory.chmod(0o755)
        self.path = self.directory / "socket"
        self.config = self.directory / "offloadd.toml"
        backends = backends or ["host" if target == targets.HOST else "cuda"]
        self._preamble = (
            f"backends = {json.dumps(backends)}\n"
            f'cache_directory = "{cache or self.directory / "cache"}"\n'
        )
        self.configure(config)
        self._log = self.directory / "log"
        self._clients = []
        program = ["-c", WITH_CONSTANTS, json.dumps(constants)] if constants else ["-m", "offloadd"]
        command = [sys.executable, *program, "--socket", self.path, "--config", self.config]
        if descriptors:
            command = ["prlimit", f"--nofile={descriptors}", *command]
        self._command = [*under, *command, "--parent-fd", "0", "--socket-mode", "666"]
        self._env = (
            os.environ | targets.environment(target, self.directory, **simulator) | (env or {})
        )
        self.process = None
        self.start()

    def start(self):
        """Again on the same socket, once the last process has ended."""
        if self.process:
            self.process.stdin.close()
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self._env
            )
        try:
            eventually(self._listens, "a listening socket")
        except BaseException:
            with self.process:
                self.process.kill()
            shutil.rmtree(self.directory, ignore_errors=True)
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def configure(self, config):
        if self.target == targets.GPU:
            for key in _SMALL_ON_A_GPU.keys() - tomllib.loads(config).keys():
                config = f"{key} = {_SMALL_ON_A_GPU[key]}\n{config}"
        self.config.write_text(self._preamble + config)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def connect(self, **options):
        self._clients.append(offload.connect(self.path, **options))
        return self._clients[-1]

    def load(self, client, source="plain.c"):
        return client.load(targets.image(source, self.target))

    def status(self):
        with offload.connect(self.path) as client:
            return client.status()

    def family(self):
        me = psutil.Process(self.process.pid)
        return [me, *me.children()]

    def resident_memory(self):
        """By pid. A probe for devices, or an idle worker, may end at any moment."""
        sizes = {}
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                sizes[process.pid] = process.memory_info().rss
        return sizes

    @contextmanager
    def suspended(self):
        """Stops all its processes, but for any that end meanwhile."""
        family = self.family()
        try:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
                    eventually(lambda each=process: each.status() in ("stopped", "zombie"))
            yield
        finally:
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def close_clients(self):
        while self._clients:
            self._clients.pop().close()

    def stop(self):
        self.close_clients()
        self.process.stdin.close()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.process.kill()
            log = self.log
            shutil.rmtree(self.directory, ignore_errors=True)
        assert "Traceback" not in log, log

    def _listens(self):
        assert self.process.poll() is None, self.log
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.path)) == 0
