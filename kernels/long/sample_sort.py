"""Sorts a block's candidates, which are distinct, in shared memory.

A candidate's rank is the number of larger ones. A few candidates are compared with all others.
Many are first dealt into buckets, between splitters sampled from them, and then compared with
their own bucket alone. The sample affects the time, never the result.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from kernels.device.collective import (
    WARP,
    lane_index,
    running_sum,
    shuffle_xor,
    sync_block,
    warp_index,
)
from kernels.device.flow import Var, choose, loop, when
from kernels.device.layout import Arena
from kernels.device.ptx import add_where, join
from kernels.device.scalar import ceil_log2, count, floor_log2, minimum, thread_index
from kernels.device.views import BYTE, WIDE, Item, View, words

_MOST_BUCKETS = 256
_BUCKET_SHIFT = 3  # At least 2**3 candidates per bucket: fewer cost more splitters to sort.
_MOST_UNBUCKETED = 128  # Up to here, all pairs cost less than the buckets' five barriers.
_RUN = 4  # Candidates that a thread compares itself with in one step.
_RUN_ITEM = Item(_RUN * WIDE.size, lambda loaded: list(map(join, loaded[1::2], loaded[::2])))


def _count_above(
    mine: Int64, array: View, size: Int32, start: Int32, stop: Int32, step: Int32
) -> Int32:
    """Counts larger candidates in the runs, `step` apart, that begin from `start` to `stop`.

    The caller whose runs reach the array's last, partial run gets that too.
    """
    above, whole = Var(Int32(0)), size & -_RUN
    for at in loop(start, minimum(stop, whole), step):
        above.value = count((other > mine for other in array.at(at).of(_RUN_ITEM)[0]), above.value)
    with when(((whole - start) & (step - 1)) == 0):
        for at in loop(whole, stop):
            above.value = above.value + Int32(array[at] > mine)
    return above.value


@dataclass(frozen=True)
class SampleSort:
    threads: int
    counts: View  # A word for each bucket, zero at the start.
    splitters: View
    buckets: View  # Each candidate's bucket, in the order of the source.
    dealt_buckets: View  # The same, in the order of dealing.

    @staticmethod
    def take_splitters(arena: Arena) -> View:
        return arena.take(WIDE, _MOST_BUCKETS)

    @staticmethod
    def take_buckets(arena: Arena, capacity: Int32) -> tuple[View, View]:
        return arena.take(BYTE, capacity), arena.take(BYTE, capacity)

    @property
    def _most_unbucketed(self) -> int:
        return min(_MOST_UNBUCKETED, self.threads)

    @property
    def _least_levels(self) -> int:
        return self._most_unbucketed.bit_length() - 1 - _BUCKET_SHIFT

    def __call__(self, source: View, other: View, size: Int32, k: Int32) -> View:
        """Returns where the best k are, in order: in `source`, or in `other`, which is as large."""
        few = size <= self._most_unbucketed
        with when(few):
            self._rank_all(source, size, other.set)
        with when(~few):
            most = min(_MOST_BUCKETS, self.threads).bit_length() - 1
            levels = minimum(floor_log2(size) - _BUCKET_SHIFT, most)
            self._choose_splitters(source, other, size, levels)
            self._count_buckets(source, size, levels)
            self._deal(source, other, size)
            self._rank_in_buckets(other, source, size, k)
        sync_block()
        return View(choose(few, other.address, source.address), WIDE)

    def _rank_all(
        self, array: View, size: Int32, place: Callable[[Int32, Int64, Boolean], None]
    ) -> None:
        """Ranks up to one candidate per thread. With threads to spare, up to four share each."""
        log_threads_per_candidate = minimum(self.threads.bit_length() - 1 - ceil_log2(size), 2)
        sharers = Int32(1) << log_threads_per_candidate
        with when((warp_index() * WARP) >> log_threads_per_candidate < size):
            slot, part = thread_index() >> log_threads_per_candidate, thread_index() & (sharers - 1)
            mine = array.get(slot, slot < size)
            rank = _count_above(mine, array, size, _RUN * part, size, _RUN * sharers)
            for stride in (1, 2):
                rank = rank + choose(sharers > stride, shuffle_xor(rank, stride), 0)
            place(rank, mine, (slot < size) & (part == 0))

    def _choose_splitters(self, source: View, sample: View, size: Int32, levels: Int32) -> None:
        """Lays 2**levels - 1 sampled candidates out as a binary search tree, by level."""
        thread, buckets = thread_index(), Int32(1) << levels
        with when(thread < buckets - 1):
            sample[thread] = source[(thread + 1) * size >> levels]
        sync_block()

        def place(rank: Int32, candidate: Int64, real: Boolean) -> None:
            height = Int32(cute.arch.popc(rank ^ (rank + 1)))
            self.splitters.set((buckets + rank + 1) >> height, candidate, real)

        self._rank_all(sample, buckets - 1, place)
        sync_block()

    def _count_buckets(self, source: View, size: Int32, levels: Int32) -> None:
        """Notes each candidate's bucket, and leaves each bucket's first rank in `counts`."""
        for slot in loop(thread_index(), size, self.threads):
            # The node is counted in bytes, which saves an instruction at each level.
            mine, node = source[slot], Var(Int32(WIDE.size))

            def step_down(mine: Int64 = mine, node: Var = node) -> None:
                splitter = self.splitters.of(BYTE).at(node.value).of(WIDE).get()
                node.value = add_where(splitter > mine, 2 * node.value, WIDE.size)

            for _ in loop(self._least_levels, levels):
                step_down()
            for _ in range(self._least_levels):
                step_down()
            self.buckets[slot] = bucket = (node.value >> 3) - (Int32(1) << levels)
            self.counts.increment(bucket)
        sync_block()
        with when(warp_index() == 0):
            by_lane = self.counts.of(words(_MOST_BUCKETS // WARP))
            sizes = by_lane[lane_index()]
            total = sum(sizes[1:], sizes[0])
            starts = [running_sum(total) - total]
            for bucket_size in sizes[:-1]:
                starts.append(starts[-1] + bucket_size)
            by_lane[lane_index()] = starts
        sync_block()

    def _deal(self, source: View, dealt: View, size: Int32) -> None:
        """Moves candidates into their buckets, and leaves each bucket's end in `counts`."""
        for slot in loop(thread_index(), size, self.threads):
            bucket = self.buckets[slot]
            place = self.counts.fetch_add(bucket, Int32(1))
            dealt[place], self.dealt_buckets[place] = source[slot], bucket
        sync_block()

    def _rank_in_buckets(self, dealt: View, output: View, size: Int32, k: Int32) -> None:
        """Earlier buckets are larger and later ones smaller, so a run may stray into them."""
        for slot in loop(thread_index(), size, self.threads):
            bucket = self.dealt_buckets[slot]
            start = self.counts.get(bucket - 1, bucket > 0, 0) & -_RUN
            with when(start < k):
                mine, stop = dealt[slot], self.counts[bucket]
                output[start + _count_above(mine, dealt, size, start, stop, Int32(_RUN))] = mine
