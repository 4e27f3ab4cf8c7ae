"""The catalog covers every shape, and every plan keeps to its limits."""

import itertools
import random

import pytest

from jax_topk import _manifest, _plan
from jax_topk._plan import Problem
from kernels import cache, catalog, specs
from tests import coverage, inputs


def test_every_declared_kernel_is_built_for_every_architecture():
    built = {kernel.name: kernel for kernel in _manifest.installed().kernels}
    for spec, arch in itertools.product(catalog.declared(), _manifest.installed().architectures):
        assert built[spec.name].cubin(arch).startswith(b"\x7fELF")


def test_every_kernel_is_used():
    assert all(coverage.problems(kernel) for kernel in _manifest.installed().kernels)


def test_build_time_and_run_time_agree():
    assert (cache.MANIFEST_FORMAT, specs.MOST_SHARED_BYTES) == (
        _manifest.FORMAT,
        _plan.MOST_SHARED_BYTES,
    )
    assert set(specs.DTYPES) == set(_plan.ELEMENT_BYTES)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_short_rows_take_one_launch_and_no_scratch(dtype):
    """A kernel that serves a k serves every smaller one."""
    for n in range(1, 4097):
        plan = _plan.forward(_manifest.installed(), Problem(dtype, 1, n, min(n, 128)))
        (launch,) = plan.launches
        assert launch.kernel["n"] >= n and launch.kernel["k"] >= min(n, 128) and not plan.scratch


def random_problems():
    rng = random.Random(0)
    extremes = itertools.product((1, 10**6), (4097, 2**31 - 1, 2**31), (1, 4096))
    yield from (Problem(dtype, *shape) for shape in extremes for dtype in inputs.DTYPES)
    for _ in range(3000):
        rows, n, k = (round(2 ** rng.uniform(0, bits)) for bits in (14, 31, 12))
        yield Problem(rng.choice(inputs.DTYPES), rows, n, min(n, k), softmax=True)


def test_any_shape_has_plans_within_the_limits():
    for problem in random_problems():
        forward, backward = (
            f(_manifest.installed(), problem) for f in (_plan.forward, _plan.backward)
        )
        assert forward.scratch <= problem.n / 10 and len(backward.launches) == 1
        for launch in (*forward.launches, *backward.launches):
            assert launch.shared_bytes <= _plan.MOST_SHARED_BYTES
            for name, size in launch.kernel["parameters"]:
                value = launch.arguments[name]
                assert isinstance(value, tuple) or 0 <= value < 2 ** (8 * size - 1)


def test_long_plans_cover_the_row_and_fit_their_labels():
    for problem in random_problems():
        arguments = _plan.forward(_manifest.installed(), problem).launches[-1].arguments
        if "groups" in arguments:
            group = problem.per_chunk << arguments["group_shift"]
            covered = arguments["groups"] * group ** max(arguments["depth"], 1)
            assert (
                problem.n + (problem.n % problem.per_chunk > 0) * (problem.per_chunk - 1)
                <= covered
                < 2**32
            )
            assert problem.k < arguments["room"] <= arguments["capacity"]


def test_few_long_rows_spread_over_the_gpu_and_many_do_not():
    few, many = (
        _plan.forward(_manifest.installed(), Problem("float32", r, 2**20, 100)) for r in (1, 999)
    )
    assert few.launches[0].blocks_per_row >= 132 and len(many.launches) == 1
