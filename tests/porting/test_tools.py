"""NVIDIA's tools reach a worker's kernels, by the porting page's commands."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.porting import page
from tests.rig import targets
from tests.rig.daemon import eventually


@pytest.fixture
def run(tmp_path):
    targets.require(targets.GPU)
    page.save_files(tmp_path)

    def run_tool(tool):
        """The program's outcome, and what the tool reported by the time that the daemon ended."""
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
        words = [*page.command(tool), "--parent-fd", "0"]
        words[(at := words.index("offloadd")) : at + 1] = sys.executable, "-m", "offloadd"
        with (
            (tmp_path / "report").open("w") as report,
            subprocess.Popen(
                words, cwd=tmp_path, stdin=subprocess.PIPE, stdout=report, stderr=report
            ),
        ):
            socket = tmp_path / "debug.sock"
            eventually(socket.exists)
            done = page.run([sys.executable, "scale.py"], tmp_path, OFFLOAD_SOCKET=socket.name)
        return done, (tmp_path / "report").read_text()

    return run_tool


@pytest.mark.gpu
def test_the_real_sanitizer_finds_a_write_just_past_a_buffer(run, tmp_path):
    done, report = run("compute-sanitizer")
    assert "DeviceFault" in done.stdout
    assert re.search(r"Invalid __global__ \w+ of size 4", report), report
    assert "scale.cu:3" in report and "of size 4096 bytes" in report.replace(",", ""), report

    source = tmp_path / "scale.cu"
    source.write_text(source.read_text().replace("i <= n", "i < n"))
    done, report = run("compute-sanitizer")
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in report, done.stdout + report


@pytest.mark.gpu
def test_the_real_profiler_measures_a_kernel(run):
    done, report = run("ncu")
    assert done.returncode == 0, done.stdout
    assert re.search(r"scale.*\(5, 1, 1\)x\(256, 1, 1\)", report), report
    assert re.search(r"Elapsed Cycles +cycle +[1-9]", report), report
