"""Plans for kernels/topk/short: one launch of the cheapest kernel that holds the row."""

import math
from functools import lru_cache, partial

from jax_topk._plans.problem import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel, Manifest
from jax_topk._runtime.program import ROWS, Arguments, Launch, Plan

# Issue slots for each of a kernel's slots, beyond its own estimate, fitted to measured times.
_PADDED = 3  # For a row that does not fill it.
_BY_ELEMENT = 6  # And more for one with no room for its skew.


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    kernel = _cheapest(target.manifest, ("short", "sieve"), problem.bits, problem.n, problem.k)
    return with_kernel(problem, kernel) if kernel else None


@lru_cache(maxsize=4096)
def _cheapest(
    manifest: Manifest, kinds: tuple[str, ...], bits: int, n: int, k: int
) -> Kernel | None:
    kernels = (kernel for kind in kinds for kernel in manifest.find(kind, bits))
    fitting = (kernel for kernel in kernels if n <= kernel["n"] and k <= kernel["k"])
    return min(fitting, key=partial(_cost, n), default=None)


def _cost(n: int, kernel: Kernel) -> tuple[float, int]:
    """A kernel does the work of its full capacity. Of equals, the one for shorter rows wins."""
    most_skew = kernel["per_chunk"] - math.gcd(n, kernel["per_chunk"])
    by_element = kernel["skews"] and n + most_skew > kernel["n"]
    loading = _PADDED * (n != kernel["n"]) + _BY_ELEMENT * by_element
    return kernel["issue_slots"] + loading * kernel["n"], kernel["n"]


def with_kernel(problem: Problem, kernel: Kernel) -> Plan:
    arguments: Arguments = {
        **problem.selection_arguments(),
        "softmax": problem.softmax_code(kernel),
        "rows": ROWS,
    }
    return Plan([Launch(kernel, arguments, rows_per_block=kernel["rows_per_block"])])


def mask_thresholds(problem: Problem, target: Target) -> Plan | None:
    kernel = _cheapest(target.manifest, ("short_mask",), problem.bits, problem.n, 1)
    arguments: Arguments = {**problem.mask_arguments(), "rows": ROWS}
    return Plan([Launch(kernel, arguments, kernel["rows_per_block"])]) if kernel else None
