"""Finds top-p's cut in two passes, and a search among the few logits that lie near it.

    depth         0 ........... near ...... far ..............
    survey        counts in bins, whose edges bound the mass: the cut is from near up to far
    stash         | added up    | stashed   | added up
    search                        by histograms of mass, down to one logit or key

The survey's bounds always hold, so it decides the time and never the result.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from kernels.primitives.block.cluster import Team
from kernels.primitives.block.histogram import MOST_BINS, Histogram, add_mass
from kernels.primitives.block.reduce import Meeting, Scan
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import (
    bit_length,
    maximum,
    minimum,
    shift_right,
    thread_index,
    unsigned_minimum,
)
from kernels.primitives.dsl.views import WIDE, WORD, View, words
from kernels.primitives.warp.collective import sync_block
from kernels.sample import THREADS
from kernels.sample.candidates import Coding, Logits
from kernels.sample.draw import added_up
from kernels.sample.settings import Masses, Settings
from kernels.sample.stash import INFINITE, STASH_SLOTS, Bracket, Stash

_BIN_SHIFT = 18  # The survey has 32 bins for each doubling of depth: fewer widen the stash.
_FIRST_BIN = (0x42000000 >> _BIN_SHIFT) - THREADS  # Its last bin reaches depth 32 and runs on.
_MARGIN = 1.001  # Covers the rounding of the survey's bounds.
_DIGIT_BITS = MOST_BINS.bit_length() - 1
# Masses are rounded to integers, so two logits can weigh up to 2 less than twice the lightest. That
# stays over one and a half times it, less this margin, however small they are.
_ROUNDING = 8
_CROWD_BITS = (THREADS * STASH_SLOTS // 2).bit_length() - 1


class Range(NamedTuple):
    """The cut's key is from `low` to `high`. A `need` of 0 stands for p of the range's own mass."""

    low: Int32
    high: Int32
    need: Int64

    @property
    def _shift(self) -> Int32:
        return maximum(bit_length(self.high - self.low) - _DIGIT_BITS, 0)

    def weigh(self, logits: Logits, coding: Coding, masses: Masses, bins: View) -> None:
        """Adds the mass of each logit in the range to its bin.

        A thread holds back what it has for one bin, or many ties would queue there.
        """
        shift = self._shift
        digit = Var(Int32(0))
        held = Var(Int64(0))

        def hand_over(condition: Boolean) -> None:
            with when(condition):
                add_mass(bins.at(digit.value), held.value)
                held.value = Int64(0)

        def add(logit: Float32) -> None:
            distance = coding.key(logit) - self.low
            with when(Uint32(distance) <= Uint32(self.high - self.low)):
                hand_over((shift_right(distance, shift) != digit.value) & (held.value != 0))
                digit.value = shift_right(distance, shift)
                held.value += masses.of(logit)

        logits(add)
        hand_over(held.value != 0)

    def narrowed(
        self,
        histogram: Histogram,
        coding: Coding,
        masses: Masses,
        settings: Settings,
        team: Team | None,
    ) -> "Range":
        """The bin in which the mass from the top reaches the need, or its only logit's floor."""
        crossing = histogram.crossing(
            lambda total: choose(self.need == 0, settings.share_of(total), self.need), team
        )
        low = self.low + (crossing.digit << self._shift)
        lightest = masses.of(coding.of_key(low))
        holds_one_logit = crossing.inside + _ROUNDING < lightest + (lightest >> 1)
        width = unsigned_minimum(self.high - low, (Int32(1) << self._shift) - 1)
        return Range(low, choose(holds_one_logit, low, low + width), crossing.need)


@dataclass(frozen=True)
class Nucleus:
    counts: View  # The survey's, a bin per thread.
    tally: View  # Two words.
    histogram: Histogram  # Of mass.
    meetings: tuple[Meeting, Meeting]  # For the survey, and for `measure`.

    @classmethod
    def take(cls, arena: Arena) -> "Nucleus":
        counts, tally = arena.take(WORD, THREADS + 4), arena.take(WORD, 2, whole_chunks=True)
        meetings = Meeting.take(arena, THREADS, 4), Meeting.take(arena, THREADS, 8)
        return cls(counts, tally, Histogram.take(arena, MOST_BINS, WIDE), meetings)

    def started(self) -> "Nucleus":
        """Call once, before a barrier."""
        self.counts[thread_index()] = Int32(0)
        self.tally.set(thread_index(), Int32(0), thread_index() < 2)
        return replace(self, histogram=self.histogram.started(THREADS))

    def survey(
        self, logits: Logits, floor: Float32, masses: Masses, p: Float32, team: Team
    ) -> Bracket:
        def count(logit: Float32) -> None:
            digit = (masses.level(logit) >> _BIN_SHIFT) - _FIRST_BIN
            digit = minimum(maximum(digit, 0), THREADS - 1)
            self.counts.increment(choose(logit >= floor, digit, THREADS))

        def edge(digit: Int32) -> Int32:
            inner = choose(digit == 0, Int32(0), (digit + _FIRST_BIN) << _BIN_SHIFT)
            return choose(digit >= THREADS, Int32(INFINITE + 1), inner)

        logits(count)
        team.meet()
        digit = thread_index()
        mine = Int64(Uint32(team.add_up(self.counts.at(digit))[0]))
        most, least = (mine * masses.at(minimum(edge(it), INFINITE)) for it in (digit, digit + 1))
        upper, lower = self.meetings[0].scan(most, least)
        most_head, most_tail = _around(upper, most)
        least_head, least_tail = _around(lower, least)
        # Whether the mass up to this bin's end is short of p: surely, or perhaps.
        is_short = (1 - p) * most_head * _MARGIN < p * least_tail
        may_be_short = (1 - p) * least_head < p * most_tail * _MARGIN
        for i, holds in enumerate((is_short, may_be_short)):  # Each holds for the first few bins.
            with when(holds):
                self.tally.increment(Int32(i))
        sync_block()
        first, last = self.tally.of(words(2)).get()
        return Bracket(edge(first), edge(last + 1))

    def measure(self, stash: Stash, coding: Coding, settings: Settings, team: Team) -> Range:
        """Where the search starts. If the filled stash has too little mass, that is the floor.

        A stash that is near overflowing often holds a crowd of ties at its lowest logit, as of
        zeros. One more sum shows if that is the cut, which the search would take four passes for.
        """
        ends = Var([Float32(-math.inf)] * 2)
        stashed = Var(Int64(0))

        def see(logit: Float32) -> None:
            ends.value = list(map(cute.arch.fmax, ends.value, (logit, -logit)))
            stashed.value += stash.masses.of(logit)

        stash.logits(see)
        sums = (("add", it.value) for it in (stash.mass, stash.mass_above, stashed))
        extremes = (("max", it) for it in ends.value)
        total, above, inside, high, negated = self.meetings[1].reduce(*sums, *extremes, team=team)
        need = settings.share_of(total) - above
        highest = Var(high)
        with when(inside >> _CROWD_BITS + Int64(team.shift) > stash.masses.of(high)):
            over = added_up(stash.logits, lambda it: choose(it > -negated, stash.masses.of(it), 0))
            (over_lowest,) = self.meetings[0].reduce(("add", over), team=team)
            highest.value = choose(need > over_lowest, -negated, high)
        low, high = (choose(need > inside, stash.floor, it) for it in (-negated, highest.value))
        return Range(coding.key(low), coding.key(high), need)

    def search(
        self,
        logits: Logits,
        start: Range,
        coding: Coding,
        masses: Masses,
        settings: Settings,
        team: Team,
    ) -> Float32:
        """A floor for the fewest logits that hold the needed mass, with all their ties."""
        state = Var(start)
        with repeat(lambda: state.value.low != state.value.high):
            now = state.value
            now.weigh(logits, coding, masses, self.histogram.current)
            state.value = now.narrowed(self.histogram, coding, masses, settings, team)
        return coding.of_key(state.value.low)


def _around(scan: Scan, mine: Int64) -> tuple[Float32, Float32]:
    """The mass up to this thread's and with it, and the mass after it."""
    through = scan.before() + mine
    return Float32(through), Float32(scan.total() - through)
