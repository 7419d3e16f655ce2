"""A job with several runs, as the worker starts it."""

from types import SimpleNamespace

import pytest

from offload_protocol.errors import DeviceFault
from offloadd.worker.lanes import Lane


@pytest.mark.parametrize("call", ["check", "launch_each"])
def test_it_is_a_suspect_only_if_the_fault_did_not_come_before_it(call):
    def fault(*_):
        raise DeviceFault("a bad access")

    stream = SimpleNamespace(**{"check": lambda: None, call: fault})
    plan = SimpleNamespace(runs=2, prepared=None, parameters_of_runs=lambda *_: [])
    job = SimpleNamespace(plan=plan, submit=SimpleNamespace(values=b""), launched=False)
    with pytest.raises(DeviceFault):
        Lane._launch(SimpleNamespace(stream=stream), job, 0)
    assert job.launched == (call == "launch_each")
