"""The launches of kernels/nearest. Each planner is `(sizes..., target, rows) -> Plan`.

With one cloud, a row is a query, so that XLA can spread the queries over devices. With several, a
row is a cloud.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import FLOATS, ceil_div, power_of_two
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import ROWS, Arguments, Buffer, Launch, Plan

_ANY_ROWS = 2**31 - 1  # As the rows of a block, it makes the grid a fixed one.
_BLOCKS_PER_SM = 8  # Of `mma.sync`. Fewer leave a longer tail, and more read the queries again.
_MOST_SPAN = 4096  # Vectors of such a block.
_LEAST_CLOSEST = 2**14  # Threads.
_RESCUERS_PER_SM = 3
_RESCUE_BYTES = 2**25  # Of lists, beyond one for each query.


class Call(NamedTuple):
    """What all of a search's launches on one chunk have in common."""

    is_l2: bool
    dtype: str  # Of the vectors.
    per_cloud: int | None  # Queries in each cloud, if there are several clouds.
    n: int  # Vectors in the chunk.
    d: int

    @property
    def shape(self) -> Arguments:
        return {"clouds": ROWS if self.per_cloud else 1, "count": self.per_cloud or ROWS}

    def lane_shift(self, dtype: str) -> int:
        """A lane loads four chunks of a row at once.

        Up to d = 8, one lane thus sums a whole row in order, as the filter by differences does.
        """
        lanes = ceil_div(self.d * FLOATS[dtype], 128) // 4
        return min(max(lanes, 1).bit_length() - 1, 5)

    def suits_closest(self, queries: int, groups: int) -> bool:
        """Whether a subwarp for each query fills the GPU, and its lanes have few bounds to read."""
        shift = self.lane_shift(self.dtype)
        pays = queries << shift >= _LEAST_CLOSEST and groups >> shift <= 256
        wanted = forced().prefers_closest
        return pays if wanted is None else wanted


def _launch(
    kernel: Kernel, buffers: Collection[str], numbers: Arguments, *grid: int, scratch: int = 0
) -> Plan:
    """It takes the numbers that the kernel has parameters for. A buffer that is left out is 0."""
    known = {**numbers, **{name: Buffer(name) for name in buffers}}
    arguments = {name: known.get(name, 0) for name, _ in kernel["parameters"]}
    return Plan([Launch(kernel, arguments, grid[0], grid[1])], scratch)


def prepare(
    call: Call, kernel: Kernel, numbers: Arguments, buffers: Collection[str], *_: object
) -> Plan:
    """`padded` is the rows of a cloud to write. If it is `ROWS`, a row is a query."""
    shift, padded = call.lane_shift(kernel["dtype"]), numbers["padded"]
    per_block = kernel["threads"] >> shift
    numbers = {**numbers, "d": call.d, "is_l2": call.is_l2, "lane_shift": shift}
    if isinstance(padded, int):
        return _launch(kernel, buffers, {**numbers, "clouds": ROWS}, 1, ceil_div(padded, per_block))
    return _launch(kernel, buffers, {**numbers, "clouds": 1}, per_block, 1)


def minima(
    call: Call, kernel: Kernel, group: int, buffers: Collection[str], target: Target, rows: int
) -> Plan:
    block_queries, band = kernel["queries_per_block"], kernel["band"] * group
    bands = ceil_div(call.n, band)
    row_tiles = ceil_div(call.per_cloud or 1, block_queries)
    tiles = rows * row_tiles if call.per_cloud else ceil_div(rows, block_queries)
    wanted = power_of_two(ceil_div(tiles * bands, _BLOCKS_PER_SM * target.multiprocessors))
    span_bands = min(wanted, _MOST_SPAN // band)
    spans = ceil_div(bands, span_bands)
    numbers = {
        **call.shape,
        "groups": bands * kernel["band"],
        "group_shift": group.bit_length() - 1,
        "spans": spans,
        "span_bands": span_bands,
    }
    return _launch(
        kernel, buffers, numbers, 1 if call.per_cloud else block_queries, row_tiles * spans
    )


def wgmma(
    call: Call,
    kernel: Kernel,
    numbers: Arguments,
    buffers: Collection[str],
    target: Target,
    rows: int,
) -> Plan:
    """Its scratch is one size in all, but is given by the row."""
    blocks = target.multiprocessors
    numbers = {**call.shape, **numbers, "n": call.n, "blocks": blocks, "is_l2": call.is_l2}
    scratch = ceil_div((2 * blocks + 1) * kernel["map_bytes"], power_of_two(rows + 1) // 2)
    return _launch(kernel, [*buffers, "scratch"], numbers, _ANY_ROWS, blocks, scratch=scratch)


class Refinement(NamedTuple):
    k: int
    listed: int  # 0 if no list was made, for the kernel `closest`.
    groups: int
    group: int
    pitch: int  # Vectors in each cloud.
    wide_queries: bool
    queries: int  # In all, if no device shares them.


def refine(
    call: Call, sizes: Refinement, buffers: Collection[str], target: Target, rows: int
) -> Plan:
    """The two launches, for ordinary queries and for hard ones."""
    k, bits, lane_shift = sizes.k, FLOATS[call.dtype], call.lane_shift(call.dtype)
    queries, tagged = rows * (call.per_cloud or 1), "second" in buffers
    candidates = sizes.listed * (1 if tagged else sizes.group)
    # A block is as wide as the GPU has room for and the candidates can use, or as a sort needs.
    per_sm = queries / target.multiprocessors
    useful = min(512 if per_sm <= 1 else 128 if per_sm <= 24 else 32, 2 * candidates << lane_shift)
    threads = next((it for it in (512, 128) if max(useful, k) >= it), 32)
    fields: dict[str, Any] = {"dtype": call.dtype, "tagged": tagged}
    refiner = target.manifest.only("refine", bits, **fields, threads=threads)
    rescuer = target.manifest.only("rescue", bits, **fields)
    # A block gives up if its query would delay the others by a good share of the filter's time.
    patience = min(max(sizes.queries, 128) * call.n >> 19, 2**14)
    blocks = _RESCUERS_PER_SM * target.multiprocessors
    lists = max(min(4 * blocks, _RESCUE_BYTES // (8 * k)) // sizes.queries, 1)

    def launch(kernel: Kernel, *grid: int) -> Launch:
        numbers = {
            **call.shape,
            **sizes._asdict(),
            "n": call.n,
            "d": call.d,
            "is_l2": call.is_l2,
            "group_shift": sizes.group.bit_length() - 1,
            "lane_shift": lane_shift,
            "capacity": power_of_two(k + k // 4 + 2 * kernel["threads"]),
            "budget": 3 * candidates + 2 * sizes.group + patience,
            "lists": lists,
            "blocks": blocks,
        }
        return _launch(kernel, [*buffers, "scratch"], numbers, *grid).launches[0]

    per_block = 1
    if not sizes.listed:
        refiner = target.manifest.only("closest", bits, **fields)
        per_block = refiner["threads"] >> lane_shift
    grid = (1, ceil_div(call.per_cloud, per_block)) if call.per_cloud else (per_block, 1)
    launches = [launch(refiner, *grid), launch(rescuer, _ANY_ROWS, blocks)]
    return Plan(launches, 8 * (1 + lists * k) * (call.per_cloud or 1))
