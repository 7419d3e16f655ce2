"""What offload.aio offers, and how its connections begin and end."""

import inspect
import os
import re
import subprocess
import sys

import anyio
import psutil
import pytest

import offload
from offload import aio
from tests.client.aio_rig import connected, on_both
from tests.rig import targets


def test_it_offers_all_that_the_blocking_client_does():
    assert set(offload.__all__) <= set(aio.__all__)
    for name in ("Buffer", "Call", "Client", "Job", "Kernel", "Module"):
        theirs, ours = getattr(offload, name), getattr(aio, name)
        for member in dir(theirs):
            if member.startswith("_") or member == "close":
                continue
            if inspect.isfunction(getattr(theirs, member)):
                parameters = [
                    inspect.signature(getattr(c, member)).parameters for c in (theirs, ours)
                ]
                assert list(parameters[0]) == list(parameters[1]), (name, member)
            assert hasattr(ours, member), (name, member)


def test_importing_the_client_imports_no_event_loop_and_no_dask():
    code = (
        "import sys, offload; offload.connect, offload.Kernel\n"
        "assert not {'trio', 'anyio', 'dask', 'distributed'} & set(sys.modules)\n"
        "offload.aio.connect\n"
        "assert 'trio' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("runner", ["asyncio.run(main())", "trio.run(main)"])
def test_the_manual_example_runs(daemon, runner):
    root = targets.HERE.parents[1]
    code = "".join(re.findall(r"```python\n(.*?)```", (root / "docs/async.md").read_text(), re.S))
    code = "import trio\n" + code.replace("asyncio.run(main())", runner)
    env = os.environ | {"OFFLOAD_SOCKET": str(daemon.path)}
    command = [sys.executable, "-W", "error", "-c", code]
    assert subprocess.check_output(command, cwd=root / "examples", env=env).count(b"ran on") == 4


@on_both
async def test_reports_and_traces(rig):
    job, _ = await rig.ask(lambda _: look())
    listed = []

    async def look():
        listed.extend(f"{j.connection}.{j.job}" for j in (await rig.client.jobs()).jobs)

    await job.result()
    assert job.id in listed
    async with rig.client.trace() as spans:
        result = await rig.check_saxpy()
    assert "saxpy" in {span.name for span in spans}
    assert result.device in {each.info.name for each in (await rig.client.devices()).devices}
    assert (await rig.client.status()).operator


@on_both
async def test_an_error_leaves_the_block_as_itself_and_ends_the_jobs(daemon):
    with pytest.raises(aio.InvalidArgument, match="same client"):
        async with connected(daemon) as rig:
            job, _ = await rig.ask(lambda _: anyio.sleep_forever())
            await rig.submit("nothing", after="no job")
    with pytest.raises(aio.DaemonUnavailable, match="closed"):
        await job.result()
    with pytest.raises(aio.DaemonUnavailable, match="no daemon answers"):
        async with aio.connect(daemon.directory / "absent"):
            pass


@on_both
async def test_the_daemon_dying_wakes_those_who_wait(start_daemon):
    daemon = start_daemon(targets.HOST)
    async with connected(daemon) as rig:
        job, _ = await rig.ask(lambda _: (daemon.process.kill(), anyio.sleep_forever())[1])
        with pytest.raises(aio.DaemonUnavailable):
            await job.result()


@on_both
async def test_an_embedded_daemon_ends_with_its_block_even_if_cancelled():
    image = await aio.build(targets.HERE / "plain.c", arch="host")
    with anyio.CancelScope() as scope:
        async with aio.embedded() as client:
            pid = (await client.status()).pid
            job = await (await client.load(image)).kernel("nothing").submit()
            assert (await job.result()).device == "host"
            scope.cancel()
            await anyio.sleep_forever()
    assert not psutil.pid_exists(pid)
