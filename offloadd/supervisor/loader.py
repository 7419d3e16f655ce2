"""Gets images compiled and loaded into workers, falling back from one variant to the next."""

import itertools
import os
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TypeVar

import trio

from offload_protocol import memfd
from offload_protocol import messages as m
from offload_protocol.errors import InvalidImage, QuotaExceeded
from offloadd import directories, link
from offloadd.supervisor import module_globals, variants
from offloadd.supervisor.model import (
    Compilation,
    Device,
    Image,
    Kernel,
    Machine,
    Module,
    Session,
    StoredImage,
    User,
    Worker,
)
from offloadd.supervisor.worker_pool import WorkerPool
from offloadd.supervisor.worker_process import WorkerGone

T = TypeVar("T")

# How long a load may hold back a worker's new kernels: at first, and when there is no other worker.
_PATIENCE, _MOST_PATIENCE = 0.1, 5.0


class Loader:
    def __init__(self, machine: Machine, workers: WorkerPool) -> None:
        self._machine = machine
        self._workers = workers
        self._module_numbers = itertools.count(1)

    def known_home(self, session: Session, kernel: Kernel, device: Device) -> Worker | None:
        """The worker that runs the kernel for this connection, if its code is loaded already."""
        bound = module_globals.find(kernel)
        if bound and bound.worker:
            return bound.worker
        return self._home_of(session, kernel.image, device, variants.in_order(kernel, device)[0])

    async def home(self, session: Session, kernel: Kernel, device: Device) -> Worker:
        """As `known_home`, but it starts a worker and loads the code if need be."""

        async def with_variant(index: int) -> Worker:
            waits = _patience()
            while (worker := self._home_of(session, image, device, index)) is None:
                patience = next(waits)
                if worker := await self._load_somewhere(session, image, device, index, patience):
                    image.homes[device, index] = worker
                    break
                await trio.sleep(patience)
            return worker

        if known := self.known_home(session, kernel, device):
            return known
        image = kernel.image
        async with image.lock:
            worker = self.known_home(session, kernel, device)
            return worker or await _try_variants(kernel, device, with_variant)

    async def module_in(self, session: Session, kernel: Kernel, worker: Worker) -> Module:
        """Loads the kernel's code into that very worker, however long its kernels take."""

        async def with_variant(index: int) -> Module:
            waits = _patience()
            while True:
                patience = next(waits)
                if module := await self._try_load(session, kernel.image, index, worker, patience):
                    return module
                await trio.sleep(patience)

        return await _try_variants(kernel, worker.device, with_variant)

    def _home_of(self, session: Session, image: Image, device: Device, index: int) -> Worker | None:
        worker = image.homes.get((device, index))
        return worker if worker and worker in self._workers.shared_with(session, device) else None

    async def _load_somewhere(
        self, session: Session, image: Image, device: Device, index: int, patience: float
    ) -> Worker | None:
        """A load waits for every running kernel, so a busy worker is passed over for another."""
        key = _module_key(image, index)
        tried: set[Worker] = set()
        while True:
            workers = [w for w in self._workers.shared_with(session, device) if w not in tried]
            if session.attached and tried:
                return None
            workers.sort(key=lambda w: not (key in w.modules and w.modules[key].loaded))
            try:
                worker = workers[0] if workers else self._workers.add(session, device)
            except QuotaExceeded:
                if tried:
                    return None
                raise
            await self._workers.join(session, worker)
            if await self._try_load(session, image, index, worker, patience):
                return worker
            tried.add(worker)

    async def _try_load(
        self, session: Session, image: Image, index: int, worker: Worker, patience: float
    ) -> Module | None:
        session.client.require_open()
        key, variant = _module_key(image, index), image.stored.variants[index]
        module = worker.modules.get(key) or Module(next(self._module_numbers), variant)
        worker.modules[key] = module
        if module.loaded:
            return module
        async with module.lock:
            if module.loaded:
                return module
            code = image.stored.descriptors[index]
            try:
                if variant.kind == "ptx":
                    code = await self._compile(session.user, image.stored, index, worker)
                order = link.LoadModule(module.number, patience)
                answer = await worker.process.ask_any(order, [code])
            except WorkerGone as gone:
                if gone.crashed_idle:
                    raise InvalidImage(f"loading the image crashed the driver: {gone}") from None
                raise
            module.loaded = isinstance(answer, m.Ok)
            return module if module.loaded else None

    async def _compile(self, user: User, stored: StoredImage, index: int, worker: Worker) -> int:
        info, settings = worker.device.info, self._machine.settings
        key = f"{stored.digest} {index} {info.isa} {info.driver}"
        compilation = stored.compiled.setdefault(key, Compilation())
        async with compilation.lock:
            if compilation.descriptor is not None:
                return compilation.descriptor
            directory = Path(settings.cache_directory or directories.cache(), str(user.uid))
            order = link.Compile(key, str(directory), settings.cache_size)
            with user.descriptors.acquiring():
                code = memfd.empty("offloadd-code")
                try:
                    answer = await worker.process.ask_any(order, [stored.descriptors[index], code])
                    if not isinstance(answer, link.Compiled):  # A kernel has spoiled the context.
                        await worker.process.ended.wait()
                        raise worker.process.gone()
                except BaseException:
                    os.close(code)
                    raise
            self._machine.cache_hits += answer.cached
            self._machine.compiles += not answer.cached
            compilation.descriptor = code
            return code


def unload(user: User, owner: Image | StoredImage) -> None:
    count = len(owner.variants if isinstance(owner, StoredImage) else owner.stored.variants)
    for worker, index in itertools.product(user.workers, range(count)):
        module = worker.modules.pop((owner, index), None)
        if module and module.loaded:
            worker.process.tell(link.UnloadModule(module.number))


async def _try_variants(kernel: Kernel, device: Device, load: Callable[[int], Awaitable[T]]) -> T:
    """Matching can't foresee all that a driver refuses, such as a cubin from a newer toolkit."""
    image = kernel.image
    for index in variants.in_order(kernel, device):
        try:
            loaded = await load(index)
        except InvalidImage as error:
            image.refused[device, index] = str(error)
        else:
            image.refused.pop((device, index), None)
            return loaded
    tried = variants.ranks(kernel, device)
    reasons = [(image.stored.variants[i].label, image.refused.get((device, i), "")) for i in tried]
    if len(reasons) == 1:
        raise InvalidImage(reasons[0][1])
    lines = (f"  {label}: {reason}" for label, reason in reasons)
    raise InvalidImage("\n".join([f"{device.name} could load no variant of the image", *lines]))


def _patience() -> Iterator[float]:
    patience = _PATIENCE
    while True:
        yield patience
        patience = min(2 * patience, _MOST_PATIENCE)


def _module_key(image: Image, index: int) -> object:
    """Code with no globals is loaded once for all of a worker's connections."""
    return image if image.stored.variants[index].stateful else image.stored, index
