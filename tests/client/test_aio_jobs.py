"""Maps, buffers, waits and back-pressure in offload.aio."""

import threading

import anyio
import numpy as np
import pytest

from offload import aio
from tests.client.aio_rig import cancel_once_blocked, connected, on_both, read_all
from tests.rig import targets
from tests.rig.jobs import ONE


@on_both
async def test_small_and_large_maps_come_back(rig, daemon):
    for size in (1, 1000, 9 << 20):
        result = await rig.check_saxpy(size)
    assert (result.device == "host") == (daemon.target == targets.HOST)


@on_both
async def test_a_small_job_takes_no_thread(rig, monkeypatch):
    await rig.check_saxpy()
    monkeypatch.delattr(anyio.to_thread, "run_sync")
    await rig.check_saxpy()
    monkeypatch.undo()


@on_both
async def test_buffers_keep_program_order(rig):
    state = np.arange(100, dtype=np.uint32)
    async with await rig.client.buffer(state) as buffer:
        for k in range(20):
            await rig.submit("step", 100, buffer, k)
            state = state * 31 + k
        strided = np.zeros(200, ">u4")[::2]
        await buffer.read(out=strided)
        np.testing.assert_array_equal(strided, state)
        shared = await rig.client.empty(400, np.uint8)
        job = await rig.submit(
            "copy_bytes", 400, aio.to(await bytes_of(rig, state)), aio.from_(shared)
        )
        await job.result()
        np.testing.assert_array_equal(shared.view(np.uint32), state)
    with pytest.raises(aio.InvalidArgument, match="closed"):
        await buffer.read()


async def bytes_of(rig, array):
    return await rig.client.buffer(array.view(np.uint8))


@on_both
async def test_a_buffer_of_more_pieces_than_fly_at_once_comes_back(daemon):
    data = np.arange(17 << 20, dtype=np.uint32)
    async with aio.connect(daemon.path) as client:
        assert np.array_equal(await (await client.buffer(data)).read(), data)


@on_both
async def test_waiting_holds_no_thread_and_not_the_loop(rig):
    held = await rig.hold()
    jobs = [await rig.submit("nothing", after=held, **ONE) for _ in range(100)]
    threads, results = threading.active_count(), []

    async def collect(job):
        results.append(await job.result())

    async with anyio.create_task_group() as tasks:
        for job in jobs:
            tasks.start_soon(collect, job)
        await anyio.wait_all_tasks_blocked()
        assert threading.active_count() <= threads
        assert not results
        await rig.release()
    assert len(results) == 100


@on_both
async def test_a_full_window_makes_submit_wait_and_a_cancelled_one_never_runs(target, start_daemon):
    async with connected(start_daemon(target, config="spares = 0\nwindow = 4")) as rig:
        count, entered = np.zeros(1, np.uint32), []
        first, _ = await rig.ask(lambda _: opened.wait())
        opened = anyio.Event()
        for _ in range(3):
            await rig.submit("nothing", after=first, **ONE)

        async def enter(*args):
            entered.append(await rig.submit(*args, **ONE))

        await cancel_once_blocked(enter, "step", 1, aio.tofrom(count), 7)
        async with anyio.create_task_group() as tasks:
            for _ in range(50):
                tasks.start_soon(enter, "nothing")
            await anyio.wait_all_tasks_blocked()
            assert not entered
            opened.set()
        assert len([await job.result() async for job in aio.as_completed(entered)]) == 50
        assert count[0] == 0


@on_both
async def test_tasks_share_a_stage_that_the_quota_keeps_small(target, start_daemon):
    daemon = start_daemon(target, config='spares = 0\n[limits]\npinned_memory = "12MiB"')
    async with connected(daemon) as rig:
        async with anyio.create_task_group() as tasks:
            for _ in range(20):
                tasks.start_soon(rig.check_saxpy, 1 << 19)
        with pytest.raises(aio.QuotaExceeded):
            await rig.check_saxpy(4 << 20)


@on_both
async def test_a_time_out_of_the_wait_leaves_the_job_running(rig):
    job = await rig.hold()
    with pytest.raises(TimeoutError, match=job.id):
        await job.result(timeout=0.001)
    with pytest.raises(TimeoutError, match="1 jobs"):
        await read_all(aio.as_completed([job], timeout=0.001))
    await rig.release()
    await job.result()
    await job.result(timeout=0)


@on_both
async def test_as_completed_follows_the_order_of_ending_over_two_clients(rig, daemon):
    async with connected(daemon) as other:
        opened = anyio.Event()
        quick = await other.submit("nothing", **ONE)
        slow, _ = await rig.ask(lambda _: opened.wait())
        order = []
        async for job in aio.as_completed([slow, quick]):
            order.append(job)
            opened.set()
    assert order == [quick, slow]
    assert await read_all(aio.as_completed([])) == []
