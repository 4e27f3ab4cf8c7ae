"""Plans for kernels/topk/long: a block per row, after a launch for each level of maxima."""

import bisect
import itertools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import Problem, ceil_div
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import SCRATCH, Arguments, Buffer, Launch, Plan

_MOST_GROUPS = 8192  # First maxima per block: more cost shared memory, fewer cost another level.
_LEAST_SCRATCH_GROUP = 16  # Keeps all levels of scratch under a tenth of the input.


@dataclass(frozen=True)
class Settings:
    threads: int
    balance: float  # Groups hold about sqrt(balance * N / k): fewer maxima, more to read again.
    split: bool = False  # Whether a first launch spreads each row over many blocks.
    cluster: int = 1  # Or else, the most blocks that take each row's first maxima.
    headroom: float = 2.0  # Lists hold this many times k: less saves memory, but overflows sooner.


class _Pyramid(NamedTuple):
    shift: int  # A group is 2**shift chunks of the next finer level.
    groups: int  # In the coarsest level.
    levels: list[int]  # The length of each level in the scratch, coarsest first.


def plan(problem: Problem, target: Target, rows: int) -> Plan:
    tuned = target.settings("long", rows, problem.row_bytes, problem.k, bits=problem.bits)
    defaults = {"threads": target.wave_threads(rows), "cluster": target.wave_cluster(rows)}
    settings = Settings(**{**defaults, **tuned})
    return with_settings(problem, target, settings)


def with_settings(problem: Problem, target: Target, settings: Settings) -> Plan:
    kernel = target.manifest.only("long", problem.bits, threads=settings.threads)
    pyramid = _pyramid(problem, kernel, settings)
    clustered = target.has_clusters and not pyramid.levels
    cluster = min(settings.cluster, target.most_cluster) if clustered else 1
    k, slack = problem.k, kernel["least_slack"]
    arguments: Arguments = {
        **problem.selection_arguments(),
        **problem.value_arguments(kernel),
        "scratch": SCRATCH if pyramid.levels else 0,
        "scratch_pitch": sum(pyramid.levels),
        "depth": len(pyramid.levels),
        "groups": pyramid.groups,
        "group_shift": pyramid.shift,
        "cluster_shift": cluster.bit_length() - 1,
        "room": k + k // 16 + slack,
    }

    def with_capacity(capacity: int) -> Launch:
        return Launch(kernel, {**arguments, "capacity": capacity}, 1, cluster, cluster)

    capacities = range(0, int(k * settings.headroom) + 2 * slack + 1, kernel["capacity_step"])
    fitting = bisect.bisect(
        capacities, target.shared_bytes, key=lambda it: with_capacity(it).shared_bytes
    )
    maxima = [_maxima(problem, target, pyramid, level) for level in range(len(pyramid.levels))]
    launches = [*reversed(maxima), with_capacity(capacities[fitting - 1])]
    return Plan(launches, sum(pyramid.levels) * problem.element_bytes)


def _pyramid(problem: Problem, kernel: Kernel, settings: Settings) -> _Pyramid:
    """The fewest levels, and then the smallest groups, that leave a block few enough maxima."""
    per_chunk, most_shift = kernel["per_chunk"], kernel["most_group_shift"]
    skewed = problem.n % per_chunk or "starts" in problem.ranges
    positions = problem.n + (per_chunk - 1 if skewed else 0)
    for depth in itertools.count(int(settings.split)):
        rounds = max(depth, 1)
        size = (settings.balance * problem.n / problem.k) ** (1 / (rounds + 1))
        size = max(size, _LEAST_SCRATCH_GROUP if depth else per_chunk)
        for shift in range(min(round(math.log2(size / per_chunk)), most_shift), most_shift + 1):
            group = per_chunk << shift
            groups = ceil_div(positions, group**rounds * per_chunk) * per_chunk
            if groups <= (forced().most_groups or _MOST_GROUPS):
                return _Pyramid(shift, groups, [groups * group**level for level in range(depth)])
    raise AssertionError("unreachable: each level divides the groups")


def _maxima(problem: Problem, target: Target, pyramid: _Pyramid, level: int) -> Launch:
    """Fills one level of the scratch from the next finer one, or the last from x."""
    kernel = target.manifest.only("maxima", problem.bits)
    lengths = pyramid.levels
    from_x = level == len(lengths) - 1
    blocks = ceil_div(lengths[level] << pyramid.shift, kernel["chunks_per_block"])
    arguments: Arguments = {
        **(problem if from_x else replace(problem, ranges=())).row_arguments(),
        "source": Buffer("x") if from_x else SCRATCH,
        "scratch": SCRATCH,
        "n": problem.n if from_x else lengths[level + 1],
        "source_pitch": problem.n if from_x else sum(lengths),
        "source_start": 0 if from_x else sum(lengths[: level + 1]),
        "scratch_pitch": sum(lengths),
        "scratch_start": sum(lengths[:level]),
        "groups": lengths[level],
        "group_shift": pyramid.shift,
        "blocks_per_row": blocks,
    }
    return Launch(kernel, arguments, blocks_per_row=blocks)
