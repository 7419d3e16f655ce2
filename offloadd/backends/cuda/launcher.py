"""Bindings to launcher.c and graph.c."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path

from offloadd.backends.base import Copies
from offloadd.backends.cuda.driver import OPTIONAL, Driver

_CALLS = (
    "cuLaunchKernelEx",
    "cuStreamWriteValue32",
    "cuMemcpyHtoDAsync",
    "cuMemcpyDtoHAsync",
    "cuStreamSynchronize",
    "cuCtxSetCurrent",
)


class LaunchConfig(ctypes.Structure):
    """CUlaunchConfig. With it a launch has four arguments to convert, in place of eleven."""

    _fields_ = (
        ("teams", c_uint * 3),
        ("threads", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Launch(ctypes.Structure):
    _fields_ = (("config", LaunchConfig), ("function", c_void_p))


class Slot(ctypes.Structure):
    _fields_ = (
        ("stream", c_void_p),
        ("flag", c_void_p),
        ("extra", c_void_p),
        ("status", c_int),
        ("mark", c_uint),
        ("launch", Launch),
    )


class Chain(ctypes.Structure):
    _fields_ = (
        ("flag", c_void_p),
        ("runs", c_size_t),
        ("size", c_size_t),
        ("uses", c_uint),
        ("graph", c_void_p),
    )


class Chains:
    """Those of one kernel. They must be dropped before it is unloaded."""

    def __init__(self) -> None:
        self._chains: dict[tuple[int, int | None, int, int], Chain] = {}

    def get(self, stream: int, flag: int | None, runs: int, size: int) -> Chain:
        key = stream, flag, runs, size
        if key not in self._chains:
            self._chains[key] = Chain(flag, runs, size)
        return self._chains[key]

    def drop(self) -> None:
        for chain in self._chains.values():
            _library().graph_drop(ctypes.byref(chain))


class _Copy(ctypes.Structure):
    _fields_ = (("target", c_void_p), ("source", c_void_p), ("size", c_size_t))


class Bound(ctypes.Structure):
    _fields_ = (
        ("launch", Launch),
        ("params", c_void_p),
        ("chain", POINTER(Chain)),
        ("slot", c_void_p),
        ("uploads", POINTER(_Copy)),
        ("downloads", POINTER(_Copy)),
        ("upload_count", c_size_t),
        ("download_count", c_size_t),
    )

    def set_copies(self, uploads: Copies, downloads: Copies) -> None:
        self.uploads, self.upload_count = _array(uploads), len(uploads)
        self.downloads, self.download_count = _array(downloads), len(downloads)


def _array(copies: Copies) -> "ctypes.Array[_Copy]":
    return (_Copy * len(copies))(*(_Copy(*copy) for copy in copies))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(__file__).with_name("liboffload_launcher.so")))


class Launcher:
    """Made once in a process."""

    def __init__(self, driver: Driver, context: int) -> None:
        library = _library()
        with_thread = len(os.sched_getaffinity(0)) > 1
        library.launcher_start(*map(driver.direct, _CALLS), c_void_p(context), with_thread)
        if "graphs" in driver.features:
            calls = [driver.address(name) for name in OPTIONAL["graphs"]]
            library.graph_enable((c_void_p * len(calls))(*calls), c_void_p(context))
        self.start_chain: Callable[..., int] = library.launcher_start_chain
        self.repeat: Callable[..., int] = library.launcher_repeat
        self.start_bound = ctypes.cast(library.launcher_start_bound, c_void_p).value or 0
