"""A kernel's source and local headers, read once and rewritten as every compiler likes them.

Compilers see only the copies. So an editor's encoding does not matter, and what is compiled is
what was hashed even if a file is saved meanwhile.
"""

import codecs
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from offload_protocol.errors import BuildError

_MAX_FILE_BYTES = 64 << 20
# UTF-32's marks start like UTF-16's, so they come first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_INCLUDE = re.compile(
    rb'(?:#[ \t]*include|__has_include[ \t]*\()[ \t]*(?:"([^"\n\0]+)"|<([^>\n\0]+)>)'
)
_ANY_INCLUDE = re.compile(rb"#(?:\s|\\|/\*.*?\*/)*(?:include|import|embed)|__has_include[ \t]*\(")
_MACRO_NAME = re.compile(r"[A-Za-z_]\w*(\([\w, .]*\))?", re.ASCII)
CXX_SUFFIXES = {".cc", ".cpp", ".cxx", ".cu", ".hip"}


def include_dir() -> Path:
    """The directory to give a compiler's -I for <offloadd/kernel.h>."""
    return Path(__file__).resolve().parent.parent / "include"


@dataclass(frozen=True)
class Staged:
    """Copies under `root`. The names are relative to it, and safe on any command line."""

    root: Path
    source: str
    includes: tuple[str, ...]
    libc: str
    """Stand-ins for the C library's headers."""

    def original_names(self, log: str) -> str:
        """A compiler's messages, with paths that will still exist when they are read."""
        link = rf"(?:{re.escape(str(self.root))}/)?\b({'|'.join(self.includes)})(?=/)"
        log = re.sub(link, lambda match: os.readlink(self.root / match[1]), log)
        return log.replace(str(self.root / "tree"), "")


class Sources:
    def __init__(self, path: Path, include: Sequence[Path], define: Mapping[str, str]) -> None:
        self.path = path
        self.is_cxx = path.suffix.lower() in CXX_SUFFIXES
        self.complete = True
        """False if some #include could not be followed, so that `digest` may miss a change."""
        for directory in include:
            if not directory.is_dir():
                raise BuildError(f"the include path {str(directory)!r} is not a directory")
        self._home = path.absolute().parent
        self._search = [directory.absolute() for directory in include]
        self._headers: dict[str, bytes] = {}
        text = _read(path)
        if b"\0" in text:
            raise BuildError(f"{path} is not source code: it holds NUL bytes")
        self._main = _definitions(define) + _located(path, text)
        self._collect(text)

    def digest(self) -> str:
        ours = {str(file): file.read_bytes() for file in sorted(include_dir().rglob("*.h"))}
        inputs = (self._main, self._home, self._search, self._headers, ours)
        return hashlib.sha256(repr(inputs).encode()).hexdigest()

    def stage(self, root: Path) -> Staged:
        def copy_of(path: str | Path) -> Path:
            return root / "tree" / os.path.normpath(path).lstrip("/")

        for path, text in self._headers.items():
            copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            copy_of(path).write_bytes(text)
        copies = [copy_of(directory) for directory in (self._home, *self._search)]
        for directory in copies:
            directory.mkdir(parents=True, exist_ok=True)
        (copies[0] / "offload-source.c").write_bytes(self._main)

        # The originals come last, for any #include that only a preprocessor can follow.
        directories = [*copies, include_dir(), self._home, *self._search]
        names = [f"include{index}" for index in range(len(directories))]
        for name, directory in zip(names, directories, strict=True):
            (root / name).symlink_to(directory)
        libc = f"{names[len(copies)]}/offloadd/detail/libc"
        return Staged(root, f"{names[0]}/offload-source.c", tuple(names), libc)

    def _collect(self, main: bytes) -> None:
        """Follows every #include, whatever conditions it is under."""
        pending = [(self._home, main)]
        while pending:
            directory, text = pending.pop()
            includes = _INCLUDE.findall(text)
            self.complete &= len(includes) == len(_ANY_INCLUDE.findall(text))
            for quoted, bracketed in includes:
                places = [directory] * bool(quoted) + [self._home, *self._search]
                candidates = [place / os.fsdecode(quoted or bracketed) for place in places]
                path = next(filter(os.path.isfile, candidates), None)
                if path is not None and os.path.normpath(path) not in self._headers:
                    header = _read(path)
                    self._headers[os.path.normpath(path)] = _located(path, header)
                    pending.append((path.parent, header))


def _read(path: Path) -> bytes:
    """The text with no byte order mark and plain newlines; UTF-8 unless it was an 8-bit code."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BuildError(f"can't read {path}: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise BuildError(f"{path} is over {_MAX_FILE_BYTES >> 20} MiB, too large to be source code")
    if encoding := _wide_encoding(data):
        try:
            data = data.decode(encoding).encode()
        except UnicodeDecodeError as error:
            raise BuildError(f"{path} starts as {encoding} text, but is not: {error}") from None
    # Joining files leaves marks at the start of lines, and old Windows tools end with Ctrl-Z.
    data = re.sub(rb"\r*\n|\r", b"\n", data).removesuffix(b"\x1a")
    return re.sub(rb"(?m)^(?:\xef\xbb\xbf)+", b"", data)


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, the NULs give it away, since source code starts with ASCII.
    shape = [byte == 0 for byte in data[:4]]
    if shape == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if shape == [True, False, True, False] else None


def _located(path: Path, text: bytes) -> bytes:
    """Makes the compiler's messages name the user's file, not our copy."""
    name = re.sub(rb'["\\]', rb"\\\g<0>", os.fsencode(path)).replace(b"\n", rb"\n")
    return b'#line 1 "%s"\n%s\n' % (name, text)


def _definitions(define: Mapping[str, str]) -> bytes:
    lines = ['#line 1 "<definitions>"\n']
    for name, value in define.items():
        if not _MACRO_NAME.fullmatch(name):
            raise BuildError(f"can't define {name!r}: that is not a macro's name")
        if re.search(r"[\0\r\n]|\\\s*$", str(value)):
            raise BuildError(f"can't define {name}: its value must be one line")
        lines.append(f"#define {name} {value}\n")
    return "".join(lines).encode()
