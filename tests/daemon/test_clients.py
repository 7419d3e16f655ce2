"""Clients that die, fork, stop reading or misuse their ring leak nothing and stall nobody."""

import mmap
import os
import random
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest

import offload
from offload_protocol import _native
from tests.daemon.support import (
    fails,
    fault_count,
    on_gpus,
    on_host,
    resting_footprint,
    simulated,
    workers,
)
from tests.rig.daemon import PATIENCE, eventually
from tests.rig.jobs import ONE, Gate, check_saxpy
from tests.rig.raw import Raw, frame
from tests.rig.shared import wait_until_released
from tests.rig.targets import HOST, SIMULATED, image

pytestmark = pytest.mark.own_daemon(config='worker_idle_time = "1s"')

CONTAINER = ("unshare", "--user", "--map-root-user", "--pid", "--mount-proc", "--kill-child")


@contextmanager
def actor(daemon, role, *, ring=True, source="plain.c", within=()):
    file = daemon.directory / f"{source}.offload"
    image(source, daemon.target).save(file)
    script = Path(__file__).with_name("actor.py")
    transport = "ring" if ring else "socket"
    command = [*within, sys.executable, "-P", script, daemon.path, file, role, transport]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        try:
            yield it
        finally:
            it.kill()


def kill_while_running(client, process):
    assert process.stdout.readline() == "ready\n"

    def is_running():
        return any(j.pid == process.pid and j.state == "running" for j in client.jobs().jobs)

    eventually(is_running)
    process.kill()
    eventually(lambda: "actor" not in [each.name for each in client.status().connections])


@pytest.mark.parametrize(
    ("phase", "ring"),
    [("upload", True), ("kernel", False), ("callback", True), ("download", True)],
)
@on_gpus
def test_a_client_killed_in_any_phase_costs_its_neighbour_nothing(daemon, phase, ring):
    client = daemon.connect()
    plain = daemon.load(client)
    source = "talking.c" if phase == "callback" else "plain.c"
    with actor(daemon, phase, ring=ring, source=source) as victim:
        # After the victim's code is loaded, so that the two share a worker.
        eventually(lambda: any(job.pid == victim.pid for job in client.jobs().jobs))
        eventually(lambda: client.status().devices[0].running)
        gate, count = Gate(client, plain), client.zeros(1, np.int32)
        job = gate.start(count)
        kill_while_running(client, victim)
    check_saxpy(plain, 100_000)
    gate.open()
    job.result(PATIENCE)
    assert count.read()[0] == 1
    eventually(lambda: not client.jobs().jobs, "the end of the dead client's jobs")
    check_saxpy(plain)


@on_gpus
def test_a_dead_clients_kernel_that_fills_the_device_is_stopped_for_the_jobs_behind_it(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    gate, before = Gate(client, plain), fault_count(daemon)
    check_saxpy(plain)
    with actor(daemon, "whole_device") as victim:
        eventually(lambda: any(j.pid == victim.pid for j in client.jobs().jobs))
        eventually(lambda: [j for j in client.jobs().jobs if j.state == "running"])
        behind = gate.start()
        kill_while_running(client, victim)
    eventually(lambda: fault_count(daemon) > before)
    gate.open()
    behind.result(PATIENCE)


@on_host
def test_a_forked_child_neither_uses_its_parents_connection_nor_keeps_it_alive(daemon):
    with actor(daemon, "fork") as parent:
        assert "after fork()" in parent.stdout.readline()
        (child,) = psutil.Process(parent.pid).children()
        kill_while_running(daemon.connect(), parent)
        daemon.close_clients()
        wait_until_released(daemon)
        assert child.is_running()


@on_host
def test_a_client_in_a_container_works_and_is_shown_by_its_outer_pid(daemon):
    try:
        subprocess.run([*CONTAINER, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("unshare can't make namespaces here")
    with actor(daemon, "confined", within=CONTAINER) as outer:
        assert outer.stdout.readline() == "pid 1\n"
        (inner,) = psutil.Process(outer.pid).children()
        assert [c.pid for c in daemon.status().connections if c.name == "actor"] == [inner.pid]


class Ringed(Raw):
    """A raw client with an image and a ring."""

    def __init__(self, daemon, source="plain.c"):
        super().__init__(daemon.path)
        self.image = self.ask("load", files=[image(source, daemon.target).to_bytes()])["handle"]
        self.send("route", image=self.image, ring=True)
        self.socket.recv(1, socket.MSG_PEEK)
        length, (memory, wake_socket), *_ = socket.recv_fds(self.socket, 4, 2)
        self.socket.recv(int.from_bytes(length, "little"))
        assert self.receive()["op"] == "routed"
        self.memory, self.wake_socket = (
            mmap.mmap(memory, _native.RING_SIZE),
            socket.socket(fileno=wake_socket),
        )
        os.close(memory)
        self.ring = _native.Ring(self.memory, wake_socket, client=True)

    def submit(self, id, kernel, *args, **fields):
        launch = {"image": self.image, "kernel": kernel, "teams": [1], "threads": [1], "args": args}
        return {"op": "submit", "id": id, "launch": launch, **fields}

    def push(self, message):
        return self.ring.push(msgpack.packb(message))

    def __exit__(self, *_):
        self.wake_socket.close()
        super().__exit__()


def emitter(raw, id):
    args = [{"kind": "value", "size": 4}] * 2 + [{"kind": "map", "size": 1024}]
    values = np.array([1_000_000, 1024], np.int32).tobytes()
    return raw.submit(id, "emit_blocks", *args, values=values)


@simulated
def test_a_client_that_stops_reading_events_pauses_only_its_own_kernel(daemon, ring, plain):
    check_saxpy(plain)
    with Ringed(daemon, "talking.c") as raw:
        before = daemon.resident_memory()
        if ring:
            raw.push(emitter(raw, 100))
        else:
            raw.socket.sendall(frame(emitter(raw, 100)))
        eventually(lambda: daemon.status().devices[0].running)
        for _ in range(200):
            check_saxpy(plain)
        assert daemon.status().devices[0].running
        after = daemon.resident_memory()
        assert sum(after[pid] - before[pid] for pid in before.keys() & after.keys()) < 64 << 20


@simulated
def test_a_client_that_never_reads_its_replies_is_pushed_back(daemon, plain):
    with Ringed(daemon) as raw:
        sent = 0
        for _ in range(20):
            while sent < 100_000 and raw.push(raw.submit(100 + sent, "nothing")):
                sent += 1
            check_saxpy(plain)
        assert sent < 20_000
        raw.socket.settimeout(0.5)
        with pytest.raises(TimeoutError):
            raw.socket.sendall(frame({"op": "status", "id": 1}) * 1_000_000)
        check_saxpy(plain)


def test_no_report_is_made_for_a_client_that_has_gone_but_its_orders_hold(start_daemon):
    daemon = start_daemon(HOST, constants={"offloadd.supervisor.reporting.jobs": None})
    supervisor = daemon.family()[0]
    with Raw(daemon.path) as raw:
        supervisor.suspend()
        eventually(lambda: supervisor.status() == psutil.STATUS_STOPPED)
        raw.send("jobs")
        raw.send("drain", device="host")
    supervisor.resume()
    eventually(lambda: daemon.status().devices[0].state == "drained")
    assert "a request failed" not in daemon.log


@simulated
def test_scribbling_on_a_ring_ends_only_that_connection(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    gate, count = Gate(client, plain), client.zeros(1, np.int32)
    job, shared = gate.start(count), workers(daemon)
    for seed in range(20):
        chance = random.Random(seed)
        with Ringed(daemon) as raw:
            for id in range(100, 150):
                raw.push(raw.submit(id, "nothing"))
            first = chance.choice([0, 4096])
            raw.memory[first:] = chance.randbytes(_native.RING_SIZE - first)
            raw.memory[:4] = chance.randrange(1 << 14, 1 << 18).to_bytes(4, "little")
            with suppress(ConnectionError):  # A worker that was awake has noticed already.
                raw.wake_socket.send(b"\0")
            farewell = raw.receive()
            assert (farewell["id"], farewell["code"], raw.receive()) == (0, "protocol", None)
    gate.open()
    job.result(PATIENCE)
    assert (count.read()[0], workers(daemon) & shared) == (1, shared)


@simulated
def test_a_fault_in_a_job_with_a_malformed_field_is_not_blamed_on_a_neighbour(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    gate, before = Gate(client, plain), fault_count(daemon)
    with Ringed(daemon) as raw:
        raw.push(raw.submit(100, "nothing"))
        eventually(raw.ring.pop)
        job = gate.start()
        raw.push(raw.submit(101, "trap", data=5))  # A worker skips `data`, unlike the supervisor.
        eventually(lambda: fault_count(daemon) > before)
        gate.open()
        job.result(PATIENCE)


@simulated
def test_one_id_on_both_carriers_ends_only_that_connection(daemon):
    with Ringed(daemon, "talking.c") as raw:
        submit = emitter(raw, 100)
        raw.push(submit)
        eventually(lambda: daemon.status().devices[0].running)
        raw.socket.sendall(frame(submit))
        assert "job id 100 is in use" in raw.receive()["message"]
    wait_until_released(daemon)


@simulated
def test_clients_that_vanish_at_every_step_leave_nothing_behind(daemon):
    check_saxpy(daemon.load(daemon.connect()))
    code = image("plain.c", SIMULATED).to_bytes()
    with Ringed(daemon):
        daemon.close_clients()
    baseline = resting_footprint(daemon)
    scratch = {"kind": "map", "size": 8 << 20}
    launch = {"image": 1, "kernel": "address_of", "args": [scratch, scratch]}
    steps = [
        {"op": "load", "files": [code]},
        {"op": "allocate", "size": 4 << 20},
        {"op": "route", "image": 1, "ring": True},
        {"op": "submit", "launch": launch},
        {"op": "upload", "data": code},
        {"op": "release", "handle": 2},
    ]
    chance = random.Random(3)
    for attempt in range(60):
        isolation = "private" if attempt % 20 == 0 else "shared"
        script = [{"op": "hello", "versions": [1], "isolation": isolation}, *steps]
        data = b"".join(frame(step | {"id": id}) for id, step in enumerate(script, 1))
        with Raw(daemon.path, hello=False) as raw:
            if attempt % 3 == 2:
                raw.socket.sendall(data[: chance.randrange(len(data))])
                continue
            raw.socket.sendall(data)
            for _ in range(chance.randrange(len(script))):
                raw.receive()
    assert resting_footprint(daemon) == baseline


@on_gpus
def test_when_the_daemon_dies_so_do_its_workers_and_clients_are_told(start_daemon, target):
    daemon = start_daemon(target)
    with ExitStack() as stack:
        clients = [stack.enter_context(offload.connect(daemon.path, ring=r)) for r in (True, False)]
        modules = [daemon.load(client) for client in clients]
        gates = [Gate(*pair) for pair in zip(clients, modules, strict=True)]
        jobs = [job for gate in gates for job in (gate.start(stream=1), gate.submit(stream=1))]
        _, *children = daemon.family()

        daemon.process.kill()

        for job in jobs:
            fails(job, offload.DaemonUnavailable)
        for module in modules:
            with pytest.raises(offload.DaemonUnavailable):
                module.kernel("nothing").submit(**ONE)

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(ended, children)), "the workers' end")
