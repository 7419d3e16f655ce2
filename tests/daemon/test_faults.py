"""A bad access, a trap, a time-out, a cancel or a killed worker costs only its own job."""

import signal

import numpy as np
import pytest

import offload
from tests.daemon.support import (
    fails,
    fault_count,
    kill_shared_workers,
    on_gpus,
    on_host,
    simulated,
    workers,
)
from tests.rig.daemon import PATIENCE, eventually
from tests.rig.jobs import ONE, Gate, check_saxpy, wait_until_running
from tests.rig.raw import Raw
from tests.rig.targets import HOST, image
from tests.rig.users import ADA, connect_as, needs_root

pytestmark = pytest.mark.own_daemon(config="spares = 1")

BAD_ACCESS = "kernel 'bad_access' faulted on .*(bad|illegal) memory access"


def crash(plain, count=None, **options):
    count = offload.alloc(1, np.int32) if count is None else count
    return plain.kernel("bad_access").submit(None, count, **ONE, **options)


def address_of(plain, buffer):
    out = np.zeros(1, np.uint64)
    plain.kernel("address_of").submit(buffer, offload.from_(out), **ONE).result()
    return int(out[0])


def test_a_bad_pointer_fails_its_job_and_spares_a_neighbours_kernel_and_data(daemon, ring, plain):
    neighbour = daemon.connect(ring=ring)
    theirs = daemon.load(neighbour)
    data = np.random.default_rng(1).integers(0, 127, 3_000_000, np.int8)
    resident = neighbour.buffer(data)
    address = address_of(theirs, resident)
    gate, count = Gate(neighbour, theirs), np.zeros(1, np.int32)
    looping = gate.start(offload.tofrom(count))

    before = fault_count(daemon)
    culprit = crash(plain)
    eventually(lambda: fault_count(daemon) > before)
    gate.open()

    fails(culprit, offload.DeviceFault, BAD_ACCESS)
    looping.result(PATIENCE)
    assert count[0] == 1
    np.testing.assert_array_equal(resident.read(), data)
    assert address_of(theirs, resident) == address
    check_saxpy(daemon.load(daemon.connect()))


def test_after_a_trap_the_spare_takes_over_and_status_records_it(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    check_saxpy(plain)
    (first,) = workers(daemon)
    spare = eventually(lambda: [w.pid for w in client.status().workers if w.ready and not w.user])
    before = fault_count(daemon)

    fails(plain.kernel("trap").submit(**ONE), offload.DeviceFault, "kernel 'trap' faulted.*trap")
    check_saxpy(plain)

    status = client.status()
    assert workers(daemon) == set(spare) != {first}
    assert (status.devices[0].state, status.devices[0].faults) == ("ready", before + 1)
    assert status.faults[-1].kernels == ("trap",)
    assert "trap" in status.faults[-1].cause


@on_gpus
def test_an_endless_kernel_times_out_while_status_answers(daemon, ring, client, plain):
    limit = 2 if ring else 0.2
    job = Gate(client, plain).submit(timeout=limit)
    answers = 0
    while not job.done():
        answers += daemon.status().state == "ready"
    fails(job, offload.JobTimeout, f"kernel 'hold' ran past its limit of {limit} s")
    assert answers
    check_saxpy(plain)


@on_host
def test_a_cancelled_queued_job_never_starts_and_a_running_one_is_stopped(client, plain):
    gate, count = Gate(client, plain), client.zeros(1, np.int32)
    started = gate.start(stream=1)
    queued = gate.submit(count, stream=1)
    last = plain.kernel("nothing").submit(stream=1)
    queued.cancel()
    fails(queued, offload.JobCancelled)
    assert not started.done()
    started.cancel()
    fails(started, offload.JobCancelled)
    last.result(PATIENCE)
    assert count.read()[0] == 0


@on_host
def test_cancelled_jobs_get_one_final_reply_each_however_often_they_are_cancelled(daemon):
    with Raw(daemon.path) as raw:
        handle = raw.ask("load", files=[image("plain.c", HOST).variants[0].units[0]])["handle"]
        launch = {"image": handle, "kernel": "spin", "teams": [1], "threads": [1]}
        launch["args"] = [{"kind": "value", "size": 8}]
        ids = [
            raw.send("submit", launch=launch, values=np.float64(seconds).tobytes(), stream=1)
            for seconds in (60, 60, 0)
        ]
        eventually(lambda: daemon.status().devices[0].running)
        for id in (ids[1], ids[0]) * 3:
            raw.send("cancel", job=id)
        replies = [raw.receive() for _ in ids]
        assert [(reply["id"], reply.get("code")) for reply in replies] == [
            (ids[1], "job_cancelled"),
            (ids[0], "job_cancelled"),
            (ids[2], None),
        ]
        assert raw.ask("status")["op"] == "status_report"


@needs_root
@on_gpus
def test_other_users_and_private_connections_notice_nothing(daemon):
    bystanders = []
    for client in (connect_as(daemon, ADA), daemon.connect(isolation="private")):
        gate, count = Gate(client, daemon.load(client)), client.zeros(1, np.int32)
        bystanders.append((gate, count, gate.start(count)))
    theirs = workers(daemon, user=str(ADA)) | workers(daemon, private=True)

    fails(crash(daemon.load(daemon.connect())), offload.DeviceFault)

    assert theirs == workers(daemon, user=str(ADA)) | workers(daemon, private=True)
    for gate, count, job in bystanders:
        gate.open()
        job.result(PATIENCE)
        assert count.read()[0] == 1


@on_gpus
def test_a_killed_worker_loses_only_jobs_with_effects(daemon, client, plain):
    gate, written, untouched = Gate(client, plain), client.zeros(1, np.int32), client.buffer([7])
    mapped, state = np.zeros(1, np.int32), client.zeros(1, np.uint32)
    clean = gate.start(offload.tofrom(mapped), stream=1)
    writer = gate.start(written, stream=2)
    queued = [plain.kernel("step").submit(1, state, k, stream=1) for k in (1, 2, 3)]
    dependant = plain.kernel("nothing").submit(after=writer)

    kill_shared_workers(daemon)

    fails(writer, offload.WorkerLost, "kernel 'hold' was running.*may have had effects")
    fails(dependant, offload.JobCancelled, "comes after")
    gate.open()
    for job in (clean, *queued):
        job.result(PATIENCE)
    assert (mapped[0], state.read()[0], untouched.read()[0]) == (1, (31 + 2) * 31 + 3, 7)
    with pytest.raises(offload.BufferDamaged, match="did not finish"):
        written.read()
    written.accept()
    assert written.read()[0] <= 1


@on_host
def test_a_damaged_buffer_is_refused_until_it_is_overwritten_or_accepted(client, plain):
    count = client.buffer(np.array([5], np.int32))
    fails(crash(plain, count), offload.DeviceFault, BAD_ACCESS)
    out = np.zeros(1, np.int32)
    fails(plain.kernel("copy_bytes").submit(4, count, offload.from_(out)), offload.BufferDamaged)
    count.accept()
    assert count.read()[0] == 6

    # A kernel that ends by itself after it is cancelled leaves its worker alive.
    gate = Gate(client, plain)
    job = gate.start(count)
    job.cancel()
    gate.open()
    fails(job, offload.JobCancelled)
    with pytest.raises(offload.BufferDamaged, match="cancelled"):
        count.read()
    count.write(np.array([9], np.int32))
    assert count.read()[0] == 9


@on_host
def test_a_job_that_has_called_back_is_never_run_again(daemon, client, talking):
    calls = []

    def answer(_):
        calls.append(1)
        kill_shared_workers(daemon)

    values = np.zeros(1, np.int64)
    job = talking.kernel("ask").submit(
        1, offload.tofrom(values), **ONE, callbacks={"answer": answer}
    )
    fails(job, offload.WorkerLost, "may have had effects")
    check_saxpy(daemon.load(client))
    assert len(calls) == 1


@simulated
def test_a_culprit_that_cannot_run_again_is_found_once_the_others_pass(daemon, client, plain):
    gate, count = Gate(client, plain), client.zeros(1, np.int32)
    innocent, before = gate.start(), fault_count(daemon)
    culprit = crash(plain, count)
    eventually(lambda: fault_count(daemon) > before)
    gate.open()
    innocent.result(PATIENCE)
    fails(culprit, offload.DeviceFault, BAD_ACCESS)
    count.accept()
    assert count.read()[0] == 1


@on_host
def test_an_innocent_job_with_effects_is_not_blamed(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    innocent = Gate(client, plain).start(client.zeros(1, np.int32))
    fails(crash(plain), offload.DeviceFault, BAD_ACCESS)
    fails(innocent, offload.WorkerLost)


@on_host
def test_a_job_that_keeps_losing_its_worker_ends_up_alone_and_then_fails(daemon):
    client = daemon.connect()
    job = Gate(client, daemon.load(client)).start()
    for _ in range(3):
        wait_until_running(client, job)
        kill_shared_workers(daemon)
    wait_until_running(client, job)
    (alone,) = workers(daemon, private=True)
    next(each for each in daemon.family() if each.pid == alone).kill()
    fails(job, offload.WorkerLost, "it was running alone")


def test_a_job_is_not_handed_from_one_crashing_worker_to_the_next_for_ever(start_daemon):
    daemon = start_daemon(HOST, config="spares = 4")
    eventually(lambda: sum(worker.ready for worker in daemon.status().workers) == 4)
    spares = {each.pid: each for each in daemon.family()[1:]}
    for spare in spares.values():
        spare.suspend()
    with Raw(daemon.path) as raw:
        raw.send("submit", launch={})
        while spares:
            (pid,) = eventually(lambda: workers(daemon) & spares.keys())
            spares[pid].send_signal(signal.SIGABRT)
            spares.pop(pid).resume()
        reply = raw.receive()
    assert reply["code"] == "worker_lost"
    assert "kept ending before the job could start" in reply["message"]


@on_host
def test_a_connection_that_keeps_faulting_is_moved_to_a_private_worker(daemon, ring, plain):
    for _ in range(3):
        fails(crash(plain), offload.DeviceFault)
    neighbour = daemon.connect(ring=ring)
    gate, count = Gate(neighbour, daemon.load(neighbour)), neighbour.zeros(1, np.int32)
    job = gate.start(count)

    fails(crash(plain), offload.DeviceFault)

    gate.open()
    job.result(PATIENCE)
    assert count.read()[0] == 1
    assert [each.isolation for each in neighbour.status().connections] == ["private", "shared"]
    check_saxpy(plain)
