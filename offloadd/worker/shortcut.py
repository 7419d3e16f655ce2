"""Decides when a job's small maps stay in pinned host memory, for the kernel to use directly.

That saves two transfers of some 5 us each. But every access then crosses the bus, so a kernel that
works hard on its maps could be a thousand times slower. So the shortcut is taken only by an exact
repeat of a job that was seen to be quick, and is given up if it turns out to be no quicker.
"""

# Measured on an H200: by 16 KiB, one pass over the bus is already slower than the two transfers.
SIZE = 4 << 10

_QUICK_NS = 60_000
_MOST_SAVED_NS = 5_000_000


class Shortcut:
    """The history of one launch."""

    def __init__(self) -> None:
        self.values: bytes | None = None
        """A job with these values may take it."""
        self.varies = False
        """The last two jobs that went the usual way had different values."""
        self._last_values = b""
        self._usual_ns = 0
        self._saved_ns = 0
        """What taking it has gained. One slow run may be the scheduler's doing, and is absorbed."""

    def note_usual(self, values: bytes, run_ns: int) -> None:
        self.varies, self._last_values = values != self._last_values, values
        self._usual_ns = run_ns
        if self._saved_ns < 0:  # A loss is paid off slowly, so failed tries cost a few percent.
            self._saved_ns += run_ns // 32
        self.values = values if run_ns < _QUICK_NS and self._saved_ns >= 0 else None

    def note_taken(self, run_ns: int) -> None:
        saved = self._saved_ns + self._usual_ns - run_ns
        if saved < 0:
            self.values = None
        self._saved_ns = saved if saved < _MOST_SAVED_NS else _MOST_SAVED_NS
