"""Plans for `nearest`: how to rank, how much to rank at once, and the launch of kernels/nearest.

The limits on speed are estimates from bandwidths and instruction counts, and are not tuned.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_topk._plans.problem import FLOATS, ceil_div, power_of_two
from jax_topk._plans.target import Target
from jax_topk._reference.distances import MOST_DIFFERENCED
from jax_topk._runtime.manifest import Kernel, Manifest
from jax_topk._runtime.program import ROWS, Arguments, Buffer, Launch, Plan

# These four keep the temporaries under 1 GiB. Smaller ones make more and shorter launches.
_MOST_COSTS = 2**25  # Of XLA's at once. A plain selection may hold six words for each.
_MOST_MINIMA = 2**27  # Of a kernel's.
_SPARE_BYTES = 2**27  # For converted vectors.
_MOST_GATHERED = 2**26  # Elements of candidates.

_LEAST_WIDTH = 8192  # Costs of a query at once. Fewer make the merges show; more split the queries.
_WIDTH_PER_K = 8  # The same, for a large k.
_FEW_QUERIES = 4  # Up to this, differences cost less than the product's passes over the vectors.
_LEAST_QUERIES = 32  # For a kernel. With fewer, the costs are small beside the vectors.
_MINIMUM_PRICE = 2.7  # Of writing and ranking one, in elements of a candidate that is scored.
_CANDIDATE_PRICE = 3  # Of ranking one, in the same unit.
_MOST_GROUP = 128
_LEAST_RUN = 16  # With shorter runs, the minima and the candidates cost a pass of their own.
_LEAST_FOR_RUNS = 2**22  # Costs. Fewer stay in the cache, and a pass is cheaper than more launches.
_BLOCKS_PER_SM = 8  # Fewer leave a longer tail, and more read the queries more often.
_MOST_SPAN = 4096  # Vectors of a block.


@dataclass(frozen=True)
class Problem:
    metric: str
    dtype: str  # What a product would be taken in.
    room: int  # Bytes that a converted copy of one vector may take, on top of a fixed share.
    clouds: int
    queries: int  # Of each cloud.
    n: int
    d: int
    k: int


class Method(NamedTuple):
    """How groups of vectors are ranked. Without a kernel, a group is one vector."""

    by_differences: bool
    kernel: Kernel | None
    group: int
    rows: int  # The most queries at once.
    width: int  # Groups at once.
    run: int = 1  # XLA's products are ranked in runs of this many first.

    @property
    def costs_are_scores(self) -> bool:
        return self.by_differences and self.kernel is None


def by_xla(problem: Problem) -> Method:
    is_small = problem.d <= MOST_DIFFERENCED or problem.queries <= _FEW_QUERIES
    rows, width = _tile(problem, _MOST_COSTS, problem.d, 1, 1)
    run = min(2 ** int(math.log2(width / problem.k) / 2), _MOST_GROUP)
    pays = run >= _LEAST_RUN and problem.clouds * problem.queries * width >= _LEAST_FOR_RUNS
    return Method(problem.metric == "l2" and is_small, None, 1, rows, width, run if pays else 1)


def by_kernel(problem: Problem, built: Manifest) -> Method | None:
    """None where a kernel would gain nothing."""
    by_differences = problem.metric == "l2" and problem.d <= MOST_DIFFERENCED
    if by_differences:
        kernels = built.find("differences", 32)
    else:
        parts = "bfloat16" if problem.dtype == "float32" else problem.dtype
        kernels = built.find("products", FLOATS[problem.dtype], dtype=parts)
    deep_enough = [it for it in kernels if it["depth"] >= problem.d]
    if not deep_enough or problem.queries < _LEAST_QUERIES:
        return None
    kernel, group = min(deep_enough, key=lambda it: it["depth"]), _group_size(problem)
    if group < kernel["least_group"]:
        return None
    tile = _tile(problem, _MOST_MINIMA, kernel["depth"], group, kernel["band"])
    return Method(by_differences, kernel, group, *tile)


def _group_size(problem: Problem) -> int:
    """At which N / G minima cost as much as k · G candidates, so that their sum is least."""
    balance = _MINIMUM_PRICE * problem.n / (problem.k * (problem.d + _CANDIDATE_PRICE))
    return min(2 ** max(round(math.log2(balance) / 2), 0), _MOST_GROUP)


def _tile(problem: Problem, most: int, depth: int, group: int, step: int) -> tuple[int, int]:
    """The queries and the groups that are ranked at once. The groups are a multiple of `step`."""
    k, groups = problem.k, ceil_div(problem.n, group)
    beside = 2 * depth + 4 * k  # Words that a query needs beside its costs.
    for_all_queries = most // (problem.clouds * problem.queries) - beside - step
    wanted = max(for_all_queries, _LEAST_WIDTH, _WIDTH_PER_K * k)
    room = _SPARE_BYTES // problem.clouds + problem.n * problem.room
    fitting = room // (4 * (depth + 2) * group)  # In float32, with a bias and a ceiling.
    chunks = ceil_div(groups, max(min(wanted, fitting), k))
    shared_group = chunks > 1 and group > 1  # A chunk may end in part of the next one's first.
    width = ceil_div(max(ceil_div(groups, chunks), k) + shared_group, step) * step
    return max(most // (width + beside), 1), width


def most_scored(candidates: int, d: int) -> int:
    """The queries whose candidates may be gathered at once."""
    return max(_MOST_GATHERED // (candidates * (d + _CANDIDATE_PRICE)), 1)


def plan(method: Method, n: int, count: int | None, target: Target, rows: int) -> Plan:
    """A row is a cloud with `count` queries, or if that is None, a query of the only cloud."""
    kernel, groups = method.kernel, method.width
    assert kernel
    block_queries, bands = kernel["queries_per_block"], groups // kernel["band"]
    row_tiles = ceil_div(count, block_queries) if count else 1
    tiles = rows * row_tiles if count else ceil_div(rows, block_queries)
    span_bands = min(
        power_of_two(ceil_div(tiles * bands, _BLOCKS_PER_SM * target.multiprocessors)),
        _MOST_SPAN // (kernel["band"] * method.group),
    )
    spans = ceil_div(bands, span_bands)
    arguments: Arguments = {
        **{name: Buffer(name) for name in ("queries", "vectors", "biases", "ceilings", "minima")},
        "count": count or ROWS,
        "n": n,
        "groups": groups,
        "group_shift": method.group.bit_length() - 1,
        "spans": spans,
        "span_bands": span_bands,
    }
    return Plan([Launch(kernel, arguments, 1 if count else block_queries, row_tiles * spans)])
