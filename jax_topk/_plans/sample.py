"""Plans for kernels/sample: from a few lanes for each row to the whole GPU for a few rows."""

import bisect
from collections.abc import Sequence

from jax_topk._plans import giant, radix
from jax_topk._plans.problem import FLOATS, Problem, last_infinity
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import NoKernel
from jax_topk._runtime.program import ROWS, SCRATCH, Arguments, Buffer, Launch, Plan

_OPTIONAL = "temperature", "top_k", "top_p", "min_p", "bits", "logprobs"
_LEAST_LISTED = 100  # A list always serves this k. More would need a larger sample.
_FIXED_STEPS = 3  # Of a giant row: its peak, its sums and the pick.
_WEIGHING_BYTES = 4  # A block reads this many in the time that it takes to weigh one logit.


def plan(dtype: str, n: int, given: Sequence[str], target: Target, rows: int) -> Plan:
    """The buffers are `x`, `result`, and whichever settings, `bits` and `logprobs` are `given`."""
    if dtype not in FLOATS:
        raise NoKernel(f"the sampler's kernels take up to 32 bits, but the dtype is {dtype}")
    return _short(dtype, n, given, target) or _long(dtype, n, given, target, rows)


def _long(dtype: str, n: int, given: Sequence[str], target: Target, rows: int) -> Plan:
    kernel = target.manifest.only("sample", FLOATS[dtype], dtype=dtype)
    settings = target.settings("sample", rows, n * FLOATS[dtype] // 8, 1)
    cluster = radix.team_size(settings["cluster"], n, target)
    problem = Problem(dtype, n, 1, has_ks=True)
    weighings = (2 + 3 * ("top_p" in given)) * _WEIGHING_BYTES / problem.element_bytes
    passes = 2 if "top_k" in given else weighings  # Most rows with a top_k take a list.
    launches = _FIXED_STEPS + problem.element_bytes * ("top_p" in given)
    launches += giant.launches(problem, target) * ("top_k" in given)
    # Spreading saves none of the weighing, so it gains only where teams leave half of the GPU idle.
    spread = giant.Work(launches, passes=1, most_rows=target.multiprocessors // (2 * cluster))
    pays = giant.pays(target, rows, problem.row_bytes, cluster, passes, spread)
    if pays or _refines(problem, given, target):
        return _giant(problem, given, target, rows)
    capacity = kernel["capacity"]

    def most_listed(shift: int) -> int:
        ks = range(1, min(n // 4, capacity))
        return bisect.bisect(ks, capacity, key=lambda k: radix.list_length(kernel, k, shift))

    # Of a very long row the sample must be larger, or no list would hold a common k.
    shifts = range(radix.sample_shift(n, settings["sample"]), 0, -1)
    shift = next(it for it in shifts if radix.list_length(kernel, _LEAST_LISTED, it) <= capacity)
    arguments: Arguments = {
        **_operands(n, given),
        "team_shift": cluster.bit_length() - 1,
        "sample_shift": shift,
        "most_listed": most_listed(shift),
    }
    return Plan([Launch(kernel, arguments, blocks_per_row=cluster, cluster=cluster)])


def _refines(problem: Problem, given: Sequence[str], target: Target) -> bool:
    """Whether the row is so long that its masses need a finer unit. Only `_giant` finds one."""
    kernel = target.manifest.only("sample_giant", problem.bits, dtype=problem.dtype)
    return problem.n > kernel["most_unrefined"] and ("top_p" in given or "bits" in given)


def _operands(n: int, given: Sequence[str]) -> Arguments:
    optional: Arguments = {name: Buffer(name) if name in given else 0 for name in _OPTIONAL}
    return {**optional, "x": Buffer("x"), "result": Buffer("result"), "n": n}


def _short(dtype: str, n: int, given: Sequence[str], target: Target) -> Plan | None:
    fitting = [it for it in target.manifest.find("sample_short", 32) if it["n"] >= n]
    if not fitting:
        return None
    kernel = min(fitting, key=lambda it: it["n"])
    arguments: Arguments = {**_operands(n, given), "rows": ROWS, "dtype": kernel["dtypes"][dtype]}
    return Plan([Launch(kernel, arguments, kernel["rows_per_block"])])


def _giant(problem: Problem, given: Sequence[str], target: Target, rows: int) -> Plan:
    kernel = target.manifest.only("sample_giant", problem.bits, dtype=problem.dtype)
    spread = giant.Spread.of(problem, target, rows, kernel["ledger_bytes"])
    only_top_k = "top_k" in given and not {"top_p", "min_p", "bits"}.intersection(given)
    turns = kernel["turns"] if "top_p" in given else 0
    refines = _refines(problem, given, target)

    def launch(step: str, blocks: int, turn: int = 0) -> Launch:
        arguments: Arguments = {
            **_operands(problem.n, given),
            "scratch": SCRATCH,
            "scratch_pitch": spread.scratch_bytes,
            "team_shift": blocks.bit_length() - 1,
            "part_shift": spread.parts.bit_length() - 1,
            "step": kernel["steps"][step],
            "turn": turn,
            "only_top_k": only_top_k,
            "refines": refines,
        }
        return Launch(kernel, arguments, blocks_per_row=blocks)

    infinity = last_infinity(problem.dtype, smallest=True) >> (32 - problem.bits)
    launches = [
        launch("peak", 1 if only_top_k else spread.parts),
        *([launch("total", spread.parts)] if refines else []),
        *(spread.search(ceiling=infinity) if "top_k" in given else ()),
        *(launch("weigh", spread.parts, turn) for turn in range(turns)),
        *([] if only_top_k else [launch("add_up", spread.parts, turns)]),
        launch("pick", 1, turns),
    ]
    return Plan(launches, spread.scratch_bytes)
