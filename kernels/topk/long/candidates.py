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
from kernels.primitives.dsl.ptx import add_where, opaque_one
from kernels.primitives.dsl.scalar import bit_length, count, maximum
from kernels.primitives.dsl.threads import sync_block, thread_index
from kernels.primitives.dsl.views import WIDE, WORD, Item, View

Visitor = Callable[[Sequence[Int64], Sequence[Boolean]], None]  # (candidates, which are real)
Source = Callable[[Visitor], None]  # Shows each candidate once.


class Candidate(NamedTuple):
    label: Int32
    key: Int32


CANDIDATE = Item(8, lambda loaded: Candidate(*loaded))  # Lists compare them as `WIDE` integers.


def digit_of(candidate: Int64, low: Int64, shift: Int32) -> Int32:
    """Its bin, among bins of 2**shift from `low` up. The last one runs on."""
    distance = Uint64(candidate - low) >> Uint64(shift)
    return choose(distance < Uint64(MOST_BINS), Int32(distance), MOST_BINS - 1)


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
        # Few lanes add at once. If the assembler saw one address, it would first sum over the warp.
        counter = self.counter.at(opaque_one() - 1)

        def visit(candidates: Sequence[Int64], real: Sequence[Boolean]) -> None:
            passes = [ok & (c >= bound) for c, ok in zip(candidates, real, strict=True)]
            mine = count(passes)
            with when(mine != 0):
                slot = counter.fetch_add(0, mine)
                with when(slot + mine <= capacity):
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
                    digit = digit_of(candidate, low.value, shift.value)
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
        self._k, self._room, self.peak = k, room, peak
        self._bound, self._current, self.count = Var(bound), Var(lists[0].address), Var(Int32(0))

    @property
    def bound(self) -> Int64:
        return self._bound.value

    @property
    def list(self) -> View:
        return View(self._current.value, WIDE)

    @property
    def other(self) -> View:
        first, second = self._lists
        return View(first.address + second.address - self._current.value, WIDE)

    def raise_bound(self, source: Source, total: Int32) -> None:
        """Raises it until few of the source's candidates reach it, of at most `total` now."""
        arguments = self._bound.value, self.peak, total, self._k, self._room
        self._bound.value = self._selector.narrow(source, *arguments)

    def start(self, source: Source, total: Int32) -> None:
        """Fills the current list. A `total` of 0 expects few candidates to reach the bound."""
        self.count.value = total
        done = Var(Boolean(False))
        with repeat(lambda: ~done.value):  # Twice at most. A loop keeps one copy of the code.
            self.raise_bound(source, self.count.value)
            arguments = self._bound.value, self.list, self._capacity
            self.count.value = self._selector.compact(source, *arguments)
            done.value = self.count.value <= self._capacity

    def advance(self, source: Source) -> None:
        """Fills the other list from `source`, which may read the current one."""
        self._current.value = self.other.address
        self.start(source, Int32(0))
