"""A simulated CUDA driver: a libcuda.so.1 that the real cuda-python loads. It proves logic only.

Give `environment(...)` to a process, and its CUDA back end finds simulated devices. Streams are
threads, and the calls that wait for running kernels on a real driver wait here. A kernel's code is
read but never run: a *twin* of the same name runs in its place, on the CPU. A twin is either the
host build of the same OFFLOAD_KERNEL source, or a plain C function as in twin.h.

What it leaves out: processes share a device's memory only with `shared_memory`, a kernel can reach
any memory of its process, and a fault doesn't stop kernels that are running on other streams.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_HERE = Path(__file__).parent
_HOST_RUNTIME = _HERE.parents[1] / "offloadd" / "backends" / "host"
_FLAGS = ["-std=gnu11", "-O1", "-g", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-pthread"]

# The newest PTX version that each driver reads, times ten.
_PTX = {12000: 80, 12040: 84, 12080: 87, 12090: 88, 13000: 90, 13050: 95}


@dataclass(frozen=True)
class Device:
    isa: str = "sm_90"
    memory: int = 1 << 30
    units: int = 2
    serial: int | None = None
    """Ends the device's UUID. By default it is the device's position.

    PCI addresses and nvidia-smi's indices rise with it. Its node is /dev/nvidia(10 + serial).
    """


def environment(
    directory: Path,
    *,
    devices: Sequence[str | Device] = ("sm_90",),
    version: int = 13000,
    build: str = "0.0.1",
    missing: Iterable[str] = (),
    refused: Iterable[str] = (),
    init_error: int = 0,
    context_error: int = 0,
    present_if: Path | None = None,
    broken_if: Path | None = None,
    memory_errors_if: Path | None = None,
    compile_seconds: float = 0,
    hold_compiles_if: Path | None = None,
    registers: Mapping[str, int] | None = None,
    granularity: int = 2 << 20,
    largest_pin: int | None = None,
    nvml: bool = False,
    mig: Mapping[int, int] | None = None,
    shared_memory: bool = False,
) -> dict[str, str]:
    """Variables to add to a process's environment. Twins and the log are kept in `directory`.

    `version` is as cuDriverGetVersion gives it, and `build` ends the library's file name.
    `missing` names calls that the driver lacks. `refused` may hold `cuStreamWriteValue32` or
    `cuGraphInstantiateWithFlags`, which then exists and fails, and `address-hint`, which puts a
    reservation elsewhere than asked.
    With `function-addresses` a function named in an initializer is NULL, and with
    `addresses-without-code` it is so only in a PTX unit that defines no function.
    `init_error` and `context_error` are CUDA error codes. A process that starts the driver while
    the file `present_if` is absent finds no device. Compiles stall while `hold_compiles_if` exists.
    While `broken_if` exists the first device gives no context, and while `memory_errors_if` does
    every kernel meets an uncorrectable error.
    `registers` overrides the counts of named kernels, which for PTX are `.maxnreg` or else 32.
    `granularity` is that of exportable memory, and `largest_pin` bounds one host registration.
    With `nvml` the management library is there too, so the devices have nodes, unless `refused`
    holds `device-nodes`.
    `mig` makes devices MIG instances: by the serial of each, which is also its id, its GPU's.
    With `shared_memory` all processes draw on one device's memory, as does `other_program`.
    """
    (directory / "twins").mkdir(parents=True, exist_ok=True)
    (directory / "budget").mkdir(exist_ok=True)
    installed = _install(directory, version, build)
    if nvml:
        (installed / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    search_path = [str(installed), os.environ.get("LD_LIBRARY_PATH")]
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, search_path)),
        "SIMCUDA_TWINS": str(directory / "twins"),
        "SIMCUDA_LOG": str(directory / "simcuda.log"),
        "SIMCUDA_DEVICES": " ".join(_describe(*entry) for entry in enumerate(devices)),
        "SIMCUDA_MIG": ",".join(f"{own}={gpu}" for own, gpu in (mig or {}).items()),
        "SIMCUDA_VERSION": str(version),
        "SIMCUDA_PTX": str(max((n for since, n in _PTX.items() if since <= version), default=0)),
        "SIMCUDA_MISSING": ",".join(missing),
        "SIMCUDA_REFUSED": ",".join(refused),
        "SIMCUDA_INIT_ERROR": str(init_error),
        "SIMCUDA_CONTEXT_ERROR": str(context_error),
        "SIMCUDA_PRESENT_IF": str(present_if or ""),
        "SIMCUDA_BROKEN_IF": str(broken_if or ""),
        "SIMCUDA_MEMORY_ERRORS_IF": str(memory_errors_if or ""),
        "SIMCUDA_COMPILE_US": str(int(compile_seconds * 1e6)),
        "SIMCUDA_HOLD_COMPILE": str(hold_compiles_if or ""),
        "SIMCUDA_GRANULARITY": str(granularity),
        "SIMCUDA_LARGEST_PIN": str(largest_pin or ""),
        "SIMCUDA_BUDGET": str(directory / "budget") if shared_memory else "",
        "SIMCUDA_REGISTERS": ",".join(f"{name}={n}" for name, n in (registers or {}).items()),
    }


@contextlib.contextmanager
def other_program(directory: Path, size: int, *, serial: int = 0) -> Iterator[None]:
    """Holds device memory, as a program outside the daemon does. It needs `shared_memory`."""
    with tempfile.NamedTemporaryFile(dir=directory / "budget", prefix=f"{serial}-1-") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.truncate(size)
        yield


def memory_in_use(directory: Path) -> int:
    """On all devices, by all processes. It needs `shared_memory`."""
    used = 0
    for path in (directory / "budget").iterdir():
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            if size := os.fstat(file.fileno()).st_size:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    used += size
    return used


def add_twin(directory: Path, shared_object: bytes) -> None:
    """Offers twins to modules loaded from now on.

    A module takes the one object that has the most of its kernels, and the newest of equals.
    """
    twins = directory / "twins"
    twins.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(shared_object).hexdigest()[:16]
    partial = twins / f"{time.time_ns():020}-{digest}.partial"
    partial.write_bytes(shared_object)
    partial.rename(partial.with_suffix(".so"))


def build_plain_twin(source: str) -> bytes:
    """A shared object from C text that includes "twin.h"."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "twin.so")
        _compile([f"-I{_HERE}", "-x", "c", "-", "-o", str(output), "-lm"], source)
        return output.read_bytes()


def events(directory: Path, kind: str) -> list[tuple[int, str]]:
    """The process id and the detail of each logged event of one kind, oldest first.

    The kinds, with their details: init; context ORDINAL; compile; load; unload; launch KERNEL;
    priority KERNEL LEVEL STREAM_LEVEL, for a launch that has a priority of its own (0 is the least
    and -5 the greatest); fault CODE; wait CALL, for a call that met an unfinished kernel; graph,
    graph_upload, replay and destroy, each with NODES, as a graph is made, uploaded, launched and
    destroyed; and allocate, free, create, import, unmap, register, unregister and copy_kernel, each
    with BYTES.
    """
    log = directory / "simcuda.log"
    lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    return [(int(line[0]), " ".join(line[2:])) for line in lines if line[1:2] == [kind]]


def _describe(position: int, device: str | Device) -> str:
    if isinstance(device, str):
        device = Device(device)
    serial = position if device.serial is None else device.serial
    return f"{device.isa}:{device.memory}:{device.units}:{serial}"


def _install(directory: Path, version: int, build: str) -> Path:
    """Lays the library out as NVIDIA's packages do: a link to a file named for its build."""
    target = directory / f"driver-{version}-{build}"
    if not target.exists():
        target.mkdir()
        shutil.copy(_library(before_12=version < 12000), target / f"libcuda.so.{build}")
        (target / "libcuda.so.1").symlink_to(f"libcuda.so.{build}")
    return target


@functools.cache
def _library(*, before_12: bool) -> Path:
    sources = [*sorted(_HERE.glob("*.c")), _HOST_RUNTIME / "team.c"]
    headers = sorted([*_HERE.glob("*.h"), *_HOST_RUNTIME.glob("*.h")])
    flags = ["-fvisibility=hidden", "-Wl,-soname,libcuda.so.1", f"-I{_HOST_RUNTIME}"]
    if before_12:
        flags.append("-DSIMCUDA_BEFORE_12")
    if platform.machine() == "x86_64":
        # The team runtime's fibers keep no shadow stack.
        flags.append("-fcf-protection=none")

    key = hashlib.sha256(
        repr([_FLAGS, flags, [f.read_bytes() for f in sources + headers]]).encode()
    )
    cache = _HERE / "__pycache__"
    cache.mkdir(exist_ok=True)
    library = cache / f"libcuda-{key.hexdigest()[:16]}.so"
    # Under pytest-xdist, one process builds and the others wait for it.
    with open(cache / "build.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            _compile([*flags, *map(str, sources), "-o", str(partial), "-ldl"])
            partial.rename(library)
    return library


def _compile(arguments: list[str], source: str = "") -> None:
    command = [os.environ.get("CC", "cc"), *_FLAGS, *arguments]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stderr}")
