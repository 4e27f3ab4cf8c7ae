"""Chooses the launches for a call. A plan is fastest at its row count, and right at any."""

import jax

from jax_topk._plans import backward, long, radix, short, sift, sort
from jax_topk._plans.problem import FLOATS as FLOATS
from jax_topk._plans.problem import MOST_IN_BLOCK as MOST_IN_BLOCK
from jax_topk._plans.problem import Problem as Problem
from jax_topk._plans.sort import SPARES as SPARES
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import NoKernel
from jax_topk._runtime.program import Plan

MOST_K = 2**31 - 1
_FORWARD_FAMILIES = {
    "short": short.plan,
    "long": long.plan,
    "sort": sort.plan,
    "sift": sort.after(sift.plan),
    "radix": sort.after(radix.plan),
}


def _no_kernel_for(dtype: str) -> NoKernel:
    return NoKernel(f"the kernels take dtypes of up to 32 bits, but the dtype is {dtype}")


def ranking_dtype(dtype: str, size: int) -> str:
    """The kernels' dtype that ranks the `size`-byte encoding of `dtype`."""
    if dtype in FLOATS:
        return dtype
    if size > 4:
        raise _no_kernel_for(dtype)
    return "float32" if size == 4 else "bfloat16"


def check_fixed(n: int, k: int) -> None:
    if jax.export.is_symbolic_dim(n) or jax.export.is_symbolic_dim(k):
        raise NoKernel(f"the kernels need a fixed length and k, but they are {n} and {k}")


def _check_supported(problem: Problem) -> None:
    if problem.dtype not in FLOATS:
        raise _no_kernel_for(problem.dtype)
    if problem.k > MOST_K:
        raise NoKernel(f"the kernels take k up to {MOST_K}, but k is {problem.k}")


def select(problem: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `x`, the problem's `ranges`, `values` and `indices`.

    Past `MOST_IN_BLOCK` winners, there is no softmax, and an order needs the `SPARES` too.
    """
    _check_supported(problem)
    return _first_plan("sorted" if problem.sorted else "unsorted", problem, target, rows)


def _first_plan(table: str, problem: Problem, target: Target, rows: int) -> Plan:
    shape = rows, problem.row_bytes, problem.k
    more = {"n": problem.n, "bits": problem.bits, "n_per_k": problem.n // problem.k}
    preferred = target.settings(table, *shape, **more)["try"]
    plans = (_FORWARD_FAMILIES[name](problem, target, rows) for name in preferred)
    return next(filter(None, plans))


def mask_thresholds(problem: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `x`, the problem's `ranges`, any `ks`, and `thresholds`."""
    _check_supported(problem)
    return _first_plan("mask", problem, target, rows)


def scatter(problem: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `cotangent`, `indices`, `weights` if there was a softmax, and `gradient`."""
    _check_supported(problem)
    return backward.plan(problem, target, rows)
