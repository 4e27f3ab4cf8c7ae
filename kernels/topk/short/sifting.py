"""A radix selection on bit planes, for the rows of a tile.

    elements    5 2 7 4 6 1                                                            k = 2
    bit 2       1 0 1 1 1 0     four have it, which is enough    ->   tied  x . x x x .
    bit 1       0 1 1 0 1 0     two of the tied have it          ->   tied  . . x . x .

A *plane* is a word that holds one bit of each of 32 elements (planes.py). So each step costs a few
instructions per 32 elements, whatever k and the data are.

Why it is exact. From the top bit down, `ahead` marks the elements that have certainly won, and
`tied` those that equal the k-th so far. These *survivors* always include the winners. It stops once
they are few enough. If they never are, the tied are equal in every bit, and the first of them stay.
"""

import operator
from typing import NamedTuple

from cutlass import Boolean, Int32

from kernels.encoding import INT_MIN
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.scalar import shift_right
from kernels.primitives.dsl.threads import WARP, lane_index
from kernels.primitives.warp.collective import any_lane, reduce_lanes, reduce_warp, running_sum
from kernels.primitives.warp.tile import Tile
from kernels.topk.short.planes import PLANE, byte_planes, first_ones, having, low_ones, ones

Masks = list[Int32]  # A bit for each element of this lane's segment.


class Sifted(NamedTuple):
    survivors: Masks
    count: Int32  # Over the row: from k to the room.
    key: Int32  # The survivors are the keys from this one up, unless ties were dropped.
    drops_ties: Boolean  # For some row of the warp.
    ties: Masks  # If so, those of that key that stay.


class _Growing:
    """Masks that gain new bits. They are kept negated, so that gaining is one multiply-add.

    That runs on the multiplier, which is otherwise idle.
    """

    def __init__(self, count: int) -> None:
        self._negated = Var([Int32(0)] * count)

    def gain(self, masks: Masks, condition: Int32) -> None:
        """The condition is -1 or 0."""
        pairs = zip(masks, self._negated.value, strict=True)
        self._negated.value = [ptx.multiply_add(mask, condition, total) for mask, total in pairs]

    def joined_with(self, masks: Masks) -> Masks:
        return [mask - total for mask, total in zip(masks, self._negated.value, strict=True)]


class Sieve:
    def __init__(self, tile: Tile, lanes: int) -> None:
        self.tile, self.lanes = tile, lanes
        self.segment = tile.capacity // lanes

    def between(self, start: Int32, stop: Int32, is_skew: bool = False) -> Masks:
        """The slots from `start` to `stop`, from this lane's first. A skew is under one plane."""
        firsts = range(0, self.segment, PLANE)
        masks = [low_ones(stop - first) for first in firsts]
        for i, first in enumerate(firsts[:1] if is_skew else firsts):
            masks[i] &= ~low_ones(start - first)
        masks[-1] &= low_ones(Int32(self.segment % PLANE or PLANE))
        return masks

    def sift(
        self, real: Masks, n: Int32, k: Int32, room: Int32 | int, first_row: Int32 | int = 0
    ) -> Sifted:
        """Of a row's n `real` elements, leaves its best k and up to `room` in all."""
        fmt = self.tile.fmt
        tied = Var(real)
        ahead = _Growing(len(real))
        needed, count, byte = Var(k), Var(n), Var(Int32(fmt.size - 1))
        inverse = Var(Int32(-1))  # A zero is the better bit in the sign, and in negative numbers.
        too_many, key = Var(any_lane(n > room)), Var(Int32(INT_MIN >> fmt.low_bits))
        with repeat(lambda: too_many.value & (byte.value >= 0)):
            first_slot = first_row * self.tile.capacity + lane_index() * self.segment
            digit = Int32(255)
            words = self.tile.read(first_slot, self.segment)
            for step, planes in enumerate(byte_planes(words, byte.value, fmt)):
                better = having(tied.value, planes, inverse.value)
                found = self.row_sum(ones(*better))
                too_few = ptx.sign_mask(found - needed.value)  # Then they all win.
                needed.value = ptx.multiply_add(found, too_few, needed.value)
                ahead.gain(better, too_few)
                tied.value = having(tied.value, planes, inverse.value ^ too_few)
                digit = ptx.multiply_add(too_few, 128 >> step, digit)
                if step == 0:
                    inverse.value = choose(byte.value == fmt.size - 1, too_few, inverse.value)
            key.value += digit << (8 * byte.value)
            count.value = k - needed.value + self.row_sum(ones(*tied.value))
            too_many.value, byte.value = any_lane(count.value > room), byte.value - 1
        with when(too_many.value):
            tied.value, count.value = self.first_in_row(tied.value, needed.value), k
        return Sifted(
            ahead.joined_with(tied.value), count.value, key.value, too_many.value, tied.value
        )

    def first_in_row(self, masks: Masks, count: Int32) -> Masks:
        """Keeps the row's first `count` marked elements."""
        room = count - self.before_in_row(ones(*masks))
        return [first_ones(mask, room - ones(*masks[:i])) for i, mask in enumerate(masks)]

    def row_sum(self, count: Int32) -> Int32:
        if self.lanes == WARP:
            return reduce_warp(count, "add")
        if self.lanes == WARP // 2:  # Each of the two rows takes half of the word.
            shift = lane_index() & 16
            return shift_right(reduce_warp(count << shift, "add"), shift) & 0xFFFF
        return reduce_lanes(count, operator.add, self.lanes)

    def before_in_row(self, count: Int32) -> Int32:
        return running_sum(count, self.lanes) - count
