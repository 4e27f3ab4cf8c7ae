"""Odd-even transposition: finishes nearly sorted lists, over `lanes` adjacent lanes each."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from cutlass import Boolean, Int32

from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.warp.collective import any_lane, shuffle_down, shuffle_up


def swap_until_sorted(keys: Var, positions: Var, lanes: int, most_passes: int) -> Boolean:
    """Whether the warp's keys now descend. Their positions move with them, and ties never swap."""

    def has_ascent() -> Boolean:
        return any_pair(keys.value, lanes, lambda a, b: a < b)

    passes, unsorted = Var(Int32(0)), Var(has_ascent())
    with repeat(lambda: unsorted.value & (passes.value < most_passes)):
        columns = keys.value, positions.value
        for parity in (0, 1):
            _swap_in_lane(columns, parity)
            if lanes > 1 and (parity == 1 or len(columns[0]) % 2):
                _swap_across_lanes(columns, parity, lanes)
        keys.value, positions.value = columns
        passes.value, unsorted.value = passes.value + 1, has_ascent()
    return ~unsorted.value


def any_pair(
    items: list[Any], lanes: int, test: Callable[[Any, Any], Boolean], length: Int32 | None = None
) -> Boolean:
    """Whether `test` holds for any two neighbours, among the first `length` of any row."""
    found = Boolean(False)
    holds = {}  # By the slot of the second.
    if lanes > 1:
        has_next = (lane_index() & (lanes - 1)) < lanes - 1
        found = holds[len(items)] = has_next & test(items[-1], shuffle_down(items[0], 1))
    for i in range(1, len(items)):
        holds[i] = test(items[i - 1], items[i])
        found = found | holds[i]
    if length is None or not holds:
        return any_lane(found)
    among_real = Var(any_lane(found))
    with when(among_real.value):
        left = length - (lane_index() & (lanes - 1)) * len(items)
        real = (it & (left > i) for i, it in holds.items())
        among_real.value = any_lane(reduce(operator.or_, real))
    return among_real.value


def _swap_in_lane(columns: tuple[list[Int32], list[Int32]], parity: int) -> None:
    keys = columns[0]
    for i in range(parity, len(keys) - 1, 2):
        swap = keys[i] < keys[i + 1]
        for items in columns:
            a, b = items[i : i + 2]
            items[i : i + 2] = choose(swap, b, a), choose(swap, a, b)


def _swap_across_lanes(columns: tuple[list[Int32], list[Int32]], parity: int, lanes: int) -> None:
    keys = columns[0]
    lane = lane_index() & (lanes - 1)
    first_rank = lane * len(keys)
    pairs_with_next = (lane < lanes - 1) & (((first_rank + len(keys) - 1) & 1) == parity)
    pairs_with_previous = (lane > 0) & ((first_rank & 1) != parity)
    following = [shuffle_down(items[0], 1) for items in columns]
    preceding = [shuffle_up(items[-1], 1) for items in columns]
    take_next = pairs_with_next & (keys[-1] < following[0])
    take_previous = pairs_with_previous & (preceding[0] < keys[0])
    for items, after, before in zip(columns, following, preceding, strict=True):
        items[-1] = choose(take_next, after, items[-1])
        items[0] = choose(take_previous, before, items[0])
