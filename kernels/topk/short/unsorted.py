"""Unsorted top-k of rows that fit in shared memory, or their mask thresholds.

    row         5 2 7 5 6 5        k = 4
    survivors   5 . 7 5 6 .        the sieve of sifting.py runs until just k are left
    winners     5 7 5 6            listed in shared memory, and stored in index order
    threshold   key 5, index 3     for a mask: every higher key wins, and its ties up to that index

Nothing is sorted, so no kernel depends on k, which for a mask may differ from row to row. A range
only leaves some elements out from the start. The rows share a warp, or each has a block.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from kernels.encoding import INT_MAX, Format
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import highest_bit, touch, wait_for_copies
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below, divide, maximum, minimum
from kernels.primitives.dsl.threads import (
    WARP,
    block_index,
    lane_index,
    sync_block,
    sync_warp,
    thread_index,
    warp_index,
)
from kernels.primitives.dsl.views import (
    BYTE,
    CHUNK,
    HALF_WORD,
    SECTOR_BYTES,
    WORD,
    View,
    element,
    raw,
    words,
)
from kernels.primitives.select.results import Results
from kernels.primitives.warp.collective import reduce_lanes, shuffle_from
from kernels.primitives.warp.ends import Ends
from kernels.primitives.warp.swizzle import Swizzled
from kernels.primitives.warp.tiled import TiledKernel, WarpSpace
from kernels.topk.short import BlockSpec
from kernels.topk.short.configurations import estimate
from kernels.topk.short.planes import PLANE, list_marked, ones
from kernels.topk.short.sifting import Lanes, Masks, Sieve, Sifted, Warps

_NO_SLOT = 0xFFFF  # In the list, for a winner that a short range lacks.
_STORES = 4  # Winners that a thread has in flight.


class Call(NamedTuple):
    """The arguments of both kernels."""

    x: Pointer  # (rows, n)
    starts: Pointer  # (rows,), or 0
    lengths: Pointer  # (rows,), or 0
    ks: Pointer  # (rows,): for a mask, each row's own k, from 0 to n; or 0
    results: Results
    n: Int32
    order: Order
    missing: Int32  # The value of a winner that a short range lacks.


class Winners(NamedTuple):
    """The slots in shared memory of some adjacent rows' winners, end to end."""

    slots: View
    rows: Swizzled
    fmt: Format
    threads: int  # That store them.

    def add(self, sieve: Sieve, survivors: Masks, row_start: Int32, first_slot: Int32) -> None:
        mine = self.slots.at(row_start + sieve.threads.before(ones(*survivors)))
        list_marked(survivors, mine, 1, first_slot, 1)

    def store(
        self, call: Call, first: Int64, count: Int32, index_of: Callable[[Int32], Int32]
    ) -> None:
        """Writes `count` winners to the results, from offset `first`. `index_of` may shuffle."""
        item, thread = raw(self.fmt.size), thread_index() & (self.threads - 1)
        steps = range(0, _STORES * self.threads, self.threads)
        indices = View(call.results.indices, WORD).at(first).at(thread).held()
        values = View(call.results.values, item).at(first).at(thread).held()
        for start in loop(0, count, _STORES * self.threads):
            exist = [step < count - start - thread for step in steps]
            mine = self.slots.at(start + thread)
            slots = [mine.get(step, ok, _NO_SLOT) for step, ok in zip(steps, exist, strict=True)]
            for step, slot, ok in zip(steps, slots, exist, strict=True):
                indices.at(start).set(step, choose(slot != _NO_SLOT, index_of(slot), -1), ok)
            with when(call.results.values != 0):
                missing = call.missing >> self.fmt.low_bits
                found = [self.rows.at(it, item).get(0, it != _NO_SLOT, missing) for it in slots]
                for step, value, ok in zip(steps, found, exist, strict=True):
                    values.at(start).set(step, value, ok)


def _threshold(
    sifted: Sifted, first_index: Int32, highest: Callable[[Int32], Int32]
) -> list[Int32]:
    """`highest` takes the maximum over the row's threads."""
    last = Var(Int32(INT_MAX))
    with when(sifted.drops_ties):
        mine = Int32(-1)
        for i, mask in enumerate(sifted.ties):
            mine = choose(mask != 0, first_index + i * PLANE + highest_bit(mask), mine)
        last.value = highest(mine)
    return [sifted.key, last.value]


class UnsortedRows(TiledKernel):
    pads = False

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "issue_slots": estimate(self.spec)}

    def layout(self, arena: Arena, listed: Int32) -> Callable[[Int32], WarpSpace]:  # type: ignore[override]
        """Each warp has its rows, and a list of their winners."""
        size = self.spec.batches * self.batch_bytes
        tiles = arena.take(BYTE, self.spec.warps * size)
        lists = arena.take(HALF_WORD, self.spec.warps * self.batch_rows * listed)
        return lambda warp: WarpSpace(
            lists.at(warp * self.batch_rows * listed), tiles.at(warp * size)
        )

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        call: Call,
        rows: Int64,
        k: Int32,
        listed: Int32,  # For each row: k, or 0 for a mask.
    ) -> None:
        fmt, lanes, n = self.fmt, self.spec.lanes, call.n
        ranges = Ranges(call.starts, call.lengths, Int64(n))
        sieve = Sieve(fmt, call.order, self.segment, Lanes(lanes))
        with self.my_tile(rows, listed) as (tile, window):
            skew = tile.fill(View(call.x, element(fmt)), window.first_row, rows, n, Int32(0))
            first_index = self.lane_in_row() * self.segment - skew
            for first_row in self.batches(window):
                in_tile = self.row_in_tile(first_row)
                row, exists = window.first_row + Int64(in_tile), in_tile < window.rows
                first, length = window.extent(ranges, in_tile)
                mine = minimum(View(call.ks, WORD).get(row, exists & (call.ks != 0), k), length)

                start = minimum(first, n) - first_index
                first_slot = first_row * self.spec.n + lane_index() * self.segment
                segment = partial(tile.read, first_slot, self.segment)
                sifted = sieve.sift(
                    segment, sieve.between(start, start + length), length, mine, mine
                )

                with when(listed == 0):
                    highest = partial(reduce_lanes, combine=maximum, lanes=lanes)
                    threshold = _threshold(sifted, first_index, highest)
                    leads = exists & (self.lane_in_row() == 0)
                    View(call.results.thresholds, words(2)).set(row, threshold, leads)
                if not tile.skews:  # Sorting so short a row costs no more.
                    touch(*call.results, call.missing)
                    continue
                with when(listed != 0):
                    winners = Winners(window.staging, tile.layout, fmt, WARP)
                    winners.add(sieve, sifted.survivors, in_tile * k, first_slot)
                    for rank in loop(mine + self.lane_in_row(), k, lanes):
                        winners.slots[in_tile * k + rank] = Int32(_NO_SLOT)
                    sync_warp()
                    index_of = partial(self.index_of, first_slot - first_index)
                    winners.store(call, window.first_row * Int64(k), window.rows * k, index_of)

    def index_of(self, origin: Int32, slot: Int32) -> Int32:
        """Each lane knows the `origin` of its own row: the slot of index 0."""
        if self.batch_rows > 1:
            origin = shuffle_from(origin, divide(slot, self.segment)[0])
        return slot - origin


class Shared(NamedTuple):
    row: Swizzled
    scanner: BlockScan
    slots: View


class UnsortedBlock(Kernel):
    def __init__(self, spec: BlockSpec, fmt: Format) -> None:
        self.fmt, self.threads, self.capacity = fmt, spec.lanes, spec.n
        self.spec, self.segment = spec, spec.n // spec.lanes

    def facts(self) -> dict[str, Any]:
        planning = {"issue_slots": estimate(self.spec), "rows_per_block": 1, "skews": True}
        return {**super().facts(), **planning}

    def layout(self, arena: Arena, listed: Int32) -> Shared:
        size = self.fmt.size
        row = Swizzled(arena.take(BYTE, self.capacity * size), self.segment * size)
        return Shared(row, BlockScan.take(arena, self.threads, 2), arena.take(HALF_WORD, listed))

    @cute.kernel(preprocess=False)
    def kernel(self, call: Call, k: Int32, listed: Int32) -> None:
        fmt, row = self.fmt, block_index()
        shared = self.layout(Arena.of_block(), listed)
        first, in_range = Ranges(call.starts, call.lengths, Int64(call.n)).of(row)
        length = Int32(in_range)
        mine = minimum(View(call.ks, WORD).get(row, call.ks != 0, k), length)
        skew = self.fill(shared.row, View(call.x, raw(fmt.size)).row(row, call.n).at(first), length)

        def segment() -> list[Int32]:
            chunks = shared.row.run(first_slot, raw(fmt.size), self.segment)
            return [word for chunk in chunks for word in chunk.of(CHUNK).get()]

        sieve = Sieve(fmt, call.order, self.segment, Warps(shared.scanner))
        first_slot = thread_index() * self.segment
        real = sieve.between(skew - first_slot, skew + length - first_slot)
        sifted = sieve.sift(segment, real, length, mine, room=mine)

        with when(listed == 0):
            first_index = first + first_slot - skew
            found = _threshold(
                sifted, first_index, lambda it: shared.scanner.reduce(("max", it))[0]
            )
            View(call.results.thresholds, words(2)).set(row, found, thread_index() == 0)
        with otherwise():
            winners = Winners(shared.slots, shared.row, fmt, self.threads)
            winners.add(sieve, sifted.survivors, Int32(0), first_slot)
            for rank in loop(mine + thread_index(), k, self.threads):
                winners.slots[rank] = Int32(_NO_SLOT)
            sync_block()
            winners.store(call, Int64(row) * Int64(k), k, lambda slot: slot + (first - skew))

    def fill(self, layout: Swizzled, source: View, length: Int32) -> Int32:
        """Copies the range, and returns its skew. That is from a sector if there is room."""
        per_chunk, thread = self.fmt.per_chunk, thread_index()
        skew = source.misalignment(SECTOR_BYTES)
        skew = choose(skew + length <= self.capacity, skew, source.misalignment())
        ends = Ends.of(skew, length, per_chunk)
        first = warp_index() * (WARP * self.segment)  # Each warp copies its own segments.
        part = Swizzled(layout.memory.at(first * self.fmt.size), layout.segment_bytes)
        slot = first + lane_index() * per_chunk
        mine = source.at(slot - skew).of(CHUNK).held()
        for step, chunk_at in part.across_lanes(WARP * self.segment // per_chunk):
            is_whole = below(slot - skew - ends.head + step * per_chunk, ends.whole)
            chunk_at.start_copy(mine.at(step), is_whole)
        offset, exists = ends.taken_by(thread)
        with when(exists):
            layout.at(skew + offset, source.item)[0] = source[offset]
        wait_for_copies()
        sync_block()
        return skew
