"""A radix selection on bit planes, for rows in shared memory. Each thread has a segment of one.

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
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cutlass import Boolean, Int32

from kernels.encoding import INT_MIN, Format
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.scalar import blend, shift_right, unsigned_minimum
from kernels.primitives.dsl.threads import WARP, lane_index
from kernels.primitives.warp.collective import any_lane, reduce_lanes, reduce_warp, running_sum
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


class Lanes(NamedTuple):
    """The threads of a row that has part of a warp, or all of it."""

    lanes: int

    def total(self, count: Int32, step: int) -> Int32:
        if self.lanes == WARP:
            return reduce_warp(count, "add")
        if self.lanes == WARP // 2:  # Each of the two rows takes half of the word.
            shift = lane_index() & 16
            return shift_right(reduce_warp(count << shift, "add"), shift) & 0xFFFF
        return reduce_lanes(count, operator.add, self.lanes)

    def before(self, count: Int32) -> Int32:
        return running_sum(count, self.lanes) - count


class Warps(NamedTuple):
    """The threads of a row that has a whole block."""

    scanner: BlockScan

    def total(self, count: Int32, step: int) -> Int32:
        return self.scanner.alternating(Int32(step % 2)).reduce(("add", count))[0]

    def before(self, count: Int32) -> Int32:
        return self.scanner.scan(count)[0].before()


class Sieve(NamedTuple):
    fmt: Format
    order: Order
    segment: int  # Elements per thread.
    threads: Lanes | Warps

    def between(self, start: Int32, stop: Int32) -> Masks:
        """The slots from `start` to `stop`, counted from this thread's first."""
        firsts = range(0, self.segment, PLANE)
        masks = [low_ones(stop - first) & ~low_ones(start - first) for first in firsts]
        masks[-1] &= low_ones(Int32(self.segment % PLANE or PLANE))
        return masks

    def sift(
        self, read: Callable[[], list[Int32]], real: Masks, n: Int32, k: Int32, room: Int32 | int
    ) -> Sifted:
        """Of a row's n `real` elements, leaves its best k <= n and up to `room` in all."""
        fmt, top = self.fmt, self.fmt.size - 1
        tied, ahead = Var(real), _Growing(len(real))
        needed, excess, byte = Var(k), Var(n - k), Var(Int32(top))
        inverse = Var(~(self.order.if_clear >> 31))  # All ones where a zero is the better bit.
        too_many, key = Var(any_lane(n > room)), Var(Int32(INT_MIN >> fmt.low_bits))

        def sift_bit(planes: Sequence[Int32], step: int) -> Int32:
            """Returns -1 if the k-th key's bit is clear, and otherwise 0."""
            if step == 0:  # A magnitude's sign counts as clear.
                counts = -Int32((byte.value != top) | ~self.order.drops_signs)
                planes = [plane & counts for plane in planes]
            better = having(tied.value, planes, inverse.value)
            found = self.threads.total(ones(*better), step)
            too_few = ptx.sign_mask(found - needed.value)  # Then they all win.
            excess.value = unsigned_minimum(excess.value, found - needed.value)
            needed.value = ptx.multiply_add(found, too_few, needed.value)
            ahead.gain(better, too_few)
            tied.value = having(tied.value, planes, inverse.value ^ too_few)
            if step == 0:  # The sign of the tied elements now says which bits their keys flip.
                flips = blend(~inverse.value ^ too_few, self.order.if_set, self.order.if_clear)
                inverse.value = choose(byte.value == top, -(flips & 1), inverse.value)
            return too_few

        def sift_half_byte(planes: Iterator[Sequence[Int32]], steps: range) -> None:
            digit = Int32(sum(128 >> step for step in steps))
            for step in steps:
                digit = ptx.multiply_add(sift_bit(next(planes), step), 128 >> step, digit)
            key.value += digit << (8 * byte.value)
            too_many.value = any_lane(k + excess.value > room)

        with repeat(lambda: too_many.value & (byte.value >= 0)):
            planes = byte_planes(read(), byte.value, fmt)
            sift_half_byte(planes, range(4))
            with when(too_many.value):
                sift_half_byte(planes, range(4, 8))
            byte.value -= 1
        with when(too_many.value):
            before = self.threads.before(ones(*tied.value))
            tied.value, excess.value = first_ones(tied.value, needed.value - before), 0
        survivors = ahead.joined_with(tied.value)
        return Sifted(survivors, k + excess.value, key.value, too_many.value, tied.value)
