"""The operations of `kernels.networks.LaneTopK` on a real warp."""

from cutlass import Int32

from kernels.device.collective import lane_index, shuffle
from kernels.device.flow import select
from kernels.device.scalar import asm, instruction, maximum, minimum
from kernels.encoding import INT_MIN


class WarpOps:
    """Comparators on 32-bit keys.

    Min and max share one pipe that runs at half the issue rate, while the multiplier sits idle.
    So `offload` percent of the comparators take their second output from multiply-adds.
    """

    def __init__(self, offload: int) -> None:
        self.offload = offload
        # A 1 that the compiler cannot see, or it would turn the multiply-adds back into adds.
        self.one = asm("mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;", [Int32], [])[0]
        self.best_loser = self.lowest()  # The best key this lane dropped; free unless it is read.
        self._credit = 0

    def _offloads_next(self) -> bool:
        carry, self._credit = divmod(self._credit + self.offload, 100)
        return bool(carry)

    def add(self, value: Int32, constant: int) -> Int32:
        """An add that stays on the multiplier."""
        return instruction("mad.lo.s32", Int32, self.one, constant, value)

    def lowest(self) -> Int32:
        return Int32(INT_MIN)

    def exchange(self, a: Int32, b: Int32) -> tuple[Int32, Int32]:
        larger = maximum(a, b)
        if not self._offloads_next():
            return larger, minimum(a, b)
        total = instruction("mad.lo.s32", Int32, a, self.one, b)
        return larger, instruction("mad.lo.s32", Int32, larger, -self.one, total)

    def contest(self, a: Int32, b: Int32) -> Int32:
        self.best_loser = maximum(self.best_loser, minimum(a, b))
        return maximum(a, b)

    def shuffle(self, key: Int32, mask: int) -> Int32:
        return shuffle("bfly", key, mask)

    def keep(self, mine: Int32, theirs: Int32, bit: int) -> Int32:
        wants_smaller = (lane_index() & bit) != 0
        if not self.offload:
            return select(wants_smaller, minimum(mine, theirs), maximum(mine, theirs))
        text = "{.reg .pred p; setp.gt.xor.s32 p, $1, $0, $2; @p mul.lo.s32 $0, $1, $3;}"
        return asm(text, [Int32], [theirs, wants_smaller, self.one], initial=[mine])[0]
