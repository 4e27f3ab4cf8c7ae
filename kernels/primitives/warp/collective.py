"""Shuffles, votes, reductions and scans. Every lane of a warp must call them."""

import operator
from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import ordered
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, loop
from kernels.primitives.dsl.threads import WARP, lane_index

_LIMB_BITS = 21  # Three limbs hold 63 bits, and the sum of each over a warp fits in a word.
Combine = Callable[[Any, Any], Any]

# Each reads a value from another lane: one named, this one XOR a mask, or one at a distance.
shuffle_from, shuffle_xor = cute.arch.shuffle_sync, cute.arch.shuffle_sync_bfly
shuffle_up, shuffle_down = cute.arch.shuffle_sync_up, cute.arch.shuffle_sync_down
reduce_warp = cute.arch.warp_redux_sync  # (value, "min" or "max" or "add")


def any_lane(condition: Boolean) -> Boolean:
    return Boolean(cute.arch.vote_any_sync(condition))


def reduce_lanes(value: Any, combine: Combine, lanes: int) -> Any:
    """Combines each run of `lanes` adjacent lanes and gives all of them the result."""
    for step in range(lanes.bit_length() - 1):
        value = combine(value, shuffle_xor(value, 1 << step))
    return value


def over_warp(value: Any, how: str, lanes: int = WARP) -> Any:
    """The "add", "min" or "max" of the first `lanes` lanes, whose values the others repeat."""
    if isinstance(value, Float32):
        if how == "add":
            return reduce_lanes(value, operator.add, lanes)
        return ordered(reduce_warp(ordered(value.bitcast(Int32)), how)).bitcast(Float32)
    if how == "add" and lanes < WARP:
        value = choose(lane_index() < lanes, value, 0)
    if isinstance(value, Int32):
        return reduce_warp(value, how)
    assert how == "add"  # The hardware reduces only words, so a wide sum goes in three limbs.
    shifts = range(0, 3 * _LIMB_BITS, _LIMB_BITS)
    limbs = [reduce_warp(Int32(value >> it) & ((1 << _LIMB_BITS) - 1), "add") for it in shifts]
    return sum((Int64(limb) << it for limb, it in zip(limbs, shifts, strict=True)), Int64(0))


def sum_before(value: Any, lane: Int32) -> Any:
    """The sum of an integer over the lanes before one that the warp agrees on."""
    return over_warp(choose(lane_index() < lane, value, 0), "add")


def reduce_run(value: Any, combine: Combine, shift: Int32) -> Any:
    """`reduce_lanes` for runs of 2**shift lanes, where the shift is known only at run time."""
    total = Var(value)
    for step in loop(0, shift):
        total.value = combine(total.value, shuffle_xor(total.value, Int32(1) << step))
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
