"""Bindings to launcher.c."""

import ctypes
import os
from collections.abc import Callable
from ctypes import POINTER, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from offloadd.backends.base import Copies
from offloadd.backends.cuda.driver import Driver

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


class _Copy(ctypes.Structure):
    _fields_ = (("target", c_void_p), ("source", c_void_p), ("size", c_size_t))


class Bound(ctypes.Structure):
    _fields_ = (
        ("launch", Launch),
        ("extra", c_void_p),
        ("slot", c_void_p),
        ("flag", c_void_p),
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


class Launcher:
    """Made once in a process."""

    def __init__(self, driver: Driver, context: int) -> None:
        library = ctypes.CDLL(str(Path(__file__).with_name("liboffload_launcher.so")))
        with_thread = len(os.sched_getaffinity(0)) > 1
        library.launcher_start(*map(driver.direct, _CALLS), c_void_p(context), with_thread)
        self.repeat: Callable[..., int] = library.launcher_repeat
        self.start_bound = ctypes.cast(library.launcher_start_bound, c_void_p).value or 0
