"""Installs the systemd units and the sample configuration, for this copy of the daemon."""

import grp
import os
import re
import stat
import sys
from pathlib import Path

from offloadd import directories

_PACKAGE = Path(__file__).parent
# What the shipped units run, so that they also work as they are where offloadd is on the PATH.
_GENERIC_COMMAND = "/usr/bin/env offloadd"
# ProtectHome and PrivateTmp hide these from the system service.
_HIDDEN = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


class InstallError(Exception):
    """The message says what to do."""


def install(scope: str, *, root: Path | None = None) -> None:
    """`scope` is `system` or `user`. With `root`, files go beneath it, as for a package."""
    shipped = _shipped()
    if scope == "system":
        if root is None:
            _check_system()
        settings, sources = Path("/etc"), shipped
    else:
        settings, sources = directories.user_config(), shipped / "user"
    if root is not None:
        settings = root / settings.relative_to(settings.anchor)

    for name in ("offloadd.socket", "offloadd.service"):
        _write(settings / "systemd" / scope / name, _fitted((sources / name).read_text()))
    config = settings / "offloadd" / "offloadd.toml"
    if os.path.lexists(config):
        print(f"kept  {config}")
    else:
        _write(config, (shipped / "offloadd.toml").read_text())

    systemctl = "sudo systemctl" if scope == "system" else "systemctl --user"
    print(f"\nTo start it:\n  {systemctl} daemon-reload\n  {systemctl} enable --now offloadd")


def _shipped() -> Path:
    """A wheel has them inside the package, and a source tree beside it."""
    inside = _PACKAGE / "systemd"
    return inside if inside.is_dir() else _PACKAGE.parent / "systemd"


def _check_system() -> None:
    if os.geteuid() != 0:
        raise InstallError(
            "only root can install the system service; use sudo, or `offloadd --install user`"
        )
    for needed in (Path(sys.executable), Path(sys.executable).resolve(), _PACKAGE.resolve()):
        if obstacle := out_of_reach(needed):
            raise InstallError(
                f"the service could not use {needed}: {obstacle}\n"
                "install offloadd where every user can read it, with the system's Python:\n"
                "  sudo /usr/bin/python3 -m venv /opt/offloadd"
            )


def out_of_reach(path: Path) -> str | None:
    """Why the service's user, in its sandbox, could not run or enter this."""
    for hidden in _HIDDEN:
        if path.is_relative_to(hidden):
            return f"its sandbox hides {hidden}"
    for step in (*reversed(path.parents), path):
        if not step.stat().st_mode & stat.S_IXOTH:
            return f"{step} is closed to other users"
    return None


def _fitted(unit: str) -> str:
    # Not resolved: a virtual environment is known by the link's own place.
    unit = unit.replace(_GENERIC_COMMAND, f"{_program(sys.executable)} -m offloadd")
    return re.sub(r"(?m)^(SupplementaryGroups=)(.*)$", _existing_groups, unit)


def _program(path: str) -> str:
    if set(path) & set("\"'\\$") or not path.isprintable():
        raise InstallError(f"a unit can't name the program {path!r}; install in a plainer place")
    path = path.replace("%", "%%")
    return f'"{path}"' if " " in path else path


def _existing_groups(line: re.Match[str]) -> str:
    """systemd refuses to start a service with a group that the machine lacks."""

    def exists(name: str) -> bool:
        try:
            grp.getgrnam(name)
        except KeyError:
            return False
        return True

    return line[1] + " ".join(filter(exists, line[2].split()))


def _write(path: Path, text: str) -> None:
    # Whatever the caller's umask, the service's user must be able to read its configuration.
    before = os.umask(0o022)
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text)
        partial.replace(path)
    except OSError as error:
        raise InstallError(f"can't write {path}: {error.strerror}") from None
    finally:
        os.umask(before)
    print(f"wrote {path}")
