"""Loaded images and their kernels."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Real
from threading import get_ident
from typing import TYPE_CHECKING, Any, Self

from offload._arguments import Given, Recipe
from offload._core import callbacks as calls
from offload._core.arrays import Piece
from offload._core.link import Lease
from offload._core.mail import EVENT_WINDOW
from offload._core.ticket import Ticket
from offload._job import Job
from offload_protocol import messages as m
from offload_protocol.errors import InvalidArgument
from offload_protocol.images.model import KernelInfo, Param
from offload_protocol.signatures import unknown_kernel

if TYPE_CHECKING:
    from offload._client import Client

Dims = int | Sequence[int] | None
Callbacks = Mapping[str, Callable[[memoryview], Any]]

_RECIPES_KEPT = 256
_LONGEST_TIMEOUT = 1e9


class Module:
    """An image that the daemon holds for this client, with globals of its own."""

    def __init__(self, client: "Client", loaded: m.Loaded) -> None:
        self._client = client
        self._handle = loaded.handle
        self._lease: Lease | None = Lease(client._engine.link, loaded.handle)
        self._kernels = {kernel.name: kernel for kernel in loaded.kernels}

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(self._kernels)

    def kernel(self, name: str) -> "Kernel":
        if name not in self._kernels:
            raise unknown_kernel(name, self._kernels)
        return Kernel(self, self._kernels[name])

    def close(self) -> None:
        """Frees the image, once the jobs already submitted have ended."""
        self._lease = None
        self._client._engine.link.finish_releases()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Kernel:
    def __init__(self, module: Module, info: KernelInfo) -> None:
        self._module = module
        self._info = info
        self._client = module._client
        self._engine = module._client._engine
        self._const = {index for index, param in enumerate(info.params or ()) if param.const}
        self._recipes: dict[Hashable, Recipe] = {}

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def params(self) -> tuple[Param, ...] | None:
        """What the image tells of the parameters, if anything."""
        return self._info.params

    def __repr__(self) -> str:
        return f"<offload.Kernel {self.name}>"

    def submit(
        self,
        *args: Any,
        teams: Dims = None,
        threads: Dims = None,
        shared_bytes: int = 0,
        device: str | None = None,
        stream: Hashable = None,
        after: Job | Iterable[Job] | None = None,
        priority: int = 0,
        timeout: float | None = None,
        callbacks: Callbacks | None = None,
    ) -> Job:
        """Starts a job. It blocks only while too many are unanswered. See docs/python-api.md."""
        ticket = self._ticket(args, teams, threads, shared_bytes, device)
        if stream is not None or after is not None or priority or timeout is not None or callbacks:
            self._set_options(ticket, stream, after, priority, timeout, callbacks)
        self._engine.submit(ticket)
        return Job(self._client, ticket)

    def _ticket(
        self, args: Sequence[Any], teams: Dims, threads: Dims, shared_bytes: int, device: str | None
    ) -> Ticket:
        lease = self._module._lease
        if lease is None:
            raise InvalidArgument(f"the image of kernel {self.name!r} has been closed")
        given = Given(args, self._engine.link, self._info, self._const)
        if not (teams is None or type(teams) is int) or not (
            threads is None or type(threads) is int
        ):
            teams, threads = _dims(teams, "teams"), _dims(threads, "threads")
        key = given.forms, teams, threads, shared_bytes, device
        try:
            recipe = self._recipes[key]
        except (KeyError, TypeError):
            recipe = self._new_recipe(key, given, *key[1:])
        values = recipe.values.pack(args)

        ticket = Ticket(m.Submit(0, recipe.launch, values), recipe.route, get_ident())
        ticket.image, ticket.args = lease, args
        if given.arrays:
            _attach_arrays(ticket, given, recipe)
        if given.buffers:
            ticket.ordered, ticket.buffers = True, given.buffers
        if calls.calling.get():
            ticket.adopt(calls.parent_on(self._engine))
        return ticket

    def _new_recipe(
        self,
        key: Hashable,
        given: Given,
        teams: Dims,
        threads: Dims,
        shared: int,
        device: str | None,
    ) -> Recipe:
        launch = m.Launch(
            image=self._module._handle,
            kernel=self.name,
            device="" if device is None else device,
            teams=_dims(teams, "teams") or (),
            threads=_dims(threads, "threads") or (),
            shared_bytes=_whole(shared, "shared_bytes"),
            event_window=EVENT_WINDOW,
        )
        recipe = Recipe(self._info, given, launch)
        if len(self._recipes) >= _RECIPES_KEPT:
            self._recipes.clear()
        self._recipes[key] = recipe
        return recipe

    def _set_options(
        self,
        ticket: Ticket,
        stream: Hashable,
        after: Job | Iterable[Job] | None,
        priority: int,
        timeout: float | None,
        callbacks: Callbacks | None,
    ) -> None:
        submit = ticket.submit
        if stream is not None:
            if not isinstance(stream, Hashable):
                raise InvalidArgument("a stream is named by any hashable value, such as 1 or 'io'")
            ticket.stream, ticket.ordered = stream, True
        if after is not None:
            jobs = list(after) if isinstance(after, Iterable) else [after]
            if not all(isinstance(job, Job) and job._engine is self._engine for job in jobs):
                raise InvalidArgument("`after` takes jobs of the same client")
            ticket.after, ticket.ordered = [job._ticket for job in jobs], True
        if priority:
            submit.priority = _whole(priority, "priority")
            if not -100 <= submit.priority <= 100:
                raise InvalidArgument(f"priority must be from -100 to 100, not {priority}")
        if timeout is not None:
            if not isinstance(timeout, Real) or not timeout > 0:
                raise InvalidArgument(
                    f"timeout must be a positive number of seconds, not {timeout!r}"
                )
            submit.timeout = min(float(timeout), _LONGEST_TIMEOUT)
        if callbacks:
            if not isinstance(callbacks, Mapping) or not all(map(callable, callbacks.values())):
                raise InvalidArgument("`callbacks` maps names to functions")
            ticket.callbacks = dict(callbacks)


def _attach_arrays(ticket: Ticket, given: Given, recipe: Recipe) -> None:
    inputs: list[Piece] = []
    outputs: list[Piece] = []
    in_place = []
    for piece in given.arrays:
        if piece.shared is not None:
            in_place.append((piece, piece.writes))
            continue
        if piece.reads:
            piece.source = recipe.sources[piece.index]
            inputs.append(piece)
        if piece.writes:
            piece.target = recipe.targets[piece.index]
            outputs.append(piece)
    ticket.inputs, ticket.outputs, ticket.in_place = inputs, outputs, in_place
    ticket.stage_size, ticket.ordered = recipe.stage_size, True


def _whole(number: Any, name: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidArgument(f"{name} must be a whole number, not {number!r}") from None


def _dims(dims: Dims, name: str) -> tuple[int, ...] | None:
    if dims is None:
        return None
    sizes = tuple(_whole(size, name) for size in (dims if isinstance(dims, Iterable) else [dims]))
    if not 1 <= len(sizes) <= 3 or not all(1 <= size < 1 << 62 for size in sizes):
        raise InvalidArgument(f"{name} must be one to three positive numbers, not {dims!r}")
    return sizes
