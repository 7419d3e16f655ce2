"""Hands a launch that has been checked and has run to native code, which runs its repeats.

That code compares each message with the checked one, byte for byte but for its id and values. It
serves only a worker with no other job, and gives back a running job as soon as anything else
happens. So time-outs, cancels, faults and queues are all dealt with in Python, as for any job.
"""

from array import array
from itertools import chain

from msgspec.structs import replace

from offload_protocol import messages as m
from offload_protocol.codec import encode
from offloadd.backends.base import Stream
from offloadd.worker.state import Job

TEACH_AFTER = 8
"""Runs of one launch. Teaching it costs about what that many would have saved."""

# Takes eight bytes in msgpack, as any id or run time can.
_WIDE = 1 << 40
_WIDTH = 8


def teach(job: Job, stream: Stream) -> bool:
    """For a bare plan. False if the back end has no native way to launch it."""
    plan, session = job.plan, job.session
    bound = stream.bind(plan.prepared, plan.packed)
    if bound is None:
        return False
    added = session.repeats.add(
        (session, job.port, plan, bound),
        session.id,
        plan.has_effects,
        _submit_with_holes(job.submit),
        _done_with_holes(m.Done(_WIDE, plan.ran, 0, _WIDE)),
        array("I", chain(*plan.value_runs)).tobytes(),
        (bound.start, bound.launch, bound.params),
    )
    if not added:  # Those that are still in use will soon be back.
        session.forget_repeats()
    return True


def _submit_with_holes(submit: m.Submit) -> tuple[bytes, int, int, int]:
    size = len(submit.values)
    submit = replace(submit, id=1, values=bytes(size))
    body = encode(submit)
    values_at = _place(submit, values=b"\1" * size) if size else len(body)
    return body, _place(submit, id=2), values_at, size


def _done_with_holes(done: m.Done) -> tuple[bytes, int, int]:
    id_end, time_end = _place(done, id=_WIDE + 1) + 1, _place(done, run_ns=_WIDE + 1) + 1
    return encode(done), id_end - _WIDTH, time_end - _WIDTH


def _place(message: m.Message, **change: object) -> int:
    """Where its encoding first shows a change that leaves its length as it is."""
    before, after = encode(message), encode(replace(message, **change))
    assert len(before) == len(after) and before != after
    differing = int.from_bytes(before) ^ int.from_bytes(after)
    return len(before) - (differing.bit_length() + 7) // 8
