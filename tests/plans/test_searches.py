"""The default plans of `nearest`, at random sizes."""

import random

import jax
import jax.numpy as jnp
import pytest

from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.nearest import plain, search
from jax_topk._ops.nearest.scores import Search
from jax_topk._plans.nearest import method
from kernels.toolchain.architectures import ARCHITECTURES
from tests.support import coverage, inputs


def problems(count, has_wgmma):
    rng = random.Random(0)
    for _ in range(count):
        clouds, queries, n, d, k = (round(2 ** rng.uniform(0, it)) for it in (10, 22, 28, 12, 13))
        dtype, d = rng.choice(inputs.DTYPES), d + -d % rng.choice((1, 8))
        sizes = rng.choice((1, clouds)), queries, n, d, min(rng.choice((1, 10, k)), n)
        dtypes = rng.choice((dtype, dtype, "float32")), dtype
        yield method.Problem(rng.choice(("l2", "dot")), *dtypes, *sizes, True, True, has_wgmma)


class Recorder:
    """Plans each launch, and runs none."""

    def __init__(self, arch):
        self.target, self.launches = coverage.target(arch), []

    def __call__(self, planner, results, **operands):
        rows = next(iter(operands.values())).shape[:-1]
        self.launches += planner(self.target, max(*rows, 1, 1)).launches
        return [jnp.zeros((*rows, it.width), it.dtype) for it in results]


def launches(arch, problem):
    """Of one part and one chunk."""
    chosen, recorder = method.method_for(problem), Recorder(arch)
    assert 1 <= chosen.length <= min(problem.n, 2**30) and chosen.rows >= 1
    if chosen.filter == "direct" or not problem.refines_on_kernels:
        return []
    options = Search(min(problem.k, chosen.length), problem.metric, Dispatch("cuda"))
    queries = jax.ShapeDtypeStruct(
        (min(chosen.rows, problem.queries), problem.d), problem.query_dtype
    )
    vectors = jax.ShapeDtypeStruct((chosen.length, problem.d), problem.dtype)

    def in_chunk(queries, vectors):
        chunk = plain.Chunk(vectors, None, chosen.length, None)
        return search._in_chunk(options, recorder, problem, chosen, queries, None, chunk)

    jax.eval_shape(in_chunk, queries, vectors)
    return recorder.launches


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_any_search_has_a_plan_within_the_limits_and_every_kernel_is_used(arch):
    """Tracing is slow, so it takes one problem of each sort."""
    sorts = {}
    for problem in problems(6000, arch == "sm_90"):
        chosen = method.method_for(problem)
        group = chosen.group * (chosen.filter in method.WGMMA)
        depth = (problem.d - 1).bit_length() * (chosen.filter in ("products", "differences"))
        size = problem.k == 1, problem.k > 1000, (problem.queries > 132) + (problem.queries > 4096)
        dtypes = problem.query_dtype, problem.dtype
        sorts[chosen.filter, group, depth, problem.refines_on_kernels, *dtypes] = problem
        sorts[
            chosen.filter, problem.dtype, problem.refines_on_kernels, *size, chosen.length < 4096
        ] = problem
    planned = [launch for problem in set(sorts.values()) for launch in launches(arch, problem)]
    assert max(it.shared_bytes for it in planned) <= ARCHITECTURES[arch].shared_bytes
    used, built = {it.kernel for it in planned}, set(coverage.kernels(*coverage.SEARCH_KINDS))
    if arch == "sm_90":
        built = {it for it in built if it["kind"] != "products"}
        assert [it.name for it in built - used] == []
    else:
        assert {it for it in built if it["kind"] in ("products", "differences")} <= used
        assert not any(it["kind"] == "wgmma" for it in used)
