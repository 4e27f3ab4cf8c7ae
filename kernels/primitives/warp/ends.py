"""The few elements at the ends of a run, which lie outside its whole aligned units."""

from typing import NamedTuple

from cutlass import Boolean, Int32

from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.scalar import below, unsigned_minimum


class Ends(NamedTuple):
    """Counts are unsigned.

    | . . h h | w w w w | w w w w | t . . . |        a head of 2, and 8 in whole units
    """

    head: Int32
    whole: Int32
    length: Int32

    @classmethod
    def of(cls, start: Int32, length: Int32, unit: int) -> "Ends":
        """`start` counts from any boundary of a unit, whose size is a power of two up to 16."""
        head = unsigned_minimum(-start & (unit - 1), length)
        return cls(head, (length - head) & -unit, length)

    def taken_by(self, lane: Int32) -> tuple[Int32, Boolean]:
        """An offset from the run's start, and whether it exists. A warp's lanes cover both ends."""
        offset = choose(lane < self.head, lane, lane + self.whole)
        return offset, below(offset, self.length)
