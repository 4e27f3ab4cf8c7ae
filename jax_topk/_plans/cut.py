"""Plans for kernels/cut: one launch, with a block or a cluster for each row."""

import math
from dataclasses import dataclass

from jax_topk._plans.problem import MOST_IN_BLOCK, Problem, ceil_div
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import Arguments, Launch, Plan

_DEVIATIONS = 4  # Of margin each way: fewer list less, but send more rows the slow way.
_LEAST_PART = 8192  # Elements per block of a cluster: fewer cost more in exchanges than they save.
_LEAST_THREADS = 128
_LEAST_SAMPLE_SHIFT = 4  # A larger sample costs more than the shorter list saves.


@dataclass(frozen=True)
class Settings:
    threads: int
    cluster: int  # The most blocks per row: a power of two.
    sample: int  # About this many elements. Fewer make a longer list.


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    shape = rows, problem.row_bytes, problem.k
    settings = Settings(**target.settings("cut", *shape))
    if problem.k <= MOST_IN_BLOCK:
        needs_clusters = settings.cluster > 2 and problem.n > 8 * _LEAST_PART
        sorts = target.settings("unsorted", *shape, n=problem.n, bits=problem.bits)["sorts"]
        if problem.sorted or sorts or (needs_clusters and not target.has_clusters):
            return None
    return with_settings(problem, target, settings)


def _at_most(expected: float) -> int:
    """What a count of rare events with this mean exceeds once in some 10**5 draws."""
    return math.ceil(expected + _DEVIATIONS * (math.sqrt(expected) + 1))


def _slack(rank: int) -> int:
    """How much more of the sample may reach the bound, which saves a pass over it."""
    return rank // 16 + 2


def _list_length(k: int, shift: int) -> int:
    """What holds all that reaches the bound, for a sample of one part in 2**shift."""
    rank = _at_most(k / 2**shift)
    return _at_most(rank + _slack(rank)) << shift


def _room(kernel: Kernel, target: Target) -> int:
    fixed, with_one = (kernel.shared_bytes({"capacity": capacity}) for capacity in (0, 1))
    return (target.shared_bytes - fixed) // (with_one - fixed)


def with_settings(problem: Problem, target: Target, settings: Settings) -> Plan:
    n, k = problem.n, problem.k
    most = min(settings.cluster, target.most_cluster, max(n // _LEAST_PART, 1))
    cluster = 1 << most.bit_length() - 1 if target.has_clusters else 1
    # Where a list does not fit, a larger sample shortens it, and a narrower block leaves more room.
    tuned_shift = max(round(math.log2(n / settings.sample)), _LEAST_SAMPLE_SHIFT)
    shifts = range(tuned_shift, min(tuned_shift, _LEAST_SAMPLE_SHIFT + cluster // 8) - 1, -1)
    widths = (settings.threads >> halvings for halvings in range(3))
    kernels = [
        target.manifest.only("cut", problem.bits, threads=it)
        for it in widths
        if it >= _LEAST_THREADS
    ]
    kernels = [it for it in kernels if _room(it, target) > 0][:2]
    fitting = (
        (kernel, shift)
        for kernel in kernels
        for shift in shifts
        if min(_list_length(k, shift), n) <= _room(kernel, target) * cluster
    )
    kernel, shift = next(fitting, (kernels[0], 0))
    part = ceil_div(n, cluster) + 2 * kernel["tile"]
    capacity = min(_list_length(k, shift), part, _room(kernel, target)) if shift else 0
    shift = shift or tuned_shift
    rank = _at_most(k / 2**shift)
    arguments: Arguments = {
        **problem.selection_arguments(),
        **({} if problem.wants_values else {"values": 0}),
        "team_shift": cluster.bit_length() - 1,
        "capacity": capacity - capacity % kernel["capacity_step"],
        "sample_shift": shift,
        "sample_rank": rank,
        "sample_slack": _slack(rank),
        # The fewer of the sample reach the bound, the further beyond its peak the k-th may lie.
        "reach": max(5 - rank.bit_length(), -1),
    }
    return Plan([Launch(kernel, arguments, blocks_per_row=cluster, cluster=cluster)])
