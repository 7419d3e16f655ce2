"""In offload.aio, callbacks run on the event loop and may be coroutines."""

import asyncio
import contextvars
import threading

import anyio
import numpy as np
import pytest

from offload import aio
from tests.client.aio_rig import connected, on_both, read_all
from tests.rig import targets
from tests.rig.jobs import ONE


def add_one(data):
    np.frombuffer(data, np.int64)[0] += 1


@on_both
async def test_callbacks_plain_or_async_run_on_the_loop_in_the_submitters_context(rig):
    name, seen = contextvars.ContextVar("name"), set()

    def plain(data):
        seen.add((threading.get_ident(), name.get()))
        add_one(data)

    async def coroutine(data):
        await anyio.lowlevel.checkpoint()
        plain(data)

    name.set("mine")
    for answer in (plain, coroutine):
        job, values = await rig.ask(answer, times=50)
        await job.result()
        assert values[0] == 50
    assert seen == {(threading.get_ident(), "mine")}


@on_both
async def test_a_callback_submits_jobs_and_reaches_device_memory(rig):
    data, buffer = np.zeros(3, np.int32), await rig.client.zeros(3, np.int32)

    async def through_map(_):
        await rig.check_saxpy()
        call = aio.current_call()
        now = await call.read(data)
        await call.write(data, np.array([now[0], now[0] + 1, 0], np.int32))

    async def through_buffer(_):
        now = await buffer.read()
        await buffer.write(np.array([now[0], now[0] + 1, 0], np.int32))

    for argument, answer in ((aio.tofrom(data), through_map), (buffer, through_buffer)):
        job = await rig.submit("meddle", argument, **ONE, callbacks={"answer": answer})
        await job.result()
    assert data.tolist() == (await buffer.read()).tolist() == [41, 42, 43]
    with pytest.raises(aio.InvalidArgument, match="only inside a callback"):
        aio.current_call()


@on_both
async def test_a_callback_that_raises_or_is_missing_fails_only_its_job(rig):
    async def broken(_):
        raise KeyError("lost")

    job, _ = await rig.ask(broken)
    with pytest.raises(aio.CallbackError, match=r"(?s)in broken.*lost") as caught:
        await job.result()
    assert isinstance(caught.value.__cause__, KeyError)
    for callbacks in (None, {"other": add_one}):
        job = await rig.submit("chatter", **ONE, callbacks=callbacks)
        with pytest.raises(aio.CallbackError, match="the kernel called 'answer'"):
            await read_all(job.events())
    await rig.check_saxpy()


def test_a_callback_that_awaits_a_cancelled_future_fails_only_its_job(daemon):
    async def answer(_):
        future = asyncio.get_running_loop().create_future()
        future.cancel()
        await future

    async def main():
        async with connected(daemon) as rig:
            job, _ = await rig.ask(answer)
            with pytest.raises(aio.CallbackError, match="CancelledError"):
                await job.result()
            await rig.check_saxpy()

    asyncio.run(main())


@on_both
async def test_a_callback_that_never_returns_is_cancelled_with_its_job(rig):
    entered, left = anyio.Event(), anyio.Event()

    async def stuck(_):
        try:
            entered.set()
            await anyio.sleep_forever()
        finally:
            left.set()

    job, _ = await rig.ask(stuck)
    await entered.wait()
    job.cancel()
    await left.wait()
    with pytest.raises(aio.JobCancelled):
        await job.result()


@on_both
async def test_a_callback_that_runs_out_of_time_is_shown_where_it_waits(start_daemon):
    async def stuck(_):
        await anyio.sleep_forever()

    async with connected(start_daemon(targets.HOST, config='callback_timeout = "0.5s"')) as rig:
        job, _ = await rig.ask(stuck)
        with pytest.raises(aio.CallbackError, match=r"(?s)did not return.*in stuck"):
            await job.result()
        await rig.check_saxpy()
