"""Selects from each row of a tile, by a tournament of sorting networks.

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

from collections.abc import Callable

from cutlass import Boolean, Int32

from kernels.encoding import INT_MAX, INT_MIN, Format, ordered, position_of
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.keys import element_keys, group_key
from kernels.primitives.dsl.scalar import blend, divide, maximum, minimum
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.dsl.views import SECTOR_BYTES
from kernels.primitives.warp.collective import any_lane, shuffle_from
from kernels.primitives.warp.comparators import WarpOps
from kernels.primitives.warp.networks import LaneTopK
from kernels.primitives.warp.repair import repair_order
from kernels.primitives.warp.tile import Skew, Tile
from kernels.primitives.warp.tiled_spec import TiledSpec

Ranking = Callable[[Int32], Int32]  # A map of keys that never reverses their order.


class Tournament:
    def __init__(self, spec: TiledSpec, fmt: Format) -> None:
        self.spec, self.fmt = spec, fmt
        self.segment = spec.n // spec.lanes
        self.position_mask = 0xFFFF if fmt.size == 2 else (1 << (spec.n - 1).bit_length()) - 1

    def select(
        self,
        tile: Tile,
        first_row: Int32,
        skew: Skew = 0,
        drops_nothing: Boolean | None = None,
        length: Int32 | None = None,
    ) -> tuple[list[Int32], list[Int32]]:
        """This lane's slice of its row's winners, best first: their bits and their indices.

        With `drops_nothing`, all float32 elements are known to end in zeros where indices go.
        With the row's `length`, ties among its padding cost nothing.
        """
        spec, mask = self.spec, self.position_mask
        row_start = (first_row + divide(lane_index(), spec.lanes)[0]) * spec.n
        ops = WarpOps(spec.offload)
        keys = self.rounds(tile, row_start, skew, ops, lambda key: key)
        indices = Var([position_of(key, mask) for key in keys])
        if self.fmt.size == 2:
            return [ordered(key) for key in keys], indices.value

        if spec.k < spec.n:
            kth = keys[-1] & ~mask  # The high bits of the k-th.
            if spec.lanes > 1:
                kth = shuffle_from(kth, lane_index() | (spec.lanes - 1))
            is_close = ops.best_loser >= kth
            in_doubt = any_lane(is_close if length is None else is_close & (length > spec.k))
            with when(in_doubt if drops_nothing is None else in_doubt & ~drops_nothing):
                again = self.rounds(tile, row_start, skew, ops, self.rank_by_dropped_bits(kth))
                # Winners above the k-th tie in the second ranking, so they keep their first ranks.
                indices.value = [
                    position_of(choose(old > (kth | mask), old, new), mask)
                    for old, new in zip(keys, again, strict=True)
                ]

        def element_at(index: Int32) -> Int32:
            return tile.read(row_start + ((index + skew) & mask), 1)[0]

        top = LaneTopK(ops, spec.lanes, spec.k)
        return repair_order(element_at, indices.value, mask, top, length)

    def rounds(
        self, tile: Tile, row_start: Int32, skew: Skew, ops: WarpOps, rank: Ranking
    ) -> list[Int32]:
        """The row's best keys, in order. Each round reads the groups that won the round before.

        A group goes by the index of its last element. Where that is padding before a skewed row,
        the index is negative and wraps around, so the padding still loses every tie.
        """
        top = LaneTopK(ops, self.spec.lanes, self.spec.k)
        mask = self.position_mask
        starts = [(lane_index() & (self.spec.lanes - 1)) * self.segment]
        span = self.segment
        for group in (*self.spec.groups, 1):
            keys = []
            to_index = 0 if isinstance(skew, int) else group - 1 - skew
            for start in starts:
                found = self.keys_of_groups(tile.read(row_start + start, span), group)
                label = mask - to_index - start
                keys += self.tagged([rank(key) for key in found], label, group, skew, ops)
            best = top(keys, sort=group == 1)
            starts = [position_of(key + to_index, mask) for key in best]
            span = group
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
        may_wrap = 0 if isinstance(skew, int) else SECTOR_BYTES // self.fmt.size
        constant = len(keys) * group == self.spec.n and not may_wrap
        result = []
        for i, key in enumerate(keys):
            label = first - i * group if constant or i == 0 else ops.add(first, -i * group)
            shifted_up = self.fmt.size == 2 and group == 1 and i % 2 == 0  # Its low bits are zero.
            result.append(key + label if shifted_up and i >= may_wrap else blend(mask, label, key))
        return result

    def rank_by_dropped_bits(self, kth: Int32) -> Ranking:
        """Moves the dropped bits up, for keys whose high bits are `kth`, and clamps all others.

        With one byte for positions, 0x3F800005 and 0x3F800009 tie at 0x3F800000. Here they
        become 0x500 and 0x900. Anything above the k-th becomes 0x10000, and anything below -0x100.
        """
        low = maximum(kth, INT_MIN + 1) - 1
        high = minimum(kth | self.position_mask, INT_MAX - 1) + 1
        return lambda key: (minimum(maximum(key, low), high) - kth) * (self.position_mask + 1)
