"""The status codes, against the toolkit's own header."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from offload_protocol.errors import DeviceFault
from offloadd.backends.cuda.status import failure


def test_every_error_that_needs_a_new_process_ends_the_worker(tmp_path: Path) -> None:
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    (tmp_path / "probe.cu").write_text("#include <cuda.h>\n")
    included = subprocess.check_output(["nvcc", "-M", "probe.cu"], cwd=tmp_path, text=True)
    header = next(Path(word) for word in included.split() if word.endswith("/cuda.h"))
    # The parts alternate between a code's comment and its number.
    parts = re.split(r"\bCUDA_ERROR_\w+ += (\d+)", header.read_text())
    codes = zip(parts[::2], parts[1::2], strict=False)
    sticky = [int(code) for comment, code in codes if "relaunched" in comment]
    assert {700, 810} <= set(sticky)
    assert [code for code in sticky if not isinstance(failure(code, "go on"), DeviceFault)] == []
