import tomllib
from importlib import metadata
from pathlib import Path

import offload.cli
import offloadd.cli
from offloadd.settings import Settings
from offloadd.supervisor.daemon import Supervisor

PROJECT = Path(__file__).parents[2] / "pyproject.toml"


def test_a_tree_that_is_not_installed_gives_the_projects_version(monkeypatch, capsys):
    version = tomllib.loads(PROJECT.read_text())["project"]["version"]
    monkeypatch.setattr(metadata.Distribution, "discover", lambda **_: iter(()))
    assert offload.cli.main(["--version"]) == offloadd.cli.main(["--version"]) == 0
    assert capsys.readouterr().out == f"offload {version}\noffloadd {version}\n"
    assert Supervisor(Settings()).status().version == version
