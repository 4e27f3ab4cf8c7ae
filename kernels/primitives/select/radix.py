"""Finds the k-th largest key of a source, by histograms of an ever narrower range.

    low                                             high
     | 40 | 31 | 17 |  9 |  4 |  2 .................. |      need = 20
                 ^     15 lie above, so the next pass needs 5 of these 17

The search ends when the range is one key, or holds no more keys than are needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Boolean, Int32, Uint32

from kernels.encoding import INT_MAX, INT_MIN, Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.histogram import MOST_BINS, Crossing, Histogram
from kernels.primitives.dsl.flow import Var, choose, repeat
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import (
    below,
    bit_length,
    maximum,
    shift_right,
    thread_index,
    unsigned_minimum,
)
from kernels.primitives.select.sources import Source

_SPOILED = 1 << 24  # More than a team's lists can hold. Added to a bin, it fails the search.


class Found(NamedTuple):
    """Every key above `high` wins, and so do the first `need` of those from `low` to `high`."""

    found: Boolean
    low: Int32
    high: Int32
    need: Int32
    inside: Int32  # How many of those there are.
    shift: Int32  # A further pass would have bins of 2**shift keys.
    above_before: Int32  # The keys above `high` in the team's earlier blocks.
    inside_before: Int32  # And those from `low` to `high`.

    @classmethod
    def nothing(cls) -> "Found":
        return cls(Boolean(False), *[Int32(0)] * 7)


@dataclass(frozen=True)
class Search:
    fmt: Format
    histogram: Histogram

    @classmethod
    def take(cls, arena: Arena, fmt: Format, threads: int) -> "Search":
        return cls(fmt, Histogram.take(arena, min(threads, MOST_BINS)))

    def started(self) -> "Search":
        """Call once, before a barrier."""
        return replace(self, histogram=self.histogram.started(self.bins))

    @property
    def bins(self) -> int:
        return self.histogram.bins

    @property
    def _digit_bits(self) -> int:
        return self.bins.bit_length() - 1

    @property
    def highest(self) -> int:
        return INT_MAX >> self.fmt.low_bits

    @property
    def everything(self) -> list[Int32]:
        """A start that covers all keys: the lowest one, and a shift."""
        return [Int32(INT_MIN >> self.fmt.low_bits), Int32(self.fmt.bits - self._digit_bits)]

    def under(self, peak: Int32, bits: int) -> list[Int32]:
        """A start that covers 2**bits keys, and whose last bin begins at `peak`."""
        shift = max(bits - self._digit_bits, 0)
        span = (self.bins - 1) << shift
        return [maximum(peak, (INT_MIN >> self.fmt.low_bits) + span) - span, Int32(shift)]

    def shift_for(self, bits: Int32) -> Int32:
        """The least at which the bins cover 2**bits keys."""
        return maximum(bits - self._digit_bits, 0)

    def run(
        self,
        source: Source,
        need: Int32,
        team: Team | None = None,
        *,
        start: Sequence[Int32] | None = None,
        slack: Int32 | int = 0,
        spoiled: Boolean | None = None,
    ) -> Found:
        """Searches the keys from `start`'s up, first in bins of its shift; the last is open-ended.

        It may stop with `slack` more keys in the range than are needed. It fails if there are too
        few keys, or if any block of the team says that its own are `spoiled`.
        """
        lowest, shift = start or self.everything
        highest, zero = Int32(self.highest), Int32(0)
        state = Var(Found(Boolean(True), lowest, highest, need, zero, shift, zero, zero))
        goes_on = Var(Boolean(True))
        with repeat(lambda: goes_on.value):
            now = state.value
            self.count(source, now)
            if spoiled is not None:
                leads = spoiled & (thread_index() == 0)
                self.histogram.current.fetch_add(self.bins - 1, Int32(_SPOILED), leads)
            crossing = self.histogram.crossing(now.need, team)
            found = below(crossing.inside - 1, INT_MIN if spoiled is None else _SPOILED - 1)
            state.value = now = self.narrowed(now, crossing)._replace(found=found)
            goes_on.value = found & (now.low != now.high) & (now.inside - now.need > slack)
        return state.value

    def count(self, source: Source, now: Found) -> None:
        """Adds the keys in the range to the histogram."""
        counts = self.histogram.current

        def add(key: Int32) -> None:
            distance = key - now.low
            in_range = Uint32(distance) <= Uint32(now.high - now.low)
            digit = unsigned_minimum(shift_right(distance, now.shift), self.bins - 1)
            counts.increment(choose(in_range, digit, self.bins))

        source(add)

    def narrowed(self, now: Found, crossing: Crossing) -> Found:
        """The range of the bin that the histogram crossed in."""
        low = now.low + (crossing.digit << now.shift)
        is_last = crossing.digit == self.bins - 1
        bin_width = choose(is_last, Int32(-1), (Int32(1) << now.shift) - 1)
        width = unsigned_minimum(now.high - low, bin_width)
        before = now.above_before + crossing.above_before, crossing.inside_before
        finer = self.shift_for(bit_length(width))
        return Found(now.found, low, low + width, crossing.need, crossing.inside, finer, *before)
