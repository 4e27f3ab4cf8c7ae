"""Plans for kernels/topk/radix: a block or a cluster for each row."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_topk._plans import giant
from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import Problem, ceil_div
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import Arguments, Launch, Plan

# Elements per block of a cluster: fewer cost more in exchanges than they save.
_LEAST_PARTITION = 8192
_LEAST_PROBE_SHIFT = 4  # A larger probe costs more than the shorter list saves.
# If a block has no room for k ties, rounded or sparse rows overflow its list and cost many passes.
# This allows for the risk: more would give up speed on rows with few ties.
_PASSES_IF_TIES_OVERFLOW = 1.75


@dataclass(frozen=True)
class Settings:
    threads: int
    cluster: int  # The most blocks per row: a power of two.
    probe: int  # About this many elements. Fewer make a longer list.


def plan(problem: Problem, target: Target, rows: int) -> Plan:
    """Unsorted winners or mask thresholds."""
    settings = tuned(problem, target, rows)
    by_clusters = with_settings(problem, target, settings)
    (launch,) = by_clusters.launches
    passes, spread = _passes(problem, launch), giant.work(problem, target, rows)
    if giant.pays(target, rows, problem.row_bytes, launch.cluster, passes, spread):
        return giant.plan(problem, target, rows)
    return by_clusters


def _passes(problem: Problem, launch: Launch) -> float:
    """How many times clusters read their rows."""
    arguments: Any = launch.arguments
    if not arguments["most_listed"] or problem.has_ks:
        return 2 + problem.element_bytes  # Histograms, a count and the writing.
    holds_ties = arguments["capacity"] >= min(problem.k, problem.n // launch.cluster)
    return 1 if holds_ties else _PASSES_IF_TIES_OVERFLOW


def tuned(problem: Problem, target: Target, rows: int) -> Settings:
    cluster = target.wave_cluster(rows)
    rule = target.settings(
        "radix", rows, problem.row_bytes, problem.k, n=problem.n, bits=problem.bits
    )
    defaults = {"threads": target.wave_threads(rows), "probe": 2048 * max(cluster, 4)}
    return Settings(**{**defaults, "cluster": cluster, **rule})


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
    return forced().list_room or (target.shared_bytes - fixed) // (with_one - fixed)


class _Listing(NamedTuple):
    kernel: Kernel
    cluster: int
    probe_shift: int
    capacity: int  # Of each block's list. With 0, the kernel selects from the row itself.


def _listings(problem: Problem, target: Target, settings: Settings) -> Iterator[_Listing]:
    """The ways that have room for the list, best first, and last one with no list.

    A larger probe shortens the list, a narrower block leaves more room, and a cluster shares it.
    """
    n, k, kind = problem.n, problem.k, "radix_mask" if problem.mask else "radix"
    widths = (settings.threads >> halvings for halvings in range(3))
    kernels = [it for w in widths for it in target.manifest.find(kind, problem.bits, threads=w)]
    kernels = [it for it in kernels if room(it, target) > 0][:2]
    tuned_shift, tuned_cluster = (
        probe_shift(n, settings.probe),
        cluster_size(settings.cluster, n, target),
    )
    for cluster in dict.fromkeys([tuned_cluster, cluster_size(max(tuned_cluster, 2), n, target)]):
        shifts = range(tuned_shift, min(tuned_shift, _LEAST_PROBE_SHIFT + cluster // 8) - 1, -1)
        for kernel, shift in itertools.product(kernels, shifts):
            length = min(list_length(kernel, k, shift), n)
            needed = min(length, ceil_div(n, cluster) + 2 * kernel["tile"])  # Whatever the trend.
            if needed <= room(kernel, target):
                yield _Listing(kernel, cluster, shift, needed)
            threads = kernel["threads"]
            for it in target.manifest.find(f"{kind}_striped", problem.bits, threads=threads):
                if cluster > 1 and length <= room(it, target) * cluster:
                    yield _Listing(it, cluster, shift, min(needed, room(it, target)))
    yield _Listing(kernels[0], tuned_cluster, tuned_shift, 0)


def with_settings(problem: Problem, target: Target, settings: Settings) -> Plan:
    kernel, cluster, shift, capacity = next(_listings(problem, target, settings))
    arguments: Arguments = {
        **problem.radix_arguments(),
        "most_listed": problem.k if capacity else 0,
        "cluster_shift": cluster.bit_length() - 1,
        "capacity": capacity - capacity % kernel["capacity_step"],
        "probe_shift": shift,
    }
    return Plan([Launch(kernel, arguments, blocks_per_row=cluster, cluster=cluster)])
