"""The maths that GPU targets without a library get, compiled for the CPU and held to libm."""

import ctypes
import itertools
import math

import numpy as np
import pytest

from tests.header import toolchains

ONE = ["exp", "exp2", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "atan"]
TWO = ["pow", "atan2"]
SOURCE = "#include <offloadd/detail/softmath.h>\n" + "".join(
    f'__attribute__((visibility("default"))) double soft_{name}(double x, double y) '
    f"{{ (void)y; return offload_{name}_({'x, y' if name in TWO else 'x'}); }}\n"
    for name in ONE + TWO
)
EDGES = [0.0, 5e-324, 1e-310, 0.5, 1, 2, 3, 10, 709.7, 745, 1024, 1e15, math.inf, math.nan]
EDGES += [-x for x in EDGES]
# The most error that the manual allows, in units of the last place.
ULPS = 4
ULPS_OF_GREAT_POWERS = 20


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    path = tmp_path_factory.mktemp("softmath") / "soft.so"
    path.write_bytes(toolchains.build("clang", SOURCE))
    return ctypes.CDLL(str(path)), ctypes.CDLL("libm.so.6")


def function(library, name):
    found = getattr(library, name)
    found.restype, found.argtypes = ctypes.c_double, [ctypes.c_double] * 2
    return found


@pytest.mark.parametrize("name", ONE + TWO)
def test_results_are_within_a_few_ulps_and_edge_cases_are_cs(libraries, name):
    soft, exact = function(libraries[0], f"soft_{name}"), function(libraries[1], name)
    rng = np.random.default_rng(1)
    spread = rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-8, 15, 3000)
    xs = [*rng.uniform(-4, 4, 3000), *spread, *(np.arange(200) * math.pi / 2)]
    cases = [*zip(xs, rng.uniform(-20, 20, len(xs)), strict=True)]
    for x, y in cases + list(itertools.product(EDGES, EDGES)):
        got, expected = soft(x, y), exact(x, y)
        if math.isfinite(expected) and expected:
            assert abs(got - expected) <= ULPS * math.ulp(expected), (x, y)
        else:
            assert repr(got) == repr(expected), (x, y)


@pytest.mark.parametrize(("greatest", "ulps"), [(300, ULPS), (2000, ULPS_OF_GREAT_POWERS)])
def test_pow_keeps_its_bounds_where_the_logarithm_is_least_exact(libraries, greatest, ulps):
    soft, exact = function(libraries[0], "soft_pow"), function(libraries[1], "pow")
    rng = np.random.default_rng(1)
    for x, y in rng.uniform((1.38, -greatest), (1.42, greatest), (3000, 2)):
        assert abs(soft(x, y) - exact(x, y)) <= ulps * math.ulp(exact(x, y)), (x, y)


def test_an_angle_too_great_to_reduce_gives_nan_not_noise(libraries):
    assert math.isnan(function(libraries[0], "soft_sin")(1e22, 0))
