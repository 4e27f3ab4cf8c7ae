"""Plans for kernels/short: one launch of the smallest kernel that holds the row."""

from jax_topk._plans.problem import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import ROWS, Arguments, Buffer, Launch, Plan


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    fitting = [
        kernel
        for kernel in target.manifest.find("short", problem.bits)
        if problem.n <= kernel["n"] and problem.k <= kernel["k"]
    ]
    if not fitting:
        return None
    cheapest = min(fitting, key=lambda it: it["n"] * (1 + it["k"].bit_length()))  # n log k
    return with_kernel(problem, cheapest)


def with_kernel(problem: Problem, kernel: Kernel) -> Plan:
    arguments: Arguments = {
        **{name: Buffer(name) for name in ("x", "values", "indices")},
        **problem.arguments(kernel),
        "rows": ROWS,
        "smallest": problem.smallest,
    }
    return Plan([Launch(kernel, arguments, rows_per_block=kernel["rows_per_block"])])
