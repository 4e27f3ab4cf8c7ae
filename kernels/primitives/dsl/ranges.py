"""The range of each row to select from, from the caller's `starts` and `lengths`."""

from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.scalar import maximum, minimum
from kernels.primitives.dsl.views import WORD, View


class Ranges(NamedTuple):
    starts: Int64  # The address of a word per row, or 0 if there are none.
    lengths: Int64
    n: Int64

    @property
    def given(self) -> Boolean:
        return (self.starts | self.lengths) != 0

    def of(self, row: Int32 | Int64) -> tuple[Int32, Int64]:
        """The first index and the length, clipped to the row whatever the caller gave."""
        extent = Var([Int32(0), self.n])
        with when(self.given):
            start = View(self.starts, WORD).get(row, self.starts != 0, 0)
            length = View(self.lengths, WORD).get(row, self.lengths != 0, 0)
            stop = choose(self.lengths != 0, minimum(Int64(start) + Int64(length), self.n), self.n)
            first = maximum(start, 0)
            extent.value = [first, maximum(stop - Int64(first), Int64(0))]
        first, length = extent.value
        return first, length

    def prefetch(self, row: Int64) -> None:
        for address in (self.starts, self.lengths):
            with when(address != 0):
                View(address, WORD).prefetch(row)
