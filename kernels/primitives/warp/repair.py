"""Finishes the order of float32 winners that were sorted by their high bits alone.

    high bits   9   7   7   7   4        only winners in one *run* can be out of order
    low bits    0   2   8   5   1
    run         0   1   1   1   2

Runs are rare and short on most data, so a few passes that swap neighbours suffice. Where they do
not, one more sort ends it: by run, then low bits, then index, which together fit in a word.
"""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32

from kernels.encoding import ordered, position_of
from kernels.primitives.dsl.flow import Var, loop, when
from kernels.primitives.dsl.scalar import count
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.warp.collective import running_sum, shuffle_up
from kernels.primitives.warp.neighbours import any_pair, swap_until_sorted
from kernels.primitives.warp.networks import LaneTopK, apply, bitonic_merger, sorter

_PASSES_BEFORE_SORT = 3  # Fewer would sort ordinary rows, and more delay those with many near ties.
_MOST_SWAPPED = 16  # Up to this k, even the most passes cost no more than a sort.


def repair_order(
    element_at: Callable[[Int32], Int32],
    indices: list[Int32],
    mask: int,
    top: LaneTopK[Int32],
    length: Int32 | None = None,
) -> tuple[list[Int32], list[Int32]]:
    """The elements and indices of this lane's ranks. Equal values keep their order.

    Any ranks from `length` on are padding, which is in order already.
    """
    elements = list(map(element_at, indices))
    held, positions = Var(elements), Var(indices)
    floats = [element.bitcast(Float32) for element in elements]
    sorts = top.k > _MOST_SWAPPED and top.k * (mask + 1) ** 2 <= 2**32

    def is_unsure(a: Float32, b: Float32) -> Boolean:
        return ~(a > b)  # A NaN or a tie counts too.

    with when(any_pair(floats, top.lanes, is_unsure, length)):
        keys = Var([ordered(element) for element in elements])
        done = swap_until_sorted(
            keys, positions, top.lanes, _PASSES_BEFORE_SORT if sorts else top.k
        )
        held.value = [ordered(key) for key in keys.value]
        if sorts:
            with when(~done):
                positions.value = _sorted_by_run(held.value, positions.value, mask, top)
                held.value = list(map(element_at, positions.value))
    return held.value, positions.value


def _sorted_by_run(
    elements: list[Int32], indices: list[Int32], mask: int, top: LaneTopK[Int32]
) -> list[Int32]:
    previous = [shuffle_up(elements[-1], 1), *elements[:-1]]
    opens_run = [((a ^ b) & ~mask) != 0 for a, b in zip(previous, elements, strict=True)]
    opens_run[0] &= (lane_index() & (top.lanes - 1)) != 0  # A row's first run is number 0.
    opened = count(opens_run)
    run = running_sum(opened, top.lanes) - opened
    packed = []
    for element, index, opens in zip(elements, indices, opens_run, strict=True):
        run = count([opens], run)
        rank = (top.k // 2 - 1 - run) * (mask + 1) + (ordered(element) & mask)
        packed.append(rank * (mask + 1) + (mask - index))
    return [position_of(word, mask) for word in _sort_in_loops(packed, top)]


def _sort_in_loops(words: list[Int32], top: LaneTopK[Int32]) -> list[Int32]:
    """What `top` does for a list of its own size, in a fraction of the code."""
    ops = top.ops
    keys = Var(apply(sorter(len(words)), words, ops.exchange))
    for level in loop(0, top.lanes.bit_length() - 1) if top.lanes > 1 else ():
        bit: Any = Int32(1) << level
        theirs = [ops.shuffle(key, 2 * bit - 1) for key in reversed(keys.value)]
        keys.value = [ops.keep(a, b, bit) for a, b in zip(keys.value, theirs, strict=True)]
        for step in loop(1, level + 1):
            keys.value = [
                ops.keep(it, ops.shuffle(it, bit >> step), bit >> step) for it in keys.value
            ]
        keys.value = apply(bitonic_merger(len(words)), keys.value, ops.exchange)
    return keys.value
