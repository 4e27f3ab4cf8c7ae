"""Top-k of long rows: each row gets one block, which runs a tournament that carries a bound.

    group maxima    |    9    |    5    |    8    |    4    |    k = 2, so the bound rises to 8
                         |                   |
    chunk maxima    | 9  | 4  |         | 8  | 6  |              only surviving groups are read
                      |                   |
    elements        |3 9|               |7 8|                    sort what reaches the bound

Why it is exact. Rank groups by (maximum, position). If k groups reach a bound, so do k elements,
and no winner lies in another group. So the block raises a bound until few groups reach it, reads
only those, and keeps the chunks and then the elements that reach it too. On random data that
leaves little more than k. Where it leaves more than a list holds, the block raises the bound again
and rereads, so no input overflows.

The first maxima are the block's own, or the other blocks of its cluster help to take them, or they
come from maxima.py through scratch memory. The scratch may hold several levels, coarsest first, and
the block descends through them all.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from kernels.encoding import INT_MAX, INT_MIN, QUAD, Format
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.softmax import into_row
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order, element_keys
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import join, leave
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below, divide, floor_log2, maximum, minimum, shift_right
from kernels.primitives.dsl.threads import WARP, sync_block, thread_index, warp_index
from kernels.primitives.dsl.views import CHUNK, WIDE, WORD, View, element, words
from kernels.topk.long import LongSpec, sources
from kernels.topk.long.candidates import CANDIDATE, Selector, Survivors
from kernels.topk.long.order import in_order
from kernels.topk.long.rows import MOST_GROUP_SHIFT, Row

_STREAM_LOADS = 8  # Chunks that a thread has in flight in the first pass: more cost registers.
_BATCH = WARP * _STREAM_LOADS
_LEAST_SLACK = 24  # Candidates kept beyond k, to save histogram passes. It covers a row's ends.
_LEAST_PER_THREAD = 6  # First maxima. With fewer, a histogram of them all costs no more.


class Shared(NamedTuple):
    selector: Selector
    reducer: BlockReduce
    lists: tuple[View, View]
    maxima: View


class LongRows(Kernel):
    def __init__(self, spec: LongSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads
        self.resident_blocks = 1024 // spec.threads

    def facts(self) -> dict[str, Any]:
        limits = {"least_slack": _LEAST_SLACK, "most_group_shift": MOST_GROUP_SHIFT}
        return {**super().facts(), **limits, "capacity_step": QUAD}

    def layout(self, arena: Arena, capacity: Int32, groups: Int32, group_shift: Int32) -> Shared:
        selector = Selector.take(arena, self.threads)
        reducer = BlockReduce.take(arena, self.threads, 2)
        lists = arena.take(WIDE, capacity), arena.take(WIDE, capacity)
        arena.reuse(lists[1])  # The first maxima are spent once the first list is full.
        maxima = arena.take(WORD, groups + (_BATCH >> group_shift))  # See `take_maxima`.
        return Shared(selector, reducer, lists, maxima)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        scratch: Pointer,  # (rows, scratch_pitch)
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        n: Int64,
        scratch_pitch: Int64,
        k: Int32,
        softmax: Int32,
        order: Order,
        rereads: Int32,  # Whether the values need the signs that their keys dropped.
        missing: Int32,  # The value of a winner that a short range lacks.
        depth: Int32,  # Levels of maxima in the scratch.
        groups: Int32,  # Maxima in the coarsest level: a multiple of a chunk's elements.
        group_shift: Int32,  # A group is 2**group_shift chunks of the next level.
        room: Int32,  # A raised bound leaves from k to this many candidates.
        capacity: Int32,  # Of each list.
        cluster_shift: Int32,  # A row has 2**cluster_shift blocks, if the depth is 0.
    ) -> None:
        self.take_turn()
        fmt = self.fmt
        item = element(self.fmt)
        shared = self.layout(Arena.of_block(), capacity, groups, group_shift)
        index, cluster = Cluster.of_block(cluster_shift, is_supported=self.has_clusters)
        first, length = Ranges(starts, lengths, n).of(index)
        row = Row.at(fmt, View(x, item).row(index, n).at(first), length, order)
        levels = View(scratch, item).row(index, scratch_pitch)
        coarsest = Row.at(fmt, levels, Int64(groups), order)
        fan_shift = group_shift + fmt.chunk_shift
        whole = row.end >> (group_shift + fan_shift * (maximum(depth, 1) - 1))  # Groups.
        used = minimum((whole + fmt.per_chunk) & -fmt.per_chunk, groups)

        shared.selector.clear()
        with when(depth == 0):
            self.take_maxima(row, used, group_shift, shared.maxima, cluster)
        with otherwise():
            self.copy_maxima(coarsest, shared.maxima)
        cluster.sync()
        with when(cluster.size > 1):
            self.gather_maxima(used, group_shift, shared.maxima, cluster)

        bound, peak = self.extremes(shared, used, whole, k)
        survivors = Survivors(shared.selector, shared.lists, capacity, k, room, bound, peak)
        align = Var(31 - floor_log2(groups))  # Puts positions at the top of a label.
        first_maxima = sources.SharedKeys(shared.maxima, used, align.value, self.threads)
        by_columns = (k <= self.threads) & (used >= _LEAST_PER_THREAD * self.threads)
        with when(by_columns):  # Few winners then share a column, so its best stands for it.
            survivors.raise_bound(first_maxima.columns(), Int32(4 * self.threads))
        survivors.start(first_maxima.each, choose(by_columns, Int32(0), used))

        for level in self.finer_levels(row, coarsest, depth, fan_shift):
            align.value = align.value - fan_shift
            self.descend(survivors, level, align.value, group_shift)

        row_indices = View(indices, WORD).row(index, k)
        row_values = View(values, item).row(index, k)
        found = minimum(survivors.count.value, k)
        with when(found > 0):
            ranked = in_order(survivors, shared.selector)
            winners = ranked.of(CANDIDATE)
            for rank in loop(thread_index(), found, self.threads):
                position = shift_right(~winners[rank].label, align.value)
                row_indices[rank] = position - row.skew + first

            def value(rank: Int32) -> Int32:
                label, key = winners[rank]
                position = Int64(Uint32(shift_right(~label, align.value)))
                signed = row.chunks.of(item).get(position, rereads != 0)
                return choose(rereads != 0, signed, order.element(key << fmt.low_bits))

            largest = choose(order.is_reversed, found - 1, 0)
            reducer = shared.reducer.unguarded  # The descent's barriers follow its first call.
            into_row(row_values, value, found, largest, softmax, fmt, reducer)
        for rank in loop(found + thread_index(), k, self.threads):
            row_indices[rank], row_values[rank] = Int32(-1), missing

    def take_maxima(
        self, row: Row, groups: Int32, shift: Int32, keys: View, cluster: Cluster
    ) -> None:
        """The blocks take batches in turn. The last may write spare keys, which saves a check."""

        def emit(group: Int32, key: Int32, leads: Boolean) -> None:
            keys.set(group, key >> self.fmt.low_bits, leads)

        first = ((warp_index() << cluster.shift) + cluster.rank) * _BATCH
        for start in loop(first, groups << shift, cluster.size * (self.threads * _STREAM_LOADS)):
            row.group_maxima(start, _STREAM_LOADS, shift, emit)

    def gather_maxima(self, groups: Int32, shift: Int32, keys: View, cluster: Cluster) -> None:
        """The first block of the cluster fetches the others' maxima, and goes on alone."""
        with when(cluster.rank == 0):
            for first in loop(QUAD * thread_index(), groups, QUAD * self.threads):
                owner = divide(first << shift, _BATCH)[0] & (cluster.size - 1)
                quad = keys.at(first).of(CHUNK)
                quad.set(0, cluster.read(quad, owner, owner != 0), owner != 0)
        cluster.finish_reading()
        cluster.wait_for_readers()
        with when(cluster.rank != 0):
            leave()
        sync_block()

    def copy_maxima(self, level: Row, keys: View) -> None:
        for chunk in loop(thread_index(), level.end, self.threads):
            (loaded,) = level.load_chunks([chunk], [Boolean(True)])
            found = [key >> self.fmt.low_bits for key in element_keys(loaded, self.fmt)]
            keys.of(words(self.fmt.per_chunk))[chunk] = found

    def extremes(
        self, shared: Shared, groups: Int32, whole: Int32, k: Int32
    ) -> tuple[Int64, Int64]:
        """A bound that k groups reach, or else the lowest bound; and one that none exceeds.

        An empty group would drag the first bound down, so only the *solid* groups count for it.
        They end with the last `whole` group, and start after the first, which a skew can empty.
        Both ends move inward to whole quads.
        """
        first_solid = QUAD
        end_solid = whole & -QUAD
        solid = maximum(end_solid - first_solid, 0)
        floor, peak = Var(Int32(INT_MAX)), Var(Int32(INT_MIN))
        for first in loop(QUAD * thread_index(), groups, QUAD * self.threads):
            quad = shared.maxima.at(first).of(CHUNK).get()
            is_solid = below(first - first_solid, solid)
            peak.value = maximum(peak.value, *quad)
            floor.value = choose(is_solid, minimum(floor.value, *quad), floor.value)
        lowest, highest = shared.reducer.reduce(("min", floor.value), ("max", peak.value))
        return join(choose(solid >= k, lowest, INT_MIN >> self.fmt.low_bits), 0), join(highest, -1)

    def finer_levels(
        self, row: Row, coarsest: Row, depth: Int32, fan_shift: Int32
    ) -> Iterator[Row]:
        """A run-time loop over the levels below the coarsest. The last is the row itself.

        scratch:  | level 0 | level 1 .............. |    x:  | level 2 ........................ |
        label:    | group in level 0 | offset in level 1 | offset in level 2 | zeros |
        """
        start = Var(coarsest.chunks.address)
        chunks = Var(coarsest.end)
        last = maximum(depth, 1)
        for level in loop(1, last + 1):
            start.value = View(start.value, CHUNK).at(chunks.value).address
            chunks.value, in_x = chunks.value << fan_shift, level == last
            skew, first, tail = (choose(in_x, it, 0) for it in (row.skew, row.first, row.tail))
            address = choose(in_x, row.chunks.address, start.value)
            end = choose(in_x, row.end, chunks.value)
            yield Row(self.fmt, View(address, CHUNK), skew, first, end, tail, row.order)

    def descend(self, survivors: Survivors, row: Row, align: Int32, shift: Int32) -> None:
        """Replaces surviving groups by their surviving elements; large ones by their chunks."""

        def listed(shift: Int32) -> sources.Listed:
            groups = survivors.list.of(CANDIDATE)
            count = survivors.count.value
            return sources.Listed(row, align, groups, count, shift, self.threads)

        with when(shift > 1):
            survivors.advance(listed(shift).chunk_maxima)
        survivors.advance(listed(choose(shift > 1, Int32(0), shift)).elements)
