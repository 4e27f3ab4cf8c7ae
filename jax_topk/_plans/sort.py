"""Plans for kernels/topk/sort, on x itself or on winners that were written in index order."""

from collections.abc import Callable
from dataclasses import replace

from jax_topk._plans.problem import MOST_IN_BLOCK, Problem, ceil_div, power_of_two
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import Arguments, Buffer, Launch, Plan

_RESULTS = "values", "indices"
SPARES = "spare_values", "spare_indices"
Planner = Callable[[Problem, Target, int], Plan | None]


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    """Sorts whole rows."""
    count = max(problem.n, problem.k)
    if count > MOST_IN_BLOCK:
        return None
    return Plan([with_kernel(problem, _kernel(problem.bits, count, target, rows), whole=True)])


def after(select: Planner) -> Planner:
    """Extends a planner of winners in index order to sorted calls."""

    def extended(problem: Problem, target: Target, rows: int) -> Plan | None:
        if not problem.sorted:
            return select(problem, target, rows)
        # The sort needs the values, and a missing winner must rank after even a NaN.
        found = select(replace(problem, wants_values=True, missing=problem.last), target, rows)
        if not found:
            return None
        return replace(found, launches=[*found.launches, *of_winners(problem, target, rows)])

    return extended


def of_winners(problem: Problem, target: Target, rows: int) -> list[Launch]:
    """Past `MOST_IN_BLOCK` winners, merges follow, which go to the `SPARES` and back."""
    k = problem.k
    if k <= MOST_IN_BLOCK:
        return [with_kernel(problem, _kernel(problem.bits, k, target, rows), whole=False)]

    run, merge = MOST_IN_BLOCK, target.manifest.only("merge", problem.bits)
    shifts = range(run.bit_length() - 1, (k - 1).bit_length())
    stages = [(_RESULTS, SPARES)[left % 2] for left in range(len(shifts), -1, -1)]
    kernel = _kernel(problem.bits, run, target, rows * ceil_div(k, run))
    unfinished = replace(problem, missing=problem.last)
    first = with_kernel(unfinished, kernel, whole=False)
    first = replace(first, arguments={**first.arguments, **_buffers(_RESULTS, stages[0])})
    problems = [*[unfinished] * (len(shifts) - 1), problem]
    merges = (
        _merge(problems[i], merge, shift, _buffers(*stages[i : i + 2]))
        for i, shift in enumerate(shifts)
    )
    return [first, *merges]


def _buffers(source: tuple[str, str], result: tuple[str, str]) -> Arguments:
    return dict(zip(("x", "x_indices", *_RESULTS), map(Buffer, source + result), strict=True))


def _kernel(bits: int, count: int, target: Target, rows: int) -> Kernel:
    fitting = [
        it for it in target.manifest.find("sort", bits) if it["slots"] >= power_of_two(count)
    ]
    items = target.settings("sort", rows, count * bits // 8, count)["items"]
    return min(fitting, key=lambda it: (it["slots"], abs(it["items"] - items)))


def with_kernel(problem: Problem, kernel: Kernel, whole: bool) -> Launch:
    runs = ceil_div(problem.k, kernel["slots"])
    arguments: Arguments = {
        **problem.selection_arguments(),
        **({"x_indices": 0} if whole else _buffers(_RESULTS, _RESULTS)),
        "runs": runs,
        **problem.value_arguments(kernel),
    }
    return Launch(kernel, arguments, blocks_per_row=runs)


def _merge(problem: Problem, kernel: Kernel, run_shift: int, buffers: Arguments) -> Launch:
    blocks = ceil_div(problem.k, kernel["winners_per_block"])
    arguments: Arguments = {
        **buffers,
        "k": problem.k,
        **problem.order_arguments(),
        "missing": problem.missing,
        "run_shift": run_shift,
        "blocks_per_row": blocks,
    }
    return Launch(kernel, arguments, blocks_per_row=blocks)
