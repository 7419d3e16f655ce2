"""Hostile clients can't lead the executor astray. Set FUZZ_SECONDS for a longer, random run."""

import enum
import itertools
import struct

import pytest
from msgpack import packb

from tests.worker.fuzz import libfuzzer
from tests.worker.fuzz.libfuzzer import HERE, ROOT, action

NATIVE = ROOT / "offloadd" / "worker" / "native"
Do = enum.IntEnum(
    "Do",
    "PUSH RELAY REPEAT STEP FINISH READ PROVIDE GRANT RECALL CONTROL RECORD FAIL SCRIBBLE CLOSE",
    start=0,
)

# What owner.c lends to each connection. The small ones have 4,096 bytes, and the large 64 MiB.
IMAGE, BUFFER, SEGMENT, LARGE_BUFFER, LARGE_SEGMENT, GLOBAL = range(1, 7)
MIB = 1 << 20


def kernel(name, *args, **more):
    return {"image": IMAGE, "kernel": name, "args": args, "teams": [2], "threads": [8], **more}


def mapped(size, **more):
    return {"kind": "map", "size": size, **more}


VALUE = {"kind": "value", "size": 4, "type": "int"}
POINTER = {"kind": "buffer", "buffer": BUFFER, "offset": 4096, "readonly": False}
STRUCT = {"kind": "value", "size": 12, "pointers": [{"at": 4, "buffer": BUFFER, "offset": 4096}]}
FILLS = [
    {"size": 4080, "buffer": BUFFER, "offset": 16, "pattern": bytes(range(16))},
    {"size": 24, "buffer": GLOBAL, "offset": 4, "pattern": b"abcd"},
]
COPY = {"size": 96, "source": BUFFER, "target": BUFFER, "source_offset": 0, "target_offset": 4000}
TRANSFER = {"size": 96, "buffer": BUFFER, "offset": 4000, "segment": SEGMENT, "at": 4000}
STAGED = {"size": 96, "buffer": BUFFER, "offset": 0, "at": 256}
MAPS = [mapped(100, source=0), mapped(64, source=256, target=256, stride=32), mapped(8, target=512)]
TALKER = kernel("calls", mapped(64), event_window=64)

# Each of these reaches the very end of something.
WORK = [
    {"launch": {}},
    {"launch": kernel("saxpy", STRUCT), "values": bytes(12)},
    {"launch": {"copies": [COPY], "initializes": True}},
    {"launch": kernel("saxpy", VALUE, POINTER, uses=[GLOBAL]), "values": b"1234", "timeout": 1.0},
    {"launch": {"image": IMAGE, "kernel": "nothing", "shared_bytes": 4096}, "priority": -5},
    {"launch": kernel("nothing", teams=[1 << 16, 64, 64], threads=[256, 1, 1])},
    {"launch": {"image": IMAGE, "kernel": "nothing", "size": [2048], "cooperative": True}},
    {"launch": {"image": IMAGE, "kernel": "saxpy", "args": MAPS, "size": [5, 0]}},
    {"launch": {"fills": FILLS, "writes": [TRANSFER], "copies": [COPY], "reads": [TRANSFER]}},
    {"launch": {"writes": [STAGED], "reads": [STAGED]}, "segment": SEGMENT, "offset": 3744},
    {
        "launch": kernel("saxpy", *MAPS, {"kind": "alias", "argument": 1}, runs=3),
        "segment": SEGMENT,
    },
    {"launch": kernel("saxpy", *MAPS)},
    {"launch": kernel("saxpy", mapped(65536), mapped(4096, source=0, target=0, segment=SEGMENT))},
    {
        "launch": kernel("saxpy", mapped(MIB, source=0), mapped(40 * MIB, target=24 * MIB)),
        "segment": LARGE_SEGMENT,
        "filled": 100,
    },
    {
        "launch": {
            "steps": [kernel("saxpy", VALUE, POINTER), {"fills": FILLS, "copies": [COPY]}],
            "reads": [TRANSFER],
        },
        "values": b"1234",
    },
    {"launch": kernel("prints", event_window=100)},
    {"launch": TALKER},
    {"launch": kernel("saxpy", STRUCT | {"type": "block"}), "values": bytes(12)},
    {"launch": {"reads": [{"size": 1, "buffer": LARGE_BUFFER + 100}]}},
]


def job(id, work, **more):
    return {"op": "submit", "id": id, **work, **more}


def command(id, work, queue=1, **more):
    return {"op": "enqueue", "id": id, "queue": queue, **work, **more}


def push(*messages):
    return b"".join(action(Do.PUSH, 0, message) for message in messages) + action(Do.STEP, 3)


def finish():
    return b"".join(action(Do.FINISH, stream) for stream in range(3)) + action(Do.STEP, 35)


def each_kind_of_work():
    for work in WORK:
        yield push(job(1, work)) + action(Do.PUSH, 1, job(1, work)) + finish()
        yield action(Do.RELAY, 40, job(1, work)) + action(Do.RELAY, 41, command(2, work)) + finish()
        for controls in (0, 16, 64, 128):
            commands = push(command(1, WORK[1]), command(2, work), command(3, work, reply=True))
            yield action(Do.CONTROL, controls) + commands + finish()
        yield action(Do.REPEAT, 160, command(1, work)) + action(Do.STEP, 15) + finish()
        for trouble in (Do.RECALL, Do.FAIL, Do.GRANT, Do.CLOSE):
            later = push(job(2, work), {"op": "cancel", "job": 1})
            yield push(job(1, work)) + action(trouble, 4) + later + action(Do.PROVIDE) + finish()


def stories():
    launch = WORK[1]
    ordered = [
        job(1, launch, stream=1),
        job(2, launch, stream=1, priority=50),
        job(3, launch, after=[2]),
        command(4, launch, follows=[3]),
        command(5, launch, queue=2, wait=[[1, 4]]),
        job(6, launch, wait=[[2, 5]], follows=[1]),
    ]
    yield push(*ordered)
    yield push(*ordered, {"op": "cancel", "job": 2})
    unread_refusals = action(Do.REPEAT, 136, job(1, WORK[-1])) + action(Do.STEP, 7)
    yield push(*ordered) + unread_refusals + action(Do.PROVIDE, 2) + finish() + action(Do.READ)
    held = command(1, WORK[0], held=True, reply=True), command(2, launch)
    behind, proceed = job(3, launch, wait=[[1, 2]]), {"op": "proceed", "job": 1}
    yield push(*held, behind) + push(proceed, proceed) + finish()
    yield push(*held, behind) + action(Do.CLOSE, 4) + finish()
    yield push(command(1, WORK[-1], held=True), command(2, launch)) + push(proceed) + finish()
    yield push(*held) + action(Do.RELAY, 41, proceed) + action(Do.RELAY, 41, held[0]) + finish()
    call = struct.pack("<II", 0, 4) + b"answer"
    into_parent = {"launch": {"writes": [TRANSFER | {"argument": 0, "offset": 0, "size": 64}]}}
    for answer in ({"data": b"1234"}, {"error": "no"}):
        yield b"".join([
            push(job(1, {"launch": TALKER})),
            *(action(Do.RECORD, 5 * kind, call) + action(Do.STEP) for kind in (3, 1, 2)),
            push(job(2, into_parent, parent=1), job(3, launch, parent=1)),
            push({"op": "credit", "job": 1, "size": 64}),
            push({"op": "return", "job": 1, "call": 1, **answer}),
            action(Do.READ) + finish(),
        ])  # fmt: skip
    yield push(job(1, WORK[9]), {"op": "filled", "job": 1, "size": MIB}) + finish() * 3
    yield action(Do.REPEAT, 200, job(1, WORK[11])) + finish() * 8
    for word in range(4):
        yield action(Do.PUSH, 0, job(1, launch)) + action(Do.SCRIBBLE, 2 * word, b"\x10\0\0\0")


def repeated_keys():
    """Jobs with two launches, and launches with the fields of two."""

    def joined(one, other):
        return bytes([0x80 + len(one) + len(other)]) + packb(one)[1:] + packb(other)[1:]

    for one, other in itertools.pairwise(WORK):
        yield bytes([Do.PUSH, 0]) + joined(job(1, one), other)
        envelope = packb({"op": "submit", "id": 1, "launch": None})[:-1]
        yield bytes([Do.PUSH, 0]) + envelope + joined(one["launch"], other["launch"])


def one_more(value):
    """The value again and again, each time with 1 added to another of its numbers."""
    if type(value) is int:
        yield value + 1
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: changed} for changed in one_more(item))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from ([*value[:index], each, *value[index + 1 :]] for each in one_more(item))


def past_the_end():
    for work in WORK:
        yield from (push(job(1, changed)) for changed in one_more(work))


def seeds():
    for request in libfuzzer.vectors("requests"):
        yield push(request) + action(Do.RELAY, 41, request)
    yield from each_kind_of_work()
    yield from past_the_end()
    yield from stories()
    yield from repeated_keys()


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    sources = [*NATIVE.glob("*.c"), *set(HERE.glob("*.c")) - {HERE / "input.c"}]
    flags = ["-iquote", ROOT, "-iquote", NATIVE, "-Dclock_gettime=fake_clock_gettime"]
    flags += ["-Wl,--wrap=job_free"]
    return libfuzzer.build(tmp_path_factory.mktemp("executor"), sorted(sources), *flags)


def test_addresses_stay_in_bounds_and_each_job_gets_one_reply(program, tmp_path):
    done = libfuzzer.fuzz(program, seeds(), tmp_path, runs=3000)
    assert done.returncode == 0, done.stderr[-4000:]
