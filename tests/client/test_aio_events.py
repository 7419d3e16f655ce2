"""What kernels print and emit, read through offload.aio."""

import anyio
import numpy as np

from offload import aio
from tests.client.aio_rig import on_both, read_all
from tests.rig.jobs import ONE

# More than the client holds before it pauses the kernel, and less than it keeps for later.
MANY_BLOCKS = 160


def number(event):
    return int(np.frombuffer(event.data, np.int32)[0])


@on_both
async def test_events_come_in_order_while_the_kernel_runs(rig):
    opened, seen = anyio.Event(), []
    job = await rig.submit("chatter", **ONE, callbacks={"answer": lambda _: opened.wait()})
    async for event in job.events():
        seen.append(event.text if event.kind == "text" else number(event))
        if len(seen) == 2:
            assert not job.done()
            opened.set()
    assert seen == ["before é\n", 1, 1, "after\n"]


@on_both
async def test_a_reader_loses_nothing_while_another_task_awaits_the_result(rig):
    job = await rig.emit(3 * MANY_BLOCKS)
    events = job.events()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(job.result)
        assert [number(event) async for event in events] == list(range(3 * MANY_BLOCKS))


@on_both
async def test_text_goes_to_standard_output_when_only_the_result_is_awaited(rig, capsys):
    await (await rig.submit("print_lines", 7, 500, **ONE)).result()
    assert capsys.readouterr().out.splitlines() == [f"7:0:{i}" for i in range(500)]


@on_both
async def test_unread_events_hang_no_wait(rig):
    awaited = await rig.emit(MANY_BLOCKS)
    await awaited.result()
    assert len(await read_all(awaited.events())) == MANY_BLOCKS

    earlier = await rig.emit(MANY_BLOCKS)
    later = await rig.submit("nothing", after=earlier, **ONE)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(later.result)

    await read_all(aio.as_completed([await rig.emit(MANY_BLOCKS)]))

    abandoned = await rig.emit(MANY_BLOCKS)
    async with anyio.create_task_group() as tasks:
        async for _ in abandoned.events():
            tasks.start_soon(abandoned.result)
            await anyio.wait_all_tasks_blocked()
            break
