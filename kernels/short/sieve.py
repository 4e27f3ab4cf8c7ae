"""Short rows with a large k: a radix selection on bit planes, and then one sort of what is left.

    elements    5 2 7 4 6 1                                                            k = 2
    bit 2       1 0 1 1 1 0     four have it, which is enough    ->   tied  x . x x x .
    bit 1       0 1 1 0 1 0     two of the tied have it          ->   tied  . . x . x .

A *plane* is a word that holds one bit of each of 32 elements (planes.py). So each step costs a few
instructions per 32 elements, whatever k and the data are.

Why it is exact. From the top bit down, `ahead` marks the elements that have certainly won, and
`tied` those that equal the k-th so far. These *survivors* always include the winners. Once they fit
in the sort's slots, the sort does the rest. If they never do, the tied are equal in every bit, and
the first of them stay.
"""

import operator
from functools import reduce
from typing import NamedTuple

from cutlass import Int32

from kernels.device import ptx
from kernels.device.collective import (
    WARP,
    any_lane,
    lane_index,
    reduce_lanes,
    reduce_warp,
    running_sum,
    sync_warp,
)
from kernels.device.flow import Var, Vars, choose, repeat, when
from kernels.device.networks import LaneTopK
from kernels.device.scalar import blend, divide, shift_right
from kernels.device.views import HALF_WORD, WORD, View, raw
from kernels.device.warp_ops import WarpOps
from kernels.encoding import INT_MAX, ordered, position_of
from kernels.short.kernel import Place, ShortRows
from kernels.short.planes import PLANE, byte_planes, first_ones, having, low_ones, ones
from kernels.short.repair import repair_order
from kernels.short.tile import Skew, Tile

_FIRST_LABEL = 0xFFFF  # An element's label is this minus its index, so that earlier ranks higher.
_LISTED_PER_PASS = 2  # From each mask: more save branches, and waste work on the last pass.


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

    def winners(
        self, tile: Tile, place: Place, first_row: Int32, skew: Skew, n: Int32, k: Int32
    ) -> tuple[list[Int32], list[Int32]]:
        spec, lane = self.spec, self.lane_in_row()
        row, first_index = divide(lane_index(), spec.lanes)[0], lane * self.segment - skew
        survivors, count = self.sift(tile, self.real_elements(first_index, n), n, k)
        labels = RowList(place.staging.of(HALF_WORD).at(row), self.turn_rows)
        self.list_survivors(survivors, labels, _FIRST_LABEL - first_index)

        # The lanes share the entries evenly. Those past the list's end get the lowest value.
        listed = [i * spec.lanes < count - lane for i in range(self.slots)]
        mine = [labels.at(lane).get(i * WARP, ok, 0) for i, ok in enumerate(listed)]
        origin, item = row * spec.n + skew + _FIRST_LABEL, raw(self.fmt.size)
        elements = [
            tile.layout.at(origin - label, item).get(0, ok)
            for label, ok in zip(mine, listed, strict=True)
        ]
        if self.fmt.size == 2:
            return self.sort_narrow(elements, mine)
        compact = RowList(tile.layout.memory.of(WORD).at(row), self.turn_rows)
        elements, entries = self.sort_wide(elements, compact)
        return elements, [_FIRST_LABEL - labels.at(entry).get() for entry in entries]

    def real_elements(self, first_index: Int32, n: Int32) -> list[Int32]:
        """Masks of the slots in this lane's segment that hold its row."""
        masks = [low_ones(n - first_index - first) for first in range(0, self.segment, PLANE)]
        masks[0] &= ~low_ones(-first_index)
        masks[-1] &= low_ones(Int32(self.segment % PLANE or PLANE))
        return masks

    def sift(self, tile: Tile, real: list[Int32], n: Int32, k: Int32) -> tuple[list[Int32], Int32]:
        """Masks of this lane's survivors, and how many its row has: from k to all the slots."""
        tied, minus_ahead = Vars(real), Vars([Int32(0)] * len(real))
        needed, count, byte = Var(k), Var(n), Var(Int32(self.fmt.size - 1))
        inverse = Var(Int32(-1))  # A zero is the better bit in the sign, and in negative numbers.
        crowded = Var(n > self.spec.k)
        with repeat(lambda: crowded.value & (byte.value >= 0)):
            words = tile.read(lane_index() * self.segment, self.segment)
            for step, planes in enumerate(byte_planes(words, byte.value, self.fmt)):
                better = having(tied.values, planes, inverse.value)
                found = self.row_sum(ones(*better))
                # If too few have the better bit, they move ahead. A product with -1 or 0 does
                # that on the multiplier, which is otherwise idle.
                too_few = ptx.sign_mask(found - needed.value)
                needed.value = ptx.multiply_add(found, too_few, needed.value)
                minus_ahead.values = [
                    ptx.multiply_add(mask, too_few, total)
                    for mask, total in zip(better, minus_ahead.values, strict=True)
                ]
                tied.values = having(tied.values, planes, inverse.value ^ too_few)
                if step == 0:
                    inverse.value = choose(byte.value == self.fmt.size - 1, too_few, inverse.value)
            count.value = k - needed.value + self.row_sum(ones(*tied.values))
            crowded.value, byte.value = any_lane(count.value > self.spec.k), byte.value - 1
        with when(crowded.value):
            tied.values, count.value = self.first_in_row(tied.values, needed.value), k
        return [t - a for t, a in zip(tied.values, minus_ahead.values, strict=True)], count.value

    def first_in_row(self, masks: list[Int32], count: Int32) -> list[Int32]:
        """Keeps the row's first `count` marked elements."""
        room = count - self.before_in_row(ones(*masks))
        return [first_ones(mask, room - ones(*masks[:i])) for i, mask in enumerate(masks)]

    def list_survivors(self, masks: list[Int32], labels: RowList, first_label: Int32) -> None:
        """Writes the labels in the order of their indices. Each mask's part fills from its end."""
        before, waiting = self.before_in_row(ones(*masks)), [Var(mask) for mask in masks]
        ends = [Var(before + ones(*masks[: i + 1])) for i in range(len(masks))]
        with repeat(lambda: reduce(operator.or_, (mask.value for mask in waiting)) != 0):
            for i, (mask, end) in enumerate(zip(waiting, ends, strict=True)):
                end.value = end.value - _LISTED_PER_PASS
                for entry in reversed(range(_LISTED_PER_PASS)):
                    bit = ptx.highest_bit(mask.value)
                    label = first_label - i * PLANE - bit
                    labels.at(end.value).set(entry * labels.rows, label, mask.value != 0)
                    mask.value = ptx.bits_below(mask.value, bit)
        sync_warp()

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
        spec, lane, ops = self.spec, self.lane_in_row(), WarpOps(self.spec.offload)
        top, mask = LaneTopK(ops, spec.lanes, spec.k), (1 << (spec.k - 1).bit_length()) - 1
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

    def row_sum(self, count: Int32) -> Int32:
        if self.spec.lanes == WARP:
            return reduce_warp(count, "add")
        if self.spec.lanes == WARP // 2:  # Each of the two rows takes half of the word.
            shift = lane_index() & 16
            return shift_right(reduce_warp(count << shift, "add"), shift) & 0xFFFF
        return reduce_lanes(count, operator.add, self.spec.lanes)

    def before_in_row(self, count: Int32) -> Int32:
        return running_sum(count, self.spec.lanes) - count
