"""Finds the k-th largest key of a source, by histograms of an ever narrower range.

    low                                             high
     | 40 | 31 | 17 |  9 |  4 |  2 .................. |      need = 20
                 ^     15 lie above, so the next pass needs 5 of these 17

The search ends when the range is one key, or holds no more keys than are needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Uint32, cute

from kernels.cut.sources import Source
from kernels.cut.team import Team
from kernels.device.collective import (
    WARP,
    lane_index,
    reduce_warp,
    running_sum,
    sync_block,
    warp_index,
)
from kernels.device.flow import Var, Vars, choose, loop, repeat, when
from kernels.device.layout import Arena
from kernels.device.scalar import (
    below,
    bit_length,
    maximum,
    minimum,
    shift_right,
    thread_index,
    unsigned_minimum,
)
from kernels.device.views import WORD, View, words
from kernels.encoding import INT_MAX, INT_MIN, Format

_DIGIT_BITS = 8
_BINS = 1 << _DIGIT_BITS
_BINS_PER_LANE = _BINS // WARP
_HISTOGRAM = words(_BINS + 4)  # Keys outside the range go past the bins, which saves a branch.
_SPOILED = 1 << 24  # More than a team's lists can hold. Added to a bin, it fails the search.


class Found(NamedTuple):
    """Every key above `high` wins, and so do the first `need` of those from `low` to `high`."""

    found: Boolean
    low: Int32
    high: Int32
    need: Int32
    shift: Int32  # A further pass would have bins of 2**shift keys.
    above_before: Int32  # The keys above `high` in the team's earlier blocks.
    inside_before: Int32  # And those from `low` to `high`.


class Crossing(NamedTuple):
    """The bin that holds the needed key. Counts are unsigned."""

    digit: Int32
    above: Int32
    inside: Int32  # 0 if there are too few keys.
    above_before: Int32
    inside_before: Int32


def shift_for(width: Int32) -> Int32:
    """The least at which the bins cover `width` + 1 keys."""
    return maximum(bit_length(width) - _DIGIT_BITS, 0)


@dataclass(frozen=True)
class Search:
    fmt: Format
    threads: int
    histograms: View  # Two, in turn: one is cleared while the team may still read the other.
    sums: View  # The team's histogram, and then that of its earlier blocks.
    mailbox: View
    turn: Any = None

    @classmethod
    def take(cls, arena: Arena, fmt: Format, threads: int) -> "Search":
        histograms, sums = arena.take(_HISTOGRAM, 2), arena.take(words(_BINS), 2)
        return cls(fmt, threads, histograms, sums, arena.take(WORD, 8))

    def started(self) -> "Search":
        """Call once, before a barrier."""
        self._clear(Int32(0))
        return replace(self, turn=Var(Int32(0)))

    @property
    def everything(self) -> list[Int32]:
        """The lowest key, and the shift at which the bins cover all keys."""
        return [Int32(INT_MIN >> self.fmt.low_bits), Int32(self.fmt.bits - _DIGIT_BITS)]

    def under(self, peak: Int32, shift: int) -> list[Int32]:
        """A start whose bins, of 2**shift keys, end at `peak`."""
        span = (_BINS - 1) << shift
        return [maximum(peak, (INT_MIN >> self.fmt.low_bits) + span) - span, Int32(shift)]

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
        highest, zero = Int32(INT_MAX >> self.fmt.low_bits), Int32(0)
        state, goes_on = (
            Vars([Boolean(True), lowest, highest, need, shift, zero, zero]),
            Var(Boolean(True)),
        )
        with repeat(lambda: goes_on.value):
            now, bins = Found(*state.values), self.histograms.at(self.turn.value).of(WORD)

            def count(key: Int32) -> None:
                distance = key - now.low
                counted = Uint32(distance) <= Uint32(now.high - now.low)
                digit = unsigned_minimum(shift_right(distance, now.shift), _BINS - 1)
                bins.increment(choose(counted, digit, _BINS))

            source(count)
            if spoiled is not None:
                bins.fetch_add(_BINS - 1, Int32(_SPOILED), spoiled & (thread_index() == 0))
            crossing = self._find_crossing(bins, now.need, team)

            low = now.low + (crossing.digit << now.shift)
            bin_width = choose(crossing.digit == _BINS - 1, Int32(-1), (Int32(1) << now.shift) - 1)
            width, needed = unsigned_minimum(now.high - low, bin_width), now.need - crossing.above
            found = below(crossing.inside - 1, INT_MIN if spoiled is None else _SPOILED - 1)
            goes_on.value = found & (width != 0) & (crossing.inside - needed > slack)
            shift = shift_for(width)
            before = now.above_before + crossing.above_before, crossing.inside_before
            state.values = Found(found, low, low + width, needed, shift, *before)
        return Found(*state.values)

    def _clear(self, turn: Int32) -> None:
        quads = self.histograms.at(turn).of(words(4))
        quads.set(thread_index(), [Int32(0)] * 4, thread_index() < _BINS // 4)

    def _find_crossing(self, bins: View, need: Int32, team: Team | None) -> Crossing:
        team.meet() if team else sync_block()
        self.turn.value = self.turn.value ^ 1
        self._clear(self.turn.value)
        several = Boolean(False)
        if team and team.can_be_several:
            several = team.size > 1
            with when(several):
                self._add_up(bins, team)
        with when(warp_index() == 0):
            totals = View(choose(several, self.sums.address, bins.address), WORD)
            self._scan(totals, self.sums.at(1).of(WORD), several, need)
        sync_block()
        return Crossing(*self.mailbox.of(words(4)).get(), self.mailbox[4])

    def _add_up(self, bins: View, team: Team) -> None:
        for digit in loop(thread_index(), _BINS, self.threads):
            for i, total in enumerate(team.add_up(bins.at(digit))):
                self.sums.at(i).of(WORD)[digit] = total
        sync_block()

    def _scan(self, totals: View, earlier: View, several: Boolean, need: Int32) -> None:
        """One warp walks down the bins, a run of them in each lane, and mails the crossing."""
        first, run = _BINS - _BINS_PER_LANE * (lane_index() + 1), words(_BINS_PER_LANE)
        counts = totals.at(first).of(run).get()
        mine = sum(counts[1:], counts[0])
        upto = running_sum(mine)
        lanes_short = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(below(upto, need))))
        leads = lane_index() == minimum(lanes_short, WARP - 1)
        above, digit, inside = upto - mine, first + (_BINS_PER_LANE - 1), counts[-1]
        reached = above
        for i in reversed(range(1, _BINS_PER_LANE)):
            reached = reached + counts[i]
            lower = below(reached, need)
            digit, above = choose(lower, first + (i - 1), digit), choose(lower, reached, above)
            inside = choose(lower, counts[i - 1], inside)
        inside = choose(lanes_short == WARP, Int32(0), inside)
        self.mailbox.of(words(4)).set(0, [digit, above, inside, Int32(0)], leads)
        self.mailbox.set(4, Int32(0), leads)
        with when(several):
            counts = earlier.at(first).of(run).get()
            cut = choose(leads, digit, choose(below(upto, need), Int32(-1), _BINS))
            higher = [choose(first + i > cut, it, 0) for i, it in enumerate(counts)]
            self.mailbox.set(3, reduce_warp(sum(higher[1:], higher[0]), "add"), leads)
            self.mailbox.set(4, earlier[digit], leads)
