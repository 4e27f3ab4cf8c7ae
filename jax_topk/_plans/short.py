"""Plans for kernels/short: one launch of the cheapest kernel that holds the row."""

import math

from jax_topk._plans.problem import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import ROWS, Arguments, Launch, Plan

_BY_ELEMENT = 2  # The cost of a row with no room for its skew: more prefers a longer kernel.


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    fitting = [
        kernel
        for kind in (("ranged",) if problem.ranges else ("short", "sieve"))
        for kernel in target.manifest.find(kind, problem.bits)
        if problem.n <= kernel["n"] and problem.k <= kernel["k"]
    ]
    if not fitting:
        return None
    return with_kernel(problem, min(fitting, key=lambda kernel: _cost(problem.n, kernel)))


def _cost(n: int, kernel: Kernel) -> tuple[float, int]:
    """A kernel does the work of its full capacity. Of equals, the one for shorter rows wins."""
    most_skew = kernel["per_chunk"] - math.gcd(n, kernel["per_chunk"])
    by_element = kernel["skews"] and n + most_skew > kernel["n"]
    return kernel["n"] * (math.sqrt(kernel["k"]) + _BY_ELEMENT * by_element), kernel["n"]


def with_kernel(problem: Problem, kernel: Kernel) -> Plan:
    arguments: Arguments = {
        **(problem.selection_arguments() if problem.ranges else problem.whole_row_arguments()),
        "softmax": problem.softmax_code(kernel),
        "rows": ROWS,
    }
    return Plan([Launch(kernel, arguments, rows_per_block=kernel["rows_per_block"])])
