"""Device back ends. Only workers and probes import them, as they load vendors' drivers."""

import importlib
from typing import cast

from offloadd.backends.base import Backend


def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
