"""Block-wide selection among 64-bit candidates, in shared memory.

A candidate's high word is its key and its low word falls as its position rises, so no two are
equal and a larger one is better. The order in which threads arrive never changes a result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint64

from kernels.primitives.block.histogram import DIGIT_BITS, MOST_BINS, Histogram
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import add_where
from kernels.primitives.dsl.scalar import bit_length, count, maximum
from kernels.primitives.dsl.threads import WARP, lane_index, sync_block, thread_index
from kernels.primitives.dsl.views import BYTE, WIDE, WORD, Item, View
from kernels.primitives.warp.collective import any_lane, count_upto, running_sum, shuffle_from

Visitor = Callable[[Sequence[Int64], Sequence[Boolean]], None]  # (candidates, which are real)
Source = Callable[[Visitor], None]  # Shows each candidate once, to whole warps at a time.


class Candidate(NamedTuple):
    label: Int32
    key: Int32


CANDIDATE = Item(8, lambda loaded: Candidate(*loaded))  # Lists compare them as `WIDE` integers.


@dataclass(frozen=True)
class Selector:
    """A histogram, a counter and a mailbox. The first two are zero between calls."""

    threads: int
    histogram: Histogram
    counter: View
    mailbox: View

    @classmethod
    def take(cls, arena: Arena, threads: int) -> "Selector":
        histogram = Histogram.take(arena, MOST_BINS, for_clusters=False)
        words = arena.take(WORD, 2, whole_chunks=True)
        return cls(threads, histogram, words, words.at(1))

    def clear(self) -> None:
        """Call once, before a barrier."""
        self.histogram.cleared(self.threads, sync=False)
        self.counter.set(0, Int32(0), thread_index() == 0)

    def compact(self, source: Source, bound: Int64, output: View, capacity: Int32) -> Int32:
        """Counts the candidates at or above `bound`. If they fit, they are all in `output`."""

        def visit(candidates: Sequence[Int64], real: Sequence[Boolean]) -> None:
            passes = [ok & (c >= bound) for c, ok in zip(candidates, real, strict=True)]
            mine = count(passes)
            with when(any_lane(mine != 0)):
                slot, fits = self._reserve(mine, len(candidates), capacity)
                with when(fits):
                    target = output.at(slot)
                    for candidate, ok in zip(candidates, passes, strict=True):
                        target.set(0, candidate, ok)
                        target = View(add_where(ok, target.address, WIDE.size), WIDE)

        source(visit)
        sync_block()
        with when(thread_index() == 0):
            self.mailbox[0] = self.counter[0]
            self.counter[0] = Int32(0)
        sync_block()
        return self.mailbox[0]

    def _reserve(self, mine: Int32, most: int, capacity: Int32) -> tuple[Int32, Boolean]:
        """Claims `mine` <= `most` slots per lane with one atomic per warp."""
        upto = count_upto(mine != 0) if most == 1 else running_sum(mine)
        # With an address that it knows to be uniform, the assembler would repeat the sum.
        behind = WARP - 1 - lane_index()
        start = self.counter.of(BYTE).fetch_add(behind, upto, behind == 0)
        stop = shuffle_from(start, WARP - 1) + upto
        return stop - mine, stop <= capacity

    def narrow(
        self, source: Source, bound: Int64, peak: Int64, total: Int32, k: Int32, room: Int32
    ) -> Int64:
        """Raises `bound`, which at most `total` candidates reach, until k to `room` of them do.

        Each pass divides the range that holds the k-th into 256 bins, starting from the range up
        to `peak`. The top bin also takes everything above the range.

        This is a second form of `RadixSelect`, which would add passes here. A row's ends may exceed
        `peak`, so it would widen its bins to all 64 bits whenever ties put the k-th in the top bin.
        """
        low, shift, reached = Var(bound), Var(bit_length(peak - bound)), Var(total)
        with repeat(lambda: reached.value > room):
            shift.value = maximum(shift.value - DIGIT_BITS, 0)

            def visit(candidates: Sequence[Int64], real: Sequence[Boolean]) -> None:
                for candidate, ok in zip(candidates, real, strict=True):
                    distance = Uint64(candidate - low.value) >> Uint64(shift.value)
                    digit = choose(distance < Uint64(MOST_BINS), Int32(distance), MOST_BINS - 1)
                    counted = ok & (candidate >= low.value)
                    self.histogram.current.increment(choose(counted, digit, MOST_BINS))

            source(visit)
            picked = self.histogram.pick(k)
            reached.value = picked.above + picked.inside
            low.value = low.value + (Int64(picked.digit) << Int64(shift.value))
        return low.value


class Survivors:
    """The candidates that reach a rising bound, kept in one of two lists of `capacity` each."""

    def __init__(
        self,
        selector: Selector,
        lists: tuple[View, View],
        capacity: Int32,
        k: Int32,
        room: Int32,
        bound: Int64,
        peak: Int64,
    ) -> None:
        self._selector, self._lists, self._capacity = selector, lists, capacity
        self._k, self._room, self._peak = k, room, peak
        self._bound, self._current, self.count = Var(bound), Var(lists[0].address), Var(Int32(0))

    @property
    def list(self) -> View:
        return View(self._current.value, WIDE)

    @property
    def other(self) -> View:
        first, second = self._lists
        return View(first.address + second.address - self._current.value, WIDE)

    def start(self, source: Source, total: Int32) -> None:
        """Raises the bound over the `total` candidates of `source`, and fills the first list."""
        self.count.value = total
        self._narrow(source)
        self._compact(source)

    def advance(self, source: Source) -> None:
        """Fills the other list from `source`, which may read the current one."""
        self._current.value, self.count.value = self.other.address, Int32(0)
        done = Var(Boolean(False))
        with repeat(lambda: ~done.value):  # Twice at most. A loop keeps one copy of the code.
            self._narrow(source)
            self._compact(source)
            done.value = self.count.value <= self._capacity

    def _narrow(self, source: Source) -> None:
        arguments = self._bound.value, self._peak, self.count.value, self._k, self._room
        self._bound.value = self._selector.narrow(source, *arguments)

    def _compact(self, source: Source) -> None:
        arguments = self._bound.value, self.list, self._capacity
        self.count.value = self._selector.compact(source, *arguments)
