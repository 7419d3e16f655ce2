"""What a worker knows of its connections and their jobs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from msgspec import Struct

from offload_protocol.errors import OffloadError
from offload_protocol.images.model import KernelInfo, Variant
from offload_protocol.messages import Submit
from offload_protocol.ordering import Ordering
from offloadd.backends.base import Kernel
from offloadd.worker._watch import Repeats

if TYPE_CHECKING:
    from offloadd.worker.events import Events
    from offloadd.worker.lanes import Lane
    from offloadd.worker.plan import Plan
    from offloadd.worker.ports import Port, SocketPort
    from offloadd.worker.scratch import Block


@dataclass(slots=True, eq=False)
class Region:
    """A resident buffer, at its device address, or a segment, at its host address."""

    address: int
    size: int
    leaving: bool = False
    """Asked back by the supervisor. Only running jobs and their callbacks may still use it."""


@dataclass(slots=True, eq=False)
class Entry:
    """A kernel that a connection may launch."""

    kernel: Kernel
    info: KernelInfo
    variant: Variant
    note: str
    leaving: bool = False


@dataclass(slots=True, eq=False)
class Session:
    id: int
    window: int
    socket: SocketPort
    jobs: dict[int, Job] = field(default_factory=dict)
    ordering: Ordering = field(default_factory=Ordering)
    kernels: dict[tuple[int, str, str], Entry] = field(default_factory=dict)
    """By image, name and the job's choice of device."""
    buffers: dict[int, Region] = field(default_factory=dict)
    segments: dict[int, Region] = field(default_factory=dict)
    plans: dict[bytes, Plan] = field(default_factory=dict)
    repeats: Repeats = field(default_factory=Repeats)
    rushed: Job | None = None
    """The last job to skip `ordering`. It is entered if a later one has to be."""
    running: int = 0
    closed: bool = False

    def mark_leaving(self, handle: int) -> None:
        held: list[Region | Entry] = [e for key, e in self.kernels.items() if key[0] == handle]
        held += [table[handle] for table in (self.buffers, self.segments) if handle in table]
        for item in held:
            item.leaving = True
        self.plans = {key: plan for key, plan in self.plans.items() if handle not in plan.handles}
        self.forget_repeats()

    def forget_repeats(self) -> None:
        self.repeats.clear()
        for plan in self.plans.values():
            plan.lone_runs = 0


class Job(Struct, eq=False):
    """A Struct, as one is made for every job and its defaults are then filled in by C."""

    session: Session
    port: Port
    submit: Submit
    body: bytes
    admitted_ns: int
    plan: Plan = cast("Plan", None)
    """Set once no other job holds it back."""
    lane: Lane | None = None
    block: Block | None = None
    events: Events | None = None
    parent: Job | None = None
    """The running job, in this worker, whose callback submitted this one."""
    nested: bool = False
    children: int = 0
    """Running copies to or from its maps."""
    ordered: bool = False
    """Known to its session's `ordering`. Most jobs never need to be."""
    needy: bool = False
    """Waiting for the supervisor to provide something that it names."""
    started_ns: int = 0
    stage: int = 0
    """The host address of its stage, if it has one."""
    base: int = 0
    """The device address of its maps."""
    near: bool = False
    """It takes the shortcut: its maps are in its lane's pinned memory."""
    data: bytes = b""
    """Inline inputs, and then inline outputs."""
    filled: int | None = None
    parked: bool = False
    """Running, but waiting for its client and not for the device."""
    launched: bool = False
    verdict: OffloadError | None = None
    """Why a running job must fail."""
    condemned_ns: int = 0
