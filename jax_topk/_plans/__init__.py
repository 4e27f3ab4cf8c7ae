"""Chooses the launches for a call. A plan is fastest at its row count, and right at any."""

import jax

from jax_topk._plans import backward, long, short
from jax_topk._plans.problem import FLOATS as FLOATS
from jax_topk._plans.problem import Problem as Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import NoKernel
from jax_topk._runtime.program import Plan

MOST_K = 4096
_FORWARD_FAMILIES = (short, long)  # The first that has a plan serves the call.


def _no_kernel_for(dtype: str) -> NoKernel:
    return NoKernel(f"the kernels take dtypes of up to 32 bits, but the dtype is {dtype}")


def ranking_dtype(dtype: str, size: int) -> str:
    """The kernels' dtype that ranks the `size`-byte encoding of `dtype`."""
    if dtype in FLOATS:
        return dtype
    if size > 4:
        raise _no_kernel_for(dtype)
    return "float32" if size == 4 else "bfloat16"


def check_supported(problem: Problem) -> None:
    n, k = problem.n, problem.k
    if problem.dtype not in FLOATS:
        raise _no_kernel_for(problem.dtype)
    if jax.export.is_symbolic_dim(n) or jax.export.is_symbolic_dim(k):
        raise NoKernel(f"the kernels need a fixed length and k, but they are {n} and {k}")
    if k > MOST_K:
        raise NoKernel(f"the kernels take k up to {MOST_K}, but k is {k}")


def select(problem: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `x`, `values` and `indices`."""
    check_supported(problem)
    return next(filter(None, (it.plan(problem, target, rows) for it in _FORWARD_FAMILIES)))


def scatter(problem: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `cotangent`, `indices`, `weights` if there was a softmax, and `gradient`."""
    check_supported(problem)
    return backward.plan(problem, target, rows)
