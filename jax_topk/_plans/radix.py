"""Plans for kernels/topk/radix: a block or a cluster for each row, and then any sort."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jax_topk._plans import giant, sort
from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import MOST_IN_BLOCK, Problem, ceil_div, last_nan
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import Arguments, Launch, Plan

# Elements per block of a cluster: fewer cost more in exchanges than they save.
_LEAST_PARTITION = 8192
_LEAST_THREADS = 64
_LEAST_PROBE_SHIFT = 4  # A larger probe costs more than the shorter list saves.
# If no block has room for the whole list, a trend in the row overflows one, and costs many passes.
# This allows for the risk: more would give up speed on even rows.
_PASSES_IF_UNEVEN = 1.75
_SAFE_FRACTION = 0.9  # Of a block's room. A list that usually takes more often overflows it.


@dataclass(frozen=True)
class Settings:
    threads: int
    cluster: int  # The most blocks per row: a power of two.
    probe: int  # About this many elements. Fewer make a longer list.


def plan(problem: Problem, target: Target, rows: int) -> Plan | None:
    if not problem.sorted:
        return _unsorted(problem, target, rows)
    # The sort needs the values, and a missing winner must rank after even a NaN.
    winners = replace(problem, wants_values=True, missing=last_nan(problem.smallest))
    found = _unsorted(winners, target, rows)
    return found and replace(
        found, launches=[*found.launches, *sort.after_radix(problem, target, rows)]
    )


def _unsorted(problem: Problem, target: Target, rows: int) -> Plan | None:
    settings = tuned(problem, target, rows)
    by_clusters = with_settings(problem, target, settings)
    (launch,) = by_clusters.launches
    passes, spread = _passes(problem, launch), giant.work(problem, target, rows)
    if giant.pays(target, rows, problem.row_bytes, launch.cluster, passes, spread):
        return giant.plan(problem, target, rows)
    wants_cluster = settings.cluster > 2 and problem.n > 8 * _LEAST_PARTITION
    long_serves = problem.k <= MOST_IN_BLOCK and not problem.mask
    return None if wants_cluster and long_serves and not target.has_clusters else by_clusters


def _passes(problem: Problem, launch: Launch) -> float:
    """How many times clusters read their rows."""
    arguments: Any = launch.arguments
    if not arguments["most_listed"] or problem.has_ks:
        return 2 + problem.element_bytes  # Histograms, a count and the writing.
    shift = arguments["probe_shift"]
    usual_list = _at_most(launch.kernel, problem.k / 2**shift) << shift
    return 1 if usual_list <= _SAFE_FRACTION * arguments["capacity"] else _PASSES_IF_UNEVEN


def tuned(problem: Problem, target: Target, rows: int) -> Settings:
    cluster = target.wave_cluster(rows)
    more = {"cluster": cluster, "partition_bytes": problem.row_bytes // cluster}
    rule = target.settings("radix", rows, problem.row_bytes, problem.k, **more)
    return Settings(**{"cluster": cluster, "probe": 2048 * max(cluster, 4), **rule})


def _at_most(kernel: Kernel, expected: float) -> int:
    """What a count of rare events with this mean exceeds once in some 10**5 draws."""
    return math.ceil(expected + kernel["deviations"] * (math.sqrt(expected) + 1))


def list_length(kernel: Kernel, k: int, shift: int) -> int:
    """What holds all that reaches the bound, for a probe of 1 / 2**shift of the row."""
    rank = _at_most(kernel, k / 2**shift)
    return _at_most(kernel, rank + (rank >> kernel["slack_shift"]) + 2) << shift


def cluster_size(most: int, n: int, target: Target) -> int:
    partitions = n // (forced().least_partition or _LEAST_PARTITION)
    most = min(most, target.most_cluster, max(partitions, 1))
    return 1 << most.bit_length() - 1 if target.has_clusters else 1


def probe_shift(n: int, probe: int) -> int:
    return max(round(math.log2(n / probe)), _LEAST_PROBE_SHIFT)


def room(kernel: Kernel, target: Target) -> int:
    """The longest list that fits in shared memory."""
    fixed, with_one = (kernel.shared_bytes({"capacity": capacity}) for capacity in (0, 1))
    return (target.shared_bytes - fixed) // (with_one - fixed)


def with_settings(problem: Problem, target: Target, settings: Settings) -> Plan:
    n, k = problem.n, problem.k
    cluster = cluster_size(settings.cluster, n, target)
    # Where a list does not fit, a larger probe shortens it, and a narrower block leaves more room.
    tuned_shift = probe_shift(n, settings.probe)
    shifts = range(tuned_shift, min(tuned_shift, _LEAST_PROBE_SHIFT + cluster // 8) - 1, -1)
    widths = (settings.threads >> halvings for halvings in range(3))
    kernels = [
        target.manifest.only("radix_mask" if problem.mask else "radix", problem.bits, threads=it)
        for it in widths
        if it >= _LEAST_THREADS
    ]
    kernels = [it for it in kernels if room(it, target) > 0][:2]
    fitting = (
        (kernel, shift)
        for kernel in kernels
        for shift in shifts
        if min(list_length(kernel, k, shift), n) <= room(kernel, target) * cluster
    )
    kernel, shift, capacity = kernels[0], tuned_shift, 0  # With no list, if none fits.
    if listing := next(fitting, None):
        kernel, shift = listing
        partition = ceil_div(n, cluster) + 2 * kernel["tile"]
        capacity = min(list_length(kernel, k, shift), partition, room(kernel, target))
    arguments: Arguments = {
        **problem.radix_arguments(),
        "most_listed": k if capacity else 0,
        "cluster_shift": cluster.bit_length() - 1,
        "capacity": capacity - capacity % kernel["capacity_step"],
        "probe_shift": shift,
    }
    return Plan([Launch(kernel, arguments, blocks_per_row=cluster, cluster=cluster)])
