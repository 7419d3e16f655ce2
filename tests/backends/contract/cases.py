"""Ties cases to targets and to child processes."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.backends.contract.child import Child
from tests.backends.contract.rig import Rig
from tests.backends.contract.targets import TARGETS, Target


class Children:
    """Starts processes on targets, and keeps one for each that cases can share."""

    def __init__(self, paths: pytest.TempPathFactory) -> None:
        self._paths = paths
        self._arguments: dict[str, tuple[str, Path, Any]] = {}
        self._shared: dict[str, Child] = {}

    def fresh(self, target: Target) -> Child:
        if target.name not in self._arguments:
            directory = self._paths.mktemp(target.name)
            code, environment = target.set_up(directory)
            (directory / "image").write_bytes(code)
            self._arguments[target.name] = target.backend, directory / "image", environment
        return Child(*self._arguments[target.name])

    def run_shared(self, target: Target, case: Callable[..., Any], *args: object) -> Any:
        __tracebackhide__ = True
        if target.name not in self._shared:
            self._shared[target.name] = self.fresh(target)
        try:
            return self._shared[target.name].run(case, *args)
        except BaseException:
            # It may have left work behind, which would fail the next case too.
            self._shared.pop(target.name).close()
            raise

    def close(self) -> None:
        for child in self._shared.values():
            child.close()


@pytest.fixture(scope="module")
def children(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Children]:
    started = Children(tmp_path_factory)
    yield started
    started.close()


def each_target(where: Callable[[Target], bool] = lambda _: True) -> pytest.MarkDecorator:
    chosen = [
        pytest.param(target, id=target.name, marks=pytest.mark.gpu if target.is_gpu else ())
        for target in TARGETS
        if where(target)
    ]
    return pytest.mark.parametrize("target", chosen)


def in_child(body: Callable[[Rig], None]) -> Callable[..., None]:
    """Makes a test of a function that takes a Rig, and that leaves the context sound and quiet."""

    def test(children: Children, target: Target) -> None:
        __tracebackhide__ = True
        children.run_shared(target, body)

    test.__name__ = test.__qualname__ = body.__name__
    test.body = body
    return test
