"""One pass that adds up the mass of a block's logits, and sets aside those near top-p's floor."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, loop, when
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.threads import thread_index
from kernels.primitives.dsl.views import FLOAT, View
from kernels.primitives.warp.collective import any_lane
from kernels.sample import THREADS
from kernels.sample.candidates import Logits
from kernels.sample.settings import Masses

STASH_SLOTS = 32  # Per thread. A warp that needs more reads its logits again.
INFINITE = 0x7F800000  # The level of a logit with no mass.


class Bracket(NamedTuple):
    """The levels with near <= level < far. `near` is the end with the larger logits."""

    near: Int32
    far: Int32


class Stash:
    """The logits above `floor` that lie in a bracket. Until it is filled, it reads the source.

    The floor's own ties, of which there may be any number, count in the sums alone.
    """

    def __init__(
        self, source: Logits, floor: Float32, masses: Masses, bracket: Bracket, memory: View
    ) -> None:
        self._source, self.floor, self.masses, self._bracket = source, floor, masses, bracket
        self._mine = memory.of(FLOAT).at(thread_index())
        self._count = Var(Int32(STASH_SLOTS + 1))
        self.mass = Var(Int64(0))  # This thread's.
        self.mass_above = Var(Int64(0))  # How much of it lies before the bracket.

    def fill(self) -> None:
        count, masses = self._count, self.masses

        def add(logit: Float32) -> None:
            level = masses.level(logit)
            mass = masses.at(choose(logit >= self.floor, level, INFINITE))
            self.mass.value += mass
            self.mass_above.value += choose(level < self._bracket.near, mass, 0)
            is_inside = self._holds(logit)
            self._mine.set(count.value * THREADS, logit, is_inside & (count.value < STASH_SLOTS))
            count.value = ptx.add_where(is_inside, count.value, 1)

        count.value = Int32(0)
        self._source(add)

    def logits(self, visit: Callable[[Float32], None]) -> None:
        def visit_inside(logit: Float32) -> None:
            with when(self._holds(logit)):
                visit(logit)

        overflowed = any_lane(self._count.value > STASH_SLOTS)
        with when(overflowed):
            self._source(visit_inside)
        for slot in loop(0, choose(overflowed, Int32(0), self._count.value)):
            visit(self._mine[slot * THREADS])

    def _holds(self, logit: Float32) -> Boolean:
        near, far = self._bracket
        return (logit > self.floor) & below(self.masses.level(logit) - near, far - near)
