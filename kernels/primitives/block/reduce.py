"""Reductions and scans over a block. Each warp combines its lanes, and the warps then meet.

    warps     | 3 1 4 | 1 5 9 | 2 6 5 |
    records       8      15      13          one barrier later, lane i of every warp holds record i

Every thread of the block must take part, and a barrier must pass before a meeting is used again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Int32

from kernels.primitives.block.cluster import Team
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import thread_index
from kernels.primitives.dsl.views import View, record, words
from kernels.primitives.warp.collective import (
    LOG_WARP,
    WARP,
    Combine,
    lane_index,
    over_warp,
    reduce_run,
    running_sum,
    shuffle_from,
    shuffle_xor,
    sum_before,
    sync_block,
)


def _warp() -> Int32:
    """No branch depends on it here, so it spares the latency of `warp_index`."""
    return thread_index() >> LOG_WARP


class Scan(NamedTuple):
    """The sums of an integer over the threads. Whole warps must ask for them."""

    in_warp: Any  # Over the lanes before this one.
    by_warp: Any  # In lane i, over warp i. With one warp, over the lanes through this one.
    warps: int

    def before_warp(self) -> Any:
        return sum_before(self.by_warp, _warp()) if self.warps > 1 else type(self.by_warp)(0)

    def before(self) -> Any:
        return self.before_warp() + self.in_warp

    def total(self) -> Any:
        if self.warps == 1:
            return shuffle_from(self.by_warp, WARP - 1)
        return over_warp(self.by_warp, "add", self.warps)


class Meeting(NamedTuple):
    records: View  # One for each warp, and after them one that the team may read at any time.
    warps: int

    @classmethod
    def take(cls, arena: Arena, threads: int, width: int = 1) -> "Meeting":
        """For records of up to `width` words, a power of two."""
        warps = threads // WARP
        return cls(arena.take(words(width), warps + 1, whole_chunks=True), warps)

    def at_word(self, word: Int32) -> "Meeting":
        """A meeting of its own, in one word of each record."""
        return self._replace(records=View(self.records.address + 4 * word, self.records.item))

    def reduce(self, *steps: tuple[str, Any], team: Team | None = None) -> list[Any]:
        """For each ("add", "min" or "max", value), its result over the block or the team."""
        hows = [how for how, _ in steps]
        results = [over_warp(value, how) for how, value in steps]
        if self.warps > 1:
            by_warp = self._exchange(results)
            results = [
                over_warp(it, how, self.warps) for how, it in zip(hows, by_warp, strict=True)
            ]
        if team is None:
            return results
        totals = Var(results)
        with when(team.size > 1):
            totals.value = [
                over_warp(choose(lane_index() < team.size, it, 0) if how == "add" else it, how)
                for how, it in zip(hows, self.of_each_block(team, results), strict=True)
            ]
        return totals.value

    def reduce_runs(self, value: Any, combine: Combine, shift: Int32) -> Any:
        """Over each run of 2**shift threads, for a block that holds several rows."""
        total = Var(value)
        for step in range(LOG_WARP):
            theirs = shuffle_xor(total.value, 1 << step)
            total.value = choose(shift > step, combine(total.value, theirs), total.value)
        with when(shift > LOG_WARP):
            in_run = (Int32(1) << (shift - LOG_WARP)) - 1
            (by_warp,) = self._exchange(
                [total.value], (_warp() & ~in_run) | (lane_index() & in_run)
            )
            total.value = reduce_run(by_warp, combine, shift - LOG_WARP)
        return total.value

    def scan(
        self, *values: Any, among: Boolean | None = None, by_warps: Sequence[Any] = ()
    ) -> list[Scan]:
        """If the block is wider than the meeting, `among` holds in the warps that count.

        The scans of `by_warps` follow. They spare the shuffles, and know only `before_warp`.
        """
        upto = Var([*values, *by_warps])
        with when(Boolean(True) if among is None else among):
            upto.value = [*map(running_sum, values), *(over_warp(it, "add") for it in by_warps)]
        by_warp = self._exchange(upto.value, among=among) if self.warps > 1 else upto.value
        parts = zip([*values, *by_warps], upto.value, by_warp, strict=True)
        return [Scan(through - value, it, self.warps) for value, through, it in parts]

    def before_warp(self, *values: Any) -> list[Any]:
        """The sums over the earlier warps, of integers that each warp agrees on."""
        return [sum_before(it, _warp()) for it in self._exchange(values)]

    def of_each_block(self, team: Team, values: Sequence[Any]) -> list[Any]:
        """From values that a block agrees on: in lane i, those of block i modulo their count."""
        mine = self.records.at(self.warps).of(record(values))
        mine.set(0, values, thread_index() == 0)
        team.meet()
        return team.read(mine, lane_index() & (team.size - 1), Boolean(True))

    def _exchange(
        self, values: Sequence[Any], source: Int32 | None = None, among: Boolean | None = None
    ) -> list[Any]:
        """The values of the last lane of warp `source`, which by default is this lane's number."""
        item = record(values)
        is_last = lane_index() == WARP - 1
        assert item.size <= self.records.item.size
        self.records.at(_warp()).of(item).set(
            0, values, is_last if among is None else is_last & among
        )
        sync_block()
        source = lane_index() & (self.warps - 1) if source is None else source
        return self.records.at(source).of(item).get()
