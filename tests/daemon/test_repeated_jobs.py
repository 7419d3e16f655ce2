"""Workers keep decisions about a kernel, and CUDA makes graphs of it. Neither may go stale."""

import signal
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import offload
from tests.daemon.support import fails, on_gpus, simulated, workers
from tests.rig.daemon import eventually
from tests.rig.jobs import ONE, Gate, wait_until_running

ENOUGH_FOR_A_GRAPH = 80


def practise(kernel, *args, **options):
    for _ in range(ENOUGH_FOR_A_GRAPH):
        kernel.submit(*args, **ONE | options).result()


def test_many_connections_repeating_a_launch_each_get_every_run(daemon):
    clients = [daemon.connect() for _ in range(8)]
    steps = [daemon.load(client).kernel("step") for client in clients]
    states = [client.zeros(1, np.uint32) for client in clients]
    expected = np.zeros(8, np.uint32)
    for k in range(300):
        values = [k // 3 + i for i in range(8)]
        jobs = [
            s.submit(1, state, v, **ONE) for s, state, v in zip(steps, states, values, strict=True)
        ]
        expected = expected * 31 + np.array(values, np.uint32)
        for job in jobs:
            job.result()
    assert [state.read()[0] for state in states] == expected.tolist()


@pytest.mark.parametrize("size", [70, 3000])
@pytest.mark.parametrize("shared", [False, True])
def test_small_maps_of_a_repeated_job_are_fresh_each_time(client, plain, shared, size):
    make = client.empty if shared else np.zeros
    x, y, saxpy = make(size, np.float32), make(size, np.float32), plain.kernel("saxpy")
    for run in range(300):
        x[:], y[:] = run, np.arange(size)
        saxpy.submit(size, 2, offload.to(x), offload.tofrom(y), teams=1, threads=32).result()
        np.testing.assert_array_equal(y, np.arange(size) + 2 * run)


def test_a_small_map_gets_each_value_whether_they_change_or_stay(client, plain):
    state, step, expected = np.zeros(1, np.uint32), plain.kernel("step"), 0
    for k in [*range(50), *[7] * 50, *range(50)]:
        step.submit(1, offload.tofrom(state), k, **ONE).result()
        expected = (expected * 31 + k) % 2**32
        assert state[0] == expected


def test_a_repeat_never_outlives_the_memory_that_it_names(daemon):
    client = daemon.connect()
    copy = daemon.load(client).kernel("copy_bytes")
    for round in range(5):
        target = client.empty(9000, np.uint8)
        with client.zeros(9000, np.uint8) as source:
            source.write(np.full(9000, round + 1, np.uint8))
            for _ in range(30):
                target[:] = 0
                copy.submit(9000, source, offload.from_(target), teams=1, threads=32).result()
                assert (target == round + 1).all()


def test_a_repeat_holds_back_its_stream(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    count, gate = client.zeros(1, np.int32), Gate(client, plain)
    gate.open()
    gate.submit(count, stream=1).result()
    gate.close()
    first = gate.submit(count, stream=1)
    nothing = plain.kernel("nothing")
    later = [nothing.submit(stream=1, teams=1), nothing.submit(after=first, teams=1)]
    nothing.submit(teams=1).result()
    assert not any(job.done() for job in later)
    gate.open()
    for job in later:
        job.result()
    assert count.read()[0] == 2


def test_one_connection_looping_over_launches_gets_every_value_and_count(start_daemon, target):
    daemon = start_daemon(target)
    client = daemon.connect()
    step, states = daemon.load(client).kernel("step"), [client.zeros(1, np.uint32) for _ in "ab"]
    expected, before = np.zeros(2, np.uint32), daemon.status().devices[0].jobs_done
    for k in range(1000):
        step.submit(1, states[k % 2], k, **ONE).result()
        expected[k % 2 :][:1] = expected[k % 2 :][:1] * 31 + k
    eventually(lambda: daemon.status().devices[0].jobs_done == before + 1000, "the count")
    assert [state.read()[0] for state in states] == expected.tolist()


@pytest.mark.parametrize("ending", ["timeout", "cancel"])
def test_a_repeat_that_runs_long_can_still_be_stopped(start_daemon, target, ending):
    daemon = start_daemon(target)
    client = daemon.connect()
    spin = daemon.load(client).kernel("spin")
    options = ONE | {"timeout": 1 if ending == "timeout" else None}
    for _ in range(100):
        spin.submit(0.0, **options).result()
    job = spin.submit(30.0, **options)
    if ending == "cancel":
        wait_until_running(client, job).cancel()
    with pytest.raises(offload.JobTimeout if ending == "timeout" else offload.JobCancelled):
        job.result()
    spin.submit(0.0, **options).result()


@on_gpus
def test_a_repeat_that_faults_is_blamed_and_its_buffer_is_damaged(start_daemon, target):
    daemon = start_daemon(target)
    client = daemon.connect()
    copy, out = daemon.load(client).kernel("copy_bytes"), client.zeros(8, np.uint8)
    practise(copy, 0, None, out)
    fails(copy.submit(8, None, out, **ONE), offload.DeviceFault, "copy_bytes")
    with pytest.raises(offload.BufferDamaged):
        out.read()


@on_gpus
def test_a_repeat_is_refused_a_buffer_that_a_cancelled_job_has_damaged(daemon):
    client = daemon.connect()
    plain, count = daemon.load(client), client.zeros(1, np.int32)
    gate, step = Gate(client, plain), plain.kernel("step")
    practise(step, 1, count, 1)
    job = gate.start(count)
    job.cancel()
    gate.open()
    fails(job, offload.JobCancelled)
    fails(step.submit(1, count, 1, **ONE), offload.BufferDamaged)


@on_gpus
def test_a_long_repeat_holds_back_the_next_job_on_its_buffer(daemon):
    client = daemon.connect()
    step, state = daemon.load(client).kernel("step"), client.zeros(4_000_000, np.uint32)
    practise(step, 0, state, 0)
    first, second = step.submit(4_000_000, state, 1, **ONE), step.submit(1, state, 2, **ONE)
    second.result()
    assert first.done()
    assert state.read()[:2].tolist() == [33, 1]


@on_gpus
def test_repeats_are_traced(daemon):
    client = daemon.connect()
    nothing = daemon.load(client).kernel("nothing")
    practise(nothing)
    with client.trace() as spans:
        practise(nothing)
    assert sum(span.phase == "kernel" for span in spans) == ENOUGH_FOR_A_GRAPH


@simulated
def test_repeats_leave_a_drained_device_and_their_buffer_goes_with_them(start_daemon, target):
    daemon = start_daemon(target, devices=["sm_90", "sm_90"])
    client = daemon.connect()
    step, state = daemon.load(client).kernel("step"), client.zeros(1, np.uint32)
    practise(step, 1, state, 0)
    drained = step.submit(1, state, 1, **ONE).result().device
    daemon.connect().drain(drained)
    eventually(lambda: step.submit(0, state, 0, **ONE).result().device != drained)
    practise(step, 0, state, 0)
    step.submit(1, state, 2, **ONE).result()
    assert state.read()[0] == 33


@simulated
def test_a_reloaded_limit_on_run_time_holds_for_repeats(start_daemon, target):
    daemon = start_daemon(target)
    spin = daemon.load(daemon.connect()).kernel("spin")
    practise(spin, 0.0)
    daemon.configure('log_level = "info"\n[limits]\nrun_time = 0.2')
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in daemon.log)
    fails(spin.submit(30.0, **ONE), offload.JobTimeout, "0.2 s")


def count_descriptors(pid):
    """But for NVIDIA's nodes, which its real management library may open at any report."""
    count = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            count += not str(link.readlink()).startswith("/dev/nvidia")
    return count


@simulated
def test_a_worker_lets_go_of_the_rings_of_connections_that_repeated(start_daemon, target):
    daemon = start_daemon(target)
    practise(daemon.load(daemon.connect()).kernel("nothing"))
    (worker,) = workers(daemon)
    before = count_descriptors(worker)
    clients = [daemon.connect() for _ in range(12)]
    for client in clients:
        practise(daemon.load(client).kernel("nothing"))
    assert count_descriptors(worker) >= before + len(clients)
    for client in clients:
        client.close()
    eventually(lambda: count_descriptors(worker) <= before, "the release of their rings")
