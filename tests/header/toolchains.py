"""Every way of compiling <offloadd/kernel.h> that the manual promises."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from offload.compiler import compile_source, include_dir, nvrtc
from tests.rig.builds import once_per_run

_STRICT = "-O3 -Wall -Wextra -Werror"
_HOST = f"{_STRICT} -shared -fPIC -fvisibility=hidden"
_AMD = f"{_STRICT} -nogpulib --target=amdgcn-amd-amdhsa"
_HIP = "-x hip --cuda-device-only --no-gpu-bundle-output -nogpulib -nogpuinc"
# With no CUDA toolkit to go by, clang would choose a PTX version that is too old for this GPU.
_NVPTX = "--target=nvptx64-nvidia-cuda -march=sm_80 --cuda-feature=+ptx70"
_CUDA = "-x cuda --cuda-device-only -nocudainc -nocudalib -Wno-unknown-cuda-version"
# With a bare `--target`, clang 19 refuses a team-shared address as an ordinary pointer.
COMMANDS = {
    "gcc": f"gcc -std=c11 -pedantic {_HOST}",
    "g++": f"g++ -x c++ {_HOST}",
    "clang": f"clang {_HOST}",
    "nvcc": "nvcc -x cu -O3 -Werror all-warnings -ptx",
    "clang-nvptx": f"clang-22 -x c++ {_STRICT} {_NVPTX} -S",
    "clang-sm_50": f"clang {_CUDA} {_STRICT} --cuda-gpu-arch=sm_50 --cuda-feature=+ptx63 -S",
    "clang-hip": f"clang {_HIP} {_STRICT} --offload-arch=gfx90a",
    "clang-amdgcn": f"clang-22 {_AMD} -mcpu=gfx900",
    "clang++-amdgcn": f"clang-22 -x c++ {_AMD} -mcpu=gfx1100",
}
HOST = ("gcc", "g++", "clang")
NVIDIA = ("nvrtc", "nvcc", "clang-nvptx", "clang-sm_50")
AMD = ("clang-hip", "clang-amdgcn", "clang++-amdgcn")
ALL = HOST + NVIDIA + AMD
# Those whose kernels run on this machine's own devices, as a test's parameters.
RUNNABLE = (*HOST, *(pytest.param(name, marks=pytest.mark.gpu) for name in NVIDIA))


def tool(name: str) -> str:
    found = shutil.which(f"{name}-22") or shutil.which(name)
    if not found:
        pytest.skip(f"{name} is not installed")
    return found


@once_per_run
def build(toolchain: str, source: str, *flags: str) -> bytes:
    """PTX, a code object or a shared object."""
    with tempfile.TemporaryDirectory() as directory:
        path, output = Path(directory, "kernels.c"), Path(directory, "output")
        path.write_text("#include <offloadd/kernel.h>\n" + source)
        if toolchain == "nvrtc":
            if not nvrtc.load():
                pytest.skip("NVRTC is not installed")
            return compile_source(path, arch=["ptx"])[0]
        name, *options = COMMANDS[toolchain].split()
        libraries = ["-lm"] * (toolchain in HOST)
        command = [tool(name), *options, *flags, f"-I{include_dir()}", path, *libraries]
        done = subprocess.run([*command, "-o", output], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return output.read_bytes()


def assembly(toolchain: str, source: str, *flags: str) -> list[str]:
    """The lines of a GPU target's assembly, without comments."""
    text = build(toolchain, source, *flags, *["-S"] * (toolchain in AMD)).decode()
    comment = ";" if toolchain in AMD else "//"
    return [line for raw in text.splitlines() if (line := raw.partition(comment)[0].strip())]
