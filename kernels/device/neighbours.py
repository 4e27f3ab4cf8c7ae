"""Odd-even transposition: finishes nearly sorted lists, over `lanes` adjacent lanes each."""

from collections.abc import Callable

from cutlass import Boolean, Int32

from kernels.device.collective import any_lane, lane_index, shuffle_down, shuffle_up
from kernels.device.flow import Var, Vars, choose, repeat


def swap_until_sorted(keys: Vars, places: Vars, lanes: int, most_passes: int) -> Boolean:
    """Whether the warp's keys now descend. Their places move with them, and ties never swap."""

    def has_ascent() -> Boolean:
        return any_pair(keys.values, lanes, lambda a, b: a < b)

    passes, unsorted = Var(Int32(0)), Var(has_ascent())
    with repeat(lambda: unsorted.value & (passes.value < most_passes)):
        columns = keys.values, places.values
        for parity in (0, 1):
            _swap_in_lane(columns, parity)
            if lanes > 1 and (parity == 1 or len(columns[0]) % 2):
                _swap_across_lanes(columns, parity, lanes)
        keys.values, places.values = columns
        passes.value, unsorted.value = passes.value + 1, has_ascent()
    return ~unsorted.value


def any_pair(items: list[Int32], lanes: int, test: Callable[[Int32, Int32], Boolean]) -> Boolean:
    """Whether `test` holds for any two neighbours in any row of the warp."""
    found = Boolean(False)
    if lanes > 1:
        has_next = (lane_index() & (lanes - 1)) < lanes - 1
        found = has_next & test(items[-1], shuffle_down(items[0], 1))
    for i in range(len(items) - 1):
        found = found | test(items[i], items[i + 1])
    return any_lane(found)


def _swap_in_lane(columns: tuple[list[Int32], list[Int32]], parity: int) -> None:
    keys = columns[0]
    for i in range(parity, len(keys) - 1, 2):
        swap = keys[i] < keys[i + 1]
        for items in columns:
            a, b = items[i : i + 2]
            items[i : i + 2] = choose(swap, b, a), choose(swap, a, b)


def _swap_across_lanes(columns: tuple[list[Int32], list[Int32]], parity: int, lanes: int) -> None:
    keys, lane = columns[0], lane_index() & (lanes - 1)
    first_rank = lane * len(keys)
    meets_next = (lane < lanes - 1) & (((first_rank + len(keys) - 1) & 1) == parity)
    meets_previous = (lane > 0) & ((first_rank & 1) != parity)
    following = [shuffle_down(items[0], 1) for items in columns]
    preceding = [shuffle_up(items[-1], 1) for items in columns]
    take_next = meets_next & (keys[-1] < following[0])
    take_previous = meets_previous & (preceding[0] < keys[0])
    for items, after, before in zip(columns, following, preceding, strict=True):
        items[-1] = choose(take_next, after, items[-1])
        items[0] = choose(take_previous, before, items[0])
