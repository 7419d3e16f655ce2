"""The kernels that every context has of its own.

The driver sets up device `printf`, and the heap for `malloc`, at the first launch of a kernel that
refers to them. It holds that launch back until every running kernel has ended. So a warm-up kernel
provokes each set-up at a moment when none runs. Another kernel makes small copies, for
small_copy.c.
"""

import re

from offload_protocol.errors import InvalidImage
from offload_protocol.images.model import KernelInfo, Variant
from offloadd.backends.cuda import native
from offloadd.backends.cuda.devices import Device, attribute
from offloadd.backends.cuda.driver import Driver
from offloadd.backends.cuda.linker import link
from offloadd.backends.cuda.module import CudaModule
from offloadd.backends.cuda.stream import CudaStream

_WARM_UP, _COPY = "offloadd_warm_up", "offloadd_copy"
# The word `free`. With the literal first, a search of large code is quick.
_FREE = re.compile(rb"free\b(?<!\wfree)")

# A warm-up's calls are behind a parameter, so that the compiler keeps them and none runs.
_HEAP_PTX = b"""\
.version 7.0
.target sm_50
.address_size 64

.extern .func (.param .b64 memory) malloc(.param .b64 size);
.extern .func free(.param .b64 memory);

.visible .entry offloadd_warm_up(.param .u64 zero)
{
    .reg .pred %skip;
    .reg .b64 %value;
    ld.param.u64 %value, [zero];
    setp.eq.u64 %skip, %value, 0;
    @%skip bra done;
    call (%value), malloc, (%value);
    call free, (%value);
done:
    ret;
}
"""

# The copy is one team, which moves items of 1 or 4 bytes. Given a flag, it then writes the fence
# there, behind a barrier that makes the whole team's stores visible to the host first.
_PTX = b"""\
.version 7.0
.target sm_50
.address_size 64

.extern .func (.param .b32 count) vprintf(.param .b64 format, .param .b64 values);
.extern .func __assertfail(.param .b64 text, .param .b64 file, .param .b32 line,
                           .param .b64 function, .param .b64 width);

.visible .entry offloadd_warm_up(.param .u64 zero)
{
    .reg .pred %skip;
    .reg .b64 %value;
    .reg .b32 %count;
    ld.param.u64 %value, [zero];
    setp.eq.u64 %skip, %value, 0;
    @%skip bra done;
    call (%count), vprintf, (%value, %value);
    call __assertfail, (%value, %value, %count, %value, %value);
done:
    ret;
}

.visible .entry offloadd_copy(.param .u64 target, .param .u64 source, .param .u32 count,
                              .param .u32 width, .param .u64 flag, .param .u32 fence)
{
    .reg .pred %skip, %is_word, %is_first;
    .reg .b64 %target, %source, %flag, %offset, %address;
    .reg .b32 %count, %width, %fence, %threads, %index, %item;
    ld.param.u64 %target, [target];
    ld.param.u64 %source, [source];
    ld.param.u32 %count, [count];
    ld.param.u32 %width, [width];
    ld.param.u64 %flag, [flag];
    ld.param.u32 %fence, [fence];
    mov.u32 %threads, %ntid.x;
    mov.u32 %index, %tid.x;
    setp.eq.u32 %is_first, %index, 0;
    setp.eq.u32 %is_word, %width, 4;
next_item:
    setp.ge.u32 %skip, %index, %count;
    @%skip bra copied;
    mul.wide.u32 %offset, %index, %width;
    add.u64 %address, %source, %offset;
    @%is_word ld.volatile.global.u32 %item, [%address];
    @!%is_word ld.volatile.global.u8 %item, [%address];
    add.u64 %address, %target, %offset;
    @%is_word st.global.u32 [%address], %item;
    @!%is_word st.global.u8 [%address], %item;
    add.u32 %index, %index, %threads;
    bra next_item;
copied:
    setp.eq.u64 %skip, %flag, 0;
    @%skip ret;
    bar.sync 0;
    @!%is_first ret;
    membar.sys;
    st.volatile.global.u32 [%flag], %fence;
    ret;
}
"""


class OwnKernels:
    """Its modules stay loaded, also so that the driver has no cause to undo its set-up."""

    def __init__(self, driver: Driver, device: Device, stream: CudaStream) -> None:
        self._driver, self._device, self._stream = driver, device, stream
        self._modules: list[CudaModule] = []
        self._heap_code = b""
        try:
            module = self._warm_up(_PTX + b"\0")
            self._heap_code, _ = link(driver, "the heap's warm-up", [("ptx", _HEAP_PTX)])
        except InvalidImage:
            return  # A driver installed without its PTX compiler still runs cubins.
        if attribute(driver, device.handle, "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM"):
            native.library().offload_cuda_use_copy_kernel(module.kernel(_COPY).handle)

    def prepare_heap_for(self, code: bytes) -> None:
        """Call it while no kernel runs.

        The set-up fixes the heap's size. So it is left until some code needs the heap, and a
        program can still raise that limit before it loads such code.
        """
        if self._heap_code and (b"malloc" in code or _FREE.search(code)):
            self._warm_up(self._heap_code)
            self._heap_code = b""

    def _warm_up(self, code: bytes) -> CudaModule:
        variant = Variant(
            kind="ptx", isa="sm_50", units=(code,), kernels=(KernelInfo(name=_WARM_UP),)
        )
        module = CudaModule(self._driver, self._device, variant, code)
        self._modules.append(module)
        self._stream.launch(module.kernel(_WARM_UP), (1, 1, 1), (1, 1, 1), 0, bytes(8))
        return module
