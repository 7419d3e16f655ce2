"""Stores each user's images by digest, and gets them compiled and loaded into workers."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import trio
from msgspec.structs import replace

from offload_protocol import fdpass, memfd
from offload_protocol import messages as m
from offload_protocol.codec import encode
from offload_protocol.errors import InvalidImage, QuotaExceeded
from offload_protocol.images import reader
from offload_protocol.images.model import KernelInfo, Variant
from offload_protocol.limits import MAX_IMAGE
from offload_protocol.units import size_text
from offloadd import directories, link
from offloadd.supervisor.fleet import Fleet
from offloadd.supervisor.process import Worker, WorkerGone
from offloadd.supervisor.state import (
    Compilation,
    Device,
    Image,
    Machine,
    Module,
    Session,
    StoredImage,
    Upload,
    User,
)

# Images that no handle names, kept loaded so that a user's next process starts at once.
_UNUSED_KEPT = 8
_MOST_VARIANTS = 64
# How long a load may hold back a worker's new kernels: at first, and when there is no other worker.
_PATIENCE, _MOST_PATIENCE = 0.1, 5.0


class Images:
    def __init__(self, machine: Machine, fleet: Fleet) -> None:
        self._machine = machine
        self._fleet = fleet
        self._module_numbers = itertools.count(1)

    async def take(self, session: Session, request: m.Upload | m.Load) -> m.Created | m.Loaded:
        if isinstance(request, m.Upload):
            return self._upload(session, request)
        return await self._load(session, request)

    def _upload(self, session: Session, request: m.Upload) -> m.Created:
        size = len(request.data)
        upload = session.find(request.upload, Upload) if request.upload else None
        if upload and upload.size + size > MAX_IMAGE:
            raise InvalidImage(f"an image may take at most {size_text(MAX_IMAGE)}")
        self._check_room(session.user, size, handles=0 if upload else 1)
        if upload is None:
            upload = Upload(descriptor=memfd.empty("offloadd-upload"))
            session.add(upload)
            session.user.image_handles += 1
        os.pwrite(upload.descriptor, request.data, upload.size)
        upload.size += size
        session.user.image_memory += size
        return m.Created(request.id, upload.number, upload.size)

    async def _load(self, session: Session, request: m.Load) -> m.Loaded:
        user = session.user
        files = [f if isinstance(f, bytes) else session.find(f, Upload) for f in request.files]
        uploads = {file for file in files if isinstance(file, Upload)}
        for upload in uploads:
            del session.handles[upload.number]
        try:
            if sum(f.size if isinstance(f, Upload) else len(f) for f in files) > MAX_IMAGE:
                raise InvalidImage(f"an image may take at most {size_text(MAX_IMAGE)}")
            # One at a time, so that a user can't take every thread or multiply the memory used.
            async with user.parsing:
                stored = await trio.to_thread.run_sync(
                    _read, files, request.link, user.images.copy()
                )
                for upload in uploads:
                    self.discard_upload(user, upload)
                uploads.clear()
                self._keep(user, stored)
        finally:
            for upload in uploads:
                self.discard_upload(user, upload)
        handle = session.add(Image(stored=stored))
        kernels: dict[str, KernelInfo] = {}
        for kernel in (kernel for variant in stored.variants for kernel in variant.kernels):
            if kernel.name not in kernels or _detail(kernel) > _detail(kernels[kernel.name]):
                kernels[kernel.name] = kernel
        labels = tuple(variant.label for variant in stored.variants)
        return m.Loaded(request.id, handle, labels, tuple(kernels.values()))

    def discard_upload(self, user: User, upload: Upload) -> None:
        os.close(upload.descriptor)
        user.image_memory -= upload.size
        user.image_handles -= 1

    def discard(self, user: User, image: Image) -> None:
        """For an image that no job can use any more."""
        self._unload(user, image)
        image.stored.handles -= 1
        user.image_handles -= 1
        self._evict(user, keep=_UNUSED_KEPT)

    def _evict(self, user: User, *, keep: int) -> None:
        if (
            user.parsing.locked()
            and user.parsing.statistics().owner is not trio.lowlevel.current_task()
        ):
            return  # The load in progress may be about to name one of them.
        unused = [stored for stored in user.images.values() if not stored.handles]
        for stored in unused[: max(len(unused) - keep, 0)]:
            del user.images[stored.digest]
            user.image_memory -= stored.size
            self._unload(user, stored)
            fdpass.close_all(stored.descriptors)
            compiled = (each.descriptor for each in stored.compiled.values())
            fdpass.close_all(descriptor for descriptor in compiled if descriptor is not None)

    def known_home(
        self, session: Session, image: Image, device: Device, index: int
    ) -> Worker | None:
        worker = image.homes.get((device, index))
        return worker if worker and worker in self._fleet.shared_with(session, device) else None

    async def home(self, session: Session, image: Image, device: Device, index: int) -> Worker:
        """The worker that runs this variant for this connection, with the variant loaded."""
        async with image.lock:
            patience = _PATIENCE
            while (worker := self.known_home(session, image, device, index)) is None:
                if worker := await self._settle_somewhere(session, image, device, index, patience):
                    image.homes[device, index] = worker
                    break
                await trio.sleep(patience)
                patience = min(2 * patience, _MOST_PATIENCE)
            return worker

    async def module_in(self, session: Session, image: Image, index: int, worker: Worker) -> int:
        """Loads the variant into that very worker, however long its kernels take."""
        patience = _PATIENCE
        while (module := await self._try_load(session, image, index, worker, patience)) is None:
            await trio.sleep(patience)
            patience = min(2 * patience, _MOST_PATIENCE)
        return module.number

    async def _settle_somewhere(
        self, session: Session, image: Image, device: Device, index: int, patience: float
    ) -> Worker | None:
        """A load waits for every running kernel, so a busy worker is passed over for another."""
        key = _module_key(image, index)
        tried: set[Worker] = set()
        while True:
            workers = [w for w in self._fleet.shared_with(session, device) if w not in tried]
            workers.sort(key=lambda w: not (key in w.modules and w.modules[key].loaded))
            try:
                worker = workers[0] if workers else self._fleet.add(session, device)
            except QuotaExceeded:
                if tried:
                    return None
                raise
            await self._fleet.join(session, worker)
            if await self._try_load(session, image, index, worker, patience):
                return worker
            tried.add(worker)

    async def _try_load(
        self, session: Session, image: Image, index: int, worker: Worker, patience: float
    ) -> Module | None:
        session.require_open()
        key = _module_key(image, index)
        module = worker.modules.get(key) or Module(next(self._module_numbers))
        worker.modules[key] = module
        async with module.lock:
            if module.loaded:
                return module
            source = code = image.stored.descriptors[index]
            try:
                if image.stored.variants[index].kind == "ptx":
                    code = await self._compile(session.user, image.stored, index, worker)
                answer = await worker.ask_any(
                    link.LoadModule(module.number, patience), [source, code]
                )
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
            code = memfd.empty("offloadd-code")
            try:
                answer = await worker.ask_any(order, [stored.descriptors[index], code])
                if not isinstance(answer, link.Compiled):  # Some kernel has spoiled the context.
                    await worker.buried.wait()
                    raise WorkerGone(worker)
            except BaseException:
                os.close(code)
                raise
            self._machine.cache_hits += answer.cached
            self._machine.compiles += not answer.cached
            compilation.descriptor = code
            return code

    def _keep(self, user: User, stored: StoredImage) -> None:
        known = user.images.pop(stored.digest, None) is not None
        if not known:
            user.image_memory += stored.size
        stored.handles += 1
        user.images[stored.digest] = stored
        try:
            self._check_room(user, 0, handles=1, asked=0 if known else stored.size)
        except QuotaExceeded:
            stored.handles -= 1
            self._evict(user, keep=0)
            raise
        user.image_handles += 1

    def _check_room(self, user: User, more: int, *, handles: int, asked: int = 0) -> None:
        """`asked` has been counted already, and `more` has not."""
        limits = user.limits
        if user.image_handles + handles > limits.images:
            raise QuotaExceeded(
                f"images: {user.image_handles} used, 1 asked, limit {limits.images}; "
                "close an image, or have images raised"
            )
        if user.image_memory + more > limits.image_memory:
            self._evict(user, keep=0)
        if user.image_memory + more > limits.image_memory:
            raise QuotaExceeded(
                f"image memory: {size_text(user.image_memory - asked)} used, "
                f"{size_text(more + asked)} asked, limit {size_text(limits.image_memory)}"
            )

    def _unload(self, user: User, owner: Image | StoredImage) -> None:
        count = len(owner.variants if isinstance(owner, StoredImage) else owner.stored.variants)
        for worker, index in itertools.product(user.workers, range(count)):
            module = worker.modules.pop((owner, index), None)
            if module and module.loaded:
                worker.tell(link.UnloadModule(module.number))


def _module_key(image: Image, index: int) -> object:
    """Code with no globals is loaded once for all of a worker's connections."""
    return image if image.stored.variants[index].stateful else image.stored, index


def _detail(kernel: KernelInfo) -> tuple[bool, int]:
    return kernel.params is not None, sum(p.kind != "unknown" for p in kernel.params or ())


def _read(
    files: Sequence[bytes | Upload], link_units: bool, known: dict[str, StoredImage]
) -> StoredImage:
    """Runs on a thread."""
    contents = [f if isinstance(f, bytes) else os.pread(f.descriptor, f.size, 0) for f in files]
    digests = b"".join(hashlib.sha256(content).digest() for content in contents)
    digest = hashlib.sha256(bytes([link_units]) + digests).hexdigest()
    if digest in known:
        return known[digest]
    variants: list[Variant] = [reader.link(contents)] if link_units else []
    for content in () if link_units else contents:
        variants += reader.read(content)
        if len(variants) > _MOST_VARIANTS:
            raise InvalidImage(f"an image may have at most {_MOST_VARIANTS} variants")
        if sum(len(unit) for variant in variants for unit in variant.units) > MAX_IMAGE:
            raise InvalidImage(f"an image may unpack to at most {size_text(MAX_IMAGE)}")
    descriptors: list[int] = []
    size = 0
    try:
        for variant in variants:
            descriptors.append(memfd.empty("offloadd-image"))
            size += os.pwrite(descriptors[-1], encode(variant), 0)
    except OSError:
        fdpass.close_all(descriptors)
        raise
    return StoredImage(digest, [replace(v, units=()) for v in variants], descriptors, size)
