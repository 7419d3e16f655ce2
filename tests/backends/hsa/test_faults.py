"""Events that the simulated device can't raise, laid out as hsa_ext_amd.h has them."""

import struct
from types import SimpleNamespace

import pytest

from offload_protocol.errors import DeviceFault
from offloadd.backends.base import HardwareFault
from offloadd.backends.hsa import api
from offloadd.backends.hsa.faults import Faults


def memory_fault(reasons):
    return struct.pack("<i4xQQI4x", 0, 7, 0x5000, reasons)


def reset(cause):
    return struct.pack("<i4xQii8x", 1, 7, 1, cause)


@pytest.mark.parametrize(
    ("event", "kind", "cause"),
    [
        (memory_fault(1), DeviceFault, "illegal memory access at 0x5000"),
        (memory_fault(1 << 4), HardwareFault, "ECC error in device memory"),
        (memory_fault(1 << 6), HardwareFault, "ECC error in on-chip memory"),
        (reset(1), DeviceFault, "reset after a hang"),
        (reset(2), HardwareFault, "reset after an uncorrectable"),
        (struct.pack("<i28x", 9), DeviceFault, "event 9"),
    ],
    ids=["page", "dram-ecc", "sram-ecc", "hang", "ecc-reset", "unknown"],
)
def test_only_what_no_kernel_can_cause_counts_against_the_device(event, kind, cause):
    handlers = []
    runtime = SimpleNamespace(
        hsa_amd_register_system_event_handler=lambda handler, _: handlers.append(handler)
    )
    faults = Faults(runtime)
    assert handlers[0](api.hsa_amd_event_t.from_buffer_copy(event), None) == 0
    with pytest.raises(DeviceFault, match=cause) as raised:
        faults.check()
    assert type(raised.value) is kind
