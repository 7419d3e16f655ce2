"""Records launches, fills and copies, and packs them into as few commands as the limits allow."""

from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import NamedTuple

from msgspec import Raw, Struct

from offload._core.request import COPIES, DEFAULT_QUEUE, Allocation, Request, RouteKey, new_request
from offload._core.session import Session
from offload_protocol import messages as m
from offload_protocol.codec import decode_launch, encode
from offload_protocol.errors import InvalidArgument
from offload_protocol.limits import MAX_RUN_PARAMETERS, MAX_STEPS, MAX_SUBMIT

# The rest of a message is for its other fields, such as what it waits for.
_MOST_ENCODED = MAX_SUBMIT - (2 << 10)
# No parameter takes more than its size and this much padding, and nor does a kernel's hidden one.
_PADDING = 16


class Recorded(NamedTuple):
    step: m.Step
    request: Request
    """What would have been sent. It gives the step's values, route and buffers."""
    leases: object


class Command(Struct):
    launch: Raw
    values: bytes
    route: RouteKey
    buffers: tuple[Allocation, ...]
    writes: tuple[Allocation, ...]
    images: object

    def request(self) -> Request:
        message = m.Enqueue(0, DEFAULT_QUEUE, self.launch, self.values)
        return new_request(message, self.route, self.buffers, self.writes, self.images, True)


class Recording:
    """It keeps alive all that its steps name."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.steps: list[Recorded] = []
        self.commands: list[Command] | None = None
        """Set once the capture has ended without an error."""
        self._outer: Recording | None = None

    def start(self) -> None:
        if self.steps or self.commands is not None:
            raise InvalidArgument("a graph is captured once; call client.capture() for another")
        refuse_in_capture(self.session, "another capture")
        self._outer = _innermost.get()
        _innermost.set(self)
        self.session.captures.add(self)

    def stop(self, *, succeeded: bool) -> None:
        self.session.captures.discard(self)
        _innermost.set(self._outer)
        if succeeded:
            self.commands = list(_commands(self.steps))

    def add(self, request: Request, leases: object) -> None:
        launch = decode_launch(request.message.launch)
        if not all(isinstance(arg, m.Value | m.Resident) for arg in launch.args):
            raise InvalidArgument("a captured launch takes only values and buffers, and no arrays")
        step = m.Step(**{field: getattr(launch, field) for field in m.Step.__struct_fields__})
        self.steps.append(Recorded(step, request, leases))

    def finished_commands(self) -> list[Command]:
        if self.commands is None:
            raise InvalidArgument("a graph can be launched only after its capture has ended well")
        return self.commands


_innermost: ContextVar[Recording | None] = ContextVar("offload_capture", default=None)


def recording_on(session: Session) -> Recording | None:
    """The session's capture that this thread or task has open, if any."""
    recording = _innermost.get()
    while recording and recording not in session.captures:
        recording = recording._outer
    return recording


def refuse_in_capture(session: Session, what: str) -> None:
    if recording_on(session):
        raise InvalidArgument(
            f"a capture runs nothing, so it can't hold {what}; it records launches, fills and "
            "copies between buffers, with no options but their geometry and device"
        )


def _commands(steps: list[Recorded]) -> Iterator[Command]:
    """A command of steps runs on one device, and would draw all its buffers there.

    So the steps are grouped by where their buffers are, or will be once the kernels have run.
    """
    moved = {
        allocation.whole(): request.route.device
        for request in (recorded.request for recorded in steps)
        if ":" in request.route.device or request.route.device == "host"
        for allocation in request.buffers
    }
    run: list[Recorded] = []
    place: set[str] = set()
    for recorded in steps:
        wholes = (allocation.whole() for allocation in recorded.request.buffers)
        devices = {moved.get(whole, whole.device) for whole in wholes} or place
        between_devices = bool(recorded.step.copies) and len(devices) > 1
        if between_devices or (place and devices != place):
            yield from map(_command, _split(run))
            run = []
        place = devices
        if between_devices:
            copy = recorded.request
            yield Command(copy.message.launch, b"", copy.route, copy.buffers, copy.writes, None)
        else:
            run.append(recorded)
    yield from map(_command, _split(run))


def _split(steps: Iterable[Recorded]) -> Iterator[list[Recorded]]:
    """Each image may live in a worker of its own, so the kernels of a command come from one."""
    part: list[Recorded] = []
    encoded = parameters = 0
    place: tuple[int, str] | None = None
    for recorded in steps:
        step, route, values = recorded.step, recorded.request.route, recorded.request.message.values
        own_encoded = len(encode(step)) + len(values)
        own_parameters = len(values) + _PADDING * (len(step.args) + 1)
        own_place = (route.image, route.device) if step.kernel else place
        if part and (
            len(part) == MAX_STEPS
            or encoded + own_encoded > _MOST_ENCODED
            or parameters + own_parameters > MAX_RUN_PARAMETERS
            or place not in (None, own_place)
        ):
            yield part
            part, encoded, parameters = [], 0, 0
        part.append(recorded)
        encoded, parameters, place = encoded + own_encoded, parameters + own_parameters, own_place
    if part:
        yield part


def _command(part: list[Recorded]) -> Command:
    requests = [recorded.request for recorded in part]
    # A kernel decides the worker, or failing that a variable.
    routes = (request.route for request in requests)
    route = max(routes, key=lambda route: (bool(route.kernel), route is not COPIES))
    launch = m.Launch(device=route.device, steps=tuple(recorded.step for recorded in part))
    return Command(
        Raw(encode(launch)),
        b"".join(request.message.values for request in requests),
        route,
        tuple({each: None for request in requests for each in request.buffers}),
        tuple({each: None for request in requests for each in request.writes}),
        {request.keeps for request in requests},
    )
