"""Sorts a block's candidates, which are distinct, in shared memory.

A candidate's rank is the number of larger ones, so a few are simply compared with all the others.
More are first placed in bins by a histogram, and compared only with those in their own bin.

    candidates   5 9 4 7 8 6
    by bin       9 8 | 7 6 | 5 4        in any order within a bin
    rank         0 1   2 3   4 5        the bin's first slot, plus the larger ones in the bin

If very many share a bin, all go through a bitonic network, whose time only their number decides.
"""

import math

from cutlass import Boolean, Int32, Int64

from kernels.primitives.block.histogram import DIGIT_BITS, MOST_BINS
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.ptx import join
from kernels.primitives.dsl.scalar import bit_length, ceil_log2, count, maximum, minimum
from kernels.primitives.dsl.threads import WARP, lane_index, sync_block, thread_index, warp_index
from kernels.primitives.dsl.views import WIDE, Item, View, words
from kernels.primitives.warp.collective import reduce_warp, running_sum, shuffle_xor
from kernels.topk.long.candidates import Selector, Survivors, digit_of

_PAIRS_PER_THREAD = 80  # Up to here, all pairs cost less than the histogram's barriers.
_MOST_IN_BIN = 160  # Past this, the pairs of one bin cost more than the network.
_RUN = 4  # Candidates that a thread compares itself with in one step.
_RUN_ITEM = Item(_RUN * WIDE.size, lambda loaded: list(map(join, loaded[1::2], loaded[::2])))


def in_order(survivors: Survivors, selector: Selector) -> View:
    """Returns the list that has the sorted candidates. The selector cannot be used again."""
    source, other, size = survivors.list, survivors.other, survivors.count.value
    few = size <= math.isqrt(_PAIRS_PER_THREAD * selector.threads)
    with when(few):
        _rank_by_pairs(source, other, size, selector.threads)
        sync_block()
    with otherwise():
        is_sorted = _rank_in_bins(survivors, selector)
        with when(~is_sorted):
            _sort_in_place(source, size, selector.threads)
    return View(choose(few, other.address, source.address), WIDE)


def _rank_in_bins(survivors: Survivors, selector: Selector) -> Boolean:
    """Sorts the list in place, unless a bin is too full."""
    source, other, size = survivors.list, survivors.other, survivors.count.value
    bins, low = selector.histogram.current, survivors.bound
    shift = maximum(bit_length(survivors.peak - low) - DIGIT_BITS, 0)
    for slot in loop(thread_index(), size, selector.threads):
        bins.increment(digit_of(source[slot], low, shift))
    sync_block()
    with when(thread_index() < WARP):
        _first_slots(bins, selector.mailbox)
    sync_block()

    fits = selector.mailbox[0] <= _MOST_IN_BIN
    with when(fits):
        for slot in loop(thread_index(), size, selector.threads):
            mine = source[slot]
            other[bins.fetch_add(digit_of(mine, low, shift), Int32(1))] = mine
        sync_block()  # Each bin now holds its end, where the next lower one starts.
        for slot in loop(thread_index(), size, selector.threads):
            mine = other[slot]
            digit = digit_of(mine, low, shift)
            rank = Var(bins.get(digit + 1, digit < MOST_BINS - 1, 0))
            for rival in loop(rank.value, bins[digit]):
                rank.value = count([other[rival] > mine], rank.value)
            source[rank.value] = mine
        sync_block()
    return fits


def _first_slots(bins: View, fullest: View) -> None:
    """One warp replaces each count by the sum of the higher bins, and notes the largest count."""
    run = MOST_BINS // WARP
    mine = bins.of(words(run)).at(WARP - 1 - lane_index())
    counts = mine.get()
    total = sum(counts[1:], counts[0])
    above = running_sum(total) - total
    mine[0] = [sum(counts[i + 1 :], above) for i in range(run)]
    fullest.set(0, reduce_warp(maximum(*counts), "max"), lane_index() == 0)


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
