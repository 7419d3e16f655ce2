"""Sends a repeat of a simple job first, and does the books while the device works.

Such a job has only numbers and buffers for arguments, and is its connection's only one, so nothing
can hold it back. It goes the way that the last one like it went.
"""

import itertools
from collections.abc import Sequence
from threading import get_ident
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from offload._arguments import Recipe
from offload._binder import Binder, Where
from offload._buffer import BaseBuffer
from offload._core.carriers import INTERRUPTS, RingCarrier
from offload._core.link import Lease
from offload._core.precedence import LONE_STREAM
from offload._core.ticket import Ticket
from offload._values import SCALARS
from offload_protocol.codec import encode
from offload_protocol.messages import Submit

if TYPE_CHECKING:
    from offload._kernel import Module

_WAYS_KEPT = 256
_FORMS = itertools.repeat("_forms")


class _Way(Struct):
    ring: RingCarrier
    recipe: Recipe
    buffers: list[tuple[int, bool]]
    """The position of each, and whether the job may write it."""


class Rush:
    def __init__(self, module: "Module", name: str, binder: Binder) -> None:
        self._module = module
        self._kernel = f"{module._handle} {name}"
        self._binder = binder
        self._engine = engine = module._client._engine
        self._link, self._flow = engine.link, engine.flow
        self._may_be_simple = True

    def submit(self, args: Sequence[Any], where: Where) -> Ticket:
        """For any job that has no options but `where`."""
        link, flow, key = self._link, self._flow, None
        if self._may_be_simple and not flow.tickets:
            # A buffer is known by its forms, which no other has, and anything else by its type.
            kinds = map(getattr, args, _FORMS, map(type, args))
            key = self._kernel, where, type(where[0]), type(where[1]), *kinds
            with link.lock:
                ways = flow.ways
                try:
                    way = ways.get(key)
                except TypeError:
                    way = key = None
                if way and not flow.tickets and not link.closing and (image := self._module._lease):
                    return self._send(way, image, args)
        ticket, recipe = self._binder.bind(args, where)
        self._engine.submit(ticket)
        self._may_be_simple = not ticket.stage_size
        if key and self._may_be_simple and (way := _way_of(ticket, recipe, args)):
            if len(ways) >= _WAYS_KEPT:
                ways.clear()
            ways[key] = way  # If the routes have changed meanwhile, the flow has other ways by now.
        return ticket

    def _send(self, way: _Way, image: Lease, args: Sequence[Any]) -> Ticket:
        link, recipe, buffers = self._link, way.recipe, []
        for index, writes in way.buffers:
            buffers.append((args[index]._lease_on(link), writes))
        values, stream = recipe.values.pack(args), LONE_STREAM if buffers else 0
        submit = Submit(next(link.ids), recipe.launch, values, 0, 0, stream)
        body = encode(submit)
        try:
            way.ring.send(body)
            return self._enter(submit, way, image, buffers)
        except INTERRUPTS:
            if way.ring.sent_last(body) and submit.id not in self._flow.tickets:
                self._enter(submit, way, image, buffers)
            self._flow.recover()
            raise

    def _enter(
        self, submit: Submit, way: _Way, image: Lease, buffers: list[tuple[Lease, bool]]
    ) -> Ticket:
        ticket = Ticket(submit, way.recipe.route, get_ident(), image, buffers, carrier=way.ring)
        ticket.ordered = bool(buffers)
        self._flow.enter_sent(ticket)
        return ticket


def _way_of(ticket: Ticket, recipe: Recipe, args: Sequence[Any]) -> _Way | None:
    ring, buffers = ticket.carrier, ticket.buffers
    places = [index for index, arg in enumerate(args) if type(arg) not in SCALARS]
    if not isinstance(ring, RingCarrier) or len(places) != len(buffers):
        return None  # A job that has ended has let go of its buffers.
    if not all(isinstance(args[index], BaseBuffer) for index in places):
        return None
    return _Way(ring, recipe, list(zip(places, (writes for _, writes in buffers), strict=True)))
