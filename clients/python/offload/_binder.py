"""Turns arguments and geometry into tickets for one kernel, and remembers what repeats."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

from offload._arguments import Given, Recipe
from offload._batch import Batch, Items
from offload._core import callbacks as calls
from offload._core.arrays import Piece
from offload._core.mail import EVENT_WINDOW
from offload._core.ticket import Ticket
from offload_protocol import messages as m
from offload_protocol.errors import InvalidArgument
from offload_protocol.images.model import KernelInfo
from offload_protocol.limits import MAX_RUN_PARAMETERS

if TYPE_CHECKING:
    from offload._kernel import Module

Dims = int | Sequence[int] | None
Where = tuple[Dims, Dims, int, str | None]
"""Teams, threads, shared bytes and device."""

_RECIPES_KEPT = 256
_NO_STACKS: dict[int, int] = {}


class Binder:
    def __init__(self, module: "Module", info: KernelInfo) -> None:
        self._module = module
        self._info = info
        self._engine = module._client._engine
        self._const = {index for index, param in enumerate(info.params or ()) if param.const}
        self._recipes: dict[Hashable, Recipe] = {}

    def bind(self, args: Sequence[Any], where: Where) -> tuple[Ticket, Recipe]:
        given = Given(args, self._engine.link, self._info, self._const)
        recipe = self._recipe(given, where, 0, _NO_STACKS)
        ticket = self._new_ticket(recipe, given, given.arrays, recipe.values.pack(args))
        ticket.args = args
        return ticket, recipe

    def batch(self, items: Items, where: Where) -> tuple[Ticket, int] | None:
        """A job for the first so many items, and how many. None if they must go one by one."""
        link, info, const = self._engine.link, self._info, self._const
        batch = Batch(items, lambda args: Given(args, link, info, const), const)
        given, runs = batch.first, len(batch.runs)
        if runs == 1:
            return self.bind(items[0], where)[0], 1
        if batch.has_hazard():
            return None
        pieces = batch.lay_out()
        recipe = self._recipe(given, where, runs, batch.strides)
        if runs * recipe.parameters_size > MAX_RUN_PARAMETERS:
            return self.batch(items[: MAX_RUN_PARAMETERS // recipe.parameters_size or 1], where)
        values = recipe.values.pack_each(items[:runs])
        return self._new_ticket(recipe, given, pieces, values), runs

    def _new_ticket(
        self, recipe: Recipe, given: Given, pieces: list[Piece], values: bytes
    ) -> Ticket:
        lease = self._module._lease
        if lease is None:
            raise InvalidArgument(f"the image of kernel {self._info.name!r} has been closed")
        ticket = Ticket(m.Submit(0, recipe.launch, values), recipe.route, get_ident(), lease)
        if pieces:
            _attach_arrays(ticket, pieces, recipe)
        if given.buffers:
            ticket.ordered, ticket.buffers = True, given.buffers
        if calls.calling.get():
            ticket.adopt(calls.parent_on(self._engine))
        return ticket

    def _recipe(self, given: Given, where: Where, runs: int, strides: dict[int, int]) -> Recipe:
        teams, threads, shared_bytes, device = where
        if not (teams is None or type(teams) is int) or not (
            threads is None or type(threads) is int
        ):
            teams, threads, shared_bytes, device = where = checked(where)
        key = given.forms, given.places, where, runs, tuple(strides)
        try:
            return self._recipes[key]
        except (KeyError, TypeError):
            pass
        launch = m.Launch(
            image=self._module._handle,
            kernel=self._info.name,
            device="" if device is None else device,
            teams=_dims(teams, "teams") or (),
            threads=_dims(threads, "threads") or (),
            shared_bytes=whole(shared_bytes, "shared_bytes"),
            event_window=EVENT_WINDOW,
            runs=runs,
        )
        recipe = Recipe(self._info, given, launch, strides)
        if len(self._recipes) >= _RECIPES_KEPT:
            self._recipes.clear()
        self._recipes[key] = recipe
        return recipe


def _attach_arrays(ticket: Ticket, pieces: list[Piece], recipe: Recipe) -> None:
    inputs: list[Piece] = []
    outputs: list[Piece] = []
    in_place = []
    for piece in pieces:
        if piece.shared is not None:
            in_place.append((piece, piece.writes))
            continue
        if piece.reads:
            piece.source += recipe.sources[piece.index]
            inputs.append(piece)
        if piece.writes:
            piece.target += recipe.targets[piece.index]
            outputs.append(piece)
    ticket.inputs, ticket.outputs, ticket.in_place = inputs, outputs, in_place
    ticket.stage_size, ticket.ordered = recipe.stage_size, True


def checked(where: Where) -> Where:
    teams, threads, shared_bytes, device = where
    return (
        _dims(teams, "teams"),
        _dims(threads, "threads"),
        whole(shared_bytes, "shared_bytes"),
        device,
    )


def whole(number: Any, name: str) -> int:
    try:
        return operator.index(number)
    except TypeError:
        raise InvalidArgument(f"{name} must be a whole number, not {number!r}") from None


def _dims(dims: Dims, name: str) -> tuple[int, ...] | None:
    if dims is None:
        return None
    sizes = tuple(whole(size, name) for size in (dims if isinstance(dims, Iterable) else [dims]))
    if not 1 <= len(sizes) <= 3 or not all(1 <= size < 1 << 62 for size in sizes):
        raise InvalidArgument(f"{name} must be one to three positive numbers, not {dims!r}")
    return sizes
