"""Shuffles, reductions and barriers. Every lane of a warp must take part."""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from kernels.device import ptx
from kernels.device.flow import Var, choose, loop, when
from kernels.device.scalar import thread_index
from kernels.device.views import View

WARP, LOG_WARP = 32, 5
Combine = Callable[[Any, Any], Any]

# Each reads a value from another lane: one named, this one XOR a mask, or one at a distance.
shuffle_from, shuffle_xor = cute.arch.shuffle_sync, cute.arch.shuffle_sync_bfly
shuffle_up, shuffle_down = cute.arch.shuffle_sync_up, cute.arch.shuffle_sync_down
reduce_warp = cute.arch.warp_redux_sync  # (value, "min" or "max" or "add")
sync_warp, sync_block = cute.arch.sync_warp, cute.arch.sync_threads


def lane_index() -> Int32:
    return thread_index() & (WARP - 1)


def warp_index() -> Int32:
    """Read through a shuffle, so that the compiler knows a warp's lanes agree on it."""
    return shuffle_from(thread_index() >> LOG_WARP, 0)


def any_lane(condition: Boolean) -> Boolean:
    return Boolean(cute.arch.vote_any_sync(condition))


def reduce_lanes(value: Any, combine: Combine, lanes: int) -> Any:
    """Combines each run of `lanes` adjacent lanes and gives all of them the result."""
    for step in range(lanes.bit_length() - 1):
        value = combine(value, shuffle_xor(value, 1 << step))
    return value


def reduce_run(value: Any, combine: Combine, shift: Int32) -> Any:
    """The same, for runs of 2**shift lanes, where the shift is known only at run time."""
    total = Var(value)
    for step in loop(0, shift):
        total.value = combine(total.value, shuffle_xor(total.value, Int32(1) << step))
    return total.value


def reduce_threads(value: Float32, combine: Combine, shift: Int32, partials: View) -> Float32:
    """Combines each run of 2**shift threads, in a fixed order, and gives all of them the result.

    Runs wider than a warp meet in `partials`, one shared float per warp, across a block barrier.
    """
    total = Var(value)
    for step in range(LOG_WARP):
        theirs = shuffle_xor(total.value, 1 << step)
        total.value = choose(shift > step, combine(total.value, theirs), total.value)
    with when(shift > LOG_WARP):
        warp, lane = thread_index() >> LOG_WARP, lane_index()
        partials.set(warp, total.value, lane == 0)
        sync_block()
        in_run = (Int32(1) << (shift - LOG_WARP)) - 1
        by_warp = partials[(warp & ~in_run) | (lane & in_run)]
        total.value = reduce_run(by_warp, combine, shift - LOG_WARP)
    return total.value


def running_sum(value: Any, lanes: int = WARP) -> Any:
    """The sum of an integer over this lane and those before it, in each run of `lanes`."""
    for distance in (1 << step for step in range(lanes.bit_length() - 1)):
        if isinstance(value, Int32) and lanes == WARP:
            value = ptx.add_from_lane_below(value, distance)
        else:
            has_one = (lane_index() & (lanes - 1)) >= distance
            value = value + choose(has_one, shuffle_up(value, distance), 0)
    return value


def count_upto(condition: Boolean) -> Int32:
    """`running_sum` of a condition."""
    votes = Int32(cute.arch.vote_ballot_sync(condition))
    return Int32(cute.arch.popc(votes << (WARP - 1 - lane_index())))
