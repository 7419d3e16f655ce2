"""What an operator can set, and the defaults. Sizes are in bytes and times in seconds."""

from msgspec import Struct, field


class Limits(Struct, frozen=True, kw_only=True):
    """For one user, over all of that user's connections."""

    weight: float = 1.0
    """The user's share of a contended device, relative to the others."""
    device_memory: int | None = None
    """On each device, whether evicted or not. None sets no limit."""
    evicted_memory: int | None = None
    """None allows a third of the memory that the daemon may use."""
    pinned_memory: int | None = None
    """None allows half of the machine's memory."""
    images: int = 4096
    image_memory: int = 2 << 30
    queued_jobs: int = 1 << 17
    connections: int = 512
    workers: int = 16
    run_time: float | None = 24 * 3600.0
    """Of one job. None sets no limit."""


class People(Struct, frozen=True, kw_only=True):
    """Users and groups, each by name or number."""

    users: tuple[str | int, ...] = ()
    groups: tuple[str | int, ...] = ()


class DeviceLists(Struct, frozen=True, kw_only=True):
    """The GPUs that people may use, each by name, UUID or PCI address."""

    users: dict[str, tuple[str, ...]] = field(default_factory=dict)
    groups: dict[str, tuple[str, ...]] = field(default_factory=dict)
    others: tuple[str, ...] | None = None
    """For a user who has no list, and is in no group that has one. None allows every GPU."""


class Access(Struct, frozen=True, kw_only=True):
    """The daemon's own user is always allowed, an operator, and may use the host device."""

    allow: People | None = None
    """None allows everybody who can open the socket."""
    deny: People = People()
    operators: People = People()
    """Root is an operator too."""
    host: People = People()
    """Who else may use the host device, and so run any code with the daemon's rights."""
    devices: DeviceLists = field(default_factory=DeviceLists)
    require_device_nodes: bool = False
    """A program may use only the GPUs whose device nodes it can open itself."""


class Settings(Struct, frozen=True, kw_only=True):
    backends: tuple[str, ...] = ("cuda", "hsa", "host")
    spares: int = 1
    """Warm workers kept for each device."""
    streams: int = 12
    """Kernels that one worker runs at once."""
    window: int = 1024
    """Jobs that one connection may have unanswered before it must wait."""
    callback_timeout: float = 60.0
    """How long a kernel may wait for a callback, or for its client to take its events."""
    worker_idle_time: float = 60.0
    """How long a user's worker stays warm after that user's last connection."""
    device_allowance: int | None = None
    """Of each device's memory, for all buffers and array arguments. None allows 95%."""
    eviction: bool = True
    total_evicted_memory: int | None = None
    """None allows half of the memory that the daemon may use."""
    evict_after: float | None = None
    """How long a connection may be idle before it is evicted though nobody needs the room."""
    drain_time: float = 30.0
    handover_time: float | None = 24 * 3600.0
    """How long programs may go on with the old daemon after an upgrade. None sets no limit."""
    cache_directory: str | None = None
    """None means $CACHE_DIRECTORY, else offloadd/jit in the user's cache directory."""
    cache_size: int = 1 << 30
    """For each user."""
    metrics_port: int | None = None
    """None serves no metrics."""
    metrics_address: str = "127.0.0.1"
    log_level: str = "info"
    separate_buffers: bool = False
    """For memory checkers: each buffer is an allocation of its own, and ends with its worker."""
    access: Access = Access()
    limits: Limits = Limits()
    users: dict[str, Limits] = field(default_factory=dict)
    """By user name or number, each complete: what the file leaves out is taken from `limits`."""
