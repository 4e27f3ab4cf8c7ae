"""Reductions over a block or a cluster: first within each warp, and then over the warps.

    warps     | 3 1 4 | 1 5 9 | 2 6 5 |
    records       8      15      13          one barrier later, lane i of every warp holds record i

Every thread of the block must make each call. A call that could overwrite records while they are
still being read starts with one more barrier, its *guard*. Only a first call outside any loop, or
one through `unguarded`, has none.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from cutlass import Boolean, Int32

from kernels.primitives.block.cluster import Cluster
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.threads import LOG_WARP, WARP, lane_index, sync_block, thread_index
from kernels.primitives.dsl.tracing import in_loop
from kernels.primitives.dsl.views import View, record, words
from kernels.primitives.warp.collective import Combine, over_warp, reduce_run, shuffle_xor


def warp_number() -> Int32:
    """Where no branch depends on the result, this spares the latency of `warp_index`."""
    return thread_index() >> LOG_WARP


@dataclass(frozen=True)
class BlockReduce:
    records: View  # One for each warp, and after them one for the cluster to read.
    warps: int
    _guards: bool = True
    _used: set[str] = field(default_factory=set)  # The scopes of the calls traced so far.

    @classmethod
    def take(cls, arena: Arena, threads: int, width: int = 1) -> Self:
        """For records of up to `width` words, a power of two."""
        warps = threads // WARP
        return cls(arena.take(words(width), warps + 1, whole_chunks=True), warps)

    @property
    def unguarded(self) -> Self:
        """For a caller whose own barriers lie between any two calls."""
        return replace(self, _guards=False)

    def alternating(self, parity: Int32) -> Self:
        """Uses one word of each record. If calls alternate words, each one guards the next."""
        word = View(self.records.address + 4 * parity, self.records.item)
        return replace(self.unguarded, records=word)

    def reduce(self, *steps: tuple[str, Any], cluster: Cluster | None = None) -> list[Any]:
        """For each ("add", "min" or "max", value), its result over the block or the cluster."""
        hows = [how for how, _ in steps]
        results = [over_warp(value, how) for how, value in steps]
        if self.warps > 1:
            by_warp = zip(hows, self._exchange(results), strict=True)
            results = [over_warp(it, how, self.warps) for how, it in by_warp]
        if cluster is None:
            return results
        totals = Var(results)
        with when(cluster.size > 1):
            totals.value = [
                over_warp(choose(lane_index() < cluster.size, it, 0) if how == "add" else it, how)
                for how, it in zip(hows, self.all_gather(cluster, results), strict=True)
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
            source = (warp_number() & ~in_run) | (lane_index() & in_run)
            (by_warp,) = self._exchange([total.value], source)
            total.value = reduce_run(by_warp, combine, shift - LOG_WARP)
        return total.value

    def all_gather(self, cluster: Cluster, values: Sequence[Any]) -> list[Any]:
        """From values that a block agrees on: in lane i, those of block i modulo their count."""
        if self._needs_guard("cluster"):
            cluster.sync()
        mine = self.records.at(self.warps).of(record(values))
        mine.set(0, values, thread_index() == 0)
        cluster.sync()
        return cluster.read(mine, lane_index() & (cluster.size - 1), Boolean(True))

    def _exchange(
        self, values: Sequence[Any], source: Int32 | None = None, among: Boolean | None = None
    ) -> list[Any]:
        """The values of the last lane of warp `source`, which by default is this lane's number."""
        if self._needs_guard("block"):
            sync_block()
        item = record(values)
        is_last = lane_index() == WARP - 1
        assert item.size <= self.records.item.size
        mine = self.records.at(warp_number()).of(item)
        mine.set(0, values, is_last if among is None else is_last & among)
        sync_block()
        source = lane_index() & (self.warps - 1) if source is None else source
        return self.records.at(source).of(item).get()

    def _needs_guard(self, scope: str) -> bool:
        is_reused = scope in self._used or in_loop()
        self._used.add(scope)
        return is_reused and self._guards
