"""Ctrl-C, signal handlers and finalizers, which cut in at any point of the client's own code."""

import gc
import inspect
import itertools
import random
import signal
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import offload
from tests.client.test_launch import stepped
from tests.client.test_pool import find_routes
from tests.rig.daemon import Daemon, eventually
from tests.rig.jobs import ONE, Gate, check_saxpy, state_of
from tests.rig.targets import HOST

PATIENCE = 10


@pytest.fixture(scope="module")
def daemon():
    daemon = Daemon(HOST)
    yield daemon
    daemon.stop()


def cut_in(point, handler, work):
    """Runs `handler` at one of the places where Python would. False if `work` has too few."""
    seen = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("offload")
        resumed = frame.f_code.co_flags & inspect.CO_GENERATOR  # Perhaps only to be closed.
        if ours and not resumed and event in ("call", "c_return") and next(seen) == point:
            handler()

    # Or the exception could land in the finalizer of an earlier test's client. pytest would then
    # keep its traceback, and with it all that `work` holds.
    gc.disable()
    sys.setprofile(profile)
    try:
        work()
    except (KeyboardInterrupt, Alarm):
        pass
    finally:
        sys.setprofile(None)
        gc.enable()
    return next(seen) > point


def ctrl_c():
    raise KeyboardInterrupt


class Alarm(Exception):
    """What a program's own signal handler raises."""


def alarm():
    raise Alarm


def assert_idle(client):
    client.synchronize()
    session = client._session
    assert not session.lock.run(session.unretired) and not session.completion.staging.used


@pytest.mark.parametrize(("size", "handler"), [(16, alarm), (10_000, ctrl_c)])
def test_an_exception_at_any_point_leaves_the_client_working_and_its_jobs_in_order(
    daemon, size, handler
):
    client = daemon.connect()
    plain = daemon.load(client)
    nothing = plain.kernel("nothing")
    saxpy, ones = plain.kernel("saxpy"), np.ones(size, np.float32)
    array, buffer = np.zeros(size, np.float32), client.zeros(size, np.float32)

    def work(jobs):
        for target in array, array, buffer, buffer:
            jobs.append(saxpy.submit(size, 1.0, offload.to(ones), offload.tofrom(target), **ONE))
        for job in jobs:
            job.done()
            job.result(PATIENCE)

    work([])
    for point in itertools.count():
        before, jobs = (array[0], buffer.read()[0]), []
        reached = cut_in(point, handler, partial(work, jobs))
        nothing.submit(after=jobs, **ONE).result(PATIENCE)
        work([])
        assert (array == array[0]).all()
        # The job whose `submit` was cut short may or may not have run.
        ran = array[0] - before[0] + buffer.read()[0] - before[1]
        assert ran - 4 in (len(jobs), len(jobs) + 1), point
        assert_idle(client)
        if not reached:
            break


def test_ctrl_c_in_a_lone_job_loses_no_order(daemon):
    client = daemon.connect()
    step, state = daemon.load(client).kernel("step"), client.zeros(200_000, np.uint32)

    def submit(k):
        return step.submit(state.size, state, k, **ONE)

    for point in itertools.count():
        submit(0).result()
        state.write(np.zeros(state.size, np.uint32))
        reached = cut_in(point, ctrl_c, partial(submit, 1))
        # A job that is not alone gets a stream of its own.
        step.submit(0, None, 0, **ONE)
        submit(2).result(PATIENCE)
        assert set(state.read().tolist()) in ({2}, {33}), point
        assert_idle(client)
        if not reached:
            break


@pytest.mark.parametrize("ring", [True, False])
def test_an_exception_at_any_point_of_queued_work_loses_no_order_and_no_memory(daemon, ring):
    client = daemon.connect(ring=ring)
    step, state = daemon.load(client).kernel("step"), client.zeros(1, np.uint32)
    with client.capture() as graph:
        step.launch(1, state, 3, **ONE)

    def work(graph, started):
        with client.zeros(1, np.uint32) as temporary:
            step.launch(1, temporary, 9, **ONE)
        for k, start in (1, step.launch), (2, step.submit):
            start(1, state, k, **ONE)
            started.append(k)
        graph.launch()
        started.append(3)
        assert client.zeros(1, np.uint32).read()[0] == 0
        state.read()

    for point in itertools.count(0, 1 if ring else 5):
        state.fill(0)
        started = []
        reached = cut_in(point, alarm, partial(work, graph, started))
        step.launch(1, state, 4, **ONE)
        cut_short = [1, 2, 3][: len(started) + 1]
        assert state.read()[0] in (stepped([*started, 4]), stepped([*cut_short, 4])), point
        assert_idle(client)
        if not reached:
            break
    state.close()
    del graph
    eventually(lambda: not client.status().connections[-1].device_memory, "the memory's release")


def test_an_exception_in_the_reuse_of_a_buffer_spares_its_earlier_launches(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    found, data = client.zeros(256, np.int32), np.ones(8, np.uint8)
    gate = Gate(client, plain)
    find_routes(client, plain)
    for point in itertools.count():
        old = client.buffer(np.full(8, point % 100, np.uint8))
        old.read()
        gate.close()
        gate.submit(found[255:])
        gate.submit(offload.tofrom(np.zeros(1, np.int32)))  # Arrays make an admission longer.
        plain.kernel("copy_bytes").launch(8, old, found, **ONE)
        old.close()
        reached = cut_in(point, alarm, partial(client.buffer, data))
        client.status()  # The daemon has now carried out any release.
        gate.open()
        assert_idle(client)
        assert (found[:2].view(np.uint8).read() == point % 100).all()
        if not reached:
            break


def test_an_exception_at_any_point_delivers_each_call_once(daemon):
    client = daemon.connect()
    ask, values = daemon.load(client, "talking.c").kernel("ask"), np.zeros(1, np.int64)

    def answer(data):
        data.cast("q")[0] += 1

    def poll(job):
        for _ in range(20):
            job.done()

    for point in range(120):
        values[0] = 0
        job = ask.submit(5, offload.tofrom(values), **ONE, callbacks={"answer": answer})
        cut_in(point, alarm, partial(poll, job))
        job.result(PATIENCE)
        assert values[0] == 5, point


def test_real_signals_never_leak_the_lock_or_strand_a_job(daemon):
    """They also land where no profiler is called, such as just inside a `with` statement."""
    client, armed, chance = daemon.connect(), [], random.Random(0)
    step, state = daemon.load(client).kernel("step"), client.zeros(1, np.uint32)

    def handler(*_):
        if armed:
            raise armed.pop()

    # SIGALRM belongs to pytest's time-out, so this timer counts CPU time.
    previous = signal.signal(signal.SIGPROF, handler)
    gc.disable()  # As in `cut_in`.
    try:
        signal.setitimer(signal.ITIMER_PROF, 1e-3, 1e-3)
        for _ in range(400):
            with suppress(Alarm, KeyboardInterrupt):
                armed.append(chance.choice([Alarm, KeyboardInterrupt]))
                while armed:
                    step.launch(1, state, 1, **ONE)
                    step.submit(1, state, 1, **ONE).result(PATIENCE)
            step.submit(1, state, 1, **ONE).result(PATIENCE)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
        gc.enable()
    assert_idle(client)


def test_a_signal_handler_may_cancel_a_job_at_any_point(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    gate, nothing = Gate(client, plain), plain.kernel("nothing")
    held = gate.start()
    for point in range(0, 40, 2):
        job = nothing.submit(after=held)
        if not cut_in(point, job.cancel, lambda: nothing.submit().result()):
            job.cancel()
        with pytest.raises(offload.JobCancelled):
            job.result(PATIENCE)
    gate.open()
    held.result()


def test_ctrl_c_over_the_socket_leaves_the_connection_whole(daemon):
    client = daemon.connect(ring=False)
    plain = daemon.load(client)
    check_saxpy(plain)
    for point in itertools.count():
        reached = cut_in(point, ctrl_c, partial(check_saxpy, plain))
        check_saxpy(plain)
        if not reached:
            break


def test_ctrl_c_while_sharing_memory_closes_no_descriptor_twice(daemon):
    for point in itertools.count():
        with daemon.connect() as client:
            if not cut_in(point, ctrl_c, partial(client.empty, 1)):
                break
            assert client.empty(2, np.int32).tolist() == [0, 0]
            assert client.status().state == "ready"
    assert point > 0


def test_an_allocation_that_ctrl_c_cut_short_is_given_back(start_daemon, monkeypatch):
    client = start_daemon(HOST, config='[limits]\ndevice_memory = "64MiB"').connect()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(client._session.waiter, "sleep", lambda _: ctrl_c())
        client.zeros(48 << 20, np.uint8)

    def fits():
        with suppress(offload.QuotaExceeded):
            return client.zeros(48 << 20, np.uint8)

    eventually(fits, "room for another")


@pytest.mark.parametrize("what", ["buffer", "client"])
def test_closing_from_a_finalizer_or_a_signal_handler_does_not_deadlock(daemon, what):
    for point in range(0, 50, 3):
        with daemon.connect() as client:
            nothing = daemon.load(client).kernel("nothing")
            nothing.submit().result()
            close = client.close if what == "client" else client.zeros(1).close
            try:
                cut_in(point, close, lambda nothing=nothing: nothing.submit().result())
            except offload.DaemonUnavailable:
                assert what == "client"


def test_a_close_that_cuts_in_fails_the_unfinished_jobs(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    gate = Gate(client, plain)
    gate.start(stream=1)
    job = gate.submit(stream=1)
    eventually(lambda: state_of(client, job) == "queued")
    client._session.lock.run(client.close)  # As a finalizer would, amid the client's own work.
    with pytest.raises(offload.DaemonUnavailable):
        job.result()
