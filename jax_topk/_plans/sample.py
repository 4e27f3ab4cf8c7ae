"""Plans for kernels/sample: from a few lanes for each row to the whole GPU for a few rows."""

import bisect
from collections.abc import Sequence

from jax_topk._plans import giant, radix
from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import FLOATS, Problem
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import NoKernel
from jax_topk._runtime.program import ROWS, SCRATCH, Arguments, Buffer, Launch, Plan

_OPTIONAL = "temperature", "top_k", "top_p", "min_p", "bits", "logprobs"
_LEAST_LISTED = 100  # A list always serves this k. More would need a larger probe.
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
    cluster = radix.cluster_size(settings["cluster"], n, target)
    problem = Problem(dtype, n, 1, has_ks=True)
    weighings = (2 + 3 * ("top_p" in given)) * _WEIGHING_BYTES / problem.element_bytes
    passes = 2 if "top_k" in given else weighings  # Most rows with a top_k take a list.
    launches = _FIXED_STEPS + problem.element_bytes * ("top_p" in given)
    launches += giant.launches(problem, target) * ("top_k" in given)
    # Spreading saves none of the weighing, so it gains only if clusters leave half the GPU idle.
    spread = giant.Work(launches, passes=1, most_rows=target.multiprocessors // (2 * cluster))
    pays = giant.pays(target, rows, problem.row_bytes, cluster, passes, spread)
    if pays or _refines(problem, given, target):
        return _giant(problem, given, target, rows)
    capacity = kernel["capacity"]

    def most_listed(shift: int) -> int:
        ks = range(1, min(n // 4, capacity))
        return bisect.bisect(ks, capacity, key=lambda k: radix.list_length(kernel, k, shift))

    # Of a very long row the probe must be larger, or no list would hold a common k.
    shifts = range(radix.probe_shift(n, settings["probe"]), 0, -1)
    shift = next(it for it in shifts if radix.list_length(kernel, _LEAST_LISTED, it) <= capacity)
    arguments: Arguments = {
        **_operands(n, given),
        "cluster_shift": cluster.bit_length() - 1,
        "probe_shift": shift,
        "most_listed": 0 if forced().skips_sampler_list else most_listed(shift),
    }
    return Plan([Launch(kernel, arguments, blocks_per_row=cluster, cluster=cluster)])


def _refines(problem: Problem, given: Sequence[str], target: Target) -> bool:
    """Whether the row is so long that its masses need a finer unit. Only `_giant` finds one."""
    kernel = target.manifest.only("sample_giant", problem.bits, dtype=problem.dtype)
    needs_masses = "top_p" in given or "bits" in given
    return forced().refines_masses or (problem.n > kernel["most_unrefined"] and needs_masses)


def _operands(n: int, given: Sequence[str]) -> Arguments:
    optional: Arguments = {name: Buffer(name) if name in given else 0 for name in _OPTIONAL}
    return {**optional, "x": Buffer("x"), "result": Buffer("result"), "n": n}


def _short(dtype: str, n: int, given: Sequence[str], target: Target) -> Plan | None:
    fitting = [it for it in target.manifest.find("sample_short", 32) if it["n"] >= n]
    if not fitting or forced().skips_short_sampler:
        return None
    kernel = min(fitting, key=lambda it: it["n"])
    arguments: Arguments = {**_operands(n, given), "rows": ROWS, "dtype": kernel["dtypes"][dtype]}
    return Plan([Launch(kernel, arguments, kernel["rows_per_block"])])


def _giant(problem: Problem, given: Sequence[str], target: Target, rows: int) -> Plan:
    kernel = target.manifest.only("sample_giant", problem.bits, dtype=problem.dtype)
    spread = giant.Spread.of(problem, target, rows, kernel["workspace_bytes"])
    only_top_k = "top_k" in given and not {"top_p", "min_p", "bits"}.intersection(given)
    passes = kernel["passes"] if "top_p" in given else 0
    refines = _refines(problem, given, target)

    def launch(step: str, blocks: int, weighed: int = 0) -> Launch:
        arguments: Arguments = {
            **_operands(problem.n, given),
            "scratch": SCRATCH,
            "scratch_pitch": spread.scratch_bytes,
            "split_shift": blocks.bit_length() - 1,
            "partition_shift": spread.partitions.bit_length() - 1,
            "step": kernel["steps"][step],
            "weighed": weighed,
            "only_top_k": only_top_k,
            "refines": refines,
        }
        return Launch(kernel, arguments, blocks_per_row=blocks)

    launches = [
        launch("peak", 1 if only_top_k else spread.partitions),
        *([launch("total", spread.partitions)] if refines else []),
        *(spread.select(for_sampler=True) if "top_k" in given else ()),
        *(launch("weigh", spread.partitions, i) for i in range(passes)),
        *([] if only_top_k else [launch("add_up", spread.partitions, passes)]),
        launch("pick", 1, passes),
    ]
    return Plan(launches, spread.scratch_bytes)
