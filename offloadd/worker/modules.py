"""Compiles and loads code at the supervisor's orders."""

import os
from functools import partial
from time import monotonic_ns

import msgspec
from msgspec.structs import replace

from offload_protocol import messages as m
from offload_protocol.codec import encode
from offload_protocol.diskcache import DiskCache
from offload_protocol.errors import DeviceFault, InvalidArgument, OffloadError
from offload_protocol.images.model import KernelInfo, Variant
from offloadd import link
from offloadd.backends.base import Module
from offloadd.policy import geometry
from offloadd.worker import variables
from offloadd.worker.background import answer_from_thread
from offloadd.worker.deferred import DeferredCalls
from offloadd.worker.model import KnownKernel, Session, WorkerContext

# These leave room for the rest of a `done` in what a ring keeps for it.
_MOST_LABEL, _MOST_NOTE = 100, 400


def _read_variant(descriptor: int) -> Variant:
    encoded = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
    return msgspec.msgpack.decode(encoded, type=Variant)


class Modules:
    def __init__(self, worker: WorkerContext, deferred: DeferredCalls) -> None:
        self._worker = worker
        self._context = worker.context
        self._uplink = worker.uplink
        self._deferred = deferred
        self._loaded: dict[int, tuple[Module, Variant]] = {}

    def compile(self, order: link.Compile, source: int, target: int) -> None:
        answer_from_thread(self._uplink, order, partial(self._compile, order), [source, target])

    def _compile(self, order: link.Compile, source: int, target: int) -> link.Compiled:
        cache = DiskCache(order.cache_directory, order.cache_size)
        variant = _read_variant(source)
        code = cached = cache.get(order.key)
        if code is None:
            code = self._context.compile(variant)
            cache.put(order.key, code)
        os.pwrite(target, encode(replace(variant, units=(code,))), 0)
        return link.Compiled(order.id, cached is not None)

    def load(self, order: link.LoadModule, source: int) -> None:
        patience, now = int(order.patience * 1e9), monotonic_ns()
        give_up = partial(self._uplink.send, link.Busy(order.id))
        # A kernel that has already run for that long is not likely to end within as long again.
        kernels = (job for job in self._worker.running() if job.has_kernel and job.active_ns)
        if any(now - job.active_ns > patience for job in kernels):
            give_up()
            return
        self._deferred.soon(partial(self._load, order, _read_variant(source)), patience, give_up)

    def _load(self, order: link.LoadModule, variant: Variant) -> None:
        try:
            module = self._context.load(variant, variant.units[0])
        except DeviceFault:
            raise
        except OffloadError as error:
            self._uplink.send(m.Failed.of(order.id, error))
            return
        self._loaded[order.module] = module, replace(variant, units=())
        self._uplink.send(m.Ok(order.id))

    def unload(self, order: link.UnloadModule) -> None:
        self._deferred.later(self._loaded.pop(order.module)[0].unload)

    def add_kernel(self, order: link.AddKernel, session: Session) -> None:
        module, variant = self._module(order.module)
        info = variant.kernel(order.kernel) or KernelInfo(name=order.kernel)
        key = order.image, order.called
        if key not in session.kernels:
            session.kernels[key] = KnownKernel(module.kernel(order.kernel), info)
        kernel = session.kernels[key].kernel
        limits = kernel.limits
        self._worker.executor.add_kernel(
            session=session.id,
            image=order.image,
            name=order.called,
            selector=order.device,
            handle=kernel.handle,
            variant=variant.label[:_MOST_LABEL],
            note=order.note[:_MOST_NOTE],
            prints=variant.prints,
            uses_channel=variant.uses_channel and info.from_header,
            team_dims=limits.max_team_dims,
            thread_dims=limits.max_thread_dims,
            # No team fits if the kernel's own shared memory is already too much.
            threads=limits.max_threads if limits.static_shared <= limits.device_max_shared else 0,
            dynamic_shared=max(limits.device_max_shared - limits.static_shared, 0),
            required_threads=limits.required_threads,
            grid_dims=limits.max_grid,
            cluster=limits.cluster,
        )

    def describe(self, order: link.Describe) -> m.Described:
        module, variant = self._module(order.module)
        kernel = module.kernel(order.kernel)
        limits = kernel.limits
        geometry.check_shared(order.kernel, order.shared_bytes, limits)
        filling = kernel.occupancy(order.shared_bytes, 0, order.most_threads)
        facts = limits.max_threads, limits.registers, limits.static_shared
        params = (variant.kernel(order.kernel) or KernelInfo(name=order.kernel)).params
        layout = None if params is None else tuple((each.offset, each.size) for each in params)
        described = m.Described(order.id, "", *facts, *filling)
        described.params, described.driver_attributes = layout, limits.driver_attributes
        described.required_threads = limits.required_threads or ()
        return described

    def find_variable(self, order: link.FindVariable) -> m.Created:
        module, variant = self._module(order.module)
        symbol = variables.find_symbol(order.name, variant.variables)
        try:
            address, size = module.variable(symbol)
        except InvalidArgument as error:
            raise variables.with_choices(error, variant.variables) from None
        return m.Created(order.id, 0, size, address)

    def _module(self, number: int) -> tuple[Module, Variant]:
        if number not in self._loaded:
            raise InvalidArgument("the image has been released")
        return self._loaded[number]
