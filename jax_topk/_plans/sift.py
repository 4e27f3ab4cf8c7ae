"""Plans for kernels/topk/short/unsorted.py: one launch, for rows that fit in shared memory."""

from jax_topk._plans import short
from jax_topk._plans.problem import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import ROWS, Arguments, Launch, Plan


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    """Unsorted winners or mask thresholds."""
    if problem.k > problem.n:
        return None
    kernel = short.cheapest(problem, target, rows, ("sift", "sift_block"), 1)
    if not kernel or not (kernel["skews"] or problem.mask):  # The shortest write only masks.
        return None
    found = with_kernel(problem, kernel)
    return found if found.launches[0].shared_bytes <= target.shared_bytes else None


def with_kernel(problem: Problem, kernel: Kernel) -> Plan:
    arguments: Arguments = {**problem.radix_arguments(), "listed": 0 if problem.mask else problem.k}
    if kernel["kind"] == "sift":
        arguments = {**arguments, "rows": ROWS}
    return Plan([Launch(kernel, arguments, kernel["rows_per_block"])])
