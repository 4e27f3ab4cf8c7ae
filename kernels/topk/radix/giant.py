"""Radix select of a giant row, on the whole GPU. Each block has a partition of it, and a list.

    Bracketing   a probe gives two keys that should lie around the k-th:     low ... k-th ... high
    Split        one pass counts the keys above the bracket, and lists and bins those inside
    Narrow       one launch for each pass of the select; the last also counts the winners
    Finish       each block writes its winners after those of the earlier partitions

The kernels pass their results along in the row's `Workspace`, and blocks never wait for each other.

Why it is exact. The split's counts show whether the k-th is in the bracket. If not, the select
starts again from every key, on the row itself, and there are launches enough for that. A partition
whose list overflowed reads its own elements instead. So the probe and the lists decide only the
time. If a bracket that is open above would have very many ties at its low end, it starts just above
them, and they are only counted.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from kernels.encoding import INT_MIN, Format
from kernels.primitives.block.cluster import RowSplit
from kernels.primitives.block.compaction import TILE, Compactor, List
from kernels.primitives.block.histogram import MOST_BINS
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below, bit_length, maximum, minimum
from kernels.primitives.dsl.threads import WARP, lane_index, sync_block, thread_index
from kernels.primitives.dsl.views import BYTE, WORD, Item, View, element, words
from kernels.primitives.select import workspace
from kernels.primitives.select.probe import BURST_CHUNKS, FACTS, Probe, margin
from kernels.primitives.select.radix import EXACT, ByCount, RadixSelect, State
from kernels.primitives.select.results import Results
from kernels.primitives.select.sources import Row, Run
from kernels.primitives.select.workspace import LIST, LIST_AND_COUNT_TIES, SKIP, Counts, Workspace
from kernels.topk.radix import GiantSpec
from kernels.topk.radix.winners import Output, count_winners

_LEAST_PROBE_SHIFT = 2  # For a short range. Its probe must still be a few bursts apart.
_LOADS = 8  # Quads in flight. A block whose list overflowed waits on these alone.


class Rows(NamedTuple):
    """The arguments of all four kernels."""

    x: Pointer  # (rows, n)
    starts: Pointer  # (rows,), or 0
    lengths: Pointer  # (rows,), or 0
    scratch: Pointer  # (rows, scratch_pitch) bytes: the workspace, and from `lists_at` the lists
    n: Int64
    scratch_pitch: Int64
    order: Order
    split_shift: Int32  # This launch has 2**split_shift blocks for each row.


class Lists(NamedTuple):
    lists_at: Int32
    capacity: Int32  # Of each partition's list: a multiple of eight.


class Shared(NamedTuple):
    tiles: View
    select: RadixSelect
    scanner: BlockScan
    reducer: BlockReduce


class Block(NamedTuple):
    row_index: Int32
    row: Row
    split: RowSplit
    scratch: View
    work: Workspace
    shared: Shared


class Step(Kernel):
    streams = False  # Whether the warps need tiles in shared memory.

    def __init__(self, spec: GiantSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads
        self.resident_blocks = 1024 // spec.threads
        self.passes, self.burst = workspace.passes(fmt.bits), BURST_CHUNKS * fmt.per_chunk

    def facts(self) -> dict[str, Any]:
        Workspace.take(arena := Arena(0))
        sizes = {"workspace_bytes": arena.size(), "most_partitions": workspace.MOST_PARTITIONS}
        return {**super().facts(), **FACTS, **sizes, "passes": self.passes, "burst": self.burst}

    def layout(self, arena: Arena) -> Shared:
        tiles = arena.take(Item(TILE * self.fmt.size), self.threads // WARP * self.streams)
        select = RadixSelect.take(arena, self.fmt, self.threads)
        scanner = BlockScan.take(arena, self.threads, 2)
        return Shared(tiles, select, scanner, BlockReduce.take(arena, self.threads, 2))

    def block(self, rows: Rows) -> Block:
        self.take_turn()
        index, split = RowSplit.of_block(rows.split_shift)
        ranges = Ranges(rows.starts, rows.lengths, rows.n)
        row = Row.of(self.fmt, rows.x, index, ranges, rows.order)
        scratch = View(rows.scratch, BYTE).row(index, rows.scratch_pitch)
        work = Workspace.take(Arena(scratch.address))
        return Block(index, row, split, scratch, work, self.layout(Arena.of_block(held=True)))

    def own_list(self, block: Block, lists: Lists) -> List:
        size = lists.capacity * (WORD.size + self.fmt.size)
        start = block.scratch.at(lists.lists_at).row(block.split.rank, size)
        return List.take(Arena(start.address), self.fmt, lists.capacity)

    def run(self, block: Block, own: List, uses_list: Boolean, listed: Int32) -> Run:
        """This warp's run of the block's list, or else of its whole partition."""
        partition = block.row.partition(block.split)
        address = choose(uses_list, own.elements.address, partition.elements.address)
        elements = View(address, element(self.fmt), changes=self.streams)
        length = choose(uses_list, listed, partition.length)
        run = Run.of_warp(self.fmt, self.threads, elements, length, block.row.order)
        return replace(run, loads=_LOADS)

    def fill(self, block: Block, select: RadixSelect, run: Run, state: State, index: Int32) -> None:
        """Bins the run's keys in shared memory, and adds the bins to the row's histogram."""
        assert self.threads == MOST_BINS
        ByCount(run.keys).fill(select.histogram.current, MOST_BINS, state)
        sync_block()
        block.work.select.add(index, select.histogram.current[thread_index()])


class Bracketing(Step):
    """Block 0 finds the bracket's low end, and block 1 its high end."""

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        rows: Rows,
        ks: Pointer,  # (rows,): each row's own k, or 0
        k: Int32,
        for_sampler: Int32,  # The workspace has the k, and even a k of the whole row needs its key.
        ceiling: Int32,  # The highest key that counts. The sampler's leaves out NaNs.
        probe_bits: Int32,  # The probe has up to 2**probe_bits elements.
        is_open: Int32,  # The bracket ends at the ceiling, so that the lists hold every winner.
    ) -> None:
        block = self.block(rows)
        row, work, is_high = block.row, block.work, block.split.rank == 1
        select = block.shared.select.cleared(sync=False)  # The peak's barrier comes before its use.
        k = View(ks, WORD).get(block.row_index, ks != 0, k)
        k = work.requested_k.get(0, for_sampler != 0, k)
        shift = maximum(bit_length(row.length - 1) - probe_bits, _LEAST_PROBE_SHIFT)
        probe = Probe(self.fmt, self.threads, row, shift, scattered=Boolean(False))

        # Clear what the later launches add to.
        work.select.clear(2 * thread_index() + block.split.rank, 2 * self.threads)
        work.totals.set(0, [Int32(0)] * 4, block.split.leads)

        # Each end lies a safe `reach` from the k-th's expected rank in the probe.
        selects = row.needs_select(k) | ((for_sampler != 0) & (k != 0))
        expected = minimum(Int32(Int64(Uint32(k)) >> Int64(shift)), probe.size)
        variance = Float32(expected) * Float32(probe.size - expected) / Float32(probe.size + 1)
        reach = Int32(margin(variance)) + self.burst  # A whole burst may be alike.
        slack = reach >> 3  # The probe's select may end this much further down.
        rank = choose(is_high, expected - reach - slack, expected + reach)
        end, mode = Var(ceiling), Var(choose(selects, Int32(LIST), SKIP))
        with when(selects & (rank > 0) & ~(is_high & (is_open != 0))):
            found = probe.find(select, probe.peak(block.shared.reducer), rank, slack)
            has_many_ties = (found.low == found.high) & (found.inside > 2 * reach)
            omits_ties = has_many_ties & (is_open != 0) & (found.low < ceiling)
            end.value = minimum(found.low, ceiling) + Int32(omits_ties)
            mode.value = choose(omits_ties, Int32(LIST_AND_COUNT_TIES), LIST)

        fields = work.bracket.of(WORD)
        fields.set(block.split.rank, end.value, thread_index() == 0)  # `low` or `high`.
        fields.of(words(2)).set(1, [k, mode.value], block.split.leads)


class Split(Step):
    streams = True

    @cute.kernel(preprocess=False)
    def kernel(self, rows: Rows, lists: Lists, ceiling: Int32) -> None:
        block = self.block(rows)
        row, work, shared = block.row, block.work, block.shared
        own = self.own_list(block, lists)
        select = shared.select.cleared(sync=False)  # The compaction's barriers come before its use.
        low, high, k, mode = work.bracket[0]
        counts = Var(Counts(*[Int32(0)] * 4))
        with when(mode != SKIP):
            # List the keys in the bracket. Count those above it, and any ties just under it.
            partition = row.partition(block.split)
            compactor = Compactor(self.fmt, self.threads, partition, shared.tiles, shared.scanner)
            compactor.prefetch()
            with_ties = mode == LIST_AND_COUNT_TIES
            inside, *mine = compactor.compact_between(low, high, ceiling, with_ties, row.order, own)
            above, ties = shared.reducer.reduce(*(("add", it) for it in mine))
            counts.value = above, inside, above + inside, ties
            for i, count in enumerate(counts.value):
                work.totals.of(WORD).add(i, choose(thread_index() == 0, count, 0))

            # The select's first histogram is that of the bracket.
            run = self.run(block, own, own.holds(inside), inside)
            self.fill(block, select, run, State.between(low, high, k), Int32(0))
        work.partitions.set(block.split.rank, counts.value, thread_index() == 0)


class Narrow(Step):
    """Launch `index`, from 1, narrows by histogram `index - 1` and fills histogram `index`."""

    @cute.kernel(preprocess=False)
    def kernel(
        self, rows: Rows, lists: Lists, for_sampler: Int32, ceiling: Int32, index: Int32
    ) -> None:
        block = self.block(rows)
        work, own = block.work, self.own_list(block, lists)
        select = block.shared.select.cleared(sync=False)  # The narrowing ends with a barrier.
        bracket, totals = work.bracket[0], work.totals[0]
        above, inside = work.partitions.at(block.split.rank).of(words(2))[0]
        saved = work.select.load(index - 1, where=index > 1)

        # The split's counts say where the k-th is, and so where the select starts: in the bracket,
        # at the tied key under it, or if the probe missed, at every key.
        in_bracket, in_ties = totals.locate(bracket.k)
        missed = (bracket.mode != SKIP) & ~in_bracket & ~in_ties
        start = bracket.low, bracket.high, bracket.k - totals.above
        at_ties = bracket.low - 1, bracket.low - 1, bracket.k - totals.winners
        every_key = Int32(INT_MIN >> self.fmt.low_bits), ceiling, bracket.k
        start = choose(in_ties, at_ties, choose(missed, every_key, start))
        state = choose(index == 1, State.between(*start), saved)

        # Narrow the range. After a miss, the bracket's histogram says nothing. The sampler needs
        # the k-th key itself, where top-k can stop at a range whose keys all win.
        uses_list = in_bracket & own.holds(inside)
        run = self.run(block, own, uses_list, inside)
        measure = ByCount(run.keys, slack=choose(for_sampler != 0, Int32(EXACT), 0))
        narrows = ~state.is_done & ~(missed & (index == 1))
        state = work.select.narrow(select, measure, index - 1, state, narrows)
        work.select.save(index, state, block.split.leads)
        with when(~state.is_done):
            self.fill(block, select, run, state, index)

        # The last launch knows the k-th, and counts this partition's keys over it and at it.
        needs_counts = (bracket.mode != SKIP) & (for_sampler == 0) & ~in_ties
        with when((index == self.passes) & needs_counts):
            counts = (choose(lane_index() == 0, it, 0) for it in count_winners(run, state))
            winners, ties = block.shared.reducer.reduce(*(("add", it) for it in counts))
            unlisted = choose(uses_list, above, 0)
            last_two = work.partitions.at(block.split.rank).of(words(2))
            last_two.set(1, [winners + unlisted, ties], thread_index() == 0)


class Finish(Step):
    @cute.kernel(preprocess=False)
    def kernel(self, rows: Rows, results: Results, lists: Lists, missing: Int32) -> None:
        block = self.block(rows)
        row, work, own = block.row, block.work, self.own_list(block, lists)
        k, totals, kth = work.bracket[0].k, work.totals[0], work.kth(self.fmt.bits)
        output = Output.of(self.fmt, self.threads, block.row_index, k, results)
        with when(~row.needs_select(k)):
            output.write_without_select(self.fmt, row, k, missing, block.split)
        with otherwise():
            mine = work.partitions[block.split.rank]
            winners_before, ties_before = self.in_earlier_partitions(block)
            kth = kth._replace(above_before=winners_before, inside_before=ties_before)

            # The list serves if it has all that this partition must write. It lacks the keys above
            # the bracket, which a mask does not need, and the ties under the bracket.
            in_bracket, in_ties = totals.locate(k)
            no_tie_wins = (mine.ties == 0) | ~below(ties_before, kth.need)
            uses_list = (in_bracket | (in_ties & no_tie_wins)) & own.holds(mine.inside)
            uses_list &= output.is_mask | (mine.above == 0)
            first_index = row.partition(block.split).first_index

            def index_of(offset: Int32, real: Boolean) -> Int32:
                return own.indices.get(offset, real & uses_list, first_index + offset)

            # For a mask, only the partition that holds the last winning tie has work to do.
            with when(~output.is_mask | below(kth.need - ties_before - 1, mine.ties)):
                run = self.run(block, own, uses_list, mine.inside)
                output.write(run, index_of, kth, block.shared.scanner)

    def in_earlier_partitions(self, block: Block) -> list[Int32]:
        """Their keys over the k-th, and their ties at it."""
        winners, ties = Var(Int32(0)), Var(Int32(0))
        for rank in loop(thread_index(), block.split.rank, self.threads):
            theirs = block.work.partitions[rank]
            winners.value, ties.value = winners.value + theirs.winners, ties.value + theirs.ties
        return block.shared.reducer.reduce(("add", winners.value), ("add", ties.value))


def step(spec: GiantSpec, fmt: Format) -> Step:
    kernels = {"bracket": Bracketing, "split": Split, "narrow": Narrow, "finish": Finish}
    return kernels[spec.step](spec, fmt)
