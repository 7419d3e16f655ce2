"""The messages that show and steer the daemon. SPEC.md gives their meaning."""

from typing import Annotated

from msgspec import Meta, Struct, field

from offload_protocol.devices import DeviceInfo
from offload_protocol.messages import Id, Message, Name


class Histogram(Struct, frozen=True, kw_only=True):
    """Of times, in seconds."""

    bounds: tuple[float, ...] = ()
    counts: tuple[int, ...] = (0,)
    """For each bound, the times above the one before and up to it. Then those above all."""
    total: float = 0.0


class DeviceReport(Struct, kw_only=True):
    info: DeviceInfo
    state: str
    """`ready`, `drained`, `failed` or `missing`."""
    reason: str
    memory_used: int
    users: int
    connections: int
    workers: int
    running: int
    queued: int
    jobs_done: int
    jobs_failed: int
    faults: int
    busy_ns: int
    finishing: int = 0
    """On a drained device, the connections that may go on because they hold fixed buffers."""
    processes: int = 0
    """Its workers, with spares and those that are ending."""
    queue_waits: Histogram = Histogram()
    memory_allowance: int = 0
    """The most that `memory_used` may be."""
    memory_overhead: int = 0
    """What the workers' contexts, code and graphs take, where the driver tells."""
    memory_others: int = 0
    """What programs outside the daemon hold."""
    memory_evicted: int = 0
    evictions: int = 0
    restores: int = 0
    evicted_bytes: int = 0
    restored_bytes: int = 0
    copied_out_bytes: int = 0
    """Of `evicted_bytes`, those that had changed since they were last restored."""


class UserReport(Struct, kw_only=True):
    uid: int
    name: str
    weight: float
    connections: int
    workers: int
    device_memory: int
    pinned_memory: int
    images: int
    running: int
    queued: int
    jobs_done: int
    jobs_failed: int
    faults: int
    busy_ns: int
    evicted_memory: int = 0
    """Of `device_memory`."""
    host_pool: int = 0
    """Host memory for evicted data, with the copies and spare room that are kept for reuse."""


class ConnectionReport(Struct, kw_only=True):
    connection: int
    user: str
    pid: int
    name: str
    isolation: str
    devices: tuple[str, ...]
    device_memory: int
    age: float
    evicted_memory: int = 0


class WorkerReport(Struct, kw_only=True):
    pid: int
    device: str
    user: str
    """Empty for a spare."""
    private: bool
    ready: bool = True
    """False while it is still opening its device."""


class FaultReport(Struct, kw_only=True):
    time: float
    device: str
    user: str
    kernels: tuple[str, ...]
    cause: str


class PredecessorReport(Struct, kw_only=True):
    """An older daemon, which still serves the programs that connected to it."""

    pid: int
    version: str
    connections: int | None
    """None if it did not answer."""


class JobReport(Struct, kw_only=True):
    connection: int
    job: int
    user: str = ""
    pid: int = 0
    device: str = ""
    kernel: str
    """Empty for a job that only copies."""
    state: str
    """`queued`, `running` or `stopping`."""
    bytes: int
    age: float


class DayUsage(Struct, kw_only=True):
    """What one user used on one day."""

    day: str
    """Such as `2026-03-01`, in UTC."""
    uid: int
    user: str
    jobs_done: int = 0
    jobs_failed: int = 0
    device_seconds: float = 0.0
    peak_memory: int = 0
    memory_byte_seconds: float = 0.0


class Span(Struct, array_like=True, omit_defaults=True, gc=False):
    """A stretch of one job's life, in nanoseconds of CLOCK_MONOTONIC."""

    phase: str
    """`queued`, `upload`, `kernel`, `download` or `callback`; with job 0, `evict` or `restore`."""
    name: str
    device: str
    worker: int
    stream: int
    connection: int
    job: int
    start_ns: int
    end_ns: int
    unfinished: bool = False
    """It was cut short by the end of the recording, or of its worker."""


class GetDevices(Message, tag="devices"):
    id: Id
    cached: bool = False
    """Whether the last figures will do for the memory that is held outside the daemon's buffers."""


class Devices(Message, tag="device_list"):
    id: int
    devices: tuple[DeviceReport, ...]
    unavailable: dict[str, str]
    hidden: dict[str, str] = field(default_factory=dict)
    """The daemon's devices that are not this connection's, each with the reason."""


class GetStatus(Message, tag="status"):
    id: Id


class Status(Message, tag="status_report", kw_only=True):
    id: int
    state: str
    """`ready`, `degraded` or `stopping`."""
    reason: str
    version: str
    pid: int
    uptime: float
    operator: bool
    compiles: int
    cache_hits: int
    devices: tuple[DeviceReport, ...]
    unavailable: dict[str, str]
    users: tuple[UserReport, ...]
    connections: tuple[ConnectionReport, ...]
    workers: tuple[WorkerReport, ...]
    faults: tuple[FaultReport, ...]
    predecessors: tuple[PredecessorReport, ...] = ()
    store_error: str = ""
    """Why usage and drains are not being saved."""


class GetUsage(Message, tag="usage"):
    id: Id
    since: Annotated[str, Meta(pattern=r"\A([0-9]{4}-[0-9]{2}-[0-9]{2})?\Z")] = ""


class Usage(Message, tag="usage_report"):
    id: int
    days: tuple[DayUsage, ...]
    operator: bool
    lasting: bool
    """False if the daemon keeps it only in memory."""


class GetJobs(Message, tag="jobs"):
    id: Id


class Jobs(Message, tag="job_list"):
    id: int
    jobs: tuple[JobReport, ...]
    omitted: int


class CancelJob(Message, tag="cancel_job"):
    id: Id
    connection: Id
    job: Id


class Disconnect(Message, tag="disconnect"):
    id: Id
    connection: Id


class Drain(Message, tag="drain"):
    id: Id
    device: Name


class Resume(Message, tag="resume"):
    id: Id
    device: Name


class Trace(Message, tag="trace"):
    id: Id
    on: bool


class Spans(Message, tag="spans"):
    spans: tuple[Span, ...]


Request = (
    GetDevices | GetStatus | GetJobs | GetUsage | CancelJob | Disconnect | Drain | Resume | Trace
)
