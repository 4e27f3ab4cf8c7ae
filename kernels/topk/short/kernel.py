"""Top-k of short rows: a warp loads a tile of them, and a few lanes select from each.

    x  ->  a tile in shared memory  ->  winners in registers  ->  any softmax  ->  whole stores

Here a tournament selects, and warp/tournament.py says why it is exact. sieve.py replaces that step
for a larger k. A range moves to the front of its row in the tile, so the padding after it loses
every tie:

    row     . . 7 3 9 . . .        start 2, length 3
    tile    7 3 9 _ _ _ _ _
    top 4   9 7 3 _                at positions 2 0 1 3, which are indices 4 2 3 -1
"""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import ordered
from kernels.primitives.block.softmax import in_registers
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below, minimum
from kernels.primitives.dsl.threads import sync_warp
from kernels.primitives.dsl.views import View, element
from kernels.primitives.warp.collective import reduce_lanes
from kernels.primitives.warp.tile import Skew, Tile
from kernels.primitives.warp.tiled import TiledKernel, Window
from kernels.primitives.warp.tournament import Tournament
from kernels.topk.short import ShortSpec
from kernels.topk.short.configurations import estimate


class Extent(NamedTuple):
    """What is left of a row to select from."""

    start: Int32  # Its slot in the row's part of the tile.
    first_index: Int32
    length: Int32


class ShortRows(TiledKernel):
    spec: ShortSpec

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "issue_slots": estimate(self.spec)}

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
        order: Order,
        rereads: Int32,  # Whether the values need the signs that their keys dropped.
        missing: Int32,  # The value of a winner that a short range lacks.
    ) -> None:
        ranges = Ranges(starts, lengths, Int64(n))
        with self.my_tile(rows) as (tile, window):
            source = View(x, element(self.fmt))
            with when(ranges.given):
                window.prefetch(ranges, self.tile_rows)
            skew = tile.fill(source, window.first_row, rows, n, order.last(self.fmt))
            if self.pads:
                self.to_plain_order(tile, order)
            for is_ranged in self.cases(ranges.given):
                for row in self.batches(window):
                    extent = Var(Extent(Int32(skew), Int32(0), n))
                    with when(is_ranged):
                        extent.value = self.keep_range(tile, window, ranges, row, skew)
                    _, first, length = extent.value
                    real = minimum(length, k)
                    winners, positions = self.winners(tile, window, row, extent.value, real, order)

                    elements, found = Var(winners), Var(positions)
                    with when(~order.is_plain(self.fmt)):
                        elements.value = [order.element(ordered(it)) for it in winners]
                        with when(rereads != 0):
                            mine = minimum(self.row_in_tile(row), window.rows - 1)
                            in_range = source.row(window.first_row + Int64(mine), n).at(first)
                            elements.value = [
                                in_range.get(it, below(it, length)) for it in positions
                            ]
                    elements.value = self.with_softmax(elements.value, real, softmax)
                    with when(is_ranged):
                        sync_warp()  # So that the others branch past this, and do not step through.
                        elements.value = self.first_of(elements.value, real, missing)
                        found.value = self.first_of([first + it for it in positions], real, -1)
                    self.store(window, row, k, (values, indices), elements.value, found.value)

    def to_plain_order(self, tile: Tile, order: Order) -> None:
        with when(~order.is_plain(self.fmt) & ~order.is_of_integers):
            tile.convert(lambda word: order.with_new_signs(word, self.fmt))
        if self.fmt.size == 4:
            with when(order.is_of_integers):
                tile.convert(lambda word: order.as_floats(word, self.fmt))

    def cases(self, condition: Boolean) -> Iterator[Boolean]:
        """The condition itself, or each of its values in its own copy of the loop's body."""
        if not self.spec.has_two_copies:
            yield condition
            return
        for case in (False, True):
            with when(condition == case):
                yield Boolean(case)

    def keep_range(
        self, tile: Tile, window: Window, ranges: Ranges, first_row: Int32, skew: Skew
    ) -> Extent:
        row = self.row_in_tile(first_row)
        moves = ranges.starts != 0
        first, length = window.extent(ranges, row)
        n = Int32(ranges.n)
        with when(moves):
            tile.move_to_front(row, first + skew, length, n)
        skew = choose(moves, Int32(0), skew)
        tile.pad_from(row, skew + length, n)
        return Extent(skew, first, length)

    def winners(
        self, tile: Tile, window: Window, first_row: Int32, extent: Extent, k: Int32, order: Order
    ) -> tuple[list[Int32], list[Int32]]:
        """This lane's slice of its row's winners, best first, and their offsets in the range.

        The winners are floats that rank alike in the plain order.
        """
        skew = extent.start if tile.skews else 0
        return Tournament(self.spec, self.fmt).select(tile, first_row, skew, length=extent.length)

    def with_softmax(self, elements: list[Int32], k: Int32, softmax: Int32) -> list[Int32]:
        def masked(logits: list[Float32]) -> list[Float32]:
            result = Var(logits)
            with when(k < self.spec.k):
                result.value = self.first_of(logits, k, -math.inf)
            return result.value

        def across(how: str, value: Float32) -> Float32:
            return reduce_lanes(
                value, operator.add if how == "add" else cute.arch.fmax, self.spec.lanes
            )

        return in_registers(elements, softmax, self.fmt, masked, across)
