"""`offload build`, `inspect` and `run`, on a real daemon's host device."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.cli import shell
from tests.libgomp import toolchain
from tests.service import harness, work


@pytest.fixture(scope="module")
def socket():
    with harness.service() as service:
        service.start()
        yield service.socket


@pytest.fixture
def offload(socket, tmp_path):
    work.image().save(tmp_path / "k.offload")
    np.save(tmp_path / "x.npy", np.arange(6, dtype="f4"))
    np.save(tmp_path / "y.npy", np.ones(6, dtype="f4"))
    return lambda line, **options: shell.offload(socket, *line.split(), cwd=tmp_path, **options)


@pytest.mark.parametrize("suffix", [".c", ".cxx", ".hip"])
def test_any_source_that_can_be_built_can_be_run(offload, tmp_path, suffix):
    source = "#include <offloadd/kernel.h>\nOFFLOAD_KERNEL(seven, long *out) { *out = 7; }\n"
    (tmp_path / f"k{suffix}").write_text(source)
    offload(f"run k{suffix} seven from:out.npy:int64:1")
    assert np.load(tmp_path / "out.npy").tolist() == [7]


def test_size_and_cooperative_reach_the_launch(offload, tmp_path):
    source = "OFFLOAD_KERNEL(mark, int *x) { x[offload_global_id()] = 1; }"
    (tmp_path / "k.c").write_text(f"#include <offloadd/kernel.h>\n{source}\n")
    np.save(tmp_path / "x.npy", np.zeros(8, "i4"))
    assert "did not run" in offload("run k.c mark tofrom:x.npy --size 0").stderr
    assert "teams 3, threads 2" in offload("run k.c mark tofrom:x.npy --size 5 --threads 2").stderr
    assert np.load(tmp_path / "x.npy").tolist() == [1] * 6 + [0] * 2
    refused = offload("run k.c mark tofrom:x.npy --cooperative", status=1)
    assert "no cooperative launches" in refused.stderr


def test_a_built_bundle_is_inspected_and_run(offload, tmp_path):
    (tmp_path / "inc").mkdir()
    (tmp_path / "inc" / "base.h").write_text("#define BASE 100\n")
    (tmp_path / "fill.c").write_text(
        '#include <offloadd/kernel.h>\n#include "base.h"\n'
        "OFFLOAD_KERNEL(fill, const double *in, long *out) { out[0] = BASE + EXTRA + FLAG; }\n"
    )
    offload("build fill.c --arch host -I inc -D EXTRA=20 -DFLAG -o fill.offload")
    assert "fill(const float64 *in, int64 *out)" in offload("inspect fill.offload").stdout
    [variant] = shell.report("absent", "inspect", tmp_path / "fill.offload")["variants"]
    assert (variant["kind"], variant["kernels"][0]["name"]) == ("host", "fill")

    done = offload("run fill.offload fill alloc:float64:1 from:out.npy:int64:1")
    assert "fill ran on host" in done.stderr
    assert np.load(tmp_path / "out.npy").tolist() == [121]


def test_a_build_never_overwrites_its_source(offload, tmp_path):
    shutil.copy(work.SOURCE, tmp_path / "k.c")
    offload("build k.c --arch host -o ./k.c", status=1)
    assert (tmp_path / "k.c").read_bytes() == work.SOURCE.read_bytes()


def test_a_plain_program_is_not_taken_for_a_damaged_image():
    assert shell.report("absent", "inspect", sys.executable)["variants"] == []


def test_a_program_is_inspected_for_what_it_holds(tmp_path):
    source = b"int main(void) { int x = 0;\n#pragma omp target map(x)\nx = 1;\nreturn !x; }"
    # A recent ptxas, if there is one, no longer knows the ISA that GCC would verify against.
    flags = "-fopenmp -foffload=nvptx-none -foffload-options=nvptx-none=-Wa,--no-verify"
    flags += " -fcf-protection=none -fno-stack-protector -xc -"
    command = [toolchain.compiler(12), *flags.split(), "-o", tmp_path / "a"]
    subprocess.run(command, input=source, check=True)
    [variant] = shell.report("absent", "inspect", tmp_path / "a")["variants"]
    assert (variant["kind"], variant["origin"]) == ("ptx", "gcc")


def test_an_array_is_updated_in_its_file(offload, tmp_path):
    offload("run k.offload saxpy --device host 6 -2 x.npy tofrom:y.npy")
    assert np.load(tmp_path / "y.npy").tolist() == [1, -1, -3, -5, -7, -9]


@pytest.mark.parametrize(("word", "a"), [("-1e-3", -1e-3), ("-0x10", -16), ("-inf", -np.inf)])
def test_a_negative_number_is_no_option(offload, tmp_path, word, a):
    offload(f"run k.offload saxpy 6 {word} -q x.npy tofrom:y.npy")
    assert np.load(tmp_path / "y.npy")[1] == pytest.approx(a + 1)


def test_the_layout_of_a_file_does_not_change_what_it_means(offload, tmp_path):
    x = np.arange(6).reshape(2, 3)
    np.save(tmp_path / "x.npy", np.asfortranarray(x.astype(">f4")))
    offload("run k.offload saxpy 6 1.0 x.npy tofrom:y.npy:out.npy")
    assert np.load(tmp_path / "out.npy").tolist() == [1, 2, 3, 4, 5, 6]
    assert np.load(tmp_path / "y.npy").tolist() == [1] * 6


def test_structs_output_and_emitted_bytes_get_through(offload, tmp_path):
    np.save(tmp_path / "r.npy", np.array((5, 2), dtype="i4,i4"))
    done = offload(
        "run k.offload count value:r.npy 4 alloc:i32:4 from:o.npy:i32:2x2 "
        "--teams 1 --threads 1 --emitted e.bin"
    )
    assert done.stdout == "counted 4\n"
    assert np.load(tmp_path / "o.npy").tolist() == [[5, 7], [9, 11]]
    assert (tmp_path / "e.bin").read_bytes() == b"abc"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("saxpy 6 2.0 x.npy", "takes 4 arguments (n, a, x, y)"),
        ("saxpy 6.5 2.0 x.npy tofrom:y.npy", "argument 1"),
        ("saxpy 6 2.0 x.npy y.npy", "tofrom:y.npy to update it"),
        ("saxpy 6 2.0 x.npy from:y.npy:float64:6", "float32"),
        ("saxpy 6 2.0 tofrom:y.npy tofrom:./y.npy", "two outputs"),
        ("saxpy 6 2.0 x.npy tofrom:y.npy --device gpu", "gpu"),
        ("saxby", "saxpy"),
        ("crash from:y.npy:int32:6", "bad memory access"),
    ],
)
def test_a_failure_changes_no_file(offload, tmp_path, words, message):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert message in offload(f"run k.offload {words}", status=1).stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
