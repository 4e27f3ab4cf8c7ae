"""Block-wide selection among 64-bit candidates, in shared memory.

A candidate's high word is its key and its low word falls as its position rises, so no two are
equal and a larger one is better. The order in which threads arrive never changes a result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, Uint64

from kernels.device.collective import (
    WARP,
    any_lane,
    count_upto,
    lane_index,
    running_sum,
    shuffle,
    sync_block,
    warp_index,
)
from kernels.device.flow import Var, repeat, select, when
from kernels.device.memory import fetch_add, increment, load, store, store_wide
from kernels.device.scalar import add_where, count, instruction, maximum, thread_index

Visitor = Callable[[Sequence[Int64], Sequence[Boolean]], None]  # (candidates, which are real)
Source = Callable[[Visitor], None]  # Shows each candidate once, to whole warps at a time.

_DIGIT_BITS = 8
_BINS = 1 << _DIGIT_BITS
_BINS_PER_LANE = _BINS // WARP
SELECTOR_BYTES = 4 * _BINS + 16


@dataclass(frozen=True)
class Selector:
    """A histogram, a counter and a mailbox. The first two are zero between calls."""

    base: Int32
    threads: int

    @property
    def _counter(self) -> Int32:
        return self.base + 4 * _BINS

    @property
    def _discard(self) -> Int32:
        """Counts what belongs in no bin, which is cheaper than a branch."""
        return self._counter + 4

    @property
    def _mailbox(self) -> Int32:
        return self._counter + 8

    def clear(self) -> None:
        """Call once, before a barrier."""
        for first in range(0, SELECTOR_BYTES // 4, self.threads):
            word = thread_index() + first
            store(self.base + 4 * word, [Int32(0)], word < SELECTOR_BYTES // 4)

    def collect(self, source: Source, bound: Int64, address: Int32, capacity: Int32) -> Int32:
        """Counts the candidates at or above `bound`. If they fit, they are all at `address`."""

        def visit(candidates: Sequence[Int64], real: Sequence[Boolean]) -> None:
            passes = [ok & (c >= bound) for c, ok in zip(candidates, real, strict=True)]
            mine = count(passes)
            with when(any_lane(mine != 0)):
                slot, fits = self._reserve(mine, len(candidates), capacity)
                with when(fits):
                    place = address + 8 * slot
                    for candidate, ok in zip(candidates, passes, strict=True):
                        store_wide(place, candidate, ok)
                        place = add_where(ok, place, 8)

        source(visit)
        sync_block()
        with when(thread_index() == 0):
            store(self._mailbox, load(self._counter, 4))
            store(self._counter, [Int32(0)])
        sync_block()
        return load(self._mailbox, 4)[0]

    def _reserve(self, mine: Int32, most: int, capacity: Int32) -> tuple[Int32, Boolean]:
        """Claims `mine` <= `most` slots a lane with one atomic a warp."""
        upto = count_upto(mine != 0) if most == 1 else running_sum(mine)
        # With an address that it knows to be uniform, the assembler would repeat the sum.
        behind = WARP - 1 - lane_index()
        start = fetch_add(self._counter + behind, upto, behind == 0)
        stop = shuffle("idx", start, WARP - 1) + upto
        return stop - mine, stop <= capacity

    def narrow(
        self, source: Source, bound: Int64, peak: Int64, total: Int32, k: Int32, room: Int32
    ) -> Int64:
        """Raises `bound`, which at most `total` candidates reach, until k to `room` of them do.

        Each pass cuts the range that holds the k-th into 256 bins, starting from the range up
        to `peak`. The top bin also takes everything above the range.
        """
        spread = 64 - instruction("clz.b64", Int32, peak - bound)
        low, shift, reached = Var(bound), Var(spread), Var(total)
        with repeat(lambda: reached.value > room):
            shift.value = maximum(shift.value - _DIGIT_BITS, 0)

            def visit(candidates: Sequence[Int64], real: Sequence[Boolean]) -> None:
                for candidate, ok in zip(candidates, real, strict=True):
                    distance = Uint64(candidate - low.value) >> Uint64(shift.value)
                    digit = select(distance < Uint64(_BINS), Int32(distance), _BINS - 1)
                    counted = ok & (candidate >= low.value)
                    increment(select(counted, self.base + 4 * digit, self._discard))

            source(visit)
            digit, reached.value = self._find_crossing(k)
            low.value = low.value + (Int64(digit) << Int64(shift.value))
        return low.value

    def _find_crossing(self, k: Int32) -> list[Int32]:
        """The highest bin with k candidates in or above it, and their number. Clears the bins."""
        sync_block()
        with when(warp_index() == 0):
            first = _BINS - _BINS_PER_LANE * (lane_index() + 1)
            bins = load(self.base + 4 * first, 4 * _BINS_PER_LANE)
            store(self.base + 4 * first, [Int32(0)] * _BINS_PER_LANE)
            mine = sum(bins[1:], bins[0])
            upto = running_sum(mine)
            digit, reached, remaining = first, upto, upto
            for i in range(1, _BINS_PER_LANE):
                remaining = remaining - bins[i - 1]
                digit = select(remaining >= k, first + i, digit)
                reached = select(remaining >= k, remaining, reached)
            store(self._mailbox, [digit, reached], (upto >= k) & (upto - mine < k))
        sync_block()
        return load(self._mailbox, 8)


class Survivors:
    """The candidates that reach a rising bound, kept in one of two lists of `capacity` each."""

    def __init__(
        self,
        selector: Selector,
        lists: Int32,
        capacity: Int32,
        k: Int32,
        room: Int32,
        bound: Int64,
        peak: Int64,
    ) -> None:
        self._selector, self._lists, self._capacity = selector, lists, capacity
        self._k, self._room, self._peak = k, room, peak
        self._bound, self.address, self.count = Var(bound), Var(lists), Var(Int32(0))

    @property
    def other(self) -> Int32:
        return 2 * self._lists + 8 * self._capacity - self.address.value

    def start(self, source: Source, total: Int32) -> None:
        """Raises the bound over the `total` candidates of `source`, and fills the first list."""
        self.count.value = total
        self._narrow(source)
        self._collect(source)

    def advance(self, source: Source) -> None:
        """Fills the other list from `source`, which may read the current one."""
        self.address.value, self.count.value = self.other, Int32(0)
        done = Var(Boolean(False))
        with repeat(lambda: ~done.value):  # Twice at most. A loop keeps one copy of the code.
            self._narrow(source)
            self._collect(source)
            done.value = self.count.value <= self._capacity

    def _narrow(self, source: Source) -> None:
        arguments = self._bound.value, self._peak, self.count.value, self._k, self._room
        self._bound.value = self._selector.narrow(source, *arguments)

    def _collect(self, source: Source) -> None:
        arguments = self._bound.value, self.address.value, self._capacity
        self.count.value = self._selector.collect(source, *arguments)
