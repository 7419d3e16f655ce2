"""Disconnecting and draining, and what the log says of both."""

import getpass
import os
import re
import signal
from functools import partial

import psutil
import pytest

import offload
from offload_protocol import messages, reports
from offloadd.supervisor import predecessor
from tests.cli import shell
from tests.operating.records import INFO, records
from tests.rig import targets
from tests.rig.daemon import eventually
from tests.rig.jobs import Gate, check_saxpy
from tests.rig.targets import HOST, SIMULATED
from tests.rig.users import ADA, BOB, EVE, connect_as, needs_root
from tests.service import work
from tests.service.harness import daemon_with
from tests.service.test_handover import replace
from tests.simcuda import Device


def number(client):
    return client._session.connection.number


def disconnect(client, target):
    client._session.rpc.ask(partial(reports.Disconnect, connection=number(target)), messages.Ok)


def test_disconnect_ends_a_connections_jobs_and_frees_its_memory(start_daemon, target):
    daemon = start_daemon(target, config=INFO)
    client = daemon.connect()
    job = Gate(client, daemon.load(client)).start()
    done = shell.offload(daemon.path, "disconnect", 999, number(client), status=1)
    assert "no connection 999" in done.stderr
    assert done.stdout == f"closed connection {number(client)}\n"
    device = daemon.status().devices[0]
    assert (device.running, device.memory_used, device.connections) == (0, 0, 0)
    with pytest.raises(offload.DaemonUnavailable, match=f"{getpass.getuser()} closed this"):
        job.result()
    [line] = records(daemon.log, "disconnected")
    assert (line["user"], line["target"]) == (getpass.getuser(), str(number(client)))


def test_disconnect_spares_other_jobs_in_the_worker_and_says_that_it_must_wait(start_daemon):
    brief = {"offloadd.supervisor.admin._RELEASE_TIME": 0.1}
    daemon = start_daemon(SIMULATED, config="spares = 0", constants=brief)
    client, neighbour = daemon.connect(), daemon.connect()
    stuck = Gate(client, daemon.load(client)).start()
    gate = Gate(neighbour, daemon.load(neighbour))
    spared = gate.start(neighbour.zeros(1, "i4"))
    with pytest.raises(offload.OffloadError, match="is closed, but its memory is not free yet"):
        disconnect(neighbour, client)
    gate.open()
    spared.result()
    with pytest.raises(offload.DaemonUnavailable):
        stuck.result()


def test_a_connection_of_the_previous_daemon_is_disconnected_through_the_new(service):
    service.start()
    with offload.connect(service.socket) as client:
        kept = client.zeros(8, "u1")
        old = replace(service)
        waited = shell.offload(service.socket, "drain", "host", "--wait", "100ms", status=1)
        assert f"connection {number(client)} (" in waited.stderr
        shell.offload(service.socket, "disconnect", number(client))
        assert old.wait() == 0
    del kept
    # The old daemon's own record can name only the new daemon.
    assert "offload disconnect" in [r["program"] for r in records(service.log(), "disconnected")]


def test_a_slow_release_in_the_previous_daemon_is_not_taken_for_a_hang(service):
    service.config.write_text('backends = ["cuda"]\nspares = 0\n')
    env = targets.environment(SIMULATED, service.directory)
    image = targets.image("plain.c", SIMULATED)
    longer = {"offloadd.supervisor.admin._RELEASE_TIME": predecessor._ANSWER_TIME + 0.5}
    service.start(env=env, program=daemon_with(longer))
    with offload.connect(service.socket) as client, offload.connect(service.socket) as neighbour:
        stuck = Gate(client, client.load(image)).start()
        gate = Gate(neighbour, neighbour.load(image))
        spared = gate.start(neighbour.zeros(1, "i4"))
        replace(service, env=env)
        with offload.connect(service.socket) as other, pytest.raises(offload.OffloadError) as error:
            disconnect(other, client)
        gate.open()
        spared.result()
        with pytest.raises(offload.DaemonUnavailable):
            stuck.result()
    assert "is closed, but its memory is not free yet" in str(error.value)


def test_the_link_between_two_daemons_is_not_a_connection_to_close(service):
    service.start()
    with offload.connect(service.socket) as client:
        old = replace(service)
        [link] = {each.connection for each in client.status().connections} - {number(client)}
        refused = shell.offload(service.socket, "disconnect", link, status=1)
        assert f"no connection {link}" in refused.stderr
        with offload.connect(service.socket) as operator:
            assert [each.pid for each in operator.status().predecessors] == [old.pid]


def test_a_drain_that_only_the_previous_daemon_would_obey_is_refused(service):
    service.start()
    with offload.connect(service.socket) as early:
        replace(service)
        with pytest.raises(offload.OffloadError, match="connect again"):
            early.drain("host")
        assert early.status().devices[0].state == "ready"


def test_a_drain_waits_for_a_previous_daemon_that_does_not_answer(service):
    service.start()
    with offload.connect(service.socket) as client, client.zeros(8, "u1"):
        hasty = daemon_with({"offloadd.supervisor.predecessor._ANSWER_TIME": 0.1})
        old = replace(service, program=hasty)
        old.send_signal(signal.SIGSTOP)
        try:
            waited = shell.offload(service.socket, "drain", "host", "--wait", "100ms", status=1)
        finally:
            old.send_signal(signal.SIGCONT)
    assert f"pid {old.pid}" in waited.stderr


@needs_root
def test_the_log_says_who_cancelled_drained_and_was_refused(start_daemon):
    access = f"[access]\nhost.users = [{ADA}]\noperators.users = [{BOB}]\ndeny.users = [{EVE}]"
    daemon = start_daemon(HOST, config=INFO + access)
    ada, bob = connect_as(daemon, ADA), connect_as(daemon, BOB)
    job = Gate(ada, daemon.load(ada)).start()
    bob.cancel(*map(int, job.id.split(".")))
    with pytest.raises(offload.JobCancelled):
        job.result()
    bob.drain("host")
    with pytest.raises(offload.AccessDenied):
        connect_as(daemon, EVE)
    with pytest.raises(offload.InvalidArgument, match="you have no connection"):
        disconnect(ada, bob)
    for _ in range(20):
        with pytest.raises(offload.AccessDenied):
            ada.resume("host")

    [cancelled], [drained] = records(daemon.log, "cancelled"), records(daemon.log, "drained")
    assert (cancelled["uid"], cancelled["job"]) == (str(BOB), job.id)
    assert (drained["uid"], drained["device"]) == (str(BOB), "host")
    [turned_away] = records(daemon.log, "refused a connection")
    assert (turned_away["uid"], "access.deny" in turned_away["reason"]) == (str(EVE), True)
    refusals = records(daemon.log, "refused")
    assert [line["uid"] for line in refusals] == [str(ADA)] * 8
    assert f"connection {number(bob)} is" in refusals[0]["reason"]
    assert "only operators" in refusals[1]["reason"]


def test_a_drain_waits_for_an_idle_clients_buffers_and_ends_its_worker(start_daemon, target):
    daemon = start_daemon(target)
    client = daemon.connect()
    plain = daemon.load(client)
    device = check_saxpy(plain).device
    buffer = client.buffer([1, 2, 3])
    workers = daemon.family()[1:]

    waited = shell.offload(daemon.path, "drain", device, "--wait", "600ms", status=1)
    # A spare that is still opening the device is a second worker.
    assert re.search(r"of memory and (1 worker|2 workers) left", waited.stderr)
    assert f"connection {number(client)} ({getpass.getuser()}, pid {os.getpid()})" in waited.stderr
    assert buffer.read().tolist() == [1, 2, 3]

    buffer.close()
    shell.offload(daemon.path, "drain", device, "--wait", "1m")
    assert not any(map(psutil.Process.is_running, workers))
    client.resume(device)
    check_saxpy(plain)
    assert daemon.status().devices[0].faults == 0


def test_a_drain_outlasts_a_crash_and_follows_its_gpu_to_another_name(start_daemon, tmp_path):
    def restart(daemon, *serials):
        if daemon:
            daemon.process.kill()
            daemon.process.wait()
        gpus = [Device(serial=serial) for serial in serials]
        return start_daemon(SIMULATED, devices=gpus, env={"STATE_DIRECTORY": str(tmp_path)})

    daemon = restart(None, 0, 1)
    daemon.connect().drain("cuda:0")
    daemon = restart(daemon, 1, 0)
    status = daemon.status()
    assert [(d.state, d.processes) for d in status.devices] == [("ready", 1), ("drained", 0)]
    eventually(lambda: records(daemon.log, "still drained"))

    daemon.connect().resume("cuda:1")
    daemon = restart(daemon, 0, 1)
    assert [device.state for device in daemon.status().devices] == ["ready", "ready"]


def test_status_says_whose_each_worker_is(service):
    service.start()
    with offload.connect(service.socket, isolation="private") as client:
        work.saxpy(client)
        [worker] = psutil.Process(service.process.pid).children()
        table = shell.offload(service.socket, "status").stdout
    row = [str(worker.pid), "host", getpass.getuser(), "private"]
    assert row in [line.split() for line in table.splitlines()]
