"""Who may connect, what each may see and name, and what no two users share."""

import resource
import signal

import numpy as np
import pytest

import offload
from tests.daemon.support import MIB, fails, on_gpus, simulated, workers
from tests.rig.daemon import PATIENCE
from tests.rig.jobs import Gate, check_saxpy
from tests.rig.raw import Raw
from tests.rig.targets import HOST, SIMULATED, image
from tests.rig.users import ADA, BOB, EVE, STAFF, connect_as, needs_root

OPERATOR, STRANGER, BARRED_GROUP = 61004, 61005, 62001

pytestmark = pytest.mark.own_daemon(
    config=f"""
[access]
allow = {{ users = [{ADA}, {BOB}, {EVE}], groups = [{STAFF}] }}
deny = {{ users = [{EVE}], groups = [{BARRED_GROUP}] }}
operators = {{ users = [{OPERATOR}] }}
"""
)


def numbers(job):
    return map(int, job.id.split("."))


@needs_root
@on_gpus
def test_two_users_run_at_once_in_workers_of_their_own(daemon):
    ada, bob = connect_as(daemon, ADA), connect_as(daemon, BOB)
    gates = [Gate(client, daemon.load(client)) for client in (ada, bob)]
    jobs = [gate.start() for gate in gates]
    assert daemon.status().devices[0].running == 2
    (hers,), (his,) = workers(daemon, user=str(ADA)), workers(daemon, user=str(BOB))
    assert hers != his
    for gate, job in zip(gates, jobs, strict=True):
        gate.open()
        job.result(PATIENCE)


@needs_root
@simulated
@pytest.mark.parametrize(
    ("uid", "groups", "reason"),
    [
        (EVE, (), f"user {EVE} is barred .* access.deny"),
        (ADA, (BARRED_GROUP,), f"user {ADA} is barred"),
        (STRANGER, (), f"user {STRANGER} may not use this daemon.*access.allow"),
    ],
)
def test_a_barred_user_gets_the_reason_on_connecting(daemon, uid, groups, reason):
    with pytest.raises(offload.AccessDenied, match=reason):
        connect_as(daemon, uid, groups=groups)


@needs_root
@simulated
def test_a_supplementary_group_admits_its_members(daemon):
    (me,) = connect_as(daemon, STRANGER, groups=[STAFF]).status().users
    assert me.uid == STRANGER


@needs_root
@simulated
def test_only_operators_see_and_cancel_the_work_of_others(daemon, ring):
    ada, bob = connect_as(daemon, ADA, ring=ring), connect_as(daemon, BOB)
    operator = connect_as(daemon, OPERATOR)
    plain = daemon.load(ada)
    with bob.trace() as seen_by_bob, operator.trace() as seen_by_operator:
        check_saxpy(plain)
    assert seen_by_operator
    assert not seen_by_bob
    gate = Gate(ada, plain)
    first, second, third = gate.start(stream=1), gate.submit(stream=1), gate.submit(stream=1)

    status = bob.status()
    assert not bob.jobs().jobs
    assert not status.operator
    assert {each.user for each in status.connections + status.workers} <= {str(BOB), ""}
    assert [user.uid for user in status.users] == [BOB]
    with pytest.raises(offload.InvalidArgument, match="you have no job"):
        bob.cancel(*numbers(first))
    with pytest.raises(offload.AccessDenied, match="only operators"):
        bob.drain("cuda:0")

    assert [job.user for job in operator.jobs().jobs] == [str(ADA)] * 3
    operator.cancel(*numbers(second))
    connect_as(daemon, ADA).cancel(*numbers(third))
    fails(second, offload.JobCancelled)
    fails(third, offload.JobCancelled)
    gate.open()
    first.result(PATIENCE)


@simulated
def test_a_client_cannot_name_the_handles_or_jobs_of_another(daemon, client, plain):
    gate, secret = Gate(client, plain), client.buffer(np.arange(4))
    job = gate.start()
    _, id = numbers(job)
    with Raw(daemon.path) as raw:
        for handle in range(1, 8):
            for op, fields in [
                ("release", {"handle": handle}),
                ("accept", {"buffer": handle}),
                ("route", {"image": handle, "kernel": "nothing"}),
                ("submit", {"launch": {"image": handle, "kernel": "nothing"}}),
                ("submit", {"launch": {"reads": [{"size": 4, "buffer": handle}]}}),
                ("submit", {"launch": {}, "segment": handle}),
            ]:
                assert "this connection has no" in raw.ask(op, **fields)["message"]
        raw.send("cancel", job=id)
        peek = {"reads": [{"size": 4, "argument": 1}]}
        assert raw.ask("submit", launch=peek, parent=id)["code"] == "invalid_argument"
    gate.open()
    job.result(PATIENCE)
    assert secret.read().tolist() == [0, 1, 2, 3]


@simulated
def test_a_buffer_that_is_released_in_use_lasts_until_its_jobs_end(daemon):
    with Raw(daemon.path) as raw:
        code = raw.ask("load", files=[image("plain.c", SIMULATED).variants[0].units[0]])["handle"]
        gate, count = (raw.ask("allocate", size=4)["handle"] for _ in range(2))
        args = [{"kind": "buffer", "buffer": handle} for handle in (gate, count)]
        launch = {"image": code, "kernel": "hold", "args": args, "teams": [1], "threads": [1]}
        raw.send("submit", launch=launch, stream=1)
        read = raw.send("submit", launch={"reads": [{"size": 4, "buffer": count}]}, stream=1)
        assert raw.ask("release", handle=count)["op"] == "ok"
        assert raw.ask("accept", buffer=count)["code"] == "invalid_argument"
        raw.send("submit", launch={"writes": [{"size": 4, "buffer": gate}]}, data=b"\1\0\0\0")
        replies = {reply["id"]: reply for reply in (raw.receive() for _ in range(3))}
        assert replies[read]["data"] == b"\1\0\0\0"


@needs_root
@on_gpus
def test_memory_that_one_user_freed_is_not_readable_by_the_next(daemon):
    ada, bob = connect_as(daemon, ADA), connect_as(daemon, BOB)
    hers, his = daemon.load(ada), daemon.load(bob)
    for size in (4096, 16 * MIB):
        secret, out = np.full(size, 0xAB, np.uint8), np.ones(size, np.uint8)
        with ada.buffer(secret) as kept:
            hers.kernel("copy_bytes").submit(size, offload.to(secret), kept).result()
        with bob.zeros(size, np.uint8) as fresh:
            assert not fresh.read().any()
        unset = offload.alloc(size, np.uint8)
        his.kernel("copy_bytes").submit(size, unset, offload.from_(out)).result()
        assert 0xAB not in out


@needs_root
def test_users_share_no_compiled_code_and_a_revoked_one_is_cut_off(start_daemon):
    daemon = start_daemon(SIMULATED)
    modules = [daemon.load(connect_as(daemon, uid)) for uid in (ADA, BOB, ADA)]
    for module in modules:
        check_saxpy(module)
    status = daemon.status()
    assert (status.compiles, status.cache_hits) == (2, 0)
    caches = daemon.directory / "cache"
    assert sorted(path.name for path in caches.iterdir()) == [str(ADA), str(BOB)]
    assert not any(path.stat().st_mode & 0o077 for path in caches.iterdir())

    job = modules[1].kernel("spin").submit(60, teams=1, threads=1)
    daemon.configure(f"[access]\ndeny = {{ users = [{BOB}] }}")
    daemon.process.send_signal(signal.SIGHUP)
    fails(job, offload.AccessDenied, "barred")
    check_saxpy(modules[0])


@needs_root
def test_the_host_device_is_closed_to_other_users_by_default(start_daemon):
    daemon = start_daemon(HOST)
    for ring in (True, False):
        client = connect_as(daemon, ADA, ring=ring)
        with pytest.raises(offload.NoMatchingDevice, match=r"closed to you.*access\.host"):
            check_saxpy(daemon.load(client))
    with pytest.raises(offload.NoMatchingDevice, match="closed to you"):
        client.zeros(1)
    assert not workers(daemon)


@needs_root
def test_an_operator_can_open_the_host_device_to_a_user(start_daemon):
    daemon = start_daemon(HOST, config=f"[access]\nhost = {{ users = [{ADA}] }}")
    assert check_saxpy(daemon.load(connect_as(daemon, ADA))).device == "host"


def test_a_worker_that_crashes_hands_no_core_to_a_crash_reporter(start_daemon):
    daemon = start_daemon(HOST)
    check_saxpy(daemon.load(daemon.connect()))
    (worker,) = workers(daemon)
    expected = 1 if resource.getrlimit(resource.RLIMIT_CORE)[1] else 0
    assert resource.prlimit(worker, resource.RLIMIT_CORE) == (expected, expected)
