"""The operations of `networks.LaneTopK` on a real warp."""

from cutlass import Int32

from kernels.encoding import INT_MIN
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.scalar import maximum, minimum
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.warp.collective import shuffle_xor


class WarpOps:
    """Comparators on 32-bit keys.

    Min and max share one pipe that runs at half the issue rate, while the multiplier sits idle.
    So `offload` percent of the comparators take their second output from multiply-adds.
    """

    def __init__(self, offload: int) -> None:
        self.offload = offload
        # With a plain 1, the compiler would turn the multiply-adds back into adds.
        self.one = ptx.opaque_one()
        self.best_loser = self.lowest()  # The best key this lane dropped; free unless it is read.
        self._lane = lane_index()
        self._credit = 0

    def _offloads_next(self) -> bool:
        carry, self._credit = divmod(self._credit + self.offload, 100)
        return bool(carry)

    def add(self, value: Int32, constant: int) -> Int32:
        """An add that stays on the multiplier."""
        return ptx.multiply_add(self.one, constant, value)

    def lowest(self) -> Int32:
        return Int32(INT_MIN)

    def exchange(self, a: Int32, b: Int32) -> tuple[Int32, Int32]:
        larger = maximum(a, b)
        if not self._offloads_next():
            return larger, minimum(a, b)
        total = ptx.multiply_add(a, self.one, b)
        return larger, ptx.multiply_add(larger, -self.one, total)

    def contest(self, a: Int32, b: Int32) -> Int32:
        self.best_loser = maximum(self.best_loser, minimum(a, b))
        return maximum(a, b)

    def shuffle(self, key: Int32, mask: int) -> Int32:
        return shuffle_xor(key, mask)

    def keep(self, mine: Int32, theirs: Int32, bit: int) -> Int32:
        wants_smaller = (self._lane & bit) != 0
        if not self.offload:
            return choose(wants_smaller, minimum(mine, theirs), maximum(mine, theirs))
        return ptx.keep_by_multiplying(mine, theirs, wants_smaller, self.one)
