"""The worker's waiting, and the jobs that it can run without coming back from that."""

from collections.abc import Callable
from typing import Any

from offload_protocol._native import Ring
from offloadd.worker.patterns import Pattern

Token = Callable[[], object]

class Watch:
    """Rings and words that one thread waits on. Tokens are compared by identity."""

    def word(self, token: Token, address: int, seen: int = ..., /) -> None:
        """Reports, once, that the word differs from `seen`, which defaults to its value now."""
    def ring(self, token: Token, ring: Ring, repeats: Repeats = ..., /) -> None:
        """Reports whenever the ring holds a message."""
    def discard(self, token: Token, /) -> None: ...
    def wait(self, budget_ns: int, /) -> Token | None:
        """Spins for at most that long, and gives the token of an entry that has news."""
    def wait_for_word(self, budget_ns: int, /) -> Token | None:
        """As `wait`, but blind to the rings."""
    def sleep(self, descriptor: int, limit_ns: int, /) -> bool:
        """Sleeps with the rings armed, without limit if negative. True if `descriptor` woke it."""

class Repeats:
    """Submits that are known to be good whatever their id and values."""

    def add(
        self,
        owner: object,
        session: int,
        lane: int,
        has_effects: bool,
        submit: Pattern,
        done: tuple[bytes, int, int],
        value_places: bytes,
        copies: tuple[bytes, bytes, bool, int],
        launch: tuple[int, int, int],
        /,
    ) -> bool:
        """False if there are too many. None of this is checked.

        `done` has the offsets of its id and its run time, eight bytes each. `value_places` is
        `Plan.value_places` as 32-bit numbers. `copies` are for the host to make before and after,
        as 64-bit numbers, whether the latter overwrite inputs, and the address of the shortcut's
        account, or 0. `launch` is the addresses of a `Bound`. `owner` keeps all these alive.
        """
    def clear(self) -> None: ...

class Repeater:
    def __init__(self, watch: Watch, *, counters: int, largest_message: int, reserve: int) -> None:
        """`counters` is the board's address. A job starts only if its ring has `reserve` free."""
    def add_lane(self, on_done: Token, flag: int, record: int, /) -> None:
        """They are numbered from 0, and must all be free whenever `run` is called."""
    def run(
        self, most_jobs: int, idle_ns: int, running_ns: int, until_ns: int, /
    ) -> tuple[Token | None, bool, tuple[tuple[Any, bytes, int], ...]]:
        """As `Watch.wait` for `idle_ns`, but it runs the repeats that come, and waits again.

        It also stops when a job has run for `running_ns`, or is running after `until_ns`. Gives
        the token, whether any job started, and the owner, submit and start of each that is still
        running. Those are on the board, and the watch will report their lanes' `on_done`.
        """

Exchange = tuple[bytes, tuple[bytes, int], Pattern]
"""A call's notice; its `call`, which ends in its data, with its number's hole; and its `return`."""

def relay_calls(
    watch: Watch,
    ring: Ring,
    reserve: int,
    channel: tuple[int, int, int, int],
    exchange: Exchange,
    last_call: int,
    patience_ns: int,
    until_ns: int,
    /,
) -> tuple[Token | None, int, bool]:
    """As `Watch.wait`, but it relays such calls and their answers, one by one, and waits again.

    It also stops at any other record, and after `until_ns`. No call may be open. Gives the token,
    how many calls were answered, and whether the next has been sent, though not taken.
    """
