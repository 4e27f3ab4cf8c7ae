"""Shuffles, reductions and barriers. Every lane of a warp must take part."""

from collections.abc import Callable
from typing import Any

from cutlass import Boolean, Float32, Int32, cute

from kernels.device.flow import Var, loop, select, when
from kernels.device.memory import load, store
from kernels.device.scalar import asm, thread_index

WARP = 32
Combine = Callable[[Any, Any], Any]


def lane_index() -> Int32:
    return thread_index() & (WARP - 1)


def warp_index() -> Int32:
    """Read through a shuffle, so that the compiler knows a warp's lanes agree on it."""
    return shuffle("idx", thread_index() >> 5, 0)


def shuffle(mode: str, value: Any, operand: Int32 | int) -> Any:
    """Reads a 32-bit value from another lane. `mode` is `bfly`, `idx`, `up` or `down`."""
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else WARP - 1}, -1;"
    return asm(text, [type(value)], [value, Int32(operand)], pure=False)[0]


def any_lane(condition: Boolean) -> Boolean:
    return Boolean(cute.arch.vote_any_sync(condition))


def sync_warp() -> None:
    cute.arch.sync_warp()


def sync_block() -> None:
    cute.arch.sync_threads()


def reduce_warp(operation: str, value: Int32) -> Int32:
    """The warp's `min` or `max`."""
    return asm(f"redux.sync.{operation}.s32 $0, $1, -1;", [Int32], [value], pure=False)[0]


def reduce_lanes(value: Any, combine: Combine, lanes: int) -> Any:
    """Combines each run of `lanes` adjacent lanes and gives all of them the result."""
    for step in range(lanes.bit_length() - 1):
        value = combine(value, shuffle("bfly", value, 1 << step))
    return value


def reduce_threads(value: Float32, combine: Combine, shift: Int32, partials: Int32) -> Float32:
    """Combines each run of 2**shift threads, in a fixed order, and gives all of them the result.

    Runs wider than a warp meet at `partials`, one shared word a warp, across a block barrier.
    """
    total = Var(value)
    for step in range(5):
        theirs = shuffle("bfly", total.value, 1 << step)
        total.value = select(shift > step, combine(total.value, theirs), total.value)
    with when(shift > 5):
        warp, lane = thread_index() >> 5, lane_index()
        store(partials + 4 * warp, [total.value.bitcast(Int32)], lane == 0)
        sync_block()
        in_run = (Int32(1) << (shift - 5)) - 1
        (partial,) = load(partials + 4 * ((warp & ~in_run) | (lane & in_run)), 4)
        total.value = partial.bitcast(Float32)
        for step in loop(0, shift - 5):
            total.value = combine(total.value, shuffle("bfly", total.value, Int32(1) << step))
    return total.value


def running_sum(value: Int32) -> Int32:
    """The sum over this lane and the lanes before it."""
    for step in range(5):
        text = f"shfl.sync.up.b32 t|p, $0, {1 << step}, 0, -1; @p add.s32 $0, $0, t;"
        text = f"{{.reg .b32 t; .reg .pred p; {text}}}"
        (value,) = asm(text, [Int32], [], initial=[value], pure=False)
    return value


def count_upto(condition: Boolean) -> Int32:
    """`running_sum` of a condition."""
    votes = Int32(cute.arch.vote_ballot_sync(condition))
    return Int32(cute.arch.popc(votes << (WARP - 1 - lane_index())))
