"""Prefix sums over a block, with the records and the barriers of reduce.py."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean

from kernels.primitives.block.reduce import BlockReduce, warp_number
from kernels.primitives.dsl.flow import Var, when
from kernels.primitives.dsl.threads import WARP
from kernels.primitives.warp.collective import over_warp, running_sum, shuffle_from, sum_before


class Scan(NamedTuple):
    """The exclusive prefix sum of an integer. Whole warps must call its methods."""

    in_warp: Any  # Over the lanes before this one.
    by_warp: Any  # In lane i, over warp i. With one warp, over the lanes through this one.
    warps: int

    def before_warp(self) -> Any:
        return sum_before(self.by_warp, warp_number()) if self.warps > 1 else type(self.by_warp)(0)

    def before(self) -> Any:
        return self.before_warp() + self.in_warp

    def total(self) -> Any:
        if self.warps == 1:
            return shuffle_from(self.by_warp, WARP - 1)
        return over_warp(self.by_warp, "add", self.warps)


class BlockScan(BlockReduce):
    def scan(
        self, *values: Any, among: Boolean | None = None, by_warps: Sequence[Any] = ()
    ) -> list[Scan]:
        """If the block has more warps than records, `among` holds in the warps that count.

        The scans of `by_warps` follow. They spare the shuffles, and know only `before_warp`.
        """
        upto = Var([*values, *by_warps])
        with when(Boolean(True) if among is None else among):
            upto.value = [*map(running_sum, values), *(over_warp(it, "add") for it in by_warps)]
        by_warp = self._exchange(upto.value, among=among) if self.warps > 1 else upto.value
        sums = zip([*values, *by_warps], upto.value, by_warp, strict=True)
        return [Scan(through - value, it, self.warps) for value, through, it in sums]

    def before_warp(self, *values: Any) -> list[Any]:
        """The sums over the earlier warps, of integers that each warp agrees on."""
        return [sum_before(it, warp_number()) for it in self._exchange(values)]
