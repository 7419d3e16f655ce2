"""The library's symbols and numbers, against the manual and against NVIDIA's headers."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from offload.cli.execute.environment import DROP_IN_DRIVER, put_first
from tests.rig.toolkit import HEADERS

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "clients" / "cuda"

# In a process of its own, since a refusal is named only once.
_CALL_ALL = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
zeros = [ctypes.c_void_p()] * 12
print(*(name for name in sys.argv[2:] if library[name](*zeros) != 801))
"""


def plain_name(symbol):
    return re.sub(r"(_v\d)?(_ptsz|_ptds)?$", "", symbol)


@pytest.fixture(scope="module")
def exported():
    listing = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", DROP_IN_DRIVER]
    return set(subprocess.check_output(listing, text=True).split())


@pytest.fixture(scope="module")
def supported(exported):
    """The symbols that do something other than refuse."""
    command = [sys.executable, "-c", _CALL_ALL, DROP_IN_DRIVER, *exported]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_the_manual_lists_exactly_the_supported_calls(supported):
    page = (ROOT / "docs" / "driver-api.md").read_text()
    table = page.partition("\n## Supported calls\n")[2].partition("\n## ")[0]
    rows = "".join(line for line in table.splitlines() if line.startswith("|"))
    assert set(re.findall(r"`(cu\w+)`", rows)) == set(map(plain_name, supported))


def test_every_call_of_the_toolkit_is_there_and_nothing_else_is(exported):
    for option in ([], ["-DCUDA_API_PER_THREAD_DEFAULT_STREAM"]):
        text = subprocess.check_output(["cc", "-E", *option, HEADERS / "cuda.h"], text=True)
        assert set(re.findall(r"^CUresult (cu\w+)\s*\(", text, re.M)) <= exported
    assert [name for name in exported if not re.match("cu[A-Z]", name)] == []


def test_the_unversioned_name_leads_to_the_same_library():
    script = (
        "import ctypes, sys\n"
        "found = [ctypes.CDLL(path).cuInit for path in sys.argv[1:]]\n"
        "assert len({ctypes.cast(each, ctypes.c_void_p).value for each in found}) == 1"
    )
    paths = DROP_IN_DRIVER.with_name("libcuda.so"), DROP_IN_DRIVER
    environment = dict(os.environ)
    put_first(DROP_IN_DRIVER, environment)
    subprocess.run([sys.executable, "-c", script, *paths], check=True, env=environment)


def test_each_version_chooses_the_form_that_the_toolkit_gives_it(supported):
    versions = defaultdict(set)
    for name, version in re.findall(
        r"\*PFN_(cu[A-Za-z0-9]+)_v(\d+)\)", (HEADERS / "cudaTypedefs.h").read_text()
    ):
        versions[name].add(int(version))
    expected = {
        (name, str(version), f"_v{index + 1}" if index else "")
        for name in map(plain_name, supported)
        for index, version in enumerate(sorted(versions[name]))
        if len(versions[name]) > 1 or version >= 10000
    }
    listed = re.findall(r"^FORM\((\w+), (\d+), (\w*)\)", (SOURCE / "forms.def").read_text(), re.M)
    assert listed == sorted(expected, key=lambda form: (form[0], int(form[1])))


def test_the_numbers_are_the_toolkits():
    text = "".join(path.read_text() for path in SOURCE.glob("*.[ch]"))
    numbers = re.findall(r"\b(CU_\w+) = (\w+)", text)
    results = re.findall(r"^RESULT\((\w+), (\d+)", (SOURCE / "results.def").read_text(), re.M)
    numbers += [(f"CUDA_{name}", number) for name, number in results]
    assert len(numbers) > 150
    checks = [f'_Static_assert({name} == {number}, "{name}");' for name, number in numbers]
    command = [os.environ.get("CC", "cc"), "-fsyntax-only", "-include", HEADERS / "cuda.h"]
    subprocess.run([*command, "-xc", "-"], input="\n".join(checks), text=True, check=True)


def test_the_build_needs_none_of_the_toolkits_headers():
    text = "".join(path.read_text() for path in SOURCE.rglob("*.*"))
    assert not {path.name for path in HEADERS.glob("*.h")} & set(
        re.findall(r'#include [<"](.+)[>"]', text)
    )


def test_each_file_uses_only_those_before_it():
    makefile = (SOURCE / "native.mk").read_text().replace("\\\n", "")
    layers = re.search(r"^DRIVER_LAYERS := (.*)", makefile, re.M)[1].split()
    assert sorted(layers) == sorted(path.stem for path in SOURCE.glob("*.c"))
    for index, name in enumerate(layers):
        text = "".join(path.read_text() for path in SOURCE.glob(f"{name}.[ch]"))
        assert not set(re.findall(r'#include "(\w+)\.h"', text)) & set(layers[index + 1 :]), name
