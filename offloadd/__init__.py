"""The daemon: a supervisor, and the workers that hold device contexts."""

__version__ = "0.1.0"
