"""The sampler for a giant row, on the whole GPU. Each block has a partition of the row.

Each launch takes one step, and passes its results on in the row's scratch.

    PEAK      each partition's largest logit; it also asks topk/radix/giant.py for the row's k-th
    TOTAL     for a very long row, each partition's mass, from which the masses get a finer unit
    ...       if there is a top_k, topk/radix/giant.py finds the k-th. It needs no Finish
    WEIGH     if there is a top_p, a launch for each pass of a radix select by mass: it narrows by
              the histogram of the launch before, if any, and fills its own
    ADD_UP    narrows by the last histogram; then each partition's kept mass or lowest kept logit
    PICK      one block finds the partition that holds the target, and draws within it

The masses are the integers of kernel.py, whose sums do not depend on how a row is divided. So the
threshold and the token are the same. A threshold that only top_k decides is the k-th logit, so
PEAK then only asks for that, and PICK only writes it.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import RowSplit
from kernels.primitives.block.compaction import List, Partition
from kernels.primitives.block.histogram import DIGIT_BITS, MOST_BINS
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.threads import lane_index, sync_block, thread_index
from kernels.primitives.dsl.views import BYTE, FLOAT, WIDE, WORD, Item, View, element
from kernels.primitives.select.grid import GridSelect
from kernels.primitives.select.radix import FROM_TOTAL, RadixSelect, State
from kernels.primitives.select.workspace import MOST_PARTITIONS, Workspace
from kernels.sample import THREADS, SampleSpec
from kernels.sample.candidates import Candidates, Coding, Logits, added_up, largest, lowest_kept
from kernels.sample.draw import Draw, Drawn, Stretch
from kernels.sample.settings import MOST_UNREFINED, Kept, Masses, Operands, Settings

STEPS = PEAK, TOTAL, WEIGH, ADD_UP, PICK = range(5)
_COPIES = 16  # Of each bin, for the lanes: fewer make them queue, and more take longer to add up.


class SamplerWorkspace(NamedTuple):
    top_k: Workspace
    top_p: GridSelect
    peaks: View  # These three have an item for each partition.
    totals: View
    results: View  # A kept mass, or the bits of a lowest kept logit.

    @classmethod
    def take(cls, arena: Arena, fmt: Format) -> "SamplerWorkspace":
        top_k = Workspace.take(arena)
        top_p = GridSelect.take(arena, fmt.bits // DIGIT_BITS, WIDE, Int64(0))
        return cls(top_k, top_p, *(arena.take(it, MOST_PARTITIONS) for it in (FLOAT, WIDE, WIDE)))


class Shared(NamedTuple):
    bins: View
    select: RadixSelect
    peak: BlockReduce  # A launch calls each of these three at most once, so they are unguarded.
    total: BlockReduce
    result: BlockScan
    draw: Draw


class Block(NamedTuple):
    shared: Shared
    work: SamplerWorkspace
    settings: Settings
    row: Partition  # The whole of it.
    split: RowSplit

    def partition(self, rank: Int32) -> Partition:
        return Partition.of(*self.row, replace(self.split, rank=rank))

    def of_each_partition(self, items: View) -> Any:
        """In thread i, that of partition i modulo their count."""
        return items[thread_index() & (self.split.size - 1)]


class GiantSampler(Kernel):
    def __init__(self, spec: SampleSpec, fmt: Format) -> None:
        self.fmt = fmt
        self.coding = Coding(fmt, spec.dtype)
        self.threads, self.resident_blocks = THREADS, 2

    def facts(self) -> dict[str, Any]:
        work = SamplerWorkspace.take(arena := Arena(0), self.fmt)
        steps = dict(zip(("peak", "total", "weigh", "add_up", "pick"), STEPS, strict=True))
        sizes = {"workspace_bytes": arena.size(), "most_unrefined": MOST_UNREFINED}
        return {**super().facts(), **sizes, "passes": work.top_p.passes, "steps": steps}

    def layout(self, arena: Arena) -> Shared:
        bins = arena.take(Item(_COPIES * WIDE.size), MOST_BINS)
        select = RadixSelect.take(arena, self.fmt, THREADS, WIDE)
        peak, total = (BlockReduce.take(arena, THREADS, width).unguarded for width in (1, 2))
        result = BlockScan.take(arena, THREADS, 2).unguarded
        return Shared(bins, select, peak, total, result, Draw.take(arena))

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        operands: Operands,
        scratch: Pointer,  # (rows, scratch_pitch) bytes
        n: Int64,
        scratch_pitch: Int64,
        split_shift: Int32,  # This launch has 2**split_shift blocks for each row.
        partition_shift: Int32,  # A row has 2**partition_shift partitions.
        step: Int32,
        weighed: Int32,  # How many launches of WEIGH came before this one.
        only_top_k: Int32,  # Whether the result is the k-th logit.
        refines: Int32,  # Whether the plan has the step TOTAL.
    ) -> None:
        self.take_turn()
        index, split = RowSplit.of_block(split_shift)
        settings = Settings.of(operands, index, Int32(n))
        memory = Arena(View(scratch, BYTE).row(index, scratch_pitch).address)
        work, shared = SamplerWorkspace.take(memory, self.fmt), self.layout(Arena.of_block())
        row = Partition(View(operands.x, element(self.fmt)).row(index, n), Int32(0), Int32(n))
        block = Block(shared, work, settings, row, replace(split, shift=partition_shift))
        threshold, draws = View(operands.result, element(self.fmt)).at(index), operands.bits != 0

        with when(step == PEAK):
            self.ask_for_kth(block, only_top_k != 0)
            with when(only_top_k == 0):
                self.take_peak(block)
        with when((step == PICK) & (only_top_k != 0)):
            self.write(threshold, self.coding.of_key(work.top_k.kth(self.fmt.bits).low))
        with when(step == TOTAL):
            self.take_total(block)
        with when((step >= WEIGH) & (only_top_k == 0)):
            kept, state = self.kept_so_far(block, weighed, step == PICK, refines != 0)
            with when((step == WEIGH) & ~state.is_done):
                self.weigh(block, state, kept.masses, weighed)
            with when(step == ADD_UP):
                self.add_up(block, kept, draws)
            with when((step == PICK) & draws):
                shared.draw.load_fraction(operands.bits, index, settings.greedy)
                self.draw(block, kept, Drawn(operands.result, operands.logprobs, index))
            with when((step == PICK) & ~draws):
                lowest = Int32(block.of_each_partition(work.results)).bitcast(Float32)
                self.write(threshold, *shared.result.reduce(("min", lowest)))

    def logits(self, block: Block) -> Logits:
        elements, _, length = block.partition(block.split.rank)
        return self.coding.logits(self.coding.run(elements, length))

    def write(self, threshold: View, logit: Float32) -> None:
        threshold.set(0, floats.from_float(logit, self.coding.dtype), thread_index() == 0)

    def ask_for_kth(self, block: Block, is_result: Boolean) -> None:
        """A k of 0 asks for nothing. A k of 1 needs no select if the row has its peak."""
        k = block.settings.k
        k = choose(is_result, choose(k == 0, block.row.length, k), choose(k == 1, Int32(0), k))
        block.work.top_k.requested_k.set(0, k, block.split.leads)

    def take_peak(self, block: Block) -> None:
        with when(block.split.rank == 0):
            block.work.top_p.clear(thread_index(), THREADS)
        (peak,) = block.shared.peak.reduce(("max", largest(self.logits(block))))
        block.work.peaks.set(block.split.rank, peak, thread_index() == 0)

    def peak(self, block: Block) -> Float32:
        return block.shared.peak.reduce(("max", block.of_each_partition(block.work.peaks)))[0]

    def take_total(self, block: Block) -> None:
        masses = Masses.under(self.peak(block), block.settings, block.row.length)
        (total,) = block.shared.total.reduce(("add", added_up(self.logits(block), masses.of)))
        block.work.totals.set(block.split.rank, total, thread_index() == 0)

    def masses(self, block: Block, peak: Float32, refines: Boolean) -> Masses:
        masses = Var(Masses.under(peak, block.settings, block.row.length))
        with when(refines):
            mine = block.work.totals.get(thread_index(), thread_index() < block.split.size, 0)
            (total,) = block.shared.total.reduce(("add", mine))
            masses.value = masses.value.refined(total, block.row.length)
        return masses.value

    def kept_so_far(
        self, block: Block, weighed: Int32, is_saved: Boolean, refines: Boolean
    ) -> tuple[Kept, State]:
        """What is kept after `weighed` histograms, and the state of top-p's select."""
        work, settings, coding = block.work, block.settings, self.coding
        select = block.shared.select.cleared(sync=False)  # The peak's barrier follows.
        peak = self.peak(block)
        masses = self.masses(block, peak, refines)

        # The select starts between top-k's floor and the peak. With no top-p, it is done at once.
        floor = Var(choose(settings.k == 1, peak, -math.inf))
        with when(settings.k > 1):
            floor.value = coding.of_key(work.top_k.kth(self.fmt.bits).low)
        low = coding.key(floor.value)
        high = choose(settings.p < 1, coding.key(peak), low)
        state = Var(State.between(low, high, Int64(FROM_TOTAL)))

        # Later launches narrow the last saved state by its histogram. ADD_UP saves the final one.
        with when(is_saved):
            state.value = work.top_p.load(weighed)
        with otherwise():
            with when(weighed != 0):
                last = work.top_p.load(weighed - 1)
                measure = coding.by_mass(self.logits(block), masses, settings)
                state.value = work.top_p.narrow(select, measure, weighed - 1, last, ~last.is_done)
            work.top_p.save(weighed, state.value, block.split.leads)
        return Kept(masses, coding.of_key(state.value.low), settings.too_deep), state.value

    def weigh(self, block: Block, state: State, masses: Masses, index: Int32) -> None:
        """Fills copies of each bin in shared memory, and adds their sums to histogram `index`."""
        bins, thread = block.shared.bins, thread_index()
        for at in range(0, MOST_BINS * _COPIES, THREADS):
            bins.of(WIDE).at(thread)[at] = Int64(0)
        sync_block()
        my_copies = bins.of(WIDE).at(lane_index() & (_COPIES - 1)).of(bins.item)
        measure = self.coding.by_mass(self.logits(block), masses, block.settings)
        measure.fill(my_copies, MOST_BINS, state)
        sync_block()
        with when(thread < MOST_BINS):  # Each starts at another copy, and so at another bank.
            mine = bins.at(thread).of(WIDE)
            copies = (mine[(thread + i) & (_COPIES - 1)] for i in range(_COPIES))
            block.work.top_p.add(index, sum(copies, Int64(0)))

    def add_up(self, block: Block, kept: Kept, draws: Boolean) -> None:
        logits, reducer = self.logits(block), block.shared.result
        result, leads = block.work.results.at(block.split.rank), thread_index() == 0
        with when(draws):
            (mass,) = reducer.reduce(("add", added_up(logits, kept.mass)))
            result.set(0, mass, leads)
        with otherwise():
            (lowest,) = reducer.reduce(("min", lowest_kept(logits, kept)))
            result.set(0, Int64(lowest.bitcast(Int32)), leads)

    def draw(self, block: Block, kept: Kept, drawn: Drawn) -> None:
        """Thread i stands for partition i. The one that holds the target announces its stretch."""
        draw = block.shared.draw
        mine = block.work.results.get(thread_index(), thread_index() < block.split.size, 0)
        (scan,) = block.shared.result.scan(mine)  # Its barrier also publishes the random fraction.
        target = draw.aim(scan.total()) - scan.before()
        _, first, length = block.partition(thread_index() & (block.split.size - 1))
        stretch = draw.announce(Stretch(first, length, target), mine)
        no_list = List(View(Int32(0), WORD), View(Int32(0), WORD), Int32(0))
        candidates = Candidates(self.coding, Boolean(False), no_list, Int32(0), block.row)
        draw.within(candidates, kept, stretch, drawn)
