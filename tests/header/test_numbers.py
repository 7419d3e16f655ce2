"""Atomics and team-wide functions give the same bits on the CPU, on NVIDIA and on AMD."""

import functools
import itertools
from math import prod
from pathlib import Path

import numpy as np
import pytest

from offload_protocol.images.reader import read
from tests import simhsa
from tests.backends.hsa.support import PROCESSORS, Gpu, call_with
from tests.header import rig, toolchains

SOURCE = Path(__file__).with_name("numbers.c").read_text()
CODES = "i4", "u4", "i8", "u8", "f4", "f8"
SHAPES = (1, 1, 1), (31, 1, 1), (33, 1, 1), (5, 7, 3), (2, 96, 1), (999, 1, 1), (16, 8, 8)


def edges(code):
    if code[0] == "f":
        tiny = np.finfo(code).smallest_subnormal
        return np.array([0.0, -0.0, 1, -1, tiny, -tiny, np.inf, -np.inf, np.nan, -np.nan], code)
    limits = np.iinfo(code)
    middle = limits.max // 2
    return np.array([0, 1, limits.min, limits.min + 1, middle, middle + 1, limits.max], code)


def scattered(code, count):
    """Integers of every size, or floats whose sum depends on its order."""
    random = np.random.default_rng(count)
    if code[0] == "f":
        return (random.normal(size=count) * 10.0 ** random.integers(-3, 4, count)).astype(code)
    return np.frombuffer(random.bytes(count * int(code[1])), code).copy()


def in_pairs(values):
    with np.errstate(invalid="ignore"):
        while len(values) > 1:
            paired = len(values) // 2 * 2
            values = np.append(values[:paired:2] + values[1:paired:2], values[paired:])
    return values[0]


def best(choose, values):
    """Any number beats a NaN, and -0 is below +0. Of equals, the first stays."""
    numbers = [value for value in values if value == value] or values[:1]
    return choose(numbers, key=lambda value: (value, not np.signbit(value)))


def assert_same_bits(found, expected, what):
    expected = np.array(expected, found.dtype).reshape(found.shape)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits), expected.view(bits), str(what))


def check_reduction(run, code, teams, shape):
    out = np.zeros((*teams.shape, 3), code)
    run(f"reduce_{code}", teams, out, teams=len(teams), threads=shape)
    results = np.array([[in_pairs(row), best(min, row), best(max, row)] for row in teams], code)
    if code[0] == "f":
        results[np.isnan(results)] = np.nan
    assert_same_bits(out, np.repeat(results, prod(shape), axis=0), (code, shape))


def reductions_of_any_shape(run):
    for code, shape in itertools.product(CODES, SHAPES):
        check_reduction(run, code, scattered(code, 2 * prod(shape)).reshape(2, -1), shape)


def reductions_of_edge_values(run):
    for code in CODES:
        pairs = np.array(list(itertools.product(edges(code), repeat=2)), code)
        check_reduction(run, code, pairs, (2, 1, 1))


def sums_of_products_and_of_small_integers(run):
    x, y = scattered("f4", 2 * 40 * 3).reshape(2, 40, 3)
    out = np.zeros_like(x)
    run("dot", x, y, out, teams=40, threads=3)
    assert_same_bits(out, np.repeat([in_pairs(row) for row in x * y], 3), "dot")
    total = np.zeros(1, "i4")
    run("count_odd", np.arange(600).astype("u1"), total, threads=600)
    assert total[0] == 300 + 255


def atomics_on_edge_values(run):
    for code in CODES:
        held, offered = np.array(list(itertools.product(edges(code), repeat=2)), code).T
        guess = np.roll(offered, 1)
        words, old = np.repeat(held, 4), np.zeros(4 * len(held), code)
        run(f"alone_{code}", offered.copy(), guess, words, old, threads=len(held))
        expected = [
            [best(min, [a, b]), best(max, [a, b]), b, b if a.tobytes() == g.tobytes() else a]
            for a, b, g in zip(held, offered, guess, strict=True)
        ]
        assert_same_bits(words, expected, code)
        assert_same_bits(old, np.repeat(held, 4), code)


def atomics_under_contention(run):
    for code in CODES:
        values = scattered(code, 6 * 70)
        words, displaced = np.array([values[0], values[0], 7, 0], code), np.zeros_like(values)
        run(f"contend_{code}", values, words, displaced, teams=6, threads=70)
        assert_same_bits(words[[0, 1, 3]], [values.min(), values.max(), len(values)], code)
        assert sorted([*displaced, words[2]]) == sorted([*values, 7]), code


CHECKS = (
    reductions_of_any_shape,
    reductions_of_edge_values,
    sums_of_products_and_of_small_integers,
    atomics_on_edge_values,
    atomics_under_contention,
)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("toolchain", toolchains.RUNNABLE)
def test_on_the_host_and_on_nvidia(toolchain, check):
    check(rig.slots(toolchain, SOURCE)[0].run)


def run_on_amd(gpu, name, *arrays, **geometry):
    shared = [gpu.shared(array.size, array.dtype) for array in arrays]
    for array, (copy, _) in zip(arrays, shared, strict=True):
        copy[:] = array.ravel()
    gpu.launch(name, "Q" * len(arrays), *(address for _, address in shared), **geometry)
    gpu.finish()
    for array, (copy, _) in zip(arrays, shared, strict=True):
        array[...] = copy.reshape(array.shape)


def check_on_amd(code):
    run = functools.partial(run_on_amd, Gpu(code))
    for check in CHECKS:
        check(run)


@pytest.mark.parametrize(
    ("toolchain", "processor"), list(zip(("clang-amdgcn", "clang-hip"), PROCESSORS, strict=True))
)
def test_on_a_simulated_amd_gpu(toolchain, processor, tmp_path):
    code = toolchains.build(toolchain, SOURCE, "-mcode-object-version=5")
    call_with(simhsa.environment(tmp_path, devices=[processor]), check_on_amd, code)


@pytest.mark.parametrize("toolchain", [*toolchains.NVIDIA, "clang++-amdgcn"])
def test_the_other_gpu_compilers_take_them_and_add_no_state(toolchain):
    (variant,) = read(toolchains.build(toolchain, SOURCE))
    assert len(variant.kernels) == 3 * len(CODES) + 2
    assert not variant.stateful
