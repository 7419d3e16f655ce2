"""The search by which the plugins tell what a loaded program holds."""

import ctypes
import mmap
import random
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2] / "clients" / "device" / "loaded_file.c"
NO_ACCESS = 0


class Text(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("size", ctypes.c_size_t))


@pytest.fixture(scope="module")
def find(tmp_path_factory):
    """As `bytes.find`. The text ends where a page that can't be read begins."""
    library = tmp_path_factory.mktemp("search") / "search.so"
    subprocess.run(
        ["cc", "-O2", "-D_GNU_SOURCE", "-shared", "-fPIC", SOURCE, "-o", library], check=True
    )
    find_text = ctypes.CDLL(str(library)).find_text
    find_text.argtypes, find_text.restype = (Text, ctypes.c_char_p), ctypes.c_void_p
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    end = ctypes.addressof(ctypes.c_char.from_buffer(pages)) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, NO_ACCESS) == 0

    def find(text, wanted):
        pages[mmap.PAGESIZE - len(text) : mmap.PAGESIZE] = text
        start = end - len(text)
        found = find_text(Text(start, len(text)), wanted)
        return found - start if found else -1

    return find


@pytest.mark.parametrize("wanted", [b"x", b"\x7fELF\x82", b"longer than one block of the search"])
def test_text_is_found_at_any_position_and_not_when_cut_short(find, wanted):
    for before in range(50):
        for after in range(35):
            assert find(bytes(before) + wanted + bytes(after), wanted) == before
        assert find(bytes(before) + wanted[:-1], wanted) == -1


def test_the_first_match_is_found_among_near_misses(find):
    chance = random.Random(0)
    for _ in range(3000):
        text = bytes(chance.choices(b"abcd", k=chance.randrange(200)))
        wanted = bytes(chance.choices(b"abcd", k=chance.randrange(1, 6)))
        assert find(text, wanted) == text.find(wanted)
