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

_LONGEST = 4096
_WINNERS_PER_LANE = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_NEARLY_BEST = 1.15  # A fit is the smallest kernel whose estimate is within this of the best.
_MOST_KEYS = 128  # Keys per lane in one round: more spill registers.
_MOST_SEGMENT_BYTES = 512  # Bytes per lane: more leave too few warps on an SM.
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
    fmt = Format(spec.bits)
    tally = _Tally()
    starts = 1
    span = spec.n // spec.lanes
    tally.slots += 100 / spec.batches + 16 * spec.k / spec.lanes
    for group in (*spec.groups, 1):
        keys = starts * span // group
        if keys > _MOST_KEYS:
            return math.inf
        words = starts * span * fmt.size / 4
        tally.slots += 8 * starts + 2 * words + keys * (3 if group == 1 else 7)
        LaneTopK(tally, spec.lanes, spec.k)([None] * keys, sort=group == 1)
        starts = spec.k // spec.lanes
        span = group
    is_tight = spec.n * fmt.size > spec.lanes * _MOST_SEGMENT_BYTES // 2
    return tally.slots * (1.25 if is_tight else 1)


def sifting_slots(segment: int) -> int:
    return 450 * math.ceil(segment / 32)


def _sieve_slots(spec: SieveSpec) -> float:
    tally = _Tally()
    segment = spec.n // spec.lanes
    winners = spec.k // spec.lanes
    if segment > _MOST_KEYS:
        return math.inf
    LaneTopK(tally, spec.lanes, spec.k)([None] * winners, sort=True)
    return tally.slots + sifting_slots(segment) + 32 * winners


def estimate(spec: TiledSpec) -> float:
    """Issue slots per row. The constants are fitted to measured times."""
    per_lane = _sieve_slots(spec) if isinstance(spec, SieveSpec) else _tournament_slots(spec)
    return per_lane * spec.lanes


def _configurations(fmt: Format, n: int, k: int, lanes: int) -> Iterator[ShortSpec]:
    """The least capacity that holds the row and any skew, for each choice of rounds."""
    k = next((lanes * winners for winners in _WINNERS_PER_LANE if lanes * winners >= k), 0)
    sizes = (64, 32, 16, 8, 4, 2)
    rounds = [groups for count in range(3) for groups in itertools.combinations(sizes, count)]
    for groups in rounds if k else ():
        step = lanes * max((fmt.per_chunk, *groups))
        least = max(k, n + (fmt.per_chunk - math.gcd(n, fmt.per_chunk)) * (n > MOST_SPREAD))
        capacity = -(-min(least, _LONGEST) // step) * step
        segment_bytes = capacity // lanes * fmt.size
        if segment_bytes <= _MOST_SEGMENT_BYTES:
            batches = max(_LEAST_TILE_BYTES // (32 * segment_bytes), 1)
            yield ShortSpec(fmt.bits, capacity, k, lanes, groups, offload=60, batches=batches)
            yield SieveSpec(fmt.bits, capacity, k, lanes, groups, batches=batches)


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
    if not 1 <= k <= n <= _LONGEST or k > 512:
        raise ValueError(f"a fit needs 1 <= k <= N <= 4096 and k <= 512, but got {text!r}")
    specs = ranked(FLOATS[dtype], n, k)
    good = [spec for spec in specs if estimate(spec) <= _NEARLY_BEST * estimate(specs[0])]
    return min(good, key=lambda spec: (spec.n, spec.k))
