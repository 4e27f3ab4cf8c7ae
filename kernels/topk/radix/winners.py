"""Writes a row's winners in index order, or only their *edge*.

An edge is a key and an index: every higher key wins, and so do its own ties up to that index.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from kernels.encoding import INT_MAX, INT_MIN, Format, ordered
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl.flow import Var, choose, long_loop, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.keys import reaches
from kernels.primitives.dsl.ptx import add_where
from kernels.primitives.dsl.scalar import thread_index, unsigned_minimum
from kernels.primitives.dsl.views import WORD, View, element, words
from kernels.primitives.select.radix import Found
from kernels.primitives.select.sources import Entry, Run
from kernels.primitives.warp.collective import lane_index, reduce_warp
from kernels.topk.radix.row import Row

IndexOf = Callable[[Int32, Boolean], Int32]  # From a place in a run, if it is needed.


def _number(condition: Boolean, counter: Var) -> Int32:
    """Gives the lanes where it holds the counter's next numbers, in order."""
    votes = Int32(cute.arch.vote_ballot_sync(condition))
    first = counter.value
    counter.value = first + Int32(cute.arch.popc(votes))
    return first + Int32(cute.arch.popc(votes & ((Int32(1) << lane_index()) - 1)))


def count_winners(run: Run, cut: Found) -> tuple[Int32, Int32]:
    """This warp's keys above the cut, and those at it."""
    counts = Var([Int32(0)] * 2)

    def count(key: Int32) -> None:
        above, reaching = counts.value
        counts.value = [
            add_where(key > cut.high, above, 1),
            add_where(key >= cut.low, reaching, 1),
        ]

    run.keys(count)
    above, reaching = (reduce_warp(it, "add") for it in counts.value)
    return above, reaching - above


class Share(NamedTuple):
    """A warp's keys above the cut, its ties at the cut, and how many of those win."""

    above: Int32
    ties: Int32
    taken: Int32


class Output(NamedTuple):
    values: View
    indices: View
    wants_values: Boolean
    threads: int
    edge: View
    wants_edge: Boolean  # If so, it writes nothing else.

    @classmethod
    def of(cls, fmt: Format, threads: int, row: Int32, k: Int32, *addresses: Pointer) -> "Output":
        """From the arrays `values`, `indices` and `thresholds`, or 0 for an unwanted one."""
        values, indices, thresholds = addresses
        rows = View(values, element(fmt)).row(row, k), View(indices, WORD).row(row, k)
        return cls(*rows, values != 0, threads, View(thresholds, words(2)).at(row), thresholds != 0)

    def write_without_search(
        self, fmt: Format, row: Row, k: Int32, missing: Int32, team: Team
    ) -> None:
        """For a k of 0, or a range of at most k elements, which all win."""
        with when(self.wants_edge):
            none = INT_MAX >> fmt.low_bits, -1
            every = INT_MIN >> fmt.low_bits, INT_MAX
            edge = [choose(k == 0, Int32(a), b) for a, b in zip(none, every, strict=True)]
            self.edge.set(0, edge, (thread_index() | team.rank) == 0)
        start = team.rank * self.threads + thread_index()
        step = team.size * self.threads
        for slot in long_loop(start, choose(self.wants_edge, Int32(0), k), step):
            real = slot < row.length
            self.indices[slot] = choose(real, row.first + slot, -1)
            value = choose(real, row.elements.get(slot, real & self.wants_values), missing)
            self.values.set(slot, value, self.wants_values)

    def write(self, run: Run, index_of: IndexOf, cut: Found, tallies: Meeting) -> None:
        """Each warp counts its share, learns how many winners precede it, and writes its own."""
        is_whole_range = self.wants_edge & (cut.low != cut.high)  # Then all its keys win.
        self.edge.set(0, [cut.low, Int32(INT_MAX)], is_whole_range & (thread_index() == 0))
        with when(~is_whole_range):
            above, ties = count_winners(run, cut)
            above_earlier, ties_earlier = tallies.before_warp(above, ties)
            ties_before = unsigned_minimum(cut.inside_before + ties_earlier, cut.need)
            taken = unsigned_minimum(cut.need - ties_before, ties)
            with when(self.wants_edge & (taken != 0) & (ties_before + taken == cut.need)):
                self._write_edge(run, index_of, cut.low, taken)
            with when(~self.wants_edge):
                slot = Var(cut.above_before + above_earlier + ties_before)
                self._write_share(run, index_of, cut, slot, Share(above, ties, taken))

    def _write_edge(self, run: Run, index_of: IndexOf, key: Int32, ties: Int32) -> None:
        """Finds this warp's last winning tie."""
        seen = Var(Int32(0))
        for batch in run.in_order():
            for entry in batch:
                is_tie = entry.real & (ordered(entry.element ^ run.flip) >> run.fmt.low_bits == key)
                with when(is_tie & (_number(is_tie, seen) == ties - 1)):
                    self.edge[0] = [key, index_of(entry.place, Boolean(True))]

    def _write_share(
        self, run: Run, index_of: IndexOf, cut: Found, slot: Var, share: Share
    ) -> None:
        """The ties run out in one warp. Those before it take all of theirs and those after it none,
        so they need only one comparison.
        """
        above, ties, taken = share
        splits = (taken != 0) & (taken != ties)

        def at_least(key: Int32) -> Callable[[Entry], Boolean]:
            test = reaches(key << run.fmt.low_bits, run.flip)
            return lambda entry: entry.real & test(entry.element)

        with when(~splits & (above + taken != 0)):
            self._write_where(
                at_least(choose(taken == 0, cut.high + 1, cut.low)), run, index_of, slot
            )
        with when(splits):
            seen = Var(Int32(0))
            reaching = at_least(cut.low)
            exceeding = at_least(cut.high + 1)

            def wins(entry: Entry) -> Boolean:
                is_tie = reaching(entry) & ~(exceeding(entry) & (above != 0))
                return reaching(entry) & ((_number(is_tie, seen) < taken) | ~is_tie)

            self._write_where(wins, run, index_of, slot)

    def _write_where(
        self, wins: Callable[[Entry], Boolean], run: Run, index_of: IndexOf, slot: Var
    ) -> None:
        all_values = self.values.held()
        all_indices = self.indices.held()
        for batch in run.in_order():
            indices = [index_of(it.place, it.real) for it in batch]
            won = list(map(wins, batch))
            slots = [_number(ok, slot) for ok in won]
            for at, index, ok in zip(slots, indices, won, strict=True):
                all_indices.set(at, index, ok)
            with when(self.wants_values):
                for at, entry, ok in zip(slots, batch, won, strict=True):
                    all_values.set(at, entry.element, ok)
