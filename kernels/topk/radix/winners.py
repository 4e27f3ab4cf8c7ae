"""Writes a row's winners in index order, or only its *mask threshold*.

That is a key and an index: every higher key wins, and so do the key's own ties up to that index.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from kernels.encoding import INT_MAX, INT_MIN, Format
from kernels.primitives.block.cluster import RowSplit
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl.flow import Var, choose, long_loop, when
from kernels.primitives.dsl.ptx import add_where
from kernels.primitives.dsl.scalar import below, count, unsigned_minimum
from kernels.primitives.dsl.threads import lane_index, thread_index
from kernels.primitives.dsl.views import WORD, View, element, words
from kernels.primitives.select.radix import State
from kernels.primitives.select.results import Results
from kernels.primitives.select.sources import Entry, Row, Run
from kernels.primitives.warp.collective import reduce_warp

IndexOf = Callable[[Int32, Boolean], Int32]  # From an offset in a run, if it is needed.


def number(condition: Boolean, counter: Var) -> Int32:
    """Gives the lanes where it holds the counter's next numbers, in order."""
    votes = Int32(cute.arch.vote_ballot_sync(condition))
    first = counter.value
    counter.value = first + Int32(cute.arch.popc(votes))
    return first + Int32(cute.arch.popc(votes & ((Int32(1) << lane_index()) - 1)))


def count_winners(run: Run, kth: State) -> tuple[Int32, Int32]:
    """This warp's keys above the k-th, and those at it."""
    counts = Var([Int32(0)] * 2)

    def add(key: Int32) -> None:
        above, reaching = counts.value
        counts.value = [
            add_where(key > kth.high, above, 1),
            add_where(key >= kth.low, reaching, 1),
        ]

    run.keys(add)
    above, reaching = (reduce_warp(it, "add") for it in counts.value)
    return above, reaching - above


class Output(NamedTuple):
    values: View
    indices: View
    wants_values: Boolean
    threads: int
    threshold: View
    is_mask: Boolean  # If so, it writes only the threshold.

    @classmethod
    def of(cls, fmt: Format, threads: int, row: Int32, k: Int32, results: Results) -> "Output":
        values, indices, thresholds = results
        rows = View(values, element(fmt)).row(row, k), View(indices, WORD).row(row, k)
        return cls(*rows, values != 0, threads, View(thresholds, words(2)).at(row), thresholds != 0)

    def write_without_select(
        self, fmt: Format, row: Row, k: Int32, missing: Int32, split: RowSplit
    ) -> None:
        """For a k of 0, or a range of at most k elements, which all win."""
        with when(self.is_mask):
            none = INT_MAX >> fmt.low_bits, -1
            every = INT_MIN >> fmt.low_bits, INT_MAX
            threshold = [choose(k == 0, Int32(a), b) for a, b in zip(none, every, strict=True)]
            self.threshold.set(0, threshold, split.leads)
        start = split.rank * self.threads + thread_index()
        step = split.size * self.threads
        for slot in long_loop(start, choose(self.is_mask, Int32(0), k), step):
            real = slot < row.length
            self.indices[slot] = choose(real, row.first + slot, -1)
            value = choose(real, row.elements.get(slot, real & self.wants_values), missing)
            self.values.set(slot, value, self.wants_values)

    def write(self, run: Run, index_of: IndexOf, kth: State, scanner: BlockScan) -> None:
        """Each warp counts its run, learns how many winners precede it, and writes its own."""
        is_whole_range = self.is_mask & (kth.low != kth.high)  # Then all its keys win.
        self.threshold.set(0, [kth.low, Int32(INT_MAX)], is_whole_range & (thread_index() == 0))
        with when(~is_whole_range):
            above, ties = count_winners(run, kth)
            above_earlier, ties_earlier = scanner.before_warp(above, ties)
            ties_before = unsigned_minimum(kth.inside_before + ties_earlier, kth.need)
            taken = unsigned_minimum(kth.need - ties_before, ties)
            with when(self.is_mask & (taken != 0) & (ties_before + taken == kth.need)):
                self._write_threshold(run, index_of, kth.low, taken)
            with when(~self.is_mask):
                slot = Var(kth.above_before + above_earlier + ties_before)
                self._write_run(run, index_of, kth, slot, (above, ties, taken))

    def _write_threshold(self, run: Run, index_of: IndexOf, key: Int32, ties: Int32) -> None:
        """Finds this warp's last winning tie."""
        seen = Var(Int32(0))
        for batch in run.in_order():
            tied = [
                it.real & (run.order.key(it.element) >> run.fmt.low_bits == key) for it in batch
            ]
            before, seen.value = seen.value, seen.value + reduce_warp(count(tied), "add")
            with when(below(ties - 1 - before, seen.value - before)):
                numbered = Var(before)
                for entry, is_tie in zip(batch, tied, strict=True):
                    with when(is_tie & (number(is_tie, numbered) == ties - 1)):
                        self.threshold[0] = [key, index_of(entry.offset, Boolean(True))]

    def _write_run(
        self, run: Run, index_of: IndexOf, kth: State, slot: Var, counts: tuple[Int32, ...]
    ) -> None:
        """The ties run out in one warp. Those before it take all of theirs and those after it none,
        so they need only one comparison.
        """
        above, ties, taken = counts
        splits = (taken != 0) & (taken != ties)

        def at_least(key: Int32) -> Callable[[Entry], Boolean]:
            interval = run.order.reaching(key << run.fmt.low_bits)
            return lambda entry: entry.real & interval.holds(entry.element)

        with when(~splits & (above + taken != 0)):
            self._write_where(
                at_least(choose(taken == 0, kth.high + 1, kth.low)), run, index_of, slot
            )
        with when(splits):
            seen = Var(Int32(0))
            reaching = at_least(kth.low)
            exceeding = at_least(kth.high + 1)

            def wins(entry: Entry) -> Boolean:
                is_tie = reaching(entry) & ~(exceeding(entry) & (above != 0))
                return reaching(entry) & ((number(is_tie, seen) < taken) | ~is_tie)

            self._write_where(wins, run, index_of, slot)

    def _write_where(
        self, wins: Callable[[Entry], Boolean], run: Run, index_of: IndexOf, slot: Var
    ) -> None:
        all_values = self.values.held()
        all_indices = self.indices.held()
        for batch in run.in_order():
            indices = [index_of(it.offset, it.real) for it in batch]
            won = list(map(wins, batch))
            slots = [number(ok, slot) for ok in won]
            for at, index, ok in zip(slots, indices, won, strict=True):
                all_indices.set(at, index, ok)
            with when(self.wants_values):
                for at, entry, ok in zip(slots, batch, won, strict=True):
                    all_values.set(at, entry.element, ok)
