"""Plans for kernels/cut: one launch, with a block or a cluster for each row."""

import math
from dataclasses import dataclass

from jax_topk._plans.problem import MOST_IN_BLOCK, Problem, ceil_div
from jax_topk._plans.target import Target
from jax_topk._runtime.program import Arguments, Launch, Plan

_DEVIATIONS = 4  # Of margin each way: fewer list less, but send more rows the slow way.


@dataclass(frozen=True)
class Settings:
    threads: int
    cluster: int
    sample_shift: int  # A larger shift reads a smaller sample, and lists more.
    bins: int = 0


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    if problem.sorted and problem.k <= MOST_IN_BLOCK:
        return None
    return with_settings(
        problem, target, Settings(256, 4 if rows < 9 and target.has_clusters else 1, 4)
    )


def _at_most(expected: float) -> int:
    """What a count of rare events with this mean exceeds once in some 10**5 draws."""
    return math.ceil(expected + _DEVIATIONS * (math.sqrt(expected) + 1))


def with_settings(problem: Problem, target: Target, settings: Settings) -> Plan:
    kernel = target.manifest.only(
        "cut",
        problem.bits,
        threads=settings.threads,
        **({"bins": settings.bins} if settings.bins else {}),
    )
    cluster, shift = settings.cluster, settings.sample_shift
    rank = _at_most(problem.k / 2**shift)
    fixed, one = (kernel.shared_bytes({"capacity": capacity}) for capacity in (0, 1))
    part = ceil_div(problem.n, cluster) + 2 * kernel["tile"]
    capacity = min(_at_most(rank) << shift, part, (target.shared_bytes - fixed) // (one - fixed))
    capacity -= capacity % kernel["capacity_step"]
    arguments: Arguments = {
        **problem.selection_arguments(),
        **({} if problem.wants_values else {"values": 0}),
        "team_shift": cluster.bit_length() - 1,
        "capacity": capacity if capacity * cluster >= min(rank << shift, problem.n) else 0,
        "sample_shift": shift,
        "sample_rank": rank,
        # The fewer of the sample reach the bound, the further beyond its peak the k-th may lie.
        "reach": max(6 - rank.bit_length(), -1),
    }
    return Plan([Launch(kernel, arguments, blocks_per_row=cluster, cluster=cluster)])
