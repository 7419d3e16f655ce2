"""The protocol's fixed limits. SPEC.md states the same figures."""

VERSION = 1

MAX_FRAME = 2 << 20
MAX_DEPTH = 16
MAX_ITEMS = 1 << 14
"""Values in one request, counted at every depth."""
MAX_DESCRIPTORS = 16
"""Sent ahead of the messages that use them."""

MAX_INLINE = 1 << 20
"""Data carried in one message: a job's inputs, its outputs, or a piece of an upload."""
MAX_SUBMIT = 32 << 10
"""A `submit` message, less its inline data."""
MAX_ARGUMENTS = 512
MAX_RUNS = 64
"""Of the kernel in one job. A driver that is given very many at once may make its caller wait."""
MAX_RUN_PARAMETERS = 16 << 10
"""The parameters of all the runs of a job that has several."""
MAX_IMAGE = 256 << 20
MAX_NAME = 4096

MAP_ALIGNMENT = 256
"""Of every map and buffer on a device, as CUDA's own allocator gives."""

NESTED_WINDOW = 64
"""Jobs that callbacks may have unanswered beyond the connection's window."""
