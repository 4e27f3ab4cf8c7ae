"""Short rows with a large k: sift the row, list what survives, and sort that once.

    row         5 2 7 4 6 1        k = 2, and the sort has 4 slots
    survivors   5 . 7 4 6 .        as soon as they fit (sifting.py)
    sorted      7 6 5 4

Why it is exact. The survivors always include the winners, and the sort sees their indices too.
"""

from functools import partial
from typing import NamedTuple

from cutlass import Int32

from kernels.encoding import INT_MAX, ordered, position_of
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, when
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import blend, minimum
from kernels.primitives.dsl.threads import WARP, lane_index, sync_warp
from kernels.primitives.dsl.views import HALF_WORD, WORD, View, raw
from kernels.primitives.warp.comparators import WarpOps
from kernels.primitives.warp.networks import LaneTopK
from kernels.primitives.warp.repair import repair_order
from kernels.primitives.warp.tile import Skew, Tile
from kernels.primitives.warp.tiled import Window
from kernels.topk.short.kernel import Extent, ShortRows
from kernels.topk.short.planes import list_marked, ones
from kernels.topk.short.sifting import Lanes, Sieve

_FIRST_LABEL = 0xFFFF  # An element's label is this minus its index, so that earlier ranks higher.


class RowList(NamedTuple):
    """One row's entries. Those of the warp's `rows` alternate, so that lanes use all banks."""

    start: View
    rows: int

    def at(self, entry: Int32 | int) -> View:
        return self.start.at(entry * self.rows)


class SievedRows(ShortRows):
    pads = False

    def head_bytes(self) -> int:
        """The survivors' labels lie before the rows."""
        return max(super().head_bytes(), WARP * self.slots * HALF_WORD.size)

    def keep_range(
        self, tile: Tile, window: Window, ranges: Ranges, first_row: Int32, skew: Skew
    ) -> Extent:
        """The range stays where it is, because the sieve masks the rest."""
        first, length = window.extent(ranges, self.row_in_tile(first_row))
        return Extent(skew + minimum(first, Int32(ranges.n)), first, length)

    def winners(
        self, tile: Tile, window: Window, first_row: Int32, extent: Extent, k: Int32, order: Order
    ) -> tuple[list[Int32], list[Int32]]:
        spec, row = self.spec, self.row_in_tile(Int32(0))
        sieve = Sieve(self.fmt, order, self.segment, Lanes(spec.lanes))
        first_index = self.lane_in_row() * self.segment - extent.start
        real = sieve.between(-first_index, extent.length - first_index)
        segment = partial(tile.read, lane_index() * self.segment, self.segment)
        sifted = sieve.sift(segment, real, extent.length, k, room=spec.k)

        labels = RowList(window.staging.of(HALF_WORD).at(row), self.batch_rows)
        before = sieve.threads.before(ones(*sifted.survivors))
        list_marked(
            sifted.survivors, labels.at(before), labels.rows, _FIRST_LABEL - first_index, -1
        )
        sync_warp()
        elements, mine = self.share_evenly(
            tile, row * spec.n + extent.start, labels, sifted.count, order
        )

        if self.fmt.size == 2:
            return self.sort_narrow(elements, mine)
        compact = RowList(tile.layout.memory.of(WORD).at(row), self.batch_rows)
        elements, entries = self.sort_wide(elements, compact)
        return elements, [_FIRST_LABEL - labels.at(entry).get() for entry in entries]

    def share_evenly(
        self, tile: Tile, row_start: Int32, labels: RowList, count: Int32, order: Order
    ) -> tuple[list[Int32], list[Int32]]:
        """This lane's survivors and their labels. Past the list's end they rank last."""
        lane = self.lane_in_row()
        origin = row_start + _FIRST_LABEL
        item = raw(self.fmt.size)
        listed = [i * self.spec.lanes < count - lane for i in range(self.slots)]
        mine = [labels.at(lane).get(i * WARP, ok, 0) for i, ok in enumerate(listed)]
        pairs, last = zip(mine, listed, strict=True), order.last(self.fmt)
        found = Var([tile.layout.at(origin - label, item).get(0, ok, last) for label, ok in pairs])
        with when(~order.is_plain(self.fmt)):
            found.value = [order.as_floats(it, self.fmt) for it in found.value]
        return found.value, mine

    def sort_narrow(
        self, elements: list[Int32], labels: list[Int32]
    ) -> tuple[list[Int32], list[Int32]]:
        """The elements and indices of this lane's ranks. A value and its label fill one key."""
        words = [ptx.multiply_add(a, 1 << 16, b) for a, b in zip(elements, labels, strict=True)]
        top = LaneTopK(WarpOps(self.spec.offload), self.spec.lanes, self.spec.k)
        keys = top([word ^ ((word >> 31) & INT_MAX & ~_FIRST_LABEL) for word in words], sort=True)
        return [ordered(key) for key in keys], [position_of(key, _FIRST_LABEL) for key in keys]

    def sort_wide(self, elements: list[Int32], compact: RowList) -> tuple[list[Int32], list[Int32]]:
        """The elements and entries of this lane's ranks.

        A float32 gives up its lowest bits to its entry's number, which takes fewer than its index.
        """
        spec = self.spec
        lane = self.lane_in_row()
        ops = WarpOps(self.spec.offload)
        top = LaneTopK(ops, spec.lanes, spec.k)
        mask = (1 << (spec.k - 1).bit_length()) - 1
        sync_warp()
        for i, element in enumerate(elements):
            compact.at(lane)[i * WARP] = element
        sync_warp()
        keys = [
            blend(ops.one * mask, ops.add(mask - lane, -i * spec.lanes), ordered(element))
            for i, element in enumerate(elements)
        ]
        entries = [position_of(key, mask) for key in top(keys, sort=True)]
        return repair_order(lambda entry: compact.at(entry).get(), entries, mask, top)
