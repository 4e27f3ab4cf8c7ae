"""A block's k best candidates so far, in shared memory.

    | the k best, sorted | offered since then | free, for one offer from each thread |

A candidate is a 64-bit key: its cost in integer order, and then its index, which breaks ties. Only
keys under the limit get in. Trimming sorts the pool, keeps k, and lowers the limit to the k-th.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from kernels.encoding import QUAD, ordered
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, branches, choose, loop, repeat, when
from kernels.primitives.dsl.scalar import count, minimum
from kernels.primitives.dsl.threads import WARP, sync_block, thread_index
from kernels.primitives.dsl.views import View, record
from kernels.primitives.warp.collective import count_upto, shuffle_from

NO_KEY = 2**63 - 1  # After every candidate. Its cost is a NaN, and its index is -1.
_MOST_RANKED = 128  # Keys. A network sorts more with less work.


def key_of(cost: Float32, index: Int32) -> Int64:
    """Adding zero makes both zeros one, and every NaN the one that ranks last."""
    return ptx.join(ordered(ptx.fma(cost, 1.0, 0.0).bitcast(Int32)), index)


def cost_of(key: Int64) -> Float32:
    return ordered(ptx.split(key)[1]).bitcast(Float32)


def index_of(key: Int64) -> Int32:
    return ptx.split(key)[0]


def compact(scanner: BlockScan, output: View, items: Sequence[tuple[Any, Boolean]]) -> Int32:
    """Writes all threads' flagged items without gaps, and counts them. It ends in a barrier."""
    flags = [flag for _, flag in items]
    if scanner.warps == len(flags) == 1:  # A vote has less latency than a scan.
        through = count_upto(flags[0])
        slot, total = through - Int32(flags[0]), shuffle_from(through, WARP - 1)
    else:
        (slots,) = scanner.scan(count(flags))
        slot, total = slots.before(), slots.total()
    for item, flag in items:
        output.set(slot, item, flag)
        slot = count([flag], slot)
    sync_block()
    return total


class Pool:
    """Every thread of the block must call each method. They own their barriers."""

    def __init__(
        self, keys: View, capacity: Int32, k: Int32, scanner: BlockScan, threads: int
    ) -> None:
        self.keys, self.capacity, self.k = keys, capacity, k
        self.scanner, self.threads = scanner, threads
        self.limit = Var(Int64(NO_KEY))
        self.size, self._sorted = Var(Int32(0)), Var(Int32(0))

    def clear(self, limit: Int64) -> None:
        self.limit.value, self.size.value, self._sorted.value = limit, 0, 0

    def is_untrimmed(self) -> Boolean:
        return self.size.value > self._sorted.value

    def offer(self, key: Int64, where: Boolean, trims: Boolean) -> None:
        """It trims the pool if asked to, or if another offer might not fit."""
        offers = [(key, where & (key < self.limit.value))]
        size = self.size.value + compact(self.scanner, self.keys.at(self.size.value), offers)
        self.size.value = size
        with when((size > self.capacity - self.threads) | (trims & self.is_untrimmed())):
            few, many = branches(size <= self._most_ranked)
            with few:
                self._rank(size)
            with many:
                self._sort(size)
            self.size.value = self._sorted.value = minimum(size, self.k)
            with when(size >= self.k):
                self.limit.value = self.keys[self.k - 1]

    @property
    def _most_ranked(self) -> int:
        return min(2 * self.threads, _MOST_RANKED)

    def _rank(self, size: Int32) -> None:
        """Sorts by counting the keys before each. That takes more work, but only three barriers."""
        self.keys.set(size + thread_index(), Int64(NO_KEY), thread_index() < QUAD)
        sync_block()
        offsets = [first + thread_index() for first in range(0, self._most_ranked, self.threads)]
        mine = [self.keys.get(it, it < size) for it in offsets]
        ranks = Var([Int32(0)] * len(offsets))
        for first in loop(0, choose(thread_index() < size, size, 0), QUAD):
            others = self.keys.at(first).of(record([Int64(0)] * QUAD))[0]
            pairs = zip(mine, ranks.value, strict=True)
            ranks.value = [count((it < key for it in others), rank) for key, rank in pairs]
        sync_block()
        for offset, key, rank in zip(offsets, mine, ranks.value, strict=True):
            self.keys.set(rank, key, offset < size)
        sync_block()

    def _sort(self, size: Int32) -> None:
        """A bitonic sort whose comparators all point one way, so that it takes any size."""
        run = Var(Int32(1))  # Sorted runs of this length are merged in pairs.
        with repeat(lambda: run.value < size):
            stride, mirror = Var(run.value), Var(2 * run.value - 1)
            with repeat(lambda: stride.value > 0):
                for pair in loop(thread_index(), (size >> 1) + stride.value, self.threads):
                    low = pair + (pair & -stride.value)
                    high = low ^ mirror.value
                    with when(high < size):
                        a, b = self.keys[low], self.keys[high]
                        with when(b < a):
                            self.keys[low], self.keys[high] = b, a
                sync_block()
                stride.value = mirror.value = stride.value >> 1
            run.value = 2 * run.value

    def key_at(self, rank: Int32) -> Int64:
        """Of a trimmed pool. Any thread may ask alone."""
        exists = rank < self.size.value
        return choose(exists, self.keys.get(rank, exists), NO_KEY)
