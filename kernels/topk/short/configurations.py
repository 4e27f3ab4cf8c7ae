"""The configurations of a short-row kernel for one capacity, ranked by estimated cost.

The estimate picks what `benchmarks.tune` measures, configures fits that nobody has tuned, and tells
the planner which kernel is the cheapest.
"""

import itertools
import math
from collections.abc import Iterator

from kernels.encoding import Format
from kernels.primitives.warp.networks import LaneTopK
from kernels.primitives.warp.tiled_spec import MOST_SPREAD, TiledSpec
from kernels.spec import FLOATS
from kernels.topk.short import ShortSpec, SieveSpec

_LONGEST_FIT = 4096
_WINNERS_PER_LANE = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_NEARLY_BEST = 1.15  # A fit is the smallest kernel whose estimate is within this of the best.
_NETWORK = {16: 0.98, 32: 1.2}  # Of its tally. A float32 network is followed by a repair.
_MOST_KEYS = 128  # Keys per lane in one round: more spill registers.
_MOST_TILE_BYTES = 20480  # Per warp: more leave too few warps on an SM.
_CROWDED_SEGMENT_BYTES = 800  # Per lane. So few warps then fit that half of the slots go unused.
_LEAST_BLOCK_BYTES = 6144  # Fewer make blocks faster than the GPU starts them.
_LEAST_TILE_BYTES = 2048  # Bytes per warp: fewer keep too few loads in flight.


class _Tally:
    """Counts the issue slots of a `LaneTopK`."""

    def __init__(self) -> None:
        self.slots = 0.0

    def lowest(self) -> None:
        pass

    def exchange(self, a: None, b: None) -> tuple[None, None]:
        self.slots += 2.7
        return a, b

    def contest(self, a: None, b: None) -> None:
        self.slots += 2

    def shuffle(self, key: None, mask: int) -> None:
        self.slots += 1.3

    def keep(self, mine: None, theirs: None, bit: int) -> None:
        self.slots += 2


def _tournament_slots(spec: TiledSpec) -> float:
    tally, reading = _Tally(), 0.0
    starts, span = 1, spec.n // spec.lanes
    for group in (*spec.groups, 1):
        keys = starts * span // group
        if keys > _MOST_KEYS:
            return math.inf
        reading += 5 * starts * span * spec.bits / 32 + 2.7 * keys
        LaneTopK(tally, spec.lanes, spec.k)([None] * keys, sort=group == 1)
        starts, span = spec.k // spec.lanes, group
    return _NETWORK[spec.bits] * tally.slots + reading + 24 * starts + 40 + 60 / spec.batches


def _sifting_slots(spec: TiledSpec) -> float:
    # To add up a count: a whole warp has one instruction, and a block needs a barrier too.
    shuffles = 1 if spec.lanes == 32 else min(math.log2(spec.lanes), 3)
    segment = spec.n / spec.lanes
    return 200 * math.ceil(segment / 32) + 3.2 * segment + 67 * shuffles


def _sieve_slots(spec: TiledSpec) -> float:
    tally, winners = _Tally(), spec.k // spec.lanes
    LaneTopK(tally, spec.lanes, spec.k)([None] * winners, sort=True)
    return 0.82 * _NETWORK[spec.bits] * tally.slots + _sifting_slots(spec) + 58 * winners + 20


def _unsorted_slots(spec: TiledSpec) -> float:
    return _sifting_slots(spec) + 250


def estimate(spec: TiledSpec) -> float:
    """Issue slots per row, even those that go unused. The constants are fitted to timings."""
    slots = {"short": _tournament_slots, "sieve": _sieve_slots}.get(spec.kind, _unsorted_slots)
    crowding = _segment_bytes(spec) / _CROWDED_SEGMENT_BYTES
    return spec.lanes * slots(spec) * (1 + crowding**2)


def _segment_bytes(spec: TiledSpec) -> int:
    return spec.n // spec.lanes * spec.bits // 8


def _configurations(fmt: Format, n: int, k: int, lanes: int) -> Iterator[ShortSpec]:
    """The least capacity that holds the row and any skew, for each choice of rounds."""
    k = next((lanes * winners for winners in _WINNERS_PER_LANE if lanes * winners >= k), 0)
    sizes = (64, 32, 16, 8, 4, 2)
    rounds = [groups for count in range(3) for groups in itertools.combinations(sizes, count)]
    for groups in rounds if k else ():
        step = lanes * max((fmt.per_chunk, *groups))
        least = max(k, n + (fmt.per_chunk - math.gcd(n, fmt.per_chunk)) * (n > MOST_SPREAD))
        capacity = -(-least // step) * step
        tile_bytes = 32 * capacity // lanes * fmt.size
        if tile_bytes <= _MOST_TILE_BYTES:
            batches = max(_LEAST_TILE_BYTES // tile_bytes, 1) if n <= MOST_SPREAD else 1
            warps = 1 if tile_bytes >= _LEAST_BLOCK_BYTES else 2
            for kind in (ShortSpec, SieveSpec):
                yield kind(fmt.bits, capacity, k, lanes, groups, 60, batches, warps)


def ranked(bits: int, n: int, k: int) -> list[ShortSpec]:
    """Configurations for rows of up to `n` and any k up to `k`, the most promising first."""
    lane_counts = (1, 2, 4, 8, 16, 32)
    specs = (it for lanes in lane_counts for it in _configurations(Format(bits), n, k, lanes))
    return sorted((it for it in specs if not it.flaw() and estimate(it) < math.inf), key=estimate)


def fit(text: str) -> ShortSpec:
    """The kernel for a shape written as `dtype:N:k`."""
    dtype, *sizes = text.split(":")
    if dtype not in FLOATS or len(sizes) != 2 or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"a fit is dtype:N:k with a dtype among {tuple(FLOATS)}, but got {text!r}")
    n, k = map(int, sizes)
    if not 1 <= k <= n <= _LONGEST_FIT or k > 512:
        raise ValueError(f"a fit needs 1 <= k <= N <= 4096 and k <= 512, but got {text!r}")
    specs = ranked(FLOATS[dtype], n, k)
    good = [spec for spec in specs if estimate(spec) <= _NEARLY_BEST * estimate(specs[0])]
    return min(good, key=lambda spec: (spec.n, spec.k))
