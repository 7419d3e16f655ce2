"""What probes, metrics, the journal and traces tell is all that happened."""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request

import psutil
import pytest

import offload
from offload.cli.trace import _without_repeats
from offload_protocol import codec, memfd
from offload_protocol.reports import Span
from offloadd import link, status_page
from offloadd.backends import host
from tests.cli import shell
from tests.rig.daemon import PATIENCE, eventually
from tests.rig.jobs import ONE, Gate
from tests.rig.raw import frame
from tests.rig.targets import SIMULATED
from tests.service.harness import HOST_ONLY, free_port
from tests.service.test_metrics import samples


def test_the_probe_fails_while_no_gpu_is_in_service(start_daemon):
    options = {"backends": ["cuda", "host"], "devices": ["sm_90"] * 2}
    daemon = start_daemon(SIMULATED, config="spares = 0", **options)
    client = daemon.connect()
    client.drain("cuda:0")
    shell.offload(daemon.path, "status", "--check")
    client.drain("cuda:1")
    probe = shell.offload(daemon.path, "status", "--check", status=1)
    assert probe.stdout.startswith("degraded: no GPU is in service")
    assert samples(client.status())["offloadd_state", "ready"] == 0
    client.resume("cuda:0")
    assert client.status().state == "ready"


def test_faults_and_time_outs_count_once_as_failed_jobs(daemon, client, plain):
    def failed():
        status = client.status()
        return sum(d.jobs_failed for d in status.devices), sum(u.jobs_failed for u in status.users)

    of_device, of_user = failed()
    with pytest.raises(offload.DeviceFault):
        plain.kernel("trap").submit(**ONE).result()
    with pytest.raises(offload.JobTimeout):
        plain.kernel("spin").submit(30.0, timeout=0.05, **ONE).result()
    plain.kernel("trap").launch(**ONE)
    with pytest.raises(offload.DeviceFault):
        client.synchronize()
    assert failed() == (of_device + 3, of_user + 3)


def test_queue_waits_form_a_histogram_that_outlasts_the_worker(start_daemon, target):
    daemon = start_daemon(target, config="spares = 0")
    client = daemon.connect()
    plain = daemon.load(client)
    spin = plain.kernel("spin")
    spin.submit(0.0, **ONE).result()
    first, second = (spin.submit(seconds, stream="one", **ONE) for seconds in (0.3, 0.0))
    device, waited = first.result().device, second.result().queued_time
    with pytest.raises(offload.DeviceFault):
        plain.kernel("trap").submit(**ONE).result()

    found, name = samples(client.status()), "offloadd_device_queue_wait_seconds"
    assert found[f"{name}_count", device] == found[f"{name}_bucket", device, "100.0"] == 4
    bound = max(bound for bound in (1e-05, 0.0001, 0.001, 0.01, 0.1) if bound < waited)
    assert found[f"{name}_bucket", device, str(bound)] < 4
    assert waited * 0.99 <= found[f"{name}_sum", device] < client.status().uptime


def test_the_metrics_move_to_the_address_that_is_set(service):
    port = free_port()
    service.config.write_text(f"{HOST_ONLY}metrics_port = {port}\n")
    service.start()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", port))
    service.reload(f'{HOST_ONLY}metrics_port = {port}\nmetrics_address = "127.0.0.2"\n')
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.2:{port}/metrics") as page:
        assert b"offloadd_state" in page.read()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_a_workers_exception_reaches_the_journal_as_an_error(tmp_path):
    ours, theirs = socket.socketpair()
    status = memfd.create("status", status_page.SIZE)
    with ours, theirs, open(tmp_path / "journal", "w") as journal:
        stream = os.fstat(journal.fileno())
        worker = subprocess.Popen(
            [sys.executable, "-m", "offloadd.worker", "serve", str(theirs.fileno()), str(status)],
            pass_fds=[theirs.fileno(), status],
            stderr=journal,
            env=os.environ | {"JOURNAL_STREAM": f"{stream.st_dev}:{stream.st_ino}"},
        )
        os.close(status)
        theirs.close()
        # Once its device is open, a worker's descriptor 2 belongs to its kernels.
        ours.sendall(frame(codec.encode(link.Open(host.discover()[0], 1))))
        assert ours.recv(4096)
        ours.sendall(frame({"op": "no such order"}))
        assert worker.wait(PATIENCE) == 1
    lines = (tmp_path / "journal").read_text().splitlines()
    assert lines[0].startswith("<3>a worker failed")
    assert "no such order" in lines[-1]
    assert all(line.startswith("<3>") for line in lines)


def kernels(spans, job):
    mine = (span for span in spans if f"{span.connection}.{span.job}" == job.id)
    return [(span.name, span.unfinished) for span in mine if span.phase == "kernel"]


def test_a_trace_has_the_kernels_that_cross_its_start_and_its_end(daemon, client, plain, tmp_path):
    gate = Gate(client, plain)
    earlier = gate.start()
    shell.offload(daemon.path, "trace", "-o", tmp_path / "trace", "--duration", "200ms")
    events = json.loads((tmp_path / "trace").read_text())["traceEvents"]
    [event] = [each for each in events if each.get("cat") == "kernel"]
    assert (event["name"], event["args"]["unfinished"]) == ("hold", True)
    assert event["dur"] >= 200_000

    with client.trace() as spans:
        gate.open()
        earlier.result()
        gate.close()
        later = gate.start()
    gate.open()
    later.result()
    assert kernels(spans, earlier) == [("hold", False)]
    assert kernels(spans, later) == [("hold", True)]


@pytest.mark.parametrize("isolation", ["shared", "private"])
def test_a_trace_has_the_last_jobs_of_a_program_that_has_ended(daemon, isolation):
    watcher = daemon.connect()
    with watcher.trace() as spans:
        with daemon.connect(isolation=isolation, name="brief") as program:
            nothing = daemon.load(program).kernel("nothing")
            for _ in range(200):
                nothing.submit().result()
        eventually(lambda: all(each.name != "brief" for each in watcher.status().connections))
    assert [span.phase for span in spans].count("kernel") == 200


@pytest.mark.parametrize("target", [SIMULATED])
def test_the_end_of_a_trace_waits_for_a_worker_that_is_held_up(daemon, client, plain):
    gate = Gate(client, plain)
    job = gate.start()
    [worker] = (psutil.Process(each.pid) for each in client.status().workers if each.user)
    going_on = threading.Timer(1.5, worker.resume)
    with client.trace() as spans:
        worker.suspend()
        going_on.start()
    going_on.join()
    gate.open()
    job.result()
    assert kernels(spans, job) == [("hold", True)]


def test_a_job_that_ends_just_as_the_recording_does_is_drawn_once():
    def span(phase, end_ns, **more):
        return Span(phase, "k", "host", 1, 0, 2, 3, 0, end_ns, **more)

    whole = [span("queued", 1), span("kernel", 9)]
    assert (
        _without_repeats([span("queued", 1), span("kernel", 8, unfinished=True), *whole]) == whole
    )


def test_a_trace_has_a_kernel_that_was_stopped(daemon, client, plain):
    with client.trace() as spans:
        job = plain.kernel("spin").submit(30.0, timeout=0.05, **ONE)
        with pytest.raises(offload.JobTimeout):
            job.result()
        eventually(lambda: kernels(spans, job))
    assert kernels(spans, job) == [("spin", True)]
