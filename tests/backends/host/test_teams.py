"""Threads that take turns on one OS thread must give the answers that a GPU gives."""

import math

import numpy as np
import pytest

from tests.backends.host.support import build, launch, load, pack, run

SOURCE = """
KERNEL(count, int *visits) { visits[TEAM * THREADS + THREAD] += 1; }

/* Each round, a thread takes its neighbour's value. */
KERNEL(rotate, long *out, int rounds) {
  OFFLOAD_SHARED long ring[1024];
  double *halves = (double *)offload_host_dynamic_shared_();
  long value = TEAM * THREADS + THREAD;
  for (int round = 0; round < rounds; round++) {
    ring[THREAD] = value;
    halves[THREAD] = value / 2.0;
    offload_barrier();
    long next = (THREAD + 1) % THREADS;
    value = (ring[next] + (long)(2 * halves[next])) / 2;
    offload_barrier();
  }
  out[TEAM * THREADS + THREAD] = value;
}

/* Thread t passes (t * 7) % 5 barriers, so some end before any has waited. */
KERNEL(drop_out, int *arrivals, int *seen) {
  for (int round = 0; round < THREAD * 7 % 5; round++) {
    arrivals[round]++;
    offload_barrier();
    seen[THREAD] += arrivals[round];
  }
}

static __attribute__((noinline)) long descend(int depth) {
  volatile long frame[100];
  for (int i = 0; i < 100; i++) frame[i] = THREAD + i;
  long sum = depth ? descend(depth - 1) : (offload_barrier(), 0);
  for (int i = 0; i < 100; i++) sum += frame[i];
  return sum;
}

KERNEL(deep, long *out) { out[THREAD] = descend(THREAD % 9) + descend(THREAD % 4); }

KERNEL(leave_late, int *passed) {
  offload_barrier();
  if (THREAD == 3) offload_host_exit_();
  offload_barrier();
  __atomic_fetch_add(passed, 1, __ATOMIC_RELAXED);
}

/* The team that comes second ends the launch under the first, which waits for ever. */
KERNEL(leave_spinner, int *arrived) {
  if (__atomic_fetch_add(arrived, 1, __ATOMIC_RELAXED) == 1) offload_host_exit_();
  for (;;) offload_host_pause_();
}

KERNEL(leave_looper, int *arrived) {
  if (THREAD == 0 && __atomic_fetch_add(arrived, 1, __ATOMIC_RELAXED) == 1) offload_host_exit_();
  for (;;) offload_barrier();
}

KERNEL(tell_channel, void **out) { *out = offload_host_channel_(); }
"""
GEOMETRIES = [
    ((1, 1, 1), (1, 1, 1)),
    ((5, 1, 1), (1024, 1, 1)),
    ((7, 5, 11), (3, 5, 2)),
    ((1, 1, 3), (1, 1, 64)),
]


@pytest.fixture(scope="module", params=["cc -O0", "cc -O3", "clang -O3"])
def module(request, context, tmp_path_factory):
    return load(context, build(tmp_path_factory.mktemp("teams"), SOURCE, compiler=request.param))


@pytest.mark.parametrize(("teams", "threads"), GEOMETRIES)
def test_no_thread_is_skipped_or_run_twice(module, stream, teams, threads):
    visits = np.zeros(math.prod(teams + threads) + 1024, np.int32)
    run(stream, module.kernel("count"), pack(visits), teams=teams, threads=threads)
    assert (visits[:-1024] == 1).all()
    assert not visits[-1024:].any()


@pytest.mark.parametrize(("teams", "threads"), GEOMETRIES)
def test_no_thread_passes_a_barrier_early(module, stream, teams, threads):
    out = np.zeros((math.prod(teams), math.prod(threads)), np.int64)
    run(stream, module.kernel("rotate"), pack(out, np.int32(9)), teams=teams, threads=threads)
    assert (out == np.roll(np.arange(out.size).reshape(out.shape), -9, axis=1)).all()


def test_threads_that_return_early_hold_up_no_barrier(module, stream):
    arrivals, seen = np.zeros(4, np.int32), np.zeros(101, np.int32)
    run(stream, module.kernel("drop_out"), pack(arrivals, seen), threads=(101, 1, 1))
    rounds = np.arange(101) * 7 % 5
    expected = [int((rounds > round).sum()) for round in range(4)]
    assert seen.tolist() == [sum(expected[:count]) for count in rounds]


def test_locals_survive_barriers_at_unequal_depths(module, stream):
    out, thread = np.zeros(200, np.int64), np.arange(200)
    run(stream, module.kernel("deep"), pack(out), threads=(200, 1, 1))
    assert (out == (100 * thread + 4950) * (thread % 9 + thread % 4 + 2)).all()


def test_exit_drops_waiting_threads_and_later_teams_but_not_the_next_launch(module, stream):
    passed, out = np.zeros(1, np.int32), np.zeros(8, np.int64)
    endless = (2**31 - 1, 65535, 65535)
    launch(stream, module.kernel("leave_late"), pack(passed), teams=endless, threads=(8, 1, 1))
    run(stream, module.kernel("rotate"), pack(out, np.int32(1)), threads=(8, 1, 1))
    assert passed[0] == 0
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7, 0]


def test_exit_releases_a_team_that_is_pausing(module, stream):
    arrived = np.zeros(1, np.int32)
    run(stream, module.kernel("leave_spinner"), pack(arrived), teams=(2, 1, 1))
    assert arrived[0] == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_exit_stops_another_team_at_its_next_barrier(module, stream, threads):
    arrived, kernel = np.zeros(1, np.int32), module.kernel("leave_looper")
    run(stream, kernel, pack(arrived), teams=(2, 1, 1), threads=(threads, 1, 1))
    assert arrived[0] == 2


def test_a_launch_never_sees_the_previous_channel(module, stream):
    out = np.zeros(1, np.uint64)
    for channel in (0x1234_5678_9000, 0):
        run(stream, module.kernel("tell_channel"), pack(out), channel=channel)
        assert out[0] == channel


@pytest.mark.parametrize(("threads", "most"), [(0, 0), (0, 5), (1, 0), (1024, 0)])
def test_default_geometry_leaves_no_core_idle(module, threads, most):
    teams, chosen = module.kernel("count").occupancy(0, threads, most)
    assert teams >= 4
    assert chosen == threads if threads else 1 <= chosen <= (most or 1024)
