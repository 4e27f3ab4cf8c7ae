"""Each architecture's plans and source, on the emulator and assembled for the GPU at hand."""

import re
from functools import partial

import jax
import pytest

import jax_topk
from jax_topk._ops import launch
from jax_topk._plans.target import by_row_count
from jax_topk._reference import oracle
from jax_topk._runtime import manifest, program
from kernels.toolchain.architectures import ARCHITECTURES
from kernels.toolchain.cache import CACHE
from tests.support import coverage, emulator, inputs, points, routers, samplers

SHAPES = [
    (301, 256, 8),
    (67, 1000, 30),
    (33, 4096, 128),
    (1, 140001, 50),
    (50, 40001, 300),
    (120, 9000, 9),
    (150, 9000, 1025),
    (3, 70001, 4096),
    (2, 70001, 5000),
]


def _retarget(monkeypatch, arch):
    """Makes programs carry PTX, which the driver assembles, from the same source as `arch`'s."""
    native = f"sm_{jax.devices()[0].compute_capability.partition('.')[0]}0"
    source = native if ARCHITECTURES[native][1:] == ARCHITECTURES[arch][1:] else arch
    if source not in emulator.ARCHS:
        pytest.skip(f"needs the PTX of {source}: build with JAX_TOPK_ARCHS=all")

    def assemble(kernel, _):
        ptx = (CACHE / source / f"{kernel.name}.ptx").read_text()
        return re.sub(r"\.target \w+", f".target {native}", ptx).encode()

    def plans(planner, _, *rows):
        return by_row_count(planner, coverage.target(arch), *rows)

    image = program._image
    monkeypatch.setattr(manifest.Kernel, "cubin", assemble)
    monkeypatch.setattr(program, "_image", lambda kernel, _: image(kernel, source))
    monkeypatch.setattr(launch, "by_row_count", plans)


@pytest.fixture(params=ARCHITECTURES)
def arch(request, kernels, monkeypatch):
    if kernels == "gpu":
        _retarget(monkeypatch, request.param)
    elif request.param not in emulator.ARCHS:
        pytest.skip(f"{request.param} is not built")
    monkeypatch.setenv("FAKE_CAPABILITY", request.param.removeprefix("sm_"))
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
def test_both_ways(arch, dtype):
    for seed, (rows, n, k) in enumerate(SHAPES):
        x, cotangent = inputs.rows(rows, n, dtype, seed), inputs.normal((rows, k), dtype)
        select = partial(jax_topk.topk, k=k, softmax=True, implementation="cuda")
        weights, pull_back, indices = jax.vjp(select, x, has_aux=True)
        oracle.check_forward(x, k, (weights, indices), with_softmax=True)
        oracle.check_backward(*pull_back(cotangent), cotangent, indices, weights)


def test_the_sampler(arch):
    samplers.check(inputs.rows(8, 40001, "bfloat16"), samplers.settings(8, 40001), "cuda")


def test_nearest(arch):
    for d, dtype in ((3, "float32"), (16, "float16"), (200, "bfloat16"), (100, "float32")):
        with points.by_kernels():
            points.check(*points.make("normal", 70, 2001, d, dtype), 2, "l2", "cuda")


def test_unsorted_ranges_and_routers(arch):
    for rows, n, k in ((2, 140001, 600), (40, 20001, 2048), (140, 9000, 300)):
        x, (starts, lengths) = inputs.rows(rows, n, "bfloat16"), inputs.ranges(rows, n, k)
        result = jax_topk.topk(
            x, k, sorted=False, starts=starts, lengths=lengths, implementation="cuda"
        )
        oracle.check_ranges(x, k, oracle.in_order(x, result), starts, lengths)
    for tokens in (9, 3001):
        logits, bias = inputs.normal((tokens, 256), "bfloat16"), inputs.normal(256, seed=1)
        routers.check(logits, bias, "cuda", k=8, score="sigmoid", groups=8, kept_groups=4)
