"""The requests that the drop-in driver adds to the protocol, as another client might send them."""

import os

import pytest

from offload_protocol import memfd
from offload_protocol.errors import JobTimeout
from tests.daemon.support import workers
from tests.rig.raw import Raw
from tests.rig.targets import HOST, SIMULATED

PTX = b".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry k() { ret; }\n"

simulated = pytest.mark.parametrize("target", [SIMULATED])


@pytest.fixture
def raw(daemon):
    with Raw(daemon.path) as connection:
        yield connection


def link(raw, file, size=None, **fields):
    inputs = [{"kind": "ptx", "size": size or len(PTX)}]
    os.pwrite(file, PTX, 0)
    try:
        return raw.ask("link", descriptors=[file], inputs=inputs, **fields)
    finally:
        os.close(file)


@simulated
def test_a_link_with_a_file_that_cannot_serve_is_refused(raw):
    assert "needs a memfd" in raw.ask("link", inputs=[])["message"]
    assert "sealed" in link(raw, memfd.empty("unsealed"))["message"]
    assert "not the 9999 stated" in link(raw, memfd.create("short", 4096), 9999)["message"]
    assert "at most 256" in link(raw, memfd.create("huge", 4096), 1 << 40)["message"]
    assert "can't take the result" in link(raw, memfd.create("full", len(PTX)))["message"]
    assert link(raw, memfd.create("roomy", 4096))["size"] > 0


@simulated
def test_a_client_cannot_give_the_linker_an_address(raw):
    log_buffer_at_8 = [[3, 8], [4, 100], [5, 8], [6, 100], [17, 8]]
    assert link(raw, memfd.create("roomy", 4096), options=log_buffer_at_8)["op"] == "linked"


def test_a_link_that_never_ends_is_stopped_and_the_next_one_runs(start_daemon, tmp_path):
    (hold := tmp_path / "hold").touch()
    daemon = start_daemon(SIMULATED, config='[limits]\nrun_time = "2s"', hold_compiles_if=hold)
    with Raw(daemon.path) as raw:
        raw.ask("attach")
        (stuck,) = workers(daemon)
        failed = link(raw, memfd.create("roomy", 4096))
        assert failed["code"] == JobTimeout.code
        assert "link ran past its limit of 2 s" in failed["message"]
        assert stuck not in workers(daemon)
        hold.unlink()
        assert link(raw, memfd.create("roomy", 4096))["size"] > 0


@simulated
def test_a_limit_is_raised_but_never_lowered(start_daemon, target):
    with Raw(start_daemon(target).path) as raw:
        assert raw.ask("attach")["limits"]["stack"] == 1024
        for value in (2048, 512):
            assert raw.ask("set_limit", name="stack", value=value)["limits"]["stack"] == 2048
        assert raw.ask("set_limit", name="colour", value=1)["code"] == "protocol"


def test_limits_that_are_set_at_once_give_the_highest_and_are_charged_once(start_daemon):
    daemon = start_daemon(SIMULATED, config='[limits]\ndevice_memory = "64 MiB"')
    with Raw(daemon.path) as raw:
        raw.ask("attach")
        sizes = 48 << 20, 48 << 20, 16 << 20, 20 << 20
        for size in sizes:
            raw.send("set_limit", name="heap", value=size)
        assert [raw.receive()["op"] for _ in sizes] == ["attached"] * len(sizes)
        assert raw.ask("attach")["limits"]["heap"] == 48 << 20


@pytest.mark.parametrize("target", [HOST])
def test_only_an_nvidia_device_can_be_attached(raw):
    assert "only NVIDIA devices" in raw.ask("attach")["message"]


@pytest.mark.parametrize("target", [HOST])
def test_the_socket_takes_no_held_command(raw):
    assert "only a ring" in raw.ask("enqueue", queue=1, launch={}, held=True)["message"]
    assert raw.ask("enqueue", queue=1, launch={})["ended_ns"] > 0


@simulated
def test_a_block_of_parameters_must_have_the_kernels_size(raw):
    image = raw.ask("load", files=[PTX.replace(b"k()", b"k(.param .u32 a, .param .u64 b)")])
    assert raw.ask("describe", image=image["handle"], kernel="k")["params"] == [[0, 4], [8, 8]]
    block = {"kind": "value", "type": "block", "size": 12}
    launch = {"image": image["handle"], "kernel": "k", "args": [block]}
    assert "takes 16 bytes" in raw.ask("submit", launch=launch, values=bytes(12))["message"]
