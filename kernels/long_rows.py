"""Top-k of long rows, and large k: a block a row, a tournament that carries a bound.

Why it is exact. Cut a row into contiguous groups and rank them by (maximum, position). If k
groups reach a bound, so do k elements, and no winner lies in another group. So the block raises
a bound until few groups reach it, reads only those, and keeps the chunks and then the elements
that reach it too. On random data that leaves little more than k. Where it leaves more than a
list holds, the block raises the bound again and rereads, so no input overflows. Last, it sorts.

The first maxima are the block's own, or come from `kernels.maxima` through scratch memory. The
scratch may hold several levels, coarsest first, and the block descends through them all.
"""

import operator
from collections.abc import Iterator

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.base import Kernel, Pointer
from kernels.device import floats, sources
from kernels.device.candidates import SELECTOR_BYTES, Selector, Survivors
from kernels.device.collective import (
    WARP,
    lane_index,
    reduce_threads,
    reduce_warp,
    sync_block,
    warp_index,
)
from kernels.device.flow import Var, loop, select, when
from kernels.device.keys import element_keys
from kernels.device.memory import load, offset, shared_base, store, store_elements
from kernels.device.rows import Row
from kernels.device.sample_sort import SPARE_BYTES_PER_CANDIDATE, SPLITTER_BYTES, SampleSort
from kernels.device.scalar import (
    below,
    block_index,
    floor_log2,
    join,
    maximum,
    minimum,
    shift_right,
    thread_index,
)
from kernels.encoding import CHUNK_BYTES, INT_MAX, INT_MIN, Format, ordered
from kernels.specs import LongSpec

_STREAM_LOADS = 8  # Chunks a thread has in flight in the first pass: more costs registers.
_PARTIALS = SELECTOR_BYTES  # Offsets in shared memory. Partial results take two words a warp.
_SPLITTERS = _PARTIALS + 8 * WARP
_LISTS = _SPLITTERS + SPLITTER_BYTES


class LongRows(Kernel):
    """After its fixed shared memory come two lists of `capacity` candidates and the sort's spare
    bytes. The first maxima lie over the second list and whatever follows it.
    """

    def __init__(self, spec: LongSpec, fmt: Format) -> None:
        self.fmt, self.threads, self.shared_bytes = fmt, spec.threads, _LISTS
        self.resident_blocks = 1024 // spec.threads

    def facts(self) -> dict[str, int]:
        sizes = {
            "bytes_per_candidate": 16 + SPARE_BYTES_PER_CANDIDATE,
            "batch": WARP * _STREAM_LOADS,
        }
        return {**super().facts(), **sizes}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        scratch: Pointer,  # (rows, scratch_pitch)
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        n: Int64,
        scratch_pitch: Int64,
        k: Int32,
        softmax: Int32,
        smallest: Int32,
        depth: Int32,  # Levels of maxima in the scratch.
        groups: Int32,  # Maxima in the coarsest level.
        group_shift: Int32,  # A group is 2**group_shift chunks of the next level.
        room: Int32,  # A raised bound leaves from k to this many candidates.
        capacity: Int32,
    ) -> None:
        fmt, row_index, flip = self.fmt, Int64(block_index()), smallest * self.fmt.signs
        row = Row.at(fmt, x + row_index * n * fmt.size, n, flip)
        coarsest = Row.at(fmt, scratch + row_index * scratch_pitch * fmt.size, Int64(groups), flip)
        selector, lists = Selector(shared_base(), self.threads), shared_base() + _LISTS
        maxima, spare = lists + 8 * capacity, lists + 16 * capacity

        selector.clear()
        with when(depth == 0):
            self.take_maxima(row, groups, group_shift, maxima)
        with when(depth != 0):
            self.copy_maxima(coarsest, maxima)
        sync_block()

        survivors = Survivors(selector, lists, capacity, k, room, *self.extremes(maxima, groups, k))
        align = Var(31 - floor_log2(groups))  # Puts positions at the top of a label.
        survivors.start(sources.shared_keys(maxima, groups, align.value, self.threads), groups)

        fan_shift = group_shift + (fmt.per_chunk.bit_length() - 1)
        for level in self.finer_levels(row, coarsest, depth, fan_shift):
            align.value = align.value - fan_shift
            self.descend(survivors, level, align.value, group_shift)

        sort = SampleSort(self.threads, selector.base, shared_base() + _SPLITTERS, spare)
        winners = sort(survivors.address.value, survivors.other, survivors.count.value, k)
        self.store_indices(winners, k, align.value, row.skew, indices + row_index * Int64(k * 4))
        self.store_values(winners, k, flip, softmax, values + row_index * Int64(k * fmt.size))

    def take_maxima(self, row: Row, groups: Int32, shift: Int32, keys: Int32) -> None:
        """The last warp may write up to a batch of keys too many, which saves a check."""

        def emit(group: Int32, key: Int32, leads: Boolean) -> None:
            store(keys + 4 * group, [key >> self.fmt.spare_bits], leads)

        first = warp_index() * WARP * _STREAM_LOADS
        for start in loop(first, groups << shift, self.threads * _STREAM_LOADS):
            row.group_maxima(start, _STREAM_LOADS, shift, emit)

    def copy_maxima(self, level: Row, keys: Int32) -> None:
        for chunk in loop(thread_index(), level.end, self.threads):
            (words,) = level.load_chunks([chunk], [Boolean(True)])
            found = [key >> self.fmt.spare_bits for key in element_keys(words, self.fmt)]
            store(keys + 4 * self.fmt.per_chunk * chunk, found)

    def extremes(self, keys: Int32, groups: Int32, k: Int32) -> tuple[Int64, Int64]:
        """A bound that k groups reach, or else the lowest bound; and one that none exceeds.

        The first group and the last few may be empty, and would drag the first bound down.
        """
        solid, partials = maximum(groups - self.fmt.per_chunk - 8, 0), shared_base() + _PARTIALS
        floor, peak = Var(Int32(INT_MAX)), Var(Int32(INT_MIN))
        for first in loop(4 * thread_index(), groups, 4 * self.threads):
            four = load(keys + 4 * first, 16)
            peak.value = maximum(peak.value, *four)
            floor.value = select(below(first - 4, solid), minimum(floor.value, *four), floor.value)
        extremes = [reduce_warp("min", floor.value), reduce_warp("max", peak.value)]
        store(partials + 8 * warp_index(), extremes, lane_index() == 0)
        sync_block()
        floors, peaks = load(partials + 8 * (lane_index() & (self.threads // WARP - 1)), 8)
        low = select(solid >= k, reduce_warp("min", floors), INT_MIN >> self.fmt.spare_bits)
        return join(low, 0), join(reduce_warp("max", peaks), -1)

    def finer_levels(
        self, row: Row, coarsest: Row, depth: Int32, fan_shift: Int32
    ) -> Iterator[Row]:
        """A run-time loop over the scratch after its coarsest level, and last the row itself."""
        base, chunks = Var(coarsest.base), Var(coarsest.end)
        for remaining in loop(1 - maximum(depth, 1), 1):
            base.value = offset(base.value, chunks.value, CHUNK_BYTES)
            chunks.value, last = chunks.value << fan_shift, remaining == 0
            skew, first, tail = (select(last, part, 0) for part in (row.skew, row.first, row.tail))
            address, end = select(last, row.base, base.value), select(last, row.end, chunks.value)
            yield Row(self.fmt, address, skew, first, end, tail, row.flip)

    def descend(self, survivors: Survivors, row: Row, align: Int32, shift: Int32) -> None:
        """Replaces surviving groups by their surviving elements; large groups by way of chunks."""

        def listed(shift: Int32) -> sources.Listed:
            address, count = survivors.address.value, survivors.count.value
            return sources.Listed(row, align, address, count, shift, self.threads)

        with when(shift > 1):
            survivors.advance(listed(shift).chunk_maxima)
        survivors.advance(listed(select(shift > 1, Int32(0), shift)).elements)

    def store_indices(
        self, winners: Int32, k: Int32, align: Int32, skew: Int32, output: Int64
    ) -> None:
        for rank in loop(thread_index(), k, self.threads):
            (label,) = load(winners + 8 * rank, 4)
            store(offset(output, rank, 4), [shift_right(~label, align) - skew])

    def store_values(
        self, winners: Int32, k: Int32, flip: Int32, softmax: Int32, output: Int64
    ) -> None:
        fmt, scale = self.fmt, Var(Float32(0))

        def element(rank: Int32) -> Int32:
            return ordered(load(winners + 8 * rank + 4, 4)[0] << fmt.spare_bits) ^ flip

        peak = floats.to_float(element(select(flip == 0, Int32(0), k - 1)), fmt)
        with when(softmax != 0):
            for rank in loop(thread_index(), k, self.threads):
                scale.value = scale.value + floats.exp(floats.to_float(element(rank), fmt) - peak)
            shift = floor_log2(2 * minimum(k, self.threads) - 1)
            total = reduce_threads(scale.value, operator.add, shift, shared_base() + _PARTIALS)
            scale.value = floats.reciprocal(total)
        for rank in loop(thread_index(), k, self.threads):
            value = element(rank)
            weight = floats.exp(floats.to_float(value, fmt) - peak) * scale.value
            value = select(softmax != 0, floats.from_floats([weight], fmt)[0], value)
            store_elements(offset(output, rank, fmt.size), [value], fmt.size)
