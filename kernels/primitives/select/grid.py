"""Radix select over more blocks than a cluster has, with a launch for each pass.

    launch i        every block adds its own histogram to histogram i, in global memory
    launch i + 1    every block reads histogram i, and narrows the range for itself

The end of a launch is the only barrier between blocks. A launch reads only what earlier launches
wrote, so no block waits for another.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32

from kernels.primitives.block.histogram import MOST_BINS
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.threads import sync_block, thread_index
from kernels.primitives.dsl.views import WORD, Item, View, record
from kernels.primitives.select.radix import Measure, RadixSelect, State


class GridSelect(NamedTuple):
    bins: View  # Of every pass's histogram, end to end.
    states: View  # State i follows from i histograms.
    passes: int

    @classmethod
    def take(cls, arena: Arena, passes: int, item: Item, zero: Any) -> "GridSelect":
        """For bins of this item, whose values have the type of `zero`."""
        saved = record([Int32(0), Int32(0), zero, Int32(0)])
        return cls(arena.take(item, passes * MOST_BINS), arena.take(saved, passes + 1), passes)

    def clear(self, first: Int32, step: int) -> None:
        """An earlier launch must do this, with threads that are numbered from 0 to `step`."""
        for at in loop(first, self.passes * MOST_BINS * self.bins.item.size // WORD.size, step):
            self.bins.of(WORD)[at] = Int32(0)

    def add(self, index: Int32, mine: Any) -> None:
        """Thread i adds the block's bin i to a histogram."""
        self.bins.add(index * MOST_BINS + thread_index(), mine)

    def narrow(
        self, select: RadixSelect, measure: Measure, index: Int32, state: State, where: Boolean
    ) -> State:
        """The state after histogram `index`, if `where` holds. It ends with a barrier."""
        has_bin = thread_index() < MOST_BINS
        mine = self.bins.get(index * MOST_BINS + thread_index(), has_bin)
        # Stored under the branch, the bin would be loaded only after the state had arrived.
        select.histogram.current.set(thread_index(), choose(where, mine, 0), has_bin)
        result = Var(state)
        with when(where):
            result.value = select.narrow(measure, state)
        with otherwise():
            sync_block()
        return result.value

    def save(self, index: Int32, state: State, where: Boolean) -> None:
        self.states.set(index, [state.low, state.high, state.need, Int32(state.is_done)], where)

    def load(self, index: Int32 | int, where: Boolean | None = None) -> State:
        low, high, need, is_done = self.states.get(index, where)
        return State.between(low, high, need)._replace(is_done=is_done != 0)
