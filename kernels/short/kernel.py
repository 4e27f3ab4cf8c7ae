"""Top-k of short rows: a few lanes per row, and a tournament of sorting networks.

    the row, in groups of 4    | 3 9 1 4 | 2 0 5 1 | 7 8 2 6 | 4 4 0 3 |      k = 2
    round 1: group maxima          9         5         8         4
                                   ^                   ^              the best k groups
    round 2: their elements    | 3 9 1 4 |         | 7 8 2 6 |
                                   ^                   ^              the winners

Why it is exact. Rank the groups by (maximum, position). An element outside the best k groups is
behind one element of each, so only those groups are read again, in smaller groups, down to single
elements. A 16-bit value and its position fit in one 32-bit key, so the networks see the total
order and the tie rule as they are.

A float32 gives up its lowest bits to the position. The winners are still right unless a loser
shares its remaining bits with the k-th. The warp then selects once more, on the bits that it had
dropped. Last, it reads the true values, and repair.py puts right any that are out of order.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from kernels.device import floats
from kernels.device.collective import (
    WARP,
    any_lane,
    lane_index,
    reduce_lanes,
    shuffle_from,
    warp_index,
)
from kernels.device.flow import Vars, choose, loop, when
from kernels.device.kernel import Kernel, Pointer
from kernels.device.keys import element_keys, group_key
from kernels.device.layout import Arena
from kernels.device.networks import LaneTopK
from kernels.device.scalar import blend, block_index, divide, maximum, minimum
from kernels.device.swizzle import Swizzled
from kernels.device.views import BYTE, LINE_BYTES, WORD, Item, View, element
from kernels.device.warp_ops import WarpOps
from kernels.encoding import INT_MAX, INT_MIN, Format, ordered, position_of
from kernels.short import ShortSpec
from kernels.short.repair import repair_order
from kernels.short.tile import Skew, Tile
from kernels.short.winners import Output, staging_bytes, store_winners

Ranking = Callable[[Int32], Int32]  # A map of keys that never reverses their order.
_REGISTERS = 65536  # Per SM.


class WarpSpace(NamedTuple):
    staging: View  # Winners leave through here. It runs on over the first turn's rows.
    rows: View


class Place(NamedTuple):
    """Where a warp's tile lies in the batch."""

    first_row: Int64
    rows: Int32
    staging: View


class ShortRows(Kernel):
    pads = True  # See `Tile`.

    def __init__(self, spec: ShortSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, WARP * spec.warps
        self.resident_blocks = spec.registers and _REGISTERS // (spec.registers * self.threads)
        self.segment = spec.n // spec.lanes  # Elements per lane.
        self.slots = spec.k // spec.lanes  # Winners per lane.
        self.turn_rows = WARP // spec.lanes  # Rows that a warp selects at once.
        self.turn_bytes = WARP * self.segment * fmt.size
        self.tile_rows = self.turn_rows * spec.turns
        self.position_mask = 0xFFFF if fmt.size == 2 else (1 << (spec.n - 1).bit_length()) - 1

    def facts(self) -> dict[str, Any]:
        rows_per_block = self.spec.warps * self.tile_rows
        return {**super().facts(), "rows_per_block": rows_per_block, "skews": self.spec.skews}

    def layout(self, arena: Arena) -> Callable[[Int32], WarpSpace]:
        """Each warp has its own space."""
        head = -(-self.head_bytes() // LINE_BYTES) * LINE_BYTES
        spaces = arena.take(Item(head + self.spec.turns * self.turn_bytes), self.spec.warps)
        return lambda warp: WarpSpace(spaces.at(warp), spaces.at(warp).of(BYTE).at(head))

    def head_bytes(self) -> int:
        """What a warp needs before its rows."""
        return max(staging_bytes(self.slots) - self.turn_bytes, 0)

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
        flip = smallest * self.fmt.signs
        for tile, place in self.my_tile(rows):
            source = View(x, element(self.fmt)).row(place.first_row, n)
            skew = tile.fill(source, place.rows, n, flip, place.first_row + self.tile_rows >= rows)
            for row in self.turns(place):
                winners, found = self.winners(tile, place, row, skew, n, k)
                elements = self.with_softmax([winner ^ flip for winner in winners], k, softmax)
                self.store(place, row, k, (values, indices), elements, found)

    def my_tile(self, rows: Int64) -> Iterator[tuple[Tile, Place]]:
        """Runs the loop's body once, in the warps that have rows."""
        spec, fmt = self.spec, self.fmt
        warp = warp_index() if spec.warps > 1 else Int32(0)
        first_row = (Int64(block_index()) * spec.warps + Int64(warp)) * self.tile_rows
        space = self.layout(Arena.of_block())(warp)
        layout = Swizzled(space.rows, self.segment * fmt.size)
        tile = Tile(fmt, layout, self.tile_rows, spec.n, spec.skews, self.pads)
        with when(first_row < rows):
            count = Int32(minimum(rows - first_row, self.tile_rows))
            yield tile, Place(first_row, count, space.staging)

    def turns(self, place: Place) -> Iterable[Int32]:
        """The first row of each turn, counted within the tile."""
        return loop(0, place.rows, self.turn_rows) if self.spec.turns > 1 else [Int32(0)]

    def store(
        self,
        place: Place,
        row: Int32,
        k: Int32,
        results: tuple[Pointer, Pointer],
        *mine: list[Int32],
    ) -> None:
        """Writes one turn's values and indices."""
        start, items = place.first_row + Int64(row), (element(self.fmt), WORD)
        outputs = [
            Output(View(at, item).row(start, k), it)
            for at, item, it in zip(results, items, mine, strict=True)
        ]
        store_winners(
            outputs, self.spec.k, minimum(place.rows - row, self.turn_rows), k, place.staging
        )

    def winners(
        self, tile: Tile, place: Place, first_row: Int32, skew: Skew, n: Int32, k: Int32
    ) -> tuple[list[Int32], list[Int32]]:
        """This lane's share of its row's winners, best first: their bits and their indices."""
        return self.select(tile, first_row, skew)

    def select(
        self, tile: Tile, first_row: Int32, skew: Skew = 0, drops_nothing: Boolean | None = None
    ) -> tuple[list[Int32], list[Int32]]:
        """`winners`, by a tournament.

        With `drops_nothing`, all float32 elements are known to end in zeros where indices go.
        """
        spec, mask = self.spec, self.position_mask
        row_start = (first_row + divide(lane_index(), spec.lanes)[0]) * spec.n
        ops = WarpOps(spec.offload)
        keys = self.tournament(tile, row_start, skew, ops, lambda key: key)
        indices = Vars([position_of(key, mask) for key in keys])
        if self.fmt.size == 2:
            return [ordered(key) for key in keys], indices.values

        if spec.k < spec.n:
            cut = keys[-1] & ~mask  # The high bits of the k-th.
            if spec.lanes > 1:
                cut = shuffle_from(cut, lane_index() | (spec.lanes - 1))
            in_doubt = any_lane(ops.best_loser >= cut)
            with when(in_doubt if drops_nothing is None else in_doubt & ~drops_nothing):
                again = self.tournament(tile, row_start, skew, ops, self.rank_by_dropped_bits(cut))
                # Winners above the cut tie in the second ranking, so they keep their first places.
                indices.values = [
                    position_of(choose(old > (cut | mask), old, new), mask)
                    for old, new in zip(keys, again, strict=True)
                ]

        def element_at(index: Int32) -> Int32:
            return tile.read(row_start + ((index + skew) & mask), 1)[0]

        return repair_order(element_at, indices.values, mask, LaneTopK(ops, spec.lanes, spec.k))

    def tournament(
        self, tile: Tile, row_start: Int32, skew: Skew, ops: WarpOps, rank: Ranking
    ) -> list[Int32]:
        """The row's best keys, in order. Each round reads the groups that won the round before.

        A group goes by the index of its last element. Where that is padding before a skewed row,
        the index is negative and wraps around, so the padding still loses every tie.
        """
        top, mask = LaneTopK(ops, self.spec.lanes, self.spec.k), self.position_mask
        starts, span = [self.lane_in_row() * self.segment], self.segment
        for group in (*self.spec.groups, 1):
            keys, to_index = [], 0 if isinstance(skew, int) else group - 1 - skew
            for start in starts:
                found = self.keys_of_groups(tile.read(row_start + start, span), group)
                label = mask - to_index - start
                keys += self.tagged([rank(key) for key in found], label, group, skew, ops)
            best = top(keys, sort=group == 1)
            starts, span = [position_of(key + to_index, mask) for key in best], group
        return best

    def keys_of_groups(self, words: list[Int32], group: int) -> list[Int32]:
        if group == 1:
            return element_keys(words, self.fmt)
        step = group * self.fmt.size // 4
        return [group_key(words[i : i + step], self.fmt) for i in range(0, len(words), step)]

    def tagged(
        self, keys: list[Int32], first: Int32, group: int, skew: Skew, ops: WarpOps
    ) -> list[Int32]:
        """Puts labels from `first` down into adjacent groups' keys, in the fewest logic ops."""
        mask = ops.one * self.position_mask  # Opaque, or the compiler splits one logic op in two.
        may_wrap = 0 if isinstance(skew, int) else self.fmt.per_chunk
        constant, result = len(keys) * group == self.spec.n and not may_wrap, []
        for i, key in enumerate(keys):
            label = first - i * group if constant or i == 0 else ops.add(first, -i * group)
            shifted_up = self.fmt.size == 2 and group == 1 and i % 2 == 0  # Its low bits are zero.
            result.append(key + label if shifted_up and i >= may_wrap else blend(mask, label, key))
        return result

    def rank_by_dropped_bits(self, cut: Int32) -> Ranking:
        """Moves the dropped bits up, for keys whose high bits are `cut`, and clamps all others.

        With one byte for positions, 0x3F800005 and 0x3F800009 tie at the cut 0x3F800000. Here they
        become 0x500 and 0x900. Anything above the cut becomes 0x10000, and anything below -0x100.
        """
        low = maximum(cut, INT_MIN + 1) - 1
        high = minimum(cut | self.position_mask, INT_MAX - 1) + 1
        return lambda key: (minimum(maximum(key, low), high) - cut) * (self.position_mask + 1)

    def with_softmax(self, elements: list[Int32], k: Int32, softmax: Int32) -> list[Int32]:
        result = Vars(elements)
        for dtype in floats.if_softmax(softmax, self.fmt):
            logits = Vars([floats.to_float(element, dtype) for element in result.values])
            with when(k < self.spec.k):
                logits.values = self.first_of(logits.values, k, -math.inf)
            weights = floats.softmax(logits.values, partial(reduce_lanes, lanes=self.spec.lanes))
            result.values = [floats.from_float(weight, dtype) for weight in weights]
        return result.values

    def first_of(self, items: list[Any], count: Int32, otherwise: Any) -> list[Any]:
        """This lane's items, with `otherwise` in place of those after its row's first `count`."""
        left = count - self.lane_in_row() * self.slots
        return [choose(left > i, item, otherwise) for i, item in enumerate(items)]

    def lane_in_row(self) -> Int32:
        return lane_index() & (self.spec.lanes - 1)
