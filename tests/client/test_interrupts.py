"""Ctrl-C, signal handlers and finalizers, which cut in at any point of the client's own code."""

import inspect
import itertools
import sys
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import offload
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

    sys.setprofile(profile)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(seen) > point


def ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.parametrize("size", [16, 10_000])
def test_ctrl_c_at_any_point_leaves_the_client_working_and_its_jobs_in_order(daemon, size):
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
        reached = cut_in(point, ctrl_c, partial(work, jobs))
        nothing.submit(after=jobs, **ONE).result(PATIENCE)
        work([])
        assert (array == array[0]).all()
        # The job whose `submit` was cut short may or may not have run.
        ran = array[0] - before[0] + buffer.read()[0] - before[1]
        assert ran - 4 in (len(jobs), len(jobs) + 1), point
        assert not client._engine.flow.tickets and not client._engine.flow.staging.used
        if not reached:
            break


def test_ctrl_c_in_a_job_that_is_sent_before_its_books_loses_no_order(daemon):
    client = daemon.connect()
    step, state = daemon.load(client).kernel("step"), client.zeros(200_000, np.uint32)
    flow = client._engine.flow

    def submit(k):
        return step.submit(state.size, state, k, **ONE)

    for point in itertools.count():
        eventually(lambda: submit(0).result() and flow.ways, "a remembered way")
        state.write(np.zeros(state.size, np.uint32))
        reached = cut_in(point, ctrl_c, partial(submit, 1))
        # A job that is not alone gets a stream of its own.
        step.submit(0, None, 0, **ONE)
        submit(2).result(PATIENCE)
        assert set(state.read().tolist()) in ({2}, {33}), point
        eventually(lambda: not flow.tickets, "every job's end")
        if not reached:
            break


def test_ctrl_c_over_the_socket_never_hangs_a_later_job(daemon):
    client = daemon.connect(ring=False)
    plain = daemon.load(client)
    check_saxpy(plain)
    for point in itertools.count():
        reached = cut_in(point, ctrl_c, partial(check_saxpy, plain))
        try:
            check_saxpy(plain)
        except offload.DaemonUnavailable as error:
            assert "interrupted" in str(error)
            plain = daemon.load(daemon.connect(ring=False))
            check_saxpy(plain)
        if not reached:
            break


def test_ctrl_c_while_sharing_memory_closes_no_descriptor_twice(daemon):
    for point in itertools.count():
        with daemon.connect() as client:
            kept = []  # An interrupt in a finalizer is only reported.
            if not cut_in(point, ctrl_c, partial(kept.extend, map(client.empty, [1]))):
                break
            with suppress(offload.DaemonUnavailable):
                client.empty(1)


def test_an_allocation_that_ctrl_c_cut_short_is_given_back(start_daemon, monkeypatch):
    client = start_daemon(HOST, config='[limits]\ndevice_memory = "64MiB"').connect()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(client._engine.link, "wait", lambda _: ctrl_c())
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


def test_a_reply_that_outruns_the_end_of_the_socket_gives_the_same_error(daemon):
    client = daemon.connect()
    plain = daemon.load(client)
    gate, link = Gate(client, plain), client._engine.link
    gate.start(stream=1)
    job = gate.submit(stream=1)
    eventually(lambda: state_of(client, job) == "queued")
    with link.lock:  # The background thread can't see the socket's end meanwhile.
        client.close()
        eventually(job.done)
    with pytest.raises(offload.DaemonUnavailable):
        job.result()
