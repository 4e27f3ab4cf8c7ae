"""The kernels' PTX against the oracle, on the CPU. It needs the build cache of a checkout."""

from dataclasses import replace

import numpy as np
import pytest

from jax_topk import _manifest, _oracle, _plan
from jax_topk._plan import Problem
from kernels.cache import CACHE
from tests import coverage, emulator, inputs

ARCHS = _manifest.installed().architectures
ARCH = "sm_90" if "sm_90" in ARCHS else ARCHS[0]
pytestmark = pytest.mark.skipif(not (CACHE / ARCH).exists(), reason="run build_kernels.py first")


def check_forward(problem, rows, seed=0, arch=ARCH):
    """Runs `rows` rows, whatever count the plan was made for, as a shard of them would."""
    plan = _plan.forward(_manifest.installed(), problem)
    x = inputs.rows(rows, problem.n, problem.dtype, seed)
    result = emulator.run(plan, [x], [(problem.k, x.dtype), (problem.k, np.int32)], arch)
    _oracle.check_forward(x, problem.k, result[:2], problem.softmax, problem.smallest)
    return plan


@pytest.mark.parametrize("kernel", coverage.kernels("short", "long"), ids=lambda it: it.name)
def test_forward(kernel):
    if kernel["family"] == "short":
        problems, rows = coverage.problems(kernel), 17 if kernel["n"] < 1024 else 9
    else:
        problems, rows = sorted(coverage.problems(kernel), key=lambda p: p.n)[:3], 6
    for i, problem in enumerate(problems):
        options = {"softmax": (i + problem.k) % 2 == 0, "smallest": i == 1}
        check_forward(replace(problem, **options), rows, seed=6 * i + len(kernel.name))


@pytest.mark.parametrize("kernel", coverage.kernels("backward"), ids=lambda it: it.name)
def test_backward(kernel):
    for i, problem in enumerate(p for p in coverage.problems(kernel) if p.n < 200_000):
        plan = _plan.backward(_manifest.installed(), replace(problem, softmax=i % 2 == 0))
        operands = inputs.backward_operands(3, problem.n, problem.k, problem.dtype)[: 3 - i % 2]
        (dense,) = emulator.run(plan, operands, [(problem.n, operands[0].dtype)], ARCH)
        _oracle.check_backward(dense, *operands)


def test_the_backward_prefetches_within_its_inputs(monkeypatch):
    monkeypatch.setattr(_plan, "_PERIOD_WRITTEN_BYTES", 0)
    plan = _plan.backward(_manifest.installed(), Problem("float32", 301, 512, 9, softmax=True))
    assert plan.launches[0].arguments["period"] == 16
    operands = inputs.backward_operands(301, 512, 9, "float32")
    _oracle.check_backward(*emulator.run(plan, operands, [(512, np.float32)], ARCH), *operands)


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
def test_every_kind_of_row_through_two_levels_of_scratch(dtype, monkeypatch):
    monkeypatch.setattr(_plan, "_MOST_GROUPS", 128)
    plan = check_forward(Problem(dtype, 1, 70001, 40, softmax=True), len(inputs.KINDS))
    assert len(plan.launches) == 3


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("rows", "n", "k"), [(10**6, 256, 8), (10**6, 1000, 30), (1, 40001, 50), (999, 9000, 9)]
)
def test_each_architecture(arch, rows, n, k):
    """sm_80 takes its 16-bit maxima another way, and no such GPU has run the tests."""
    check_forward(Problem("bfloat16", rows, n, k), len(inputs.KINDS), arch=arch)
