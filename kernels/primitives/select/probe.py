"""The probe: a small sample of a row, whose own k-th key estimates the row's.

The estimate decides only how much a kernel lists, and so its time. It never decides a result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from kernels.encoding import QUAD, Format
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.compaction import TILE, Compactor
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.dsl.flow import Var, choose, loop, repeat, when
from kernels.primitives.dsl.ptx import fresh, square_root
from kernels.primitives.dsl.scalar import (
    bit_length,
    count,
    maximum,
    minimum,
    permute,
    shift_right,
    unsigned_minimum,
)
from kernels.primitives.dsl.threads import lane_index, sync_block, thread_index
from kernels.primitives.dsl.views import CHUNK, View, raw
from kernels.primitives.select.radix import ByCount, RadixSelect, State
from kernels.primitives.select.sources import Row, Visitor, show_keys
from kernels.primitives.warp.collective import reduce_warp

_BURST_SHIFT = 2  # The probe takes 2**2 chunks at a time: fewer waste memory's 64-byte bursts.
BURST_CHUNKS = 1 << _BURST_SHIFT
_LOADS = 2  # Chunks that a thread has in flight: more cost registers and code.
_GOLDEN = -0x61C88647  # 2**32 over the golden ratio. Its multiples fall evenly, with no period.
_DEVIATIONS = 4  # Of margin under the expected k-th: fewer list less, but miss more often.
_SLACK_SHIFT = 4  # More of the probe may reach the bound: a further 1 / 2**4.
_PEAK_BITS = 25  # Of a float32 key: the first bins span the four octaves under the peak.
# Of the row's elements that reach the bound, one in `rank` lies above the probe's peak. From a
# rank of 2**5 that is too few to widen the bins for. Each halving of the rank doubles their span.
_RANK_BITS = 5
FACTS = {
    "deviations": _DEVIATIONS,
    "slack_shift": _SLACK_SHIFT,
    "tile": TILE,
    "capacity_step": QUAD,
}


def margin(variance: Float32) -> Float32:
    """How far a count in the probe can stray from what is expected, but for rare draws."""
    return _DEVIATIONS * (square_root(variance) + 1)


class Probe:
    """One burst from each stretch of 2**shift, or one element if `scattered`, with no period."""

    def __init__(
        self, fmt: Format, threads: int, row: Row, shift: Int32, scattered: Boolean
    ) -> None:
        """Starts to load the first batch."""
        elements, _, length, self._order = row
        self._fmt, self._threads, self._shift, self.scattered = fmt, threads, shift, scattered
        burst = fmt.per_chunk << _BURST_SHIFT
        skipped = -(Int32(elements.address) >> (fmt.size // 2)) & (burst - 1)  # Up to a burst.
        chunks = shift_right(length - unsigned_minimum(skipped, length), fmt.chunk_shift)
        self._chunks = elements.at(skipped).of(CHUNK)
        self._count = chunks >> (shift + _BURST_SHIFT) << _BURST_SHIFT
        self.size = self._count * fmt.per_chunk
        self._first_batch = self._load(thread_index())

    def _choice(self, stretch: Int32) -> Int32:
        return (stretch << self._shift) + shift_right(stretch * _GOLDEN, 32 - self._shift)

    def _load(self, first: Int32) -> list[Int32]:
        fmt = self._fmt
        padding = self._order.last(fmt)
        tasks = [first + i * self._threads for i in range(_LOADS)]
        loaded = Var([Int32(0)] * 4 * _LOADS)
        with when(~self.scattered):
            within = first & ((1 << _BURST_SHIFT) - 1)
            chunks = [(self._choice(it >> _BURST_SHIFT) << _BURST_SHIFT) + within for it in tasks]
            loaded.value = [
                word
                for task, chunk in zip(tasks, chunks, strict=True)
                for word in self._chunks.get(chunk, task < self._count, padding)
            ]
        with when(self.scattered):
            # Fresh, or the compiler would hold every offset in a register for the whole kernel.
            elements = self._chunks.of(raw(fmt.size))
            chunks_in_all = fresh(self._count)
            found = [
                elements.get(self._choice(task + i * chunks_in_all), task < chunks_in_all, padding)
                for task in map(fresh, tasks)
                for i in range(fmt.per_chunk)
            ]
            pairs = zip(found[::2], found[1::2], strict=True)
            loaded.value = found if fmt.size == 4 else [permute(a, b, 0x5410) for a, b in pairs]
        return loaded.value

    def peak(self, reducer: BlockReduce) -> Int32:
        """The largest key of the block's first batch."""
        mine = self._order.largest_key(self._first_batch, self._fmt)
        return reducer.reduce(("max", mine >> self._fmt.low_bits))[0]

    def keys(self, visit: Visitor) -> None:
        self._each(lambda _, chunk: show_keys(chunk, self._order, self._fmt, visit))

    def most_in_a_partition(self, key: Int32, cluster: Cluster, counts: View) -> Int32:
        """About how many elements reach a key, in the partition that has the most.

        It holds for a probe of bursts. `counts` has a zero in shared memory for each lane.
        """
        interval = self._order.reaching(key << self._fmt.low_bits)
        per_task = Float32(cluster.size) * cute.arch.rcp_approx(Float32(self._count))

        def add(task: Int32, chunk: list[Int32]) -> None:
            found = count(interval.holds_each(chunk, self._fmt))
            counts.fetch_add(Int32(Float32(task) * per_task), found, found != 0)

        self._each(add)
        sync_block()
        return reduce_warp(counts[lane_index()], "max") << self._shift

    def _each(self, visit: Callable[[Int32, list[Int32]], None]) -> None:
        """Shows each of this thread's chunks, and its number."""
        batch = Var(self._first_batch)
        step = self._threads * _LOADS
        for first in loop(thread_index(), self._count, step):
            loaded = batch.value
            with when(first + step < self._count):
                batch.value = self._load(first + step)
            for i in range(_LOADS):
                with when(first + i * self._threads < self._count):
                    visit(first + i * self._threads, loaded[4 * i : 4 * i + 4])

    def find(self, select: RadixSelect, peak: Int32, rank: Int32, slack: Int32) -> State:
        """A range that holds the key `rank` down the probe. If it is too small, every key."""
        every_key = select.every_key(rank)
        shift = max(_PEAK_BITS - self._fmt.low_bits - select.histogram.digit_bits, 0)
        span = (select.histogram.bins - 1) << shift  # The last bin begins at the peak.
        near_peak = maximum(peak, every_key.low + span) - span, Int32(shift)
        anywhere = every_key.low, every_key.shift
        in_tail = rank < (self.size >> 1) - (self.size >> 3)  # The middle may lie around zero.
        start = Var(choose(in_tail, near_peak, anywhere))
        state = Var(every_key._replace(need=Int32(0), found=self.size <= rank))
        with repeat(lambda: ~state.value.found):  # Twice at most. A loop keeps the code short.
            low, shift = start.value
            state.value = select.run(ByCount(self.keys, slack), select.from_key(low, shift, rank))
            start.value = anywhere
        return state.value


class Bound(NamedTuple):
    """A key that a little over k of the row's elements should reach."""

    key: Int32
    shift: Int32  # Bins of 2**shift keys suit the elements that reach it.
    ties: Int32  # If the probe has far more of this very key than it needs, how many. Otherwise 0.
    quota: Int32  # In that case, how many of the row's ties should be enough. Otherwise 0.
    probe: Probe


class Prober(NamedTuple):
    """Every block of a cluster takes the same probe, so they agree on a bound with no exchange."""

    select: RadixSelect
    reducer: BlockReduce
    compactor: Compactor
    row: Row
    shift: Int32  # The probe is 1 / 2**shift of the row.

    @contextmanager
    def bounds(self, k: Int32, cluster: Cluster, until: Callable[[], Boolean]) -> Iterator[Bound]:
        """Runs the body, which must compact the row, with a bound. It may try a second bound.

        The first probe is of cheap bursts, which mislead where neighbours are alike, as on a ramp.
        The second is of single elements.
        """
        expected = Float32(k) * ((127 - self.shift) << 23).bitcast(Float32)  # k / 2**shift
        rank = Int32(expected + margin(expected)) + 1  # The bound is this far down the probe,
        slack = (rank >> _SLACK_SHIFT) + 2  # or up to this much further, which saves a pass.
        attempt = Var(Int32(0))
        with repeat(lambda: ~until() & (attempt.value < 2)):
            is_second = attempt.value == 1
            with when(is_second):
                cluster.sync()  # The others may still be reading this block's shared memory.
            probe = Probe(self.select.fmt, self.compactor.threads, self.row, self.shift, is_second)
            self.compactor.prefetch()
            yield self._estimate(probe, k, rank, slack)
            attempt.value = attempt.value + 1

    def _estimate(self, probe: Probe, k: Int32, rank: Int32, slack: Int32) -> Bound:
        peak = probe.peak(self.reducer.unguarded)
        kth, every_key = probe.find(self.select, peak, rank, slack), self.select.every_key(k)
        reach = maximum(_RANK_BITS - bit_length(rank), -1)
        shift = self.select.shift_for(bit_length(maximum(peak, kth.high) - kth.low) + reach)
        has_many_ties = (kth.inside - kth.need > 2 * slack) & (kth.low != every_key.high)
        quota = minimum((kth.need + slack) << self.shift, k)
        ties, quota = (choose(has_many_ties, it, 0) for it in (kth.inside, quota))
        return Bound(kth.low, minimum(shift, every_key.shift), ties, quota, probe)
