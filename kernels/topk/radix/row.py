"""One row of x, cut to its range."""

from typing import NamedTuple

from cutlass import Boolean, Int32

from kernels.encoding import Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import Part
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.views import View, element


class Row(NamedTuple):
    """The elements in range. Like every count here, the length is unsigned."""

    elements: View
    first: Int32
    length: Int32
    flip: Int32

    @classmethod
    def of(cls, fmt: Format, x: Pointer, index: Int32, ranges: Ranges, smallest: Int32) -> "Row":
        first, length = ranges.of(index)
        elements = View(x, element(fmt)).row(index, ranges.n).at(first).held()
        return cls(elements, first, Int32(length), smallest * fmt.signs)

    def needs_search(self, k: Int32) -> Boolean:
        return (k != 0) & below(k, self.length)

    def part(self, team: Team) -> Part:
        return Part.of(self.elements, self.first, self.length, team)
