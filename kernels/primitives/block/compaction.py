"""Stream compaction: one pass over a row lists the elements that reach a bound, in index order.

    a step     | warp 0's tile           | warp 1's tile           | ...
    a tile     | lane 0's 32 | lane 1's 32 | ...      copied to shared memory, past the registers
    its hits     0010...01     0000...10              one word per lane

A prefix sum of the hits, over the lanes and then over the warps, gives each its slot in the list.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from kernels.encoding import INT_MAX, Format
from kernels.primitives.block.cluster import RowSplit
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, repeat, when
from kernels.primitives.dsl.keys import Interval, Order, group_key
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below, maximum, shift_right, unsigned_minimum
from kernels.primitives.dsl.threads import WARP, lane_index, sync_block, sync_warp, warp_index
from kernels.primitives.dsl.views import CHUNK, LINE_BYTES, WORD, View, raw
from kernels.primitives.warp.collective import any_lane
from kernels.primitives.warp.ends import Ends
from kernels.primitives.warp.swizzle import Swizzled

_SEGMENT = 32  # Elements per lane, so that its hits fill a word.
TILE = WARP * _SEGMENT
_TILE_SHIFT = TILE.bit_length() - 1


class List(NamedTuple):
    indices: View
    elements: View
    capacity: Int32

    @classmethod
    def take(cls, arena: Arena, fmt: Format, capacity: Int32) -> "List":
        return cls(arena.take(WORD, capacity), arena.take(raw(fmt.size), capacity), capacity)

    def holds(self, count: Int32) -> Boolean:
        return below(count, self.capacity + 1)


class Partition(NamedTuple):
    """A block's slice of its row: whole tiles from a line boundary, but for the row's two ends."""

    elements: View
    first_index: Int32
    length: Int32  # Unsigned.

    @classmethod
    def of(cls, row: View, first_index: Int32, length: Int32, split: RowSplit) -> "Partition":
        skew = row.misalignment(LINE_BYTES)
        size = (shift_right(skew + length - 1, _TILE_SHIFT + split.shift) + 1) * TILE
        first, stop = (
            unsigned_minimum(it * size - skew, length) for it in (split.rank, split.rank + 1)
        )
        first = choose(split.rank == 0, Int32(0), first)
        elements = row.at(Int64(Uint32(first))).held()
        return cls(elements, first_index + first, stop - first)


class Stripes(NamedTuple):
    """Deals a row to its blocks in stripes of 2**shift tiles, which evens out their lists.

    row      | block 0 | block 1 | block 0 | block 1 | block 0 |
    round    |         0         |         1         |    2
    """

    row: Partition  # The whole of it.
    split: RowSplit
    shift: Int32

    def tile(self, nth: Int32) -> Int32:
        """Which of the row's tiles is this block's nth."""
        stripe = (nth >> self.shift << self.split.shift) + self.split.rank
        return (stripe << self.shift) + (nth & ((Int32(1) << self.shift) - 1))

    def round_of(self, index: Int32) -> Int32:
        position = index - self.row.first_index + self.row.elements.misalignment(LINE_BYTES)
        return shift_right(position, _TILE_SHIFT + self.shift + self.split.shift)


@dataclass(frozen=True)
class Compactor:
    """Call `prefetch` before each pass. A pass ends with a barrier, so the list can be read."""

    fmt: Format
    threads: int
    partition: Partition
    tiles: View
    scanner: BlockScan  # The steps alternate between its two words, so each needs one barrier.
    tile: Callable[[Int32], Int32] = lambda nth: nth  # Which of the partition's tiles it takes.

    def prefetch(self) -> None:
        """Starts the first loads, which then run behind the search for a bound."""
        self._load(self.tile(warp_index()))

    def compact(self, bound: Int32, order: Order, output: List, quota: Int32) -> Int32:
        """Lists the keys that reach `bound`. Returns their count, or some count over the capacity.

        Unless `quota` is 0, it lists only the earliest ties of the bound: that many, or a few more.
        """
        warp = warp_index()
        warps = self.threads // WARP
        taken, total, parity = (Var(Int32(0)) for _ in range(3))
        least, ties_left = Var(self._reaching(bound, order)), Var(quota)

        def goes_on() -> Boolean:
            return (self.tile(taken.value) < self._tile_count) & (total.value <= output.capacity)

        with repeat(goes_on):
            tile = self.tile(taken.value + warp)
            hits = Var(self._hits(tile, least.value))
            with when(ties_left.value > 0):
                higher = self._reaching(ptx.fresh(bound) + 1, order)  # Fresh, to spare registers.
                above = self._hits(tile, higher)
                before, ties = self._scan(hits.value ^ above, parity)
                hits.value = choose(before < ties_left.value, hits.value, above)
                ties_left.value = ties_left.value - ties
                least.value = choose(ties_left.value <= 0, higher, least.value)
            self._list(hits.value, taken.value + warp, total, parity, output)
            taken.value = taken.value + warps
        ptx.wait_for_copies()
        sync_block()
        return total.value

    def compact_between(
        self,
        low: Int32,
        high: Int32,
        ceiling: Int32,
        with_ties: Boolean,
        order: Order,
        output: List,
    ) -> tuple[Int32, Int32, Int32]:
        """Lists and counts the keys from `low` to `high`. It also counts this thread's above them,
        and with `with_ties` its ties of the key just under `low`.

        Keys over `ceiling` count as none of these. Such a ceiling needs the plain order.
        """
        warps = self.threads // WARP
        highest = INT_MAX >> self.fmt.low_bits
        from_low, over_high = self._reaching(low, order), self._reaching(high + 1, order)
        total, above, ties, parity = (Var(Int32(0)) for _ in range(4))
        for first_tile in loop(0, self._tile_count, warps):  # It takes every tile.
            tile = first_tile + warp_index()
            hits, higher = Var(self._hits(tile, from_low)), Var(Int32(0))
            with when(with_ties):
                with_tied = self._hits(tile, self._reaching(low - 1, order))
                ties.value += Int32(cute.arch.popc(with_tied ^ hits.value))
            with when(high != highest):
                higher.value = self._hits(tile, over_high)
                hits.value = hits.value ^ higher.value
            with when((ceiling != highest) & (tile < self._tile_count)):
                peak = group_key(self._segment(), self.fmt) >> self.fmt.low_bits
                with when(any_lane(peak > ceiling)):
                    higher.value = higher.value ^ self._hits(
                        tile, self._reaching(ceiling + 1, order)
                    )
            above.value += Int32(cute.arch.popc(higher.value))
            self._list(hits.value, tile, total, parity, output)
        sync_block()
        return total.value, above.value, ties.value

    def _list(self, hits: Int32, nth: Int32, total: Var, parity: Var, output: List) -> None:
        """Ends a step: appends the block's hits if they fit, and starts to load the next tiles."""
        before, count = self._scan(hits, parity)
        slot, total.value = total.value + before, total.value + count
        self._append(choose(output.holds(total.value), hits, 0), self.tile(nth), slot, output)
        sync_warp()
        self._load(self.tile(nth + self.threads // WARP))

    def _scan(self, hits: Int32, parity: Var) -> tuple[Int32, Int32]:
        """The hits of the threads before this one, and those of the whole block."""
        scanner = self.scanner.alternating(parity.value)
        parity.value = parity.value ^ 1
        (scan,) = scanner.scan(Int32(cute.arch.popc(hits)))
        return scan.before(), scan.total()

    @property
    def _skew(self) -> Int32:
        return self.partition.elements.misalignment(LINE_BYTES)

    @property
    def _tile_count(self) -> Int32:
        return shift_right(self._skew + self.partition.length + (TILE - 1), _TILE_SHIFT)

    @property
    def _staged(self) -> Swizzled:
        return Swizzled(self.tiles.at(warp_index()), _SEGMENT * self.fmt.size)

    def _extent(self, tile: Int32) -> tuple[Int32, Int32]:
        """Where the partition's elements start and stop within one of its tiles."""
        left = self._skew + self.partition.length - tile * TILE
        return choose(tile == 0, self._skew, 0), choose(below(left, TILE), left, TILE)

    def _load(self, tile: Int32) -> None:
        per_chunk = self.fmt.per_chunk
        lane = lane_index()
        staged = self._staged
        with when(tile < self._tile_count):
            source = self.partition.elements.aligned(LINE_BYTES).row(tile, TILE)
            start, stop = self._extent(tile)
            mine = source.of(CHUNK).at(lane)
            with when(stop - start == TILE):
                for first, chunk in staged.across_lanes(TILE // per_chunk):
                    chunk.start_copy(mine.at(first))
            with otherwise():
                for first, chunk in staged.across_lanes(TILE // per_chunk):
                    at = (first + lane) * per_chunk
                    chunk.start_copy(mine.at(first), (at >= start) & (at + per_chunk <= stop))
                offset, exists = Ends.of(start, stop - start, per_chunk).taken_by(lane)
                with when(exists):
                    item = raw(self.fmt.size)
                    staged.at(start + offset, item)[0] = source.of(item)[start + offset]

    def _segment(self) -> list[Int32]:
        chunks = self._staged.run(lane_index() * _SEGMENT, raw(self.fmt.size), _SEGMENT)
        return [word for chunk in chunks for word in chunk.of(CHUNK).get()]

    def _reaching(self, key: Int32, order: Order) -> Interval:
        return order.reaching(key << self.fmt.low_bits)

    def _hits(self, tile: Int32, interval: Interval) -> Int32:
        """A bit for each of this lane's elements in the interval, the first one highest."""
        hits = Var(Int32(0))
        mine = lane_index() * _SEGMENT
        with when(tile < self._tile_count):
            ptx.wait_for_copies()
            sync_warp()
            found = Int32(0)
            for i, is_hit in enumerate(interval.holds_each(self._segment(), self.fmt)):
                found = ptx.add_where(is_hit, found, 1 << (_SEGMENT - 1 - i))
            hits.value = found
            with when((tile == 0) | (tile == self._tile_count - 1)):
                first, stop = (ptx.ones_after(maximum(end - mine, 0)) for end in self._extent(tile))
                hits.value = found & first & ~stop
        return hits.value

    def _append(self, hits: Int32, tile: Int32, slot: Int32, output: List) -> None:
        item = raw(self.fmt.size)
        mine = lane_index() * _SEGMENT
        first_index = self.partition.first_index - self._skew + tile * TILE + mine
        last_index = first_index + (_SEGMENT - 1)
        # Tiles start on a line, so an XOR steps back from the lane's last element as well.
        last = self._staged.at(mine + (_SEGMENT - 1), item).address
        left = Var(hits)
        cursors = Var([view.at(slot).address for view in (output.elements, output.indices)])
        with repeat(lambda: left.value != 0):
            back = ptx.highest_bit(left.value)
            element_at, index_at = cursors.value
            View(element_at, item)[0] = View(last ^ (back * item.size), item).get()
            View(index_at, WORD)[0] = last_index - back
            left.value = left.value ^ (Int32(1) << back)
            cursors.value = [element_at + item.size, index_at + WORD.size]
