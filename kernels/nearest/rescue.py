"""A fixed grid shares out the hard queries in slices, and leaves at once if there are none.

    a hard query's groups   | slice 0 | slice 1 | slice 2 |   a block scans each,
    scratch                 | k best  | k best  | k best  |   and the last to finish merges them

Each slice starts from the k-th cost that refine.py reached. The queries are dealt into bands, so
that a block reads only one band's flags. A flag also counts its query's finished slices.
"""

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from kernels.nearest.pool import compact
from kernels.nearest.refiner import Refiner, Refining, Shared
from kernels.nearest.search import BEFORE_ALL, Query, Search
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import loop, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import divide, maximum, minimum
from kernels.primitives.dsl.threads import block_index, sync_block, thread_index
from kernels.primitives.dsl.views import WIDE, WORD, View

_FLAGS = 4  # That a thread reads. More make larger bands, whose hard queries get more blocks.
_SLICES_PER_BLOCK = 4  # More even out the blocks' work, and leave more to merge.


class Rescue(Refining):
    def layout(self, arena: Arena, capacity: Any, d: Any) -> Any:
        """The band's hard queries, and what a refiner needs."""
        return arena.take(WORD, _FLAGS * self.threads), super().layout(arena, capacity, d)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        search: Search,
        clouds: Int32,
        lists: Int32,  # After two words for each query, scratch has this many of k keys for each.
        blocks: Int32,
    ) -> None:
        self.take_turn()
        total, k = clouds * search.count, search.k
        hard, shared = self.layout(Arena.of_block(), search.capacity, search.d)
        flags = View(search.scratch, WORD, changes=True)
        all_lists = View(search.scratch, WIDE, changes=True).at(total)
        bands = _ceil_div(total, _FLAGS * self.threads)
        helpers = maximum(divide(blocks, bands)[0], 1)  # Blocks for each band.
        for job in loop(block_index(), bands * helpers, blocks):
            helper, band = divide(job, bands)
            size = _ceil_div(total - band, bands)
            found = self._list_hard(shared, hard, flags, band, bands, size)
            with when(found > 0):
                slices, _ = divide(minimum(size * lists, _SLICES_PER_BLOCK * helpers), found)
                slices = maximum(minimum(slices, minimum(helpers, search.groups)), 1)
                for item in loop(helper, found * slices, helpers):
                    # Blocks that run together take the same slice, so its vectors stay in L2.
                    number, which = divide(item, found)

                    def list_of(number: Int32) -> View:
                        """The band shares out the lists of all its queries."""
                        owner, own = divide(which * slices + number, lists)  # noqa: B023
                        return all_lists.row((owner * bands + band) * lists + own, k)  # noqa: B023

                    refiner = Refiner(self, shared, Query(self.spec, search, hard[which]), False)
                    self._slice(refiner, flags, number, slices, list_of)
                    sync_block()

    def _list_hard(
        self, shared: Shared, hard: View, flags: View, band: Int32, bands: Int32, size: Int32
    ) -> Int32:
        """Every block of the band finds the same list, because no flag returns to zero."""
        offsets = [i * self.threads + thread_index() for i in range(_FLAGS)]
        queries = [offset * bands + band for offset in offsets]
        is_hard = [flags.get(q, it < size, 0) != 0 for q, it in zip(queries, offsets, strict=True)]
        return compact(shared.scanner, hard, list(zip(queries, is_hard, strict=True)))

    def _slice(
        self, refiner: Refiner, flags: View, number: Int32, slices: Int32, list_of: Any
    ) -> None:
        pool, k = refiner.pool, refiner.search.k
        limit = refiner.query.limit_reached()
        pool.clear(limit)
        end = refiner.query.end_group(limit)
        length = _ceil_div(end, slices)
        refiner.scan(number * length, minimum((number + 1) * length, end), Int64(BEFORE_ALL))
        for rank in loop(thread_index(), k, self.threads):
            list_of(number)[rank] = pool.key_at(rank)

        ptx.fence_for_other_blocks()
        sync_block()
        arrival = flags.fetch_add(refiner.query.number, Int32(1), thread_index() == 0)
        (arrival,) = refiner.shared.scanner.reduce(("max", arrival))
        sync_block()
        with when(arrival == slices):
            ptx.fence_for_other_blocks()
            pool.clear(limit)
            for first in loop(0, slices * k, self.threads):
                source, rank = divide(first + thread_index(), k)
                exists = source < slices
                is_last = Boolean(first + self.threads >= slices * k)
                pool.offer(list_of(source).get(rank, exists), exists, is_last)
            refiner.write()


def _ceil_div(a: Int32, b: Int32 | int) -> Int32:
    return divide(a + b - 1, b)[0]
