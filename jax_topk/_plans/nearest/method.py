"""Chooses a search's filter, and cuts the search into pieces that fit in memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp

from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import ceil_div, power_of_two

WGMMA = "raw", "prepared", "copied"  # Its forms, by what it reads. kernels/nearest explains them.
FILTERS = "direct", "xla", "differences", "products", *WGMMA  # "direct" scores every pair.
MOST_DIFFERENCED = 8  # Up to this d, a distance costs less than a bound for it.
MOST_PRODUCTS = 256  # The widest vectors for `mma.sync`.

# The temporaries' 1 GiB holds one chunk's copy, one part's bounds, and the scratch of the kernels.
CHUNK_BYTES = PART_BYTES = 7 * 2**26
_MOST_LENGTH = 2**30  # Vectors in a chunk, which the kernels count in 32 bits.
_MOST_SHARED_BYTES = 80 * 1024  # For a refining block's query and pool, on any GPU.
_FEW_QUERIES = 6  # In plain JAX, up to this many are scored directly.


@dataclass(frozen=True)
class Problem:
    metric: str
    query_dtype: str
    dtype: str
    clouds: int
    queries: int  # Of each cloud.
    n: int
    d: int
    k: int
    is_gpu: bool
    has_kernels: bool = False
    has_wgmma: bool = False

    @property
    def row_bytes(self) -> int:
        return self.d * jnp.dtype(self.dtype).itemsize

    @property
    def is_half(self) -> bool:
        """Whether the tensor cores multiply both inputs exactly as they are."""
        return self.query_dtype == self.dtype and self.dtype in ("bfloat16", "float16")

    @property
    def is_ragged(self) -> bool:
        """Whether XLA would copy the vectors in order to pad a 16-bit product."""
        return self.is_half and self.queries > 1 and bool(self.n % 8 or self.d % 8)

    @property
    def pairs(self) -> int:
        return self.clouds * self.queries * self.n

    @property
    def refines_on_kernels(self) -> bool:
        pool_bytes = 8 * power_of_two(self.k + self.k // 4 + 1024)
        return self.has_kernels and pool_bytes + 4 * self.d <= _MOST_SHARED_BYTES


class Method(NamedTuple):
    filter: str
    group: int  # Vectors that share a bound.
    listed: int  # Groups that are refined first: k, and a few more so that most queries end there.
    rows: int  # The most queries in a part.
    length: int  # Vectors in a chunk.
    cuts_clouds: bool  # Whether a part may take a copy of some clouds.


def serves(name: str, problem: Problem) -> bool:
    """Whether a filter can, however slowly."""
    if name in ("direct", "xla"):
        return True
    if name == "differences":
        fits = problem.metric == "l2" and problem.d <= MOST_DIFFERENCED
    elif name == "products":
        fits = problem.d <= MOST_PRODUCTS
    else:
        # In place, a tensor map needs aligned rows, and counts those of all clouds in 32 bits.
        in_place = problem.row_bytes % 16 == 0 and problem.clouds * problem.n < 2**31
        reads = {"raw": in_place, "prepared": in_place and problem.dtype != "float32"}
        fits = problem.has_wgmma and reads.get(name, True)
    return fits and problem.refines_on_kernels


def preferred(problem: Problem) -> list[str]:
    """The filters that suit a search, best first. If none serves, every pair is scored."""
    queries, d, is_l2 = problem.queries, problem.d, problem.metric == "l2"
    per_winner = problem.n / problem.k
    if is_l2 and d <= MOST_DIFFERENCED:
        return ["differences"] * (queries >= 32 and problem.pairs >= 2**23 and per_winner >= 32)
    if not problem.has_kernels:
        return ["xla"] * (is_l2 and queries > _FEW_QUERIES and per_winner >= 4)
    if not _filter_pays(problem):
        return []
    names = []
    # Groups need a small k, or else most of them hold a second winner.
    is_sparse = per_winner >= (32 if problem.k == 1 else 100)
    if is_sparse and (d > 32 or queries < 128):
        few = 640 if problem.dtype == "float32" else 384  # More measure each vector too often.
        names += ["raw"] * (queries <= few) + ["prepared"] + ["copied"] * (queries > 2)
    if queries >= 32 and per_winner >= 4 * d:
        names.append("products")
    return names + ["xla"] * (queries > 2 if is_l2 else queries >= 128 and not problem.is_half)


def _filter_pays(problem: Problem) -> bool:
    """Against scoring every pair, which for "dot" is XLA's product at full precision."""
    queries, d, per_winner = problem.queries, problem.d, problem.n / problem.k
    terms = problem.pairs * d
    if problem.metric == "l2":
        return queries > 1 and terms >= 2**25 and per_winner >= 2
    if not problem.is_half:  # That product takes as long for two queries as for 32.
        return queries > 1 and terms * max(32 / queries, 1) >= 2**28 and per_winner >= 16
    # As shares of the product's time: measuring the vectors and refining, or writing every score.
    is_cheaper = 240 / max(queries, 700) + 310 / per_winner < 570 / d and per_winner >= 250
    if problem.is_ragged:
        return terms * max(32 / queries, 1) >= 2**29 and per_winner >= 100
    return queries > max(d / 16, 8) and terms >= 2**30 and is_cheaper


def group_for(name: str, problem: Problem) -> int:
    """Larger groups leave fewer bounds to write and select from, and more members to score."""
    if name in ("direct", "xla"):
        return 1
    if group := forced().group:
        return group
    if name in WGMMA:
        per_winner = problem.n / problem.k
        return 16 if per_winner < 4000 else 64 if problem.row_bytes <= 512 else 32
    scored = problem.k + 4 * (problem.k > 2)  # A tiny k usually needs no spares.
    balanced = math.sqrt(8 * problem.n / (scored * (problem.row_bytes + 16)))
    return min(max(2 ** round(math.log2(balanced)), 4), 128)


def method_for(problem: Problem) -> Method:
    names = forced().filters or preferred(problem)
    name = next((it for it in names if serves(it, problem)), "direct")
    group, k = group_for(name, problem), problem.k
    if name == "differences":  # Its bounds are exact, so only a tie can need a second spare.
        listed = k + 1
    elif problem.refines_on_kernels:  # With too few spares, it only reads the bounds again.
        has_room = problem.clouds * problem.queries <= 256 and name in WGMMA
        listed = k + 4 + 12 * has_room + k // 32
    else:  # It then scores every pair, so it takes as many as are cheap beside the product.
        listed = k + max(1 + k // 8 + problem.d // 128, min(problem.n // 2000, 64))
    per_vector, per_pair, per_query = _bytes(problem, name, group, listed)

    # A CPU is fastest on pieces that stay in its cache, unless a large k makes each piece costly.
    share = 1 if problem.is_gpu else min(max(k, 16) / 256, 1)
    chunk_bytes, part_bytes = int(share * CHUNK_BYTES), share * PART_BYTES

    # Small clouds are taken a few at a time. Large ones are all searched together, in chunks.
    fitting = chunk_bytes // (problem.n * (per_vector + problem.row_bytes))
    clouds = min(fitting, problem.clouds) or problem.clouds
    # Each chunk refines every query again, and each part prepares every vector again.
    ample = math.sqrt(1.5 * part_bytes / (per_pair * (k + 30)))
    if problem.n * per_pair * ample / 4 <= part_bytes:  # One chunk needs no slice and no merge.
        ample /= 4
    together = max(min(problem.queries, ample), 1 if fitting else clouds)
    most = min(chunk_bytes / (clouds * per_vector), part_bytes / (together * per_pair))
    chunks = ceil_div(problem.n, min(max(int(most), 1), _MOST_LENGTH))
    length = min(ceil_div(problem.n, 8 * chunks) * 8, problem.n)
    rows = int(part_bytes / (per_pair * (length + 16 * group) + per_query))
    rows = min(rows, clouds * problem.queries) if clouds < problem.clouds else rows
    rows, length = forced().part_and_chunk or (rows, length)
    return Method(name, group, listed, max(rows, 1), min(length, problem.n), bool(fitting))


def _bytes(problem: Problem, name: str, group: int, listed: int) -> tuple[int, float, int]:
    """The temporaries for each vector of a chunk, for each pair, and for each query of a part."""
    d, on_kernels = problem.d, problem.has_kernels
    wide_row = d * (8 if "float64" in (problem.dtype, problem.query_dtype) else 4)
    # A plain selection may hold six words for each key.
    per_key = 8 if name in WGMMA else 5 if on_kernels else 24
    per_query = 3 * wide_row + 64 * listed + 64
    copy = {"raw": 0, "prepared": 0, "copied": 2 * d + 16, "differences": 32}.get(name, wide_row)
    if name == "xla" and problem.is_gpu:
        copy = 4 * d + 32
        per_key += 4 * (problem.queries < d or not problem.refines_on_kernels)
    elif name == "products":
        copy = 2 * power_of_two(max(d, 16))
    elif name == "direct" and problem.is_gpu:
        # XLA fuses differences. It may copy a product's operands and results, to pad or widen them.
        is_product = problem.metric == "dot" and problem.queries > 1
        is_widened = not problem.is_half and (problem.dtype != "float32" or wide_row > 4 * d)
        copy = is_product * (2 * wide_row if is_widened else wide_row * problem.is_ragged)
        per_key += 4 * bool(copy)
    elif name == "direct":  # A CPU may write out the terms of a sum, unless it is a product.
        writes_terms = problem.metric == "l2" or problem.queries <= _FEW_QUERIES
        copy, per_key = 2 * wide_row, per_key + wide_row * (d > MOST_DIFFERENCED and writes_terms)
    elif name == "xla":
        copy, per_query = 3 * wide_row, per_query + 2 * listed * wide_row
    if problem.row_bytes == d:  # The kernels read 8-bit floats from a copy in bfloat16.
        copy += 2 * d
    return copy + 12, per_key / group, per_query
