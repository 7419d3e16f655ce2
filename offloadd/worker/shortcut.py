"""Decides when a job's small maps stay in pinned host memory, for the kernel to use directly.

That saves two transfers of some 5 us each. But every access then crosses the bus, so a kernel that
works hard on its maps could be a thousand times slower. So the shortcut is taken only by an exact
repeat of a job that was seen to be quick, and is given up if it turns out to be no quicker.
"""

import ctypes
from ctypes import c_int64

# Measured on an H200: by 16 KiB, one pass over the bus is already slower than the two transfers.
SIZE = 4 << 10

_QUICK_NS = 60_000
_MOST_SAVED_NS = 5_000_000


class Account(ctypes.Structure):
    """Native repeats keep it too, as `note_taken` does. native/repeats.h mirrors it."""

    _fields_ = (("saved_ns", c_int64), ("usual_ns", c_int64), ("most_saved_ns", c_int64))


class Shortcut:
    """The history of one launch."""

    def __init__(self) -> None:
        self.values: bytes | None = None
        """A job with these values may take it."""
        self.varies = False
        """The last two jobs that went the usual way had different values."""
        self.account = Account(0, 0, _MOST_SAVED_NS)
        """What taking it has gained. One slow run may be the scheduler's doing, and is absorbed."""
        self._last_values = b""

    def note_usual(self, values: bytes, run_ns: int) -> None:
        account = self.account
        self.varies, self._last_values = values != self._last_values, values
        account.usual_ns = run_ns
        if account.saved_ns < 0:  # A loss is paid off slowly, so failed tries cost a few percent.
            account.saved_ns += run_ns // 32
        self.values = values if run_ns < _QUICK_NS and account.saved_ns >= 0 else None

    def note_taken(self, run_ns: int) -> None:
        account = self.account
        account.saved_ns = min(account.saved_ns + account.usual_ns - run_ns, _MOST_SAVED_NS)
        if account.saved_ns < 0:
            self.values = None
