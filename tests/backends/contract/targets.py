"""The devices that the contract suite runs on. To add one, add a row to TARGETS."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from offload import compiler
from offloadd.backends.base import Unavailable
from offloadd.backends.cuda.driver import OPTIONAL
from tests import simcuda, simhsa
from tests.backends.contract.child import Child
from tests.backends.contract.rig import Rig
from tests.rig.builds import once_per_run

KERNELS = Path(__file__).with_name("kernels.c")

Setup = tuple[bytes, Mapping[str, str]]
"""KERNELS built for the device, and variables for the child's environment."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    backend: str
    set_up: Callable[[Path], Setup]
    """Gets an empty directory. It may skip."""
    is_gpu: bool = False
    """Real hardware, which this machine may lack."""
    exports_memory: bool = True
    """Resident memory comes with a descriptor."""
    prints: bool = True
    """Kernels have a plain `printf`."""
    fault_ends_process: bool = False
    """A bad kernel kills its process, in place of raising DeviceFault."""


@once_per_run
def build(arch: str, source: Path = KERNELS) -> bytes:
    if not compiler.available(arch):
        pytest.skip(f"no compiler for {arch}")
    return compiler.compile_source(source, arch=[arch])[0]


def _first_isa_or_reason(rig: Rig) -> tuple[str, str]:
    try:
        return rig.device.isa, ""
    except Unavailable as error:
        return "", str(error)


@functools.cache
def _look_for_hardware(backend: str) -> tuple[str, str]:
    with Child(backend, Path(), {}) as child:
        return child.run(_first_isa_or_reason)


def hardware_isa(backend: str) -> str:
    """The ISA of this machine's first device of that kind. Skips if there is none."""
    isa, reason = _look_for_hardware(backend)
    if not isa:
        pytest.skip(f"no GPU: {reason}")
    return isa


def _host(directory: Path) -> Setup:
    return build("host"), {}


def _simulated_cuda(directory: Path, arch: str = "ptx", **options: object) -> Setup:
    simcuda.add_twin(directory, build("host"))
    return build(arch), simcuda.environment(directory, **options)


def _minimal_simulated_cuda(directory: Path) -> Setup:
    missing = [name for names in OPTIONAL.values() for name in names]
    return _simulated_cuda(directory, "sm_90", missing=missing)


def _cuda_cubin(directory: Path) -> Setup:
    return build(hardware_isa("cuda")), {}


def _cuda_ptx(directory: Path) -> Setup:
    hardware_isa("cuda")
    return build("ptx"), {}


def _simulated_hsa(processor: str, directory: Path) -> Setup:
    return build(processor), simhsa.environment(directory, devices=[processor])


def _amd_hardware(directory: Path) -> Setup:
    return build(hardware_isa("hsa")), {}


def _hsa_target(name: str, set_up: Callable[[Path], Setup]) -> Target:
    return Target(name=name, backend="hsa", set_up=set_up, exports_memory=False, prints=False)


TARGETS = [
    Target(name="host", backend="host", set_up=_host, fault_ends_process=True),
    Target(name="simulated-cuda", backend="cuda", set_up=_simulated_cuda),
    Target(
        name="simulated-cuda-without-optional-calls",
        backend="cuda",
        set_up=_minimal_simulated_cuda,
        exports_memory=False,
    ),
    Target(name="cuda-cubin", backend="cuda", set_up=_cuda_cubin, is_gpu=True),
    Target(name="cuda-ptx", backend="cuda", set_up=_cuda_ptx, is_gpu=True),
    _hsa_target("simulated-gfx900", functools.partial(_simulated_hsa, "gfx900")),
    _hsa_target("simulated-gfx90a", functools.partial(_simulated_hsa, "gfx90a")),
    replace(_hsa_target("amd-hardware", _amd_hardware), is_gpu=True),
]
