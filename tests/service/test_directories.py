from pathlib import Path

from offloadd import directories


def test_a_unit_with_several_cache_directories_uses_the_first(monkeypatch):
    monkeypatch.setenv("CACHE_DIRECTORY", "/var/cache/offloadd:/var/cache/other")
    assert directories.cache() == Path("/var/cache/offloadd")


def test_relative_xdg_paths_are_ignored(monkeypatch):
    monkeypatch.delenv("CACHE_DIRECTORY", raising=False)
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    monkeypatch.setenv("XDG_CONFIG_HOME", "~/settings")
    assert directories.cache() == Path("/home/ada/.cache/offloadd/jit")
    assert directories.user_config() == Path("/home/ada/.config")
