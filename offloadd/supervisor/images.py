"""Stores each user's images by digest, outside the supervisor's own memory."""

import os
from collections.abc import Sequence

import trio

from offload_protocol import fdpass, matching, memfd
from offload_protocol import messages as m
from offload_protocol.errors import InvalidArgument, InvalidImage, QuotaExceeded
from offload_protocol.images.model import KernelInfo
from offload_protocol.limits import MAX_IMAGE
from offload_protocol.units import size_text
from offloadd.supervisor import image_reader, loader
from offloadd.supervisor.model import Image, Session, StoredImage, Upload, User

# Images that no handle names, kept loaded so that a user's next process starts at once.
_UNUSED_KEPT = 8


async def take(session: Session, request: m.Upload | m.Load) -> m.Created | m.Loaded:
    if isinstance(request, m.Upload):
        return _upload(session, request)
    return await _load(session, request)


def _upload(session: Session, request: m.Upload) -> m.Created:
    size = len(request.data)
    upload = session.find(request.upload, Upload) if request.upload else None
    if upload and upload.size + size > MAX_IMAGE:
        raise InvalidImage(f"an image may take at most {size_text(MAX_IMAGE)}")
    _check_room(session.user, size, handles=0 if upload else 1)
    if upload is None:
        with session.user.descriptors.acquiring():
            upload = Upload(descriptor=memfd.empty("offloadd-upload"))
        session.add(upload)
        session.user.image_handles += 1
    os.pwrite(upload.descriptor, request.data, upload.size)
    upload.size += size
    session.user.image_memory += size
    return m.Created(request.id, upload.number, upload.size)


async def _load(session: Session, request: m.Load) -> m.Loaded:
    user = session.user
    if request.handle and not session.has_lost(request.handle):
        raise InvalidArgument(f"{request.handle} is not a lost handle, so an image can't take it")
    files = [f if isinstance(f, bytes) else session.find(f, Upload) for f in request.files]
    uploads = {file for file in files if isinstance(file, Upload)}
    for upload in uploads:
        del session.handles[upload.number]
    try:
        if sum(f.size if isinstance(f, Upload) else len(f) for f in files) > MAX_IMAGE:
            raise InvalidImage(f"an image may take at most {size_text(MAX_IMAGE)}")
        # One at a time, so that a user can't take every thread or multiply the memory used.
        async with user.parsing:
            stored = await _find_or_read(user, files, request.link)
            for upload in uploads:
                discard_upload(user, upload)
            uploads.clear()
            _keep(user, stored)
    finally:
        for upload in uploads:
            discard_upload(user, upload)
    handle = session.add(Image(stored=stored), request.handle)
    kernels: dict[str, KernelInfo] = {}
    for kernel in (kernel for variant in stored.variants for kernel in variant.kernels):
        if kernel.name not in kernels or _detail(kernel) > _detail(kernels[kernel.name]):
            kernels[kernel.name] = kernel
    labels = tuple(variant.label for variant in stored.variants)
    left_out = tuple(matching.left_out(stored.variants))
    return m.Loaded(request.id, handle, labels, tuple(kernels.values()), left_out)


def discard_upload(user: User, upload: Upload) -> None:
    os.close(upload.descriptor)
    user.descriptors.refund()
    user.image_memory -= upload.size
    user.image_handles -= 1


def discard(user: User, image: Image) -> None:
    """For an image that no job can use any more."""
    loader.unload(user, image)
    image.stored.handles -= 1
    user.image_handles -= 1
    _evict(user, keep=_UNUSED_KEPT)


def _evict(user: User, *, keep: int) -> None:
    if (
        user.parsing.locked()
        and user.parsing.statistics().owner is not trio.lowlevel.current_task()
    ):
        return  # The load in progress may be about to name one of them.
    unused = [stored for stored in user.images.values() if not stored.handles]
    for stored in unused[: max(len(unused) - keep, 0)]:
        del user.images[stored.digest]
        user.image_memory -= stored.size
        loader.unload(user, stored)
        compiled = (each.descriptor for each in stored.compiled.values())
        descriptors = stored.descriptors + [each for each in compiled if each is not None]
        fdpass.close_all(descriptors)
        user.descriptors.refund(len(descriptors))


def _keep(user: User, stored: StoredImage) -> None:
    known = user.images.pop(stored.digest, None) is not None
    if not known:
        try:
            user.descriptors.charge(len(stored.descriptors))
        except QuotaExceeded:
            fdpass.close_all(stored.descriptors)
            raise
        user.image_memory += stored.size
    stored.handles += 1
    user.images[stored.digest] = stored
    try:
        _check_room(user, 0, handles=1, asked=0 if known else stored.size)
    except QuotaExceeded:
        stored.handles -= 1
        _evict(user, keep=0)
        raise
    user.image_handles += 1


def _check_room(user: User, more: int, *, handles: int, asked: int = 0) -> None:
    """`asked` has been counted already, and `more` has not."""
    limits = user.limits
    if user.image_handles + handles > limits.images:
        raise QuotaExceeded(
            f"images: {user.image_handles} used, 1 asked, limit {limits.images}; "
            "close an image, or have images raised"
        )
    if user.image_memory + more > limits.image_memory:
        _evict(user, keep=0)
    if user.image_memory + more > limits.image_memory:
        raise QuotaExceeded(
            f"image memory: {size_text(user.image_memory - asked)} used, "
            f"{size_text(more + asked)} asked, limit {size_text(limits.image_memory)}"
        )


def _detail(kernel: KernelInfo) -> tuple[bool, int]:
    return kernel.params is not None, sum(p.kind != "unknown" for p in kernel.params or ())


async def _find_or_read(
    user: User, files: Sequence[bytes | Upload], link_units: bool
) -> StoredImage:
    sources = [file if isinstance(file, bytes) else file.descriptor for file in files]
    # What came in one frame is hashed in about the time that it took to receive.
    if all(isinstance(file, bytes) for file in files):
        digest = image_reader.digest(sources, link_units)
    else:
        digest = await trio.to_thread.run_sync(image_reader.digest, sources, link_units)
    if digest in user.images:
        return user.images[digest]
    return await trio.to_thread.run_sync(_read, digest, sources, link_units)


def _read(digest: str, sources: Sequence[image_reader.File], link_units: bool) -> StoredImage:
    """Runs on a thread."""
    stored = image_reader.read(sources, link_units)
    descriptors = [descriptor for _, descriptor in stored]
    size = sum(os.fstat(descriptor).st_size for descriptor in descriptors)
    return StoredImage(digest, [variant for variant, _ in stored], descriptors, size)
