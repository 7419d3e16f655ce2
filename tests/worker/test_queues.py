"""How deep the executor lets a queue run, and what it tells the queue's client."""

import time

import pytest

from offload_protocol.limits import REPLY_WINDOW
from offloadd import link, status_page
from tests.worker.rig import BUFFER, FAULTED, REFUSED, SEGMENT

FIRST_CONTENTS = {"fills": [{"buffer": BUFFER, "size": 4}], "initializes": True}


def in_flight(worker):
    return len(worker.status.running())


def damaged(worker):
    return any(isinstance(message, link.Damaged) for message in worker.told)


def hurry(worker, steps):
    """The device ends all work at once, so kernels are timed as short."""
    for _ in range(steps):
        worker.executor.step()
        for stream in worker.streams:
            stream.passed = stream.signalled


@pytest.fixture
def deep(worker, connection):
    """A connection whose queue has 200 commands, and is well ahead of the device."""
    for _ in range(100):
        for _ in range(100):
            connection.enqueue()
        hurry(worker, 300)
        worker.drain()
        worker.issued.clear()
        for value in range(200):
            connection.enqueue(value)
        worker.run()
        if in_flight(worker) >= 8:
            return connection
        worker.drain()  # The machine was too busy for the kernel to look short.
    raise AssertionError("the queue never ran deep")


def test_short_commands_run_ahead_in_order_and_share_fences(worker, deep):
    (stream,) = {command.stream for command in worker.issued}
    assert len(worker.issued) == in_flight(worker) <= 64
    before = deep.finished()
    worker.drain()
    assert worker.values() == list(range(200))
    assert deep.finished() == before + 200
    assert not deep.replies()
    assert stream.passed == stream.signalled and not in_flight(worker)


def test_a_kernel_that_was_never_timed_or_took_long_goes_one_at_a_time(worker, connection):
    for value in range(4):
        connection.enqueue(value)
    for count in range(1, 5):
        worker.run()
        assert (len(worker.issued), in_flight(worker)) == (count, 1)
        time.sleep(0.002)  # The executor times kernels by the real clock.
        worker.streams[0].passed = worker.streams[0].signalled


def test_commands_of_queues_that_have_room_reach_the_driver_in_the_order_sent(worker, connection):
    for _ in range(3):
        connection.fill()
    connection.enqueue(1, queue=1)
    connection.enqueue(2, queue=2)
    worker.run()
    assert worker.values() == [1, 2]


def test_a_kernel_that_turns_slow_is_no_longer_queued_deeply(worker, deep):
    time.sleep(0.02)
    worker.finish()
    assert in_flight(worker) == 1


@pytest.mark.parametrize(("control", "value"), [("gate_open", False), ("paused", True)])
def test_a_queue_stops_when_its_user_must_wait(worker, deep, control, value):
    setattr(worker.executor, control, value)
    issued = len(worker.issued)
    worker.drain()
    assert len(worker.issued) == issued < 200
    assert worker.executor.quiet and worker.status.words[status_page.READY] == 1
    setattr(worker.executor, control, not value)
    worker.drain()
    assert worker.values() == list(range(200))


@pytest.mark.parametrize("priority", [0, 1])
def test_a_queue_gives_up_the_only_stream_to_a_job_that_waits(worker, deep, priority):
    worker.executor.set_limits(1, 1, 0)
    issued = len(worker.issued)
    worker.connect().submit(-1, priority=priority)
    time.sleep(0 if priority else 0.003)  # An equal waits for the queue's turn to end.
    worker.drain()
    assert worker.values().index(-1) == issued


def test_a_fault_leaves_the_commands_in_flight_on_the_status_page(worker, deep):
    worker.executor.set_limits(4, 1, 0)
    before = [entry.decoded().id for entry in worker.status.running()]
    worker.statuses = [FAULTED]
    deep.enqueue(queue=2)
    with pytest.raises(Exception, match="a bad access"):
        worker.run()
    assert [entry.decoded().id for entry in worker.status.running()] == before
    assert all(entry.effects for entry in worker.status.running())
    assert deep.finished() == before[0] - 1 and not deep.finished(2)


def test_a_refused_command_is_answered_and_later_ones_still_run(worker, connection):
    connection.enqueue(1)
    refused = connection.enqueue(2, launch={"teams": [0]})
    last = connection.enqueue(3, reply=True)
    connection.send("cancel", job=last)
    worker.drain()
    assert [(r["id"], r["op"]) for r in connection.replies()] == [
        (refused, "failed"),
        (last, "done"),
    ]
    assert (worker.values(), connection.finished()) == ([1, 3], last)


def test_queues_and_jobs_wait_only_for_what_they_name(worker, connection):
    first = connection.enqueue(1)
    job = connection.submit(2, wait=[[1, first]])
    connection.enqueue(3, queue=2, follows=[job])
    connection.enqueue(4, queue=3, wait=[[2, 1 << 40], [9, 5]])
    connection.enqueue(5, queue=4)
    worker.run()
    assert worker.values() == [1, 5]
    for expected in (2, 3, 4):
        count = len(worker.issued)
        worker.finish()
        assert worker.values()[count:] == [expected]


def test_a_full_queue_refuses_commands_but_can_still_be_waited_for(worker):
    connection = worker.connect(window=4)
    commands = [connection.enqueue(value) for value in range(5)]
    waits = [
        connection.send("enqueue", queue=1, launch={}, reply=True) for _ in range(REPLY_WINDOW)
    ]
    worker.drain()
    replies = {reply["id"]: reply.get("code") for reply in connection.replies()}
    assert replies == {commands[4]: "quota_exceeded"} | dict.fromkeys(waits)
    assert worker.values() == [0, 1, 2, 3]


def test_commands_count_as_their_users_queued_jobs(worker, connection):
    worker.status.words[status_page.ALLOWANCE] = worker.status.words[status_page.QUEUE_LIMIT] = 2
    for value in range(3):
        connection.enqueue(value)
    worker.drain()
    (reply,) = connection.replies()
    assert reply["message"] == "queued jobs: 2 used, 1 asked, limit 2"


def test_refused_first_contents_damage_their_buffer_only_for_later_commands(worker, connection):
    earlier = connection.fill(held=True)
    worker.run()
    worker.status.words[status_page.ALLOWANCE] = 1
    refused = connection.fill(launch=FIRST_CONTENTS)
    worker.run()
    worker.status.words[status_page.ALLOWANCE] = 10
    connection.fill()
    worker.run()
    assert not damaged(worker)

    connection.send("proceed", job=earlier)
    worker.drain()
    assert damaged(worker) and len(worker.issued) == 1
    assert [(each["id"], each["code"]) for each in connection.replies()] == [
        (refused, "quota_exceeded")
    ]


def test_refused_first_contents_wait_only_within_the_window_of_an_open_connection(worker):
    connection = worker.connect(window=4)
    worker.status.words[status_page.ALLOWANCE] = 1
    connection.fill(held=True)
    for _ in range(4 * REPLY_WINDOW):
        connection.fill(launch=FIRST_CONTENTS)
    worker.run()
    assert 4 <= worker.status.words[status_page.JOBS] <= 4 + REPLY_WINDOW
    worker.executor.close(connection.number)
    worker.run()
    assert worker.executor.disconnect(connection.number)


def test_no_command_follows_first_contents_that_the_driver_refuses(worker, connection):
    connection.fill()
    connection.fill(launch=FIRST_CONTENTS)
    connection.fill()
    worker.statuses += [0, REFUSED]
    worker.run()
    assert damaged(worker) and len(worker.issued) == 1


def test_finished_never_overtakes_a_failure_that_waits_for_room(worker, connection):
    last = 0
    while connection.finished() == last:
        last = connection.enqueue(launch={"teams": [0]})
        hurry(worker, 3)
    assert max(reply["id"] for reply in connection.replies()) == connection.finished() == last - 1
    worker.run()
    assert [reply["id"] for reply in connection.replies()] == [connection.finished()] == [last]


def test_a_closed_connections_commands_never_start(worker, deep):
    issued = len(worker.issued)
    worker.executor.close(deep.number)
    worker.drain()
    assert len(worker.issued) == issued
    assert worker.executor.disconnect(deep.number)
    assert worker.status.words[status_page.JOBS] == 0


def test_an_empty_command_is_answered_while_the_kernel_behind_it_runs(worker, connection):
    empty = connection.send("enqueue", queue=1, launch={}, reply=True)
    connection.enqueue()
    connection.enqueue(queue=2)  # This starts the first two with no look at the device between.
    worker.run()
    assert [reply["id"] for reply in connection.replies()] == [empty]


def test_a_brief_command_is_seen_to_end_while_a_long_kernel_behind_it_runs(worker, connection):
    brief = connection.fill()
    connection.enqueue()
    connection.enqueue(queue=2)
    worker.run()
    worker.issued[0].stream.passed = 1
    worker.run()
    assert connection.finished() == brief


def test_copies_behind_a_kernel_do_not_keep_a_paused_worker_from_becoming_quiet(worker, deep):
    calls = []
    for _ in range(500):
        deep.fill()
    while worker.issued[-1].kind != "fill":
        hurry(worker, 1)
    worker.deferred.soon(lambda: calls.append(len(worker.issued)), 10**9, None)
    issued = len(worker.issued)
    for _ in range(20):  # The device is always one fence behind.
        worker.run()
        stream = worker.issued[-1].stream
        stream.passed = min(stream.passed + 1, stream.signalled)
    assert calls == [issued]


def test_a_command_is_not_charged_for_a_deferred_call_before_its_start(worker, connection):
    ended = []
    connection.enqueue()
    connection.enqueue()
    worker.run()
    worker.deferred.soon(lambda: ended.append(time.monotonic_ns()), 10**9, None)
    worker.finish()
    (running,) = worker.context.running()
    assert running.active_ns >= ended[0]


def test_a_queue_does_not_give_way_to_a_job_that_could_not_take_its_place(make_worker):
    worker = make_worker(slots=12, streams=8)
    greedy, connection = worker.connect(), worker.connect()
    for _ in range(7):  # One more than its share of the streams.
        greedy.submit(priority=1)
    worker.run()
    assert worker.status.words[status_page.READY] == 1
    for _ in range(10):
        connection.fill()
    worker.run()
    assert in_flight(worker) == 6 + 10


@pytest.mark.parametrize("obstacle", [None, "another kernel", "a global", "a long kernel"])
def test_a_copy_may_be_a_kernel_only_beside_brief_kernels_that_run_alone(
    worker, connection, obstacle
):
    def read_after_kernel():
        reads = [{"buffer": BUFFER, "segment": SEGMENT, "size": 4}]
        connection.submit(launch={"reads": reads})
        worker.executor.step()
        worker.issued[-1].stream.passed = worker.issued[-1].stream.signalled
        worker.executor.step()
        assert connection.replies()
        return worker.issued[-1].may_be_kernel

    assert not read_after_kernel()  # The kernel has never been timed.
    assert any(read_after_kernel() for _ in range(10_000))
    if obstacle == "another kernel":
        worker.connect().submit()
        worker.run()
    elif obstacle == "a global":
        worker.executor.add_buffer(connection.number, BUFFER, 0x5000, 64, True)
    elif obstacle == "a long kernel":
        connection.submit()
        worker.run()
        time.sleep(0.02)
        worker.finish()
    tries = 3 if obstacle else 10_000
    assert any(read_after_kernel() for _ in range(tries)) == (obstacle is None)


def test_a_held_command_keeps_back_only_its_own_queue_until_it_may_proceed(worker, connection):
    held = connection.enqueue(1, held=True)
    connection.enqueue(2)
    connection.enqueue(3, queue=2)
    worker.drain()
    assert worker.values() == [3]
    for _ in range(2):
        connection.send("proceed", job=held)
    worker.drain()
    assert worker.values() == [3, 1, 2]
