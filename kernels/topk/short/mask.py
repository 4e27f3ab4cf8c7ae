"""Each short row's mask threshold: a key, and the index up to which its ties win too.

    row         5 2 7 5 6 5        k = 4
    threshold   key 5, index 3     so the mask is  x . x x x .

The sieve of sifting.py runs until just k elements survive. It sorts nothing, so k may differ from
row to row, and a range only leaves some elements out from the start.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from kernels.encoding import INT_MAX
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.ptx import highest_bit
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import divide, maximum, minimum
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.dsl.views import WORD, View, element, words
from kernels.primitives.warp.collective import reduce_lanes
from kernels.primitives.warp.tiled import TiledKernel
from kernels.topk.short.configurations import sifting_slots
from kernels.topk.short.planes import PLANE
from kernels.topk.short.sifting import Masks, Sieve


class ShortMasks(TiledKernel):
    pads = False

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "issue_slots": self.spec.lanes * sifting_slots(self.segment)}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        ks: Pointer,  # (rows,): each row's own k, from 0 to n; or 0
        thresholds: Pointer,  # (rows, 2)
        rows: Int64,
        n: Int32,
        k: Int32,
        smallest: Int32,
    ) -> None:
        ranges = Ranges(starts, lengths, Int64(n))
        flip = smallest * self.fmt.signs
        with self.my_tile(rows) as (tile, window):
            source = View(x, element(self.fmt)).row(window.first_row, n)
            skew = tile.fill(
                source, window.rows, n, flip, window.first_row + self.tile_rows >= rows
            )
            sieve = Sieve(tile, self.spec.lanes)
            first_index = self.lane_in_row() * self.segment - skew
            for first_row in self.batches(window):
                in_tile = first_row + divide(lane_index(), self.spec.lanes)[0]
                row = window.first_row + Int64(in_tile)
                first, length = window.extent(ranges, in_tile)
                exists = in_tile < window.rows
                mine = minimum(View(ks, WORD).get(row, exists & (ks != 0), k), length)

                start = minimum(first, n) - first_index
                in_range = sieve.between(start, start + length)
                sifted = sieve.sift(in_range, length, mine, room=mine, first_row=first_row)
                last = Var(Int32(INT_MAX))
                with when(sifted.drops_ties):
                    last.value = self.last_of(sifted.ties, first_index)
                threshold = [sifted.key, last.value]
                View(thresholds, words(2)).set(row, threshold, exists & (self.lane_in_row() == 0))

    def last_of(self, masks: Masks, first_index: Int32) -> Int32:
        """The index of the row's last marked element, or -1."""
        last = Int32(-1)
        for i, mask in enumerate(masks):
            last = choose(mask != 0, first_index + i * PLANE + highest_bit(mask), last)
        return reduce_lanes(last, maximum, self.spec.lanes)
