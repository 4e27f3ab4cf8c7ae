"""Top-k of short rows: a few lanes a row, a tournament of sorting networks.

Why it is exact. Cut a row into contiguous groups and rank them by (maximum, position). An
element outside the best k groups is behind one element of each, so only those groups are read
again, in smaller groups, down to single elements. A 16-bit value and its position fit in one
32-bit key, so the networks see the total order and the tie rule as they are.

A float32 gives up its lowest bits to the position. The winners are still right unless a loser
shares its remaining bits with the k-th. The warp then selects once more, on the bits it had
dropped. Last, it reads the true values and swaps any neighbours that are out of order.
"""

import math
from collections.abc import Callable
from functools import partial

from cutlass import Int32, Int64, cute

from kernels.base import Kernel, Pointer
from kernels.device import floats
from kernels.device.collective import WARP, any_lane, lane_index, reduce_lanes, shuffle, warp_index
from kernels.device.flow import Vars, loop, select, when
from kernels.device.keys import element_keys, group_key
from kernels.device.memory import shared_base
from kernels.device.repair import repair_order
from kernels.device.scalar import block_index, divide, maximum, minimum
from kernels.device.swizzle import Swizzled
from kernels.device.tile import Tile
from kernels.device.warp_ops import WarpOps
from kernels.device.winners import Output, space_bytes, store_winners
from kernels.encoding import INT_MAX, INT_MIN, Format, ordered, position_of, tag
from kernels.networks import LaneTopK
from kernels.specs import ShortSpec


class ShortRows(Kernel):
    def __init__(self, spec: ShortSpec, fmt: Format) -> None:
        self.spec, self.fmt = spec, fmt
        self.segment = spec.n // spec.lanes  # Elements a lane.
        self.slots = spec.k // spec.lanes  # Winners a lane.
        self.turn_rows = WARP // spec.lanes  # Rows a warp selects at once.
        self.tile_rows = self.turn_rows * spec.turns
        self.mask = 0xFFFF if fmt.size == 2 else (1 << (spec.n - 1).bit_length()) - 1
        # Winners leave through the space of the first turn's rows, and any more they need.
        turn_bytes = WARP * self.segment * fmt.size
        self.spare_bytes = max(space_bytes(self.slots) - turn_bytes, 0)
        self.warp_bytes = self.spare_bytes + spec.turns * turn_bytes
        self.threads = WARP * spec.warps
        self.shared_bytes = spec.warps * self.warp_bytes

    def facts(self) -> dict[str, int]:
        return {**super().facts(), "rows_per_block": self.spec.warps * self.tile_rows}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        rows: Int64,
        n: Int32,
        k: Int32,
        softmax: Int32,
        smallest: Int32,
    ) -> None:
        spec, fmt, flip = self.spec, self.fmt, smallest * self.fmt.signs
        warp = warp_index() if spec.warps > 1 else Int32(0)
        first_row = (Int64(block_index()) * spec.warps + Int64(warp)) * self.tile_rows
        space = shared_base() + warp * self.warp_bytes
        layout = Swizzled(space + self.spare_bytes, self.segment * fmt.size)
        tile = Tile(fmt, layout, self.tile_rows, spec.n)

        with when(first_row < rows):
            tile_rows = Int32(minimum(rows - first_row, self.tile_rows))
            tile.fill(x + first_row * Int64(n * fmt.size), tile_rows, n, flip)
            for row in loop(0, tile_rows, self.turn_rows) if spec.turns > 1 else [Int32(0)]:
                winners, positions = self.select(tile, row)
                elements = Vars([winner ^ flip for winner in winners])
                with when(softmax != 0):
                    elements.values = self.softmax(elements.values, k)
                start = (first_row + Int64(row)) * Int64(k)
                outputs = [
                    Output(values + start * fmt.size, elements.values, fmt.size),
                    Output(indices + start * 4, positions, 4),
                ]
                store_winners(outputs, spec.k, minimum(tile_rows - row, self.turn_rows), k, space)

    def select(self, tile: Tile, first_row: Int32) -> tuple[list[Int32], list[Int32]]:
        """This lane's share of its row's winners, best first: their bits and their positions."""
        spec, mask = self.spec, self.mask
        row_start = (first_row + divide(lane_index(), spec.lanes)[0]) * spec.n
        ops = WarpOps(spec.offload)
        keys = self.tournament(tile, row_start, ops, lambda key: key)
        positions = Vars([position_of(key, mask) for key in keys])
        if self.fmt.size == 2:
            return [ordered(key) for key in keys], positions.values

        if spec.k < spec.n:
            cut = keys[-1] & ~mask  # The high bits of the k-th.
            if spec.lanes > 1:
                cut = shuffle("idx", cut, lane_index() | (spec.lanes - 1))
            with when(any_lane(ops.best_loser >= cut)):
                again = self.tournament(tile, row_start, ops, self.magnifier(cut))
                positions.values = [
                    position_of(select(old > (cut | mask), old, new), mask)
                    for old, new in zip(keys, again, strict=True)
                ]
        elements = [tile.read(row_start + position, 1)[0] for position in positions.values]
        return repair_order(elements, positions.values, spec.lanes)

    def tournament(
        self, tile: Tile, row_start: Int32, ops: WarpOps, view: Callable[[Int32], Int32]
    ) -> list[Int32]:
        """The row's best keys, in order, ranked through the monotonic `view`."""
        top = LaneTopK(ops, self.spec.lanes, self.spec.k)
        starts, span = [self.lane_in_row() * self.segment], self.segment
        for group in (*self.spec.groups, 1):
            keys = []
            for start in starts:
                found = self.keys_of_groups(tile.read(row_start + start, span), group)
                keys += self.tagged([view(key) for key in found], start, group, ops)
            best = top(keys, ordered=group == 1)
            starts, span = [position_of(key, self.mask) for key in best], group
        return best

    def keys_of_groups(self, words: list[Int32], group: int) -> list[Int32]:
        if group == 1:
            return element_keys(words, self.fmt)
        step = group * self.fmt.size // 4
        return [group_key(words[i : i + step], self.fmt) for i in range(0, len(words), step)]

    def tagged(self, keys: list[Int32], start: Int32, group: int, ops: WarpOps) -> list[Int32]:
        """Puts the positions of adjacent groups into their keys, in as few logic ops as it can."""
        mask = ops.one * self.mask  # Opaque, or the compiler splits one logic op into two.
        whole_row, first = len(keys) * group == self.spec.n, self.mask - start
        result = []
        for i, key in enumerate(keys):
            label = first - i * group if whole_row or i == 0 else ops.add(first, -i * group)
            shifted_up = self.fmt.size == 2 and group == 1 and i % 2 == 0  # Its low bits are zero.
            result.append(key + label if shifted_up else tag(key, label, mask))
        return result

    def magnifier(self, cut: Int32) -> Callable[[Int32], Int32]:
        """A view that is exact on keys that share the high bits `cut`, and clamps the others."""
        low = maximum(cut, INT_MIN + 1) - 1
        high = minimum(cut | self.mask, INT_MAX - 1) + 1
        return lambda key: (minimum(maximum(key, low), high) - cut) * (self.mask + 1)

    def softmax(self, elements: list[Int32], k: Int32) -> list[Int32]:
        logits = Vars([floats.to_float(element, self.fmt) for element in elements])
        with when(k < self.spec.k):
            wanted = k - self.lane_in_row() * self.slots
            logits.values = [select(wanted > i, v, -math.inf) for i, v in enumerate(logits.values)]
        weights = floats.softmax(logits.values, partial(reduce_lanes, lanes=self.spec.lanes))
        return floats.from_floats(weights, self.fmt)

    def lane_in_row(self) -> Int32:
        return lane_index() & (self.spec.lanes - 1)
