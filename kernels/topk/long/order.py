"""Sorts a block's candidates, which are distinct, in shared memory. Only their number costs time.

A candidate's rank is the number of larger ones, so a few are simply compared with all the others.
More go through a bitonic network. They are rare here, since kernels/topk/sort serves most large k.
"""

from cutlass import Int32, Int64

from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.ptx import join
from kernels.primitives.dsl.scalar import ceil_log2, count, maximum, minimum
from kernels.primitives.dsl.threads import WARP, lane_index, sync_block, thread_index, warp_index
from kernels.primitives.dsl.views import WIDE, Item, View
from kernels.primitives.warp.collective import shuffle_xor

_MOST_PAIRED = 320  # Up to here, all pairs cost less than the network's barriers.
_RUN = 4  # Candidates that a thread compares itself with in one step.
_RUN_ITEM = Item(_RUN * WIDE.size, lambda loaded: list(map(join, loaded[1::2], loaded[::2])))


def in_order(source: View, other: View, size: Int32, threads: int) -> View:
    """Returns where the sorted candidates are: in `source`, or in `other`, which is as large."""
    few = size <= _MOST_PAIRED
    with when(few):
        _rank_by_pairs(source, other, size, threads)
        sync_block()
    with otherwise():
        _sort_in_place(source, size, threads)
    return View(choose(few, other.address, source.address), WIDE)


def _rank_by_pairs(source: View, output: View, size: Int32, threads: int) -> None:
    """With threads to spare, up to four share each candidate."""
    log_helpers = maximum(minimum(threads.bit_length() - 1 - ceil_log2(size), 2), 0)
    helpers = Int32(1) << log_helpers
    for first in loop(warp_index() * WARP, size << log_helpers, threads):
        slot = (first + lane_index()) >> log_helpers
        helper = lane_index() & (helpers - 1)
        mine = source.get(slot, slot < size)
        rank = _count_above(mine, source, size, _RUN * helper, _RUN * helpers)
        for stride in (1, 2):
            rank = rank + choose(helpers > stride, shuffle_xor(rank, stride), 0)
        output.set(rank, mine, (slot < size) & (helper == 0))


def _count_above(mine: Int64, array: View, size: Int32, start: Int32, step: Int32) -> Int32:
    """Counts larger candidates in the runs, `step` apart, from `start` on.

    The caller whose runs reach the array's last, partial run gets that too.
    """
    above = Var(Int32(0))
    whole = size & -_RUN
    for at in loop(start, whole, step):
        above.value = count((other > mine for other in array.at(at).of(_RUN_ITEM)[0]), above.value)
    with when(((whole - start) & (step - 1)) == 0):
        for at in loop(whole, size):
            above.value = above.value + Int32(array[at] > mine)
    return above.value


def _sort_in_place(array: View, size: Int32, threads: int) -> None:
    """Each merge first folds its run in two, so all comparisons point in one direction.

    The slots up to a power of two then act as the smallest candidates, and are never touched.
    """
    levels = ceil_log2(size)
    for level in loop(0, levels):
        for step in loop(0, level + 1):
            stride = Int32(1) << (level - step)
            partner = choose(step == 0, 2 * stride - 1, stride)
            for pair in loop(thread_index(), Int32(1) << (levels - 1), threads):
                first = pair + (pair & -stride)
                second = first ^ partner
                with when(second < size):
                    a = array[first]
                    b = array[second]
                    with when(a < b):
                        array[first], array[second] = b, a
            sync_block()
