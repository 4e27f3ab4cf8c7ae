"""Plans for kernels/topk/short: one launch of the cheapest kernel that holds the row."""

import math
from functools import lru_cache

from jax_topk._plans.problem import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel, Manifest
from jax_topk._runtime.program import ROWS, Arguments, Launch, Plan

_PADDED = 1  # Issue slots for each of a kernel's slots, if the row does not fill it.
# A lone row also waits this long, in issue slots, for each unused slot of a lane and for a sieve.
_PADDING_LATENCY, _SIEVE_LATENCY = 5, 300


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    kernel = cheapest(problem, target, rows, ("short", "sieve"), problem.k)
    return with_kernel(problem, kernel) if kernel else None


def cheapest(
    problem: Problem, target: Target, rows: int, kinds: tuple[str, ...], k: int
) -> Kernel | None:
    least_lanes = target.settings("short", rows, problem.row_bytes, k)["least_lanes"]
    return _cheapest(target.manifest, kinds, problem.bits, problem.n, k, least_lanes)


@lru_cache(maxsize=4096)
def _cheapest(
    manifest: Manifest, kinds: tuple[str, ...], bits: int, n: int, k: int, least_lanes: float
) -> Kernel | None:
    """A kernel does the work of its full capacity. Of equals, the one for shorter rows wins.

    With few rows, the GPU has `least_lanes` for each. A row then costs at least that many lanes
    for as long as its warp runs, even if it leaves most of them idle.
    """

    def cost(kernel: Kernel) -> tuple[float, int]:
        slots = kernel["issue_slots"] + _PADDED * kernel["n"] * (n != kernel["n"])
        latency = (slots + _PADDING_LATENCY * (kernel["n"] - n)) / kernel["lanes"]
        latency += _SIEVE_LATENCY * (kernel["kind"] == "sieve")
        return max(slots, least_lanes * kernel["batches"] * latency), kernel["n"]

    kernels = (kernel for kind in kinds for kernel in manifest.find(kind, bits))
    return min((it for it in kernels if holds(it, n) and k <= it["k"]), key=cost, default=None)


def holds(kernel: Kernel, n: int) -> bool:
    """Whether it has room for rows of n, and for any skew."""
    per_chunk = kernel["per_chunk"]
    if kernel["skews"]:
        return per_chunk <= n <= kernel["n"] - per_chunk + math.gcd(n, per_chunk)
    return n <= kernel["n"]


def with_kernel(problem: Problem, kernel: Kernel) -> Plan:
    arguments: Arguments = {
        **problem.selection_arguments(),
        **problem.value_arguments(kernel),
        "rows": ROWS,
    }
    return Plan([Launch(kernel, arguments, rows_per_block=kernel["rows_per_block"])])
