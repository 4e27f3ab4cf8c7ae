"""Radix select: finds the key at which a count or a mass, summed from the top, reaches a need.

    low                                             high
     | 40 | 31 | 17 |  9 |  4 |  2 .................. |      need = 20
                 ^     15 lie above, so the next pass needs 5 of these 17

Each pass fills a histogram of the range, picks the bin that holds the need, and narrows the range
to that bin. A *measure* says what a bin adds up: `ByCount` for top-k and masks, or `ByMass` for
top-p. `RadixSelect.run` loops over the passes in one launch, and grid.py takes a launch for each.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32

from kernels.encoding import INT_MAX, INT_MIN, Format
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.histogram import DIGIT_BITS, MOST_BINS, Histogram, add_mass
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below, bit_length, maximum, shift_right, unsigned_minimum
from kernels.primitives.dsl.threads import thread_index
from kernels.primitives.dsl.views import WORD, Item, View
from kernels.primitives.select.sources import Source

EXACT = -1  # As a slack: go on until the range is the k-th key alone.
FROM_TOTAL = 0  # As a need of mass: derive it from the total of the first histogram.
_OVERFLOW = 1 << 24  # More than a cluster's lists can hold. Added to a bin, it fails the select.
# Masses are rounded to integers, so two items can weigh up to 2 less than twice the lightest. That
# stays over one and a half times the lightest, less this margin, however small they are.
_ROUNDING = 8


class State(NamedTuple):
    """Every key above `high` is selected, and those from `low` to `high` supply what is needed."""

    low: Int32
    high: Int32
    shift: Int32  # The next pass has bins of 2**shift keys. Its last bin runs on to `high`.
    need: Any  # A count, which is unsigned, or a mass.
    is_done: Boolean
    found: Boolean  # False if the keys fell short of the need, or a list overflowed.
    inside: Any  # The count or the mass of the range, once a pass has found it.
    above_before: Int32  # The count above `high` in the row's earlier blocks.
    inside_before: Int32  # And their count from `low` to `high`.

    @classmethod
    def start(cls, low: Int32, high: Int32, shift: Int32, need: Any) -> "State":
        zero = Int32(0)
        return cls(low, high, shift, need, Boolean(False), Boolean(True), type(need)(0), zero, zero)

    @classmethod
    def between(cls, low: Int32, high: Int32, need: Any) -> "State":
        """A range that is known to hold the need, for a histogram of `MOST_BINS`."""
        shift = maximum(bit_length(high - low) - DIGIT_BITS, 0)
        return cls.start(low, high, shift, need)._replace(is_done=low == high)

    @classmethod
    def not_found(cls) -> "State":
        return cls.start(*[Int32(0)] * 4)._replace(found=Boolean(False))

    def holds(self, key: Int32) -> Boolean:
        return Uint32(key - self.low) <= Uint32(self.high - self.low)


class ByCount(NamedTuple):
    """Selects the `need` largest keys. It is done once the range has at most `slack` too many."""

    keys: Source
    slack: Int32 | int = 0
    overflowed: Boolean | None = None  # If it holds in any block of the cluster, nothing is found.

    def fill(self, bins: View, count: int, state: State) -> None:
        def add(key: Int32) -> None:
            digit = unsigned_minimum(shift_right(key - state.low, state.shift), count - 1)
            bins.increment(choose(state.holds(key), digit, count))

        self.keys(add)
        if self.overflowed is not None:
            leads = self.overflowed & (thread_index() == 0)
            bins.fetch_add(count - 1, Int32(_OVERFLOW), leads)

    def need(self, state: State) -> Int32:
        return state.need

    def judged(self, state: State) -> State:
        found = below(state.inside - 1, INT_MIN if self.overflowed is None else _OVERFLOW - 1)
        goes_on = found & (state.low != state.high) & (state.inside - state.need > self.slack)
        return state._replace(found=found, is_done=~goes_on)


class ByMass(NamedTuple):
    """Selects the fewest largest items that have the needed mass. It ends with a floor in `low`."""

    items: Callable[[Callable[[Any], None]], None]  # Shows each item once.
    key_of: Callable[[Any], Int32]
    item_of: Callable[[Int32], Any]  # From its key.
    mass_of: Callable[[Any], Int64]  # It must not fall as the key rises.
    need_of: Callable[[Int64], Int64]  # From the total, for a need of `FROM_TOTAL`.

    def fill(self, bins: View, count: int, state: State) -> None:
        """A thread holds back what it has for one bin, or many ties would queue there."""
        digit, held = Var(Int32(0)), Var(Int64(0))

        def flush(condition: Boolean) -> None:
            with when(condition):
                add_mass(bins.at(digit.value), held.value)
                held.value = Int64(0)

        def add(item: Any) -> None:
            key = self.key_of(item)
            with when(state.holds(key)):
                mine = shift_right(key - state.low, state.shift)
                flush((mine != digit.value) & (held.value != 0))
                digit.value = mine
                held.value += self.mass_of(item)

        self.items(add)
        flush(held.value != 0)

    def need(self, state: State) -> Callable[[Int64], Int64]:
        return lambda total: choose(state.need == FROM_TOTAL, self.need_of(total), state.need)

    def judged(self, state: State) -> State:
        """If the range holds a single item, its low end is already a floor for that item."""
        lightest = self.mass_of(self.item_of(state.low))
        holds_one = state.inside + _ROUNDING < lightest + (lightest >> 1)
        high = choose(holds_one, state.low, state.high)
        return state._replace(high=high, is_done=state.low == high)


Measure = ByCount | ByMass


@dataclass(frozen=True)
class RadixSelect:
    """Every thread of the block, or of the cluster, must make each call."""

    fmt: Format
    histogram: Histogram

    @classmethod
    def take(cls, arena: Arena, fmt: Format, threads: int, item: Item = WORD) -> "RadixSelect":
        """The item is `WORD` for counts, and `WIDE` for masses."""
        return cls(fmt, Histogram.take(arena, min(threads, MOST_BINS), item))

    def cleared(self, sync: bool = True) -> "RadixSelect":
        """Call once, first. See `Histogram.cleared`."""
        return replace(self, histogram=self.histogram.cleared(self.histogram.bins, sync))

    def shift_for(self, bits: Int32) -> Int32:
        """The least at which the bins cover 2**bits keys."""
        return maximum(bits - self.histogram.digit_bits, 0)

    def from_key(self, low: Int32, shift: Int32, need: Int32) -> State:
        """A start that covers the keys from `low` up."""
        return State.start(low, Int32(INT_MAX >> self.fmt.low_bits), shift, need)

    def every_key(self, need: Int32) -> State:
        shift = self.fmt.bits - self.histogram.digit_bits
        return self.from_key(Int32(INT_MIN >> self.fmt.low_bits), Int32(shift), need)

    def run(self, measure: Measure, start: State, cluster: Cluster | None = None) -> State:
        state = Var(start)
        with repeat(lambda: ~state.value.is_done):
            measure.fill(self.histogram.current, self.histogram.bins, state.value)
            state.value = self.narrow(measure, state.value, cluster)
        return state.value

    def narrow(self, measure: Measure, state: State, cluster: Cluster | None = None) -> State:
        """The state after a histogram has been filled. It starts and ends with a barrier."""
        picked = self.histogram.pick(measure.need(state), cluster)
        low = state.low + (picked.digit << state.shift)
        is_last = picked.digit == self.histogram.bins - 1
        bin_width = choose(is_last, Int32(-1), (Int32(1) << state.shift) - 1)
        width = unsigned_minimum(state.high - low, bin_width)
        narrowed = State.start(low, low + width, self.shift_for(bit_length(width)), picked.need)
        above_before = state.above_before + picked.above_before
        counts = {"above_before": above_before, "inside_before": picked.inside_before}
        return measure.judged(narrowed._replace(inside=picked.inside, **counts))
