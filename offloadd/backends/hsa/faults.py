"""Keeps the first thing that went wrong on the device, as the runtime's own thread reports it."""

from typing import Any

from offload_protocol.errors import DeviceFault
from offloadd.backends.base import HardwareFault
from offloadd.backends.hsa import api
from offloadd.backends.hsa.runtime import Runtime

_QUEUE_ERRORS = {
    api.HSA_STATUS_ERROR_EXCEPTION: "a kernel trapped",
    api.HSA_STATUS_ERROR_ILLEGAL_INSTRUCTION: "a kernel ran an illegal instruction",
    api.HSA_STATUS_ERROR_MEMORY_FAULT: "illegal memory access",
    api.HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION: "illegal memory access outside every aperture",
    api.HSA_STATUS_ERROR_OUT_OF_RESOURCES: "the GPU has no room for a kernel's private memory",
}
_FAULT_REASONS = {
    api.HSA_AMD_MEMORY_FAULT_PAGE_NOT_PRESENT: "page not present",
    api.HSA_AMD_MEMORY_FAULT_READ_ONLY: "write to a read-only page",
    api.HSA_AMD_MEMORY_FAULT_NX: "page not executable",
    api.HSA_AMD_MEMORY_FAULT_HOST_ONLY: "page is for the host only",
    api.HSA_AMD_MEMORY_FAULT_DRAMECC: "ECC error in device memory",
    api.HSA_AMD_MEMORY_FAULT_SRAMECC: "ECC error in on-chip memory",
    api.HSA_AMD_MEMORY_FAULT_HANG: "the GPU was reset after a hang",
}
_ECC = api.HSA_AMD_MEMORY_FAULT_DRAMECC | api.HSA_AMD_MEMORY_FAULT_SRAMECC


class Faults:
    """Any fault spoils the whole context: the runtime never reports a second page fault."""

    # The runtime can't unregister a handler, so none may ever be collected.
    _handlers: list[Any] = []  # noqa: RUF012

    def __init__(self, hsa: Runtime) -> None:
        self._hsa = hsa
        self._first: DeviceFault | None = None
        self.queue_handler = api.QueueErrorHandler(self._on_queue_error)
        system_handler = api.SystemEventHandler(self._on_system_event)
        self._handlers += [self.queue_handler, system_handler]
        hsa.hsa_amd_register_system_event_handler(system_handler, None)

    def record(self, fault: DeviceFault) -> None:
        self._first = self._first or fault

    def check(self) -> None:
        if self._first is not None:
            raise self._first

    def _on_queue_error(self, status: int, _queue: int, _data: int | None) -> None:
        cause = _QUEUE_ERRORS.get(status, "the GPU refused a packet")
        self.record(DeviceFault(f"{cause} ({self._hsa.describe(status).partition(':')[0]})"))

    def _on_system_event(self, event: Any, _data: int | None) -> int:
        self.record(_explain(event.contents))
        # Any other answer makes the runtime abort the process.
        return api.HSA_STATUS_SUCCESS


def _explain(event: api.hsa_amd_event_t) -> DeviceFault:
    """A kernel can hang a GPU, so only an ECC error counts against the device."""
    if event.event_type == api.HSA_AMD_GPU_MEMORY_FAULT_EVENT:
        mask, address = event.memory_fault.fault_reason_mask, event.memory_fault.virtual_address
        reasons = ", ".join(text for bit, text in _FAULT_REASONS.items() if mask & bit)
        if mask & _ECC:
            return HardwareFault(f"the device's memory had an uncorrectable error ({reasons})")
        return DeviceFault(
            f"illegal memory access at {address:#x} ({reasons or 'no reason given'})"
        )
    if event.event_type == api.HSA_AMD_GPU_HW_EXCEPTION_EVENT:
        reset = api.hsa_amd_gpu_hw_exception_info_t.from_buffer_copy(event.memory_fault)
        if reset.reset_cause & api.HSA_AMD_HW_EXCEPTION_CAUSE_ECC:
            return HardwareFault("the GPU was reset after an uncorrectable memory error")
        return DeviceFault("the GPU was reset after a hang")
    return DeviceFault(f"the HSA runtime reported a failure (event {event.event_type})")
