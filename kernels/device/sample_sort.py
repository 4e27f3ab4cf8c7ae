"""Sorts a block's candidates, which are distinct, in shared memory.

A candidate's rank is the number of larger ones. A few candidates are compared with all others.
Many are first dealt into buckets, between splitters sampled from them, and then compared with
their own bucket alone. The sample affects the time, never the result.
"""

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from kernels.device.collective import WARP, lane_index, running_sum, shuffle, sync_block, warp_index
from kernels.device.flow import Var, loop, select, when
from kernels.device.memory import fetch_add, increment, load, load_wide, store, store_wide
from kernels.device.scalar import add_where, count, floor_log2, join, minimum, thread_index

_MOST_BUCKETS = 256
_BUCKET_SHIFT = 3  # At least 2**3 candidates a bucket: fewer cost more splitters to sort.
_MOST_UNBUCKETED = 128  # Up to here, all pairs cost less than the buckets' five barriers.
SPLITTER_BYTES = 8 * _MOST_BUCKETS
SPARE_BYTES_PER_CANDIDATE = 2


def _count_above(
    mine: Int64, array: Int32, size: Int32, start: Int32, stop: Int32, step: Int32
) -> Int32:
    """Counts larger candidates in runs of four, `step` apart, that start from `start` to `stop`.

    The caller whose runs reach the array's last, partial run gets that too.
    """
    above, whole = Var(Int32(0)), size & -4
    for at in loop(start, minimum(stop, whole), step):
        words = load(array + 8 * at, 32)
        others = [join(words[i + 1], words[i]) for i in range(0, 8, 2)]
        above.value = count((other > mine for other in others), above.value)
    with when(((whole - start) & (step - 1)) == 0):
        for at in loop(whole, stop):
            above.value = above.value + Int32(load_wide(array + 8 * at) > mine)
    return above.value


@dataclass(frozen=True)
class SampleSort:
    threads: int
    counts: Int32  # 256 words, zero at the start.
    splitters: Int32  # SPLITTER_BYTES.
    spare: Int32  # SPARE_BYTES_PER_CANDIDATE.

    @property
    def _most_unbucketed(self) -> int:
        return min(_MOST_UNBUCKETED, self.threads)

    @property
    def _least_levels(self) -> int:
        return self._most_unbucketed.bit_length() - 1 - _BUCKET_SHIFT

    def __call__(self, source: Int32, other: Int32, size: Int32, k: Int32) -> Int32:
        """Returns where the best k are, in order: in `source`, or in `other`, which is as large."""
        few = size <= self._most_unbucketed
        with when(few):
            self._rank_all(source, size, lambda rank, c, ok: store_wide(other + 8 * rank, c, ok))
        with when(~few):
            most = min(_MOST_BUCKETS, self.threads).bit_length() - 1
            levels = minimum(floor_log2(size) - _BUCKET_SHIFT, most)
            self._choose_splitters(source, other, size, levels)
            self._count_buckets(source, size, levels)
            self._deal(source, other, size)
            self._rank_in_buckets(other, source, size, k)
        sync_block()
        return select(few, other, source)

    def _rank_all(
        self, array: Int32, size: Int32, place: Callable[[Int32, Int64, Boolean], None]
    ) -> None:
        """Ranks up to one candidate a thread; spare threads share the work, up to four each."""
        shift = minimum(self.threads.bit_length() - 2 - floor_log2(size - 1 | 1), 2)
        with when((warp_index() * WARP) >> shift < size):
            slot, part = thread_index() >> shift, thread_index() & ((Int32(1) << shift) - 1)
            mine = load_wide(array + 8 * slot, slot < size)
            rank = _count_above(mine, array, size, 4 * part, size, Int32(4) << shift)
            for step in range(2):
                rank = rank + select(shift > step, shuffle("bfly", rank, 1 << step), 0)
            place(rank, mine, (slot < size) & (part == 0))

    def _choose_splitters(self, source: Int32, sample: Int32, size: Int32, levels: Int32) -> None:
        """Lays 2**levels - 1 sampled candidates out as a binary search tree, by level."""
        thread, buckets = thread_index(), Int32(1) << levels
        with when(thread < buckets - 1):
            store_wide(sample + 8 * thread, load_wide(source + 8 * ((thread + 1) * size >> levels)))
        sync_block()

        def place(rank: Int32, candidate: Int64, real: Boolean) -> None:
            height = Int32(cute.arch.popc(rank ^ (rank + 1)))
            store_wide(self.splitters + 8 * ((buckets + rank + 1) >> height), candidate, real)

        self._rank_all(sample, buckets - 1, place)
        sync_block()

    def _count_buckets(self, source: Int32, size: Int32, levels: Int32) -> None:
        """Notes each candidate's bucket, and leaves each bucket's first rank in `counts`."""
        for slot in loop(thread_index(), size, self.threads):
            mine, node = load_wide(source + 8 * slot), Var(Int32(8))  # In bytes, from the root.

            def step_down(mine: Int64 = mine, node: Var = node) -> None:
                splitter = load_wide(self.splitters + node.value)
                node.value = add_where(splitter > mine, 2 * node.value, 8)

            for _ in loop(self._least_levels, levels):
                step_down()
            for _ in range(self._least_levels):
                step_down()
            bucket = (node.value >> 3) - (Int32(1) << levels)
            store(self.spare + slot, [bucket], size=1)
            increment(self.counts + 4 * bucket)
        sync_block()
        with when(warp_index() == 0):
            address = self.counts + 4 * _MOST_BUCKETS // WARP * lane_index()
            sizes = load(address, 4 * _MOST_BUCKETS // WARP)
            total = sum(sizes[1:], sizes[0])
            starts = [running_sum(total) - total]
            for bucket_size in sizes[:-1]:
                starts.append(starts[-1] + bucket_size)
            store(address, starts)
        sync_block()

    def _deal(self, source: Int32, dealt: Int32, size: Int32) -> None:
        """Moves candidates into their buckets, and leaves each bucket's end in `counts`."""
        for slot in loop(thread_index(), size, self.threads):
            (bucket,) = load(self.spare + slot, 1)
            place = fetch_add(self.counts + 4 * bucket, Int32(1), Boolean(True))
            store_wide(dealt + 8 * place, load_wide(source + 8 * slot))
            store(self.spare + size + place, [bucket], size=1)
        sync_block()

    def _rank_in_buckets(self, dealt: Int32, output: Int32, size: Int32, k: Int32) -> None:
        """Earlier buckets are larger and later ones smaller, so a run may stray into them."""
        for slot in loop(thread_index(), size, self.threads):
            (bucket,) = load(self.spare + size + slot, 1)
            start = load(self.counts + 4 * bucket - 4, 4, bucket > 0, 0)[0] & -4
            with when(start < k):
                mine, (stop,) = load_wide(dealt + 8 * slot), load(self.counts + 4 * bucket, 4)
                rank = start + _count_above(mine, dealt, size, start, stop, Int32(4))
                store_wide(output + 8 * rank, mine)
