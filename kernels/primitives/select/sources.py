"""Where radix select gets its keys: a row, and each warp's run of it or of a list."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.encoding import QUAD, Format
from kernels.primitives.block.cluster import RowSplit
from kernels.primitives.block.compaction import Partition
from kernels.primitives.dsl.flow import choose, loop, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below, shift_right, unsigned_minimum
from kernels.primitives.dsl.threads import WARP, lane_index, warp_index
from kernels.primitives.dsl.views import View, element, words
from kernels.primitives.warp.ends import Ends

Visitor = Callable[[Int32], None]
Source = Callable[[Visitor], None]  # Shows each key once, with 16-bit ones shifted down.


def show_keys(packed: list[Int32], order: Order, fmt: Format, visit: Visitor) -> None:
    for key in order.keys(packed, fmt):
        visit(key >> fmt.low_bits)


class Row(NamedTuple):
    """The elements in range. Like every count here, the length is unsigned."""

    elements: View
    first: Int32
    length: Int32
    order: Order

    @classmethod
    def of(cls, fmt: Format, x: Pointer, index: Int32, ranges: Ranges, order: Order) -> "Row":
        first, length = ranges.of(index)
        elements = View(x, element(fmt)).row(index, ranges.n).at(first).held()
        return cls(elements, first, Int32(length), order)

    def needs_select(self, k: Int32) -> Boolean:
        return (k != 0) & below(k, self.length)

    def partition(self, split: RowSplit) -> Partition:
        return Partition.of(self.elements, self.first, self.length, split)


class Entry(NamedTuple):
    offset: Int32  # In the whole that the warps divide.
    real: Boolean
    element: Int32


@dataclass(frozen=True)
class Run:
    """One warp's contiguous slice of up to 2**31 elements, in shared or global memory."""

    fmt: Format
    elements: View
    first: Int32  # The slice's offset in the whole.
    length: Int32
    order: Order
    loads: int = 4  # Quads in flight from global memory: more hide latency and cost registers.

    @classmethod
    def of_warp(cls, fmt: Format, threads: int, whole: View, length: Int32, order: Order) -> "Run":
        step = threads // WARP * QUAD
        size = shift_right(length + (step - 1), step.bit_length() - 1) * QUAD
        first = unsigned_minimum(warp_index() * size, length & -QUAD)
        mine = choose(below(warp_index() * size, length), unsigned_minimum(length - first, size), 0)
        return cls(fmt, whole.at(first), first, mine, order)

    @property
    def _is_global(self) -> bool:
        return isinstance(self.elements.address, Int64)

    def keys(self, visit: Visitor) -> None:
        self._scan(
            lambda quad: show_keys(quad, self.order, self.fmt, visit),
            lambda bits: visit(self.order.key(bits) >> self.fmt.low_bits),
        )

    def each(self, visit: Visitor) -> None:
        """Shows the elements themselves."""

        def unpack(quad: list[Int32]) -> None:
            for word in quad:
                for bits in (word,) if self.fmt.size == 4 else (word << 16, word):
                    visit(bits)

        self._scan(unpack, visit)

    def _scan(self, on_quad: Callable[[list[Int32]], None], on_element: Visitor) -> None:
        """Aligned quads first, and then the few elements before and after them."""
        lane = lane_index()
        loads = self.loads if self._is_global else 1
        skew = self.elements.misalignment() if self._is_global else Int32(0)
        ends = Ends.of(skew, self.length, QUAD)
        quads = self.elements.at(ends.head).of(words(self.fmt.size))
        count = ends.whole >> 2
        for first in loop(lane, count, WARP * loads):
            mine = quads.at(first)
            real = [first + WARP * i < count for i in range(1, loads)]
            loaded = [mine.get(), *(mine.get(WARP * i, ok) for i, ok in enumerate(real, 1))]
            on_quad(loaded[0])
            for ok, quad in zip(real, loaded[1:], strict=True):
                with when(ok):
                    on_quad(quad)
        offset, exists = ends.taken_by(lane)
        with when(exists):
            on_element(self.elements[offset])

    def in_order(self) -> Iterator[list[Entry]]:
        """A run-time loop over batches. Within one, the lanes hold adjacent entries."""
        loads = 8 if self._is_global else 4
        for first in loop(0, self.length, WARP * loads):
            start = first + lane_index()
            mine = self.elements.at(start)
            left = self.length - start
            steps = range(0, WARP * loads, WARP)
            yield [Entry(self.first + start + i, left > i, mine.get(i, left > i)) for i in steps]
