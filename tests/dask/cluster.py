"""A Dask scheduler and worker processes on loopback. Each worker stands for a node."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import dask
import distributed

import offload.dask
from tests.rig.daemon import PATIENCE, Daemon, eventually

ROOT = Path(__file__).parents[2]

# As `dask worker` would, but with no HTTP server.
_WORKER = """
import asyncio, sys
from distributed import Worker

class WorkerWithoutHttp(Worker):
    def start_http_server(self, *_, **__):
        pass

async def main(scheduler, name, directory):
    options = dict(host="127.0.0.1", nthreads=2, memory_limit=0, local_directory=directory)
    async with WorkerWithoutHttp(scheduler, name=name, **options) as worker:
        await worker.finished()

asyncio.run(main(*sys.argv[1:]))
"""


class Nodes:
    def __init__(self):
        self._stack = ExitStack()
        self.directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._stack.enter_context(dask.config.set({"temporary-directory": str(self.directory)}))
        scheduler = distributed.LocalCluster(
            n_workers=0,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        )
        self._stack.enter_context(scheduler)
        self.client = self._stack.enter_context(distributed.Client(scheduler))
        self.daemons = {}
        self.workers = {}

    def add(self, name, target=None, **options):
        """With no target, the node has no daemon."""
        socket = self.directory / f"{name}.sock"
        if target:
            self.start_daemon(name, target, **options)
        env = os.environ | {"OFFLOAD_SOCKET": str(socket), "PYTHONPATH": _python_path()}
        # Dask would look for the simulated GPUs among the machine's real ones.
        env["DASK_DISTRIBUTED__DIAGNOSTICS__NVML"] = "False"
        command = [sys.executable, "-c", _WORKER, self.client.scheduler.address, name]
        with (self.directory / f"{name}.log").open("w") as log:
            self.workers[name] = subprocess.Popen(
                [*command, self.directory], env=env, stdout=log, stderr=log
            )
        self._stack.callback(_end, self.workers[name])

    def start_daemon(self, name, target, **options):
        daemon = self.daemons[name] = Daemon(target, config="spares = 0", **options)
        self._stack.callback(daemon.stop)
        socket = self.directory / f"{name}.sock"
        socket.unlink(missing_ok=True)
        socket.symlink_to(daemon.path)

    def connect(self, **options):
        """Once every live worker has told of its devices."""
        alive = {name for name, process in self.workers.items() if process.poll() is None}
        self.client.wait_for_workers(len(alive), timeout=PATIENCE)
        cluster = offload.dask.connect(self.client, **options)
        eventually(lambda: {node.name for node in cluster.nodes().values()} == alive, "the nodes")
        return cluster

    def kill(self, name):
        for process in (self.workers[name], self.daemons[name].process):
            process.kill()
        self.workers[name].wait()

    def images_sent(self):
        """The image and the worker's name for each time that one was sent."""
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        events = [event for _, event in self.client.get_events("offload")]
        return [(e["image"], workers.get(e["worker"], {}).get("name")) for e in events]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()


def _python_path():
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def _end(process):
    process.kill()
    process.wait()
