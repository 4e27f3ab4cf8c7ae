"""Short rows of which only a range takes part. It selects as kernel.py does.

    row     . . 7 3 9 . . .        start 2, length 3
    tile    7 3 9 _ _ _ _ _        the padding comes last, so it loses every tie
    top 4   9 7 3 _                at positions 2 0 1 3, which are indices 4 2 3 -1

These are kernels of their own because a branch for ranges slows the others by up to 7%.
"""

from cutlass import Int32, Int64, cute

from kernels.device.collective import WARP, lane_index, shuffle_from
from kernels.device.flow import choose, loop
from kernels.device.kernel import Pointer
from kernels.device.ranges import Ranges
from kernels.device.scalar import divide, minimum
from kernels.device.views import View, raw
from kernels.encoding import LOWEST_BITS
from kernels.short.kernel import Place, ShortRows
from kernels.short.tile import Tile, batch_size

_LOADS_IN_FLIGHT = 16  # More hide latency and cost registers.


class RangedRows(ShortRows):
    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        rows: Int64,
        n: Int32,
        k: Int32,
        softmax: Int32,
        smallest: Int32,
        missing: Int32,  # The value of a winner that a short range lacks.
    ) -> None:
        flip, ranges = smallest * self.fmt.signs, Ranges(starts, lengths, Int64(n))
        for tile, place in self.my_tile(rows):
            source = View(x, raw(self.fmt.size)).row(place.first_row, n)
            self.fill(tile, place, source, ranges, flip ^ LOWEST_BITS)
            tile.finish(flip)
            for row in self.turns(place):
                winners, positions = self.select(tile, row)
                first, length = _extent(
                    ranges, place, row + divide(lane_index(), self.spec.lanes)[0]
                )
                real = minimum(length, k)
                elements = self.with_softmax([winner ^ flip for winner in winners], real, softmax)
                found = self.first_of([position + first for position in positions], real, -1)
                self.store(
                    place, row, k, (values, indices), self.first_of(elements, real, missing), found
                )

    def fill(self, tile: Tile, place: Place, source: View, ranges: Ranges, padding: Int32) -> None:
        """Takes up to 32 rows at a time, and each lane looks up the range of one."""
        band, lane, capacity = min(tile.rows, WARP), lane_index(), tile.capacity
        batch = batch_size(band * capacity, _LOADS_IN_FLIGHT)
        for passed in loop(0, tile.rows, band):
            first, length = _extent(ranges, place, passed + lane)
            start = (passed + lane) * Int32(ranges.n) + first
            for first_slot in loop(0, band * capacity, WARP * batch):
                slots, loaded = [first_slot + i * WARP + lane for i in range(batch)], []
                for row, column in (divide(slot, capacity) for slot in slots):
                    real = column < shuffle_from(length, row)
                    loaded.append(source.get(shuffle_from(start, row) + column, real, padding))
                for slot, element in zip(slots, loaded, strict=True):
                    tile.layout.at(passed * capacity + slot, source.item)[0] = element


def _extent(ranges: Ranges, place: Place, row: Int32) -> tuple[Int32, Int32]:
    """The range of one of the tile's rows. Past the batch's end, it is empty."""
    first, length = ranges.of(place.first_row + Int64(minimum(row, place.rows - 1)))
    return first, choose(row < place.rows, Int32(length), 0)
