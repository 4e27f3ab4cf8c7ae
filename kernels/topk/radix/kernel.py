"""Unsorted top-k by a sampled radix select. It writes the winners in index order.

    row       3 9 1 4 2 0 7 1 7 8 2 6 4 7 0 3        k = 4
    probe       9     2     1       4                suggests a bound of 4
    list        9   4     7   7 8   6 4 7            what reaches the bound, in index order
    k-th      7, and two of its ties win             by radix select on the list
    winners     9         7   7 8

Why it is exact. If the list holds at least k elements and has dropped none that reach the bound,
the k-th is in it. Everything above the k-th key wins, and so do the earliest of its ties. The
probe decides only the time. If it lists too few elements or too many, a better probe follows, and
then the same select and writing run on the row itself. They do so from the start if k is over two
fifths of the row. Where the bound has many ties, only the earliest can win and are listed.

A row belongs to a cluster, which may be one block. Each block takes a contiguous *partition* of the
row and keeps its own list, and the cluster adds up its histograms. giant.py spreads a row over more
blocks than a cluster has. If a block has no room for the whole list, a trend in the row could
overflow it. Where the probe shows that, the blocks take stripes instead: see striped.py.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.compaction import TILE, Compactor, List
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl.flow import Var, choose, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import touch
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.threads import WARP, thread_index
from kernels.primitives.dsl.views import WORD, Item, View, element
from kernels.primitives.select.probe import FACTS, Prober
from kernels.primitives.select.radix import ByCount, RadixSelect, State
from kernels.primitives.select.results import Results
from kernels.primitives.select.sources import Row, Run
from kernels.topk.radix import RadixMaskSpec, RadixSpec, StripedSpec, striped
from kernels.topk.radix.winners import Output


class Shared(NamedTuple):
    tiles: View  # One per warp.
    select: RadixSelect
    scanner: BlockScan  # Unguarded: the compaction and the select end with barriers.
    reducer: BlockReduce
    counts: View  # For stripes: of the probe, in each partition.
    list: List


class RadixRows(Kernel):
    def __init__(self, spec: RadixSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads
        self.resident_blocks = 1024 // spec.threads
        self.is_mask = isinstance(spec, RadixMaskSpec)
        self.is_striped = isinstance(spec, StripedSpec)

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **FACTS}

    def layout(self, arena: Arena, capacity: Int32) -> Shared:
        tiles = arena.take(Item(TILE * self.fmt.size), self.threads // WARP)
        select = RadixSelect.take(arena, self.fmt, self.threads)
        scanner = BlockScan.take(arena, self.threads, 2).unguarded
        reducer = BlockReduce.take(arena, self.threads)
        counts = arena.take(WORD, WARP * self.is_striped)
        return Shared(tiles, select, scanner, reducer, counts, List.take(arena, self.fmt, capacity))

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        ks: Pointer,  # (rows,): each row's own k, or 0
        results: Results,
        n: Int64,
        k: Int32,
        order: Order,
        missing: Int32,  # The value of a winner that a short range lacks.
        cluster_shift: Int32,  # A row has 2**cluster_shift blocks.
        capacity: Int32,  # Of each block's list: a multiple of four.
        most_listed: Int32,  # The largest k whose list should fit.
        probe_shift: Int32,  # The probe is 1 / 2**probe_shift of the row.
    ) -> None:
        fmt, threads = self.fmt, self.threads
        row_index, cluster = Cluster.of_block(cluster_shift, is_supported=self.has_clusters)
        row = Row.of(fmt, x, row_index, Ranges(starts, lengths, n), order)
        output = Output.of(fmt, threads, row_index, k, results)
        output = output._replace(is_mask=Boolean(self.is_mask))
        if self.is_mask:
            k = View(ks, WORD).get(row_index, ks != 0, k)
        touch(ks, *results, missing)  # Each of the two kernels reads only some.

        with when(~row.needs_select(k)):
            output.write_without_select(fmt, row, k, missing, cluster)
        with otherwise():
            shared = self.layout(Arena.of_block(held=True), capacity)
            if self.is_striped:
                shared.counts.set(thread_index(), Int32(0), thread_index() < WARP)
            shared = shared._replace(select=shared.select.cleared())
            partition = row.partition(cluster)

            # The usual path: list what reaches a bound, and select from the list.
            is_written = Var(Boolean(False))
            worth_listing = below(k + (k >> 1), row.length - k)  # k is under two fifths of the row.
            with when(worth_listing & (k <= most_listed)):
                compactor = Compactor(fmt, threads, partition, shared.tiles, shared.scanner)
                prober = Prober(shared.select, shared.reducer, compactor, row, probe_shift)
                kth, run, in_stripes = self.select_from_list(prober, shared, k, cluster)
                is_written.value = kth.found
                with when(kth.found & ~in_stripes):
                    cluster.finish_reading()
                    output.write(run, shared.list.indices.get, kth, shared.scanner)
                if self.is_striped:
                    with when(kth.found & in_stripes):
                        stripes = striped.deal(row, cluster)
                        striped.write(output, run, shared.list, kth, stripes, cluster, shared.tiles)

            # The last resort: select from the row itself, which reads it once for each pass.
            with when(~is_written.value):
                run = Run.of_warp(fmt, threads, partition.elements, partition.length, row.order)
                kth = shared.select.run(ByCount(run.keys), shared.select.every_key(k), cluster)
                cluster.finish_reading()
                output.write(run, lambda at, _: partition.first_index + at, kth, shared.scanner)
            cluster.wait_for_readers()

    def select_from_list(
        self, prober: Prober, shared: Shared, k: Int32, cluster: Cluster
    ) -> tuple[State, Run, Boolean]:
        """The k-th key, if the cluster's lists held it, this warp's run of the block's list, and
        whether the lists are of stripes.
        """
        select, order, own = prober.select, prober.row.order, shared.list

        def run(count: Int32) -> Run:
            elements = own.elements.of(element(self.fmt))
            return Run.of_warp(self.fmt, self.threads, elements, count, order)

        kth, count, in_stripes = Var(State.not_found()), Var(Int32(0)), Var(Boolean(False))
        with prober.bounds(k, cluster, until=lambda: kth.value.found) as bound:
            if self.is_striped:
                most = bound.probe.most_in_a_partition(bound.key, cluster, shared.counts)
                in_stripes.value = bound.probe.scattered | (most > own.capacity)
                with when(in_stripes.value):
                    compactor = striped.by_stripes(
                        prober.compactor, striped.deal(prober.row, cluster)
                    )
                    count.value = compactor.compact(bound.key, order, own, bound.quota)
            with when(~in_stripes.value):
                count.value = prober.compactor.compact(bound.key, order, own, bound.quota)
            overflowed = count.value > own.capacity
            keys = run(choose(overflowed, Int32(0), count.value)).keys
            # If the bound has many ties, the first bin holds them alone.
            start = select.from_key(bound.key, choose(bound.quota == 0, bound.shift, 0), k)
            state = select.run(ByCount(keys, overflowed=overflowed), start, cluster)
            # Past the quota, a later block's ties would stand in for those that were left out.
            skips_ties = (bound.quota != 0) & (state.low == bound.key) & (state.need > bound.quota)
            kth.value = state._replace(found=state.found & ~skips_ties)
        return kth.value, run(count.value), in_stripes.value
