"""The sampler for a giant row, on the whole GPU. Each block has a *part* of the row.

    PEAK      each part's largest logit, and the row's k
    TOTAL     for a very long row, each part's whole mass, from which the masses get a finer unit
    ...       if there is a top_k, the launches of kernels/topk/radix find the k-th
    WEIGH     for top_p, histograms of mass over an ever narrower range of keys
    ADD_UP    each part's kept mass, or its lowest kept logit
    PICK      one block finds the part that holds the target, and draws within it

The masses are the integers of kernel.py, whose sums do not depend on how a row is shared out. So
the cut and the token are the same. A cut that only top_k decides is the k-th, and takes no pass.
"""

import math
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import List, Part
from kernels.primitives.block.histogram import MOST_BINS, Histogram
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import thread_index
from kernels.primitives.dsl.views import BYTE, FLOAT, WIDE, WORD, Item, View, element, record
from kernels.primitives.select.workspace import DIGIT_BITS, MOST_PARTS, Ledger
from kernels.primitives.warp.collective import lane_index, sync_block
from kernels.sample import THREADS, SampleSpec
from kernels.sample.candidates import Candidates, Coding, Logits, largest, lowest_kept
from kernels.sample.draw import Draw, Drawn, Stretch, added_up
from kernels.sample.nucleus import Range
from kernels.sample.settings import MOST_UNREFINED, Kept, Masses, Settings

STEPS = PEAK, TOTAL, WEIGH, ADD_UP, PICK = range(5)
_COPIES = 16  # Of each bin, for the lanes: fewer make them queue, and more take longer to add up.


class Notes(NamedTuple):
    """The sampler's part of a row's scratch."""

    cut: Ledger
    ranges: View  # Before each histogram, and after the last.
    histograms: View
    peaks: View  # Of each part.
    totals: View  # Of each part.
    results: View  # Of each part: a mass, or a logit.

    @classmethod
    def take(cls, arena: Arena) -> "Notes":
        cut = Ledger.take(arena)
        turns = 32 // DIGIT_BITS
        ranges = arena.take(Item(16), turns + 1)
        histograms = arena.take(Item(MOST_BINS * WIDE.size), turns)
        peaks = arena.take(FLOAT, MOST_PARTS)
        totals, results = (arena.take(WIDE, MOST_PARTS) for _ in range(2))
        return cls(cut, ranges, histograms, peaks, totals, results)


class Shared(NamedTuple):
    bins: View
    histogram: Histogram
    meetings: tuple[Meeting, Meeting]
    draw: Draw


class Block(NamedTuple):
    """What every step works with."""

    shared: Shared
    notes: Notes
    settings: Settings
    row: View
    length: Int32
    team: Team

    def part(self, rank: Int32) -> Part:
        return Part.of(self.row, Int32(0), self.length, self.team._replace(rank=rank))


class GiantSampler(Kernel):
    def __init__(self, spec: SampleSpec, fmt: Format) -> None:
        self.fmt = fmt
        self.coding = Coding(fmt, spec.dtype)
        self.turns = fmt.bits // DIGIT_BITS
        self.threads, self.resident_blocks = THREADS, 2

    def facts(self) -> dict[str, Any]:
        Notes.take(arena := Arena(0))
        steps = dict(zip(("peak", "total", "weigh", "add_up", "pick"), STEPS, strict=True))
        return {
            **super().facts(),
            "ledger_bytes": arena.size(),
            "turns": self.turns,
            "steps": steps,
            "most_unrefined": MOST_UNREFINED,
        }

    def layout(self, arena: Arena) -> Shared:
        bins = arena.take(Item(_COPIES * WIDE.size), MOST_BINS)
        histogram = Histogram.take(arena, MOST_BINS, WIDE)
        meetings = Meeting.take(arena, THREADS), Meeting.take(arena, THREADS, 2)
        return Shared(bins, histogram, meetings, Draw.take(arena))

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        temperature: Pointer,  # (rows,), or 0, like the next three
        top_k: Pointer,
        top_p: Pointer,
        min_p: Pointer,
        bits: Pointer,  # (rows, 2): random words. If 0, the result is the cut and not a token.
        result: Pointer,  # (rows,)
        logprobs: Pointer,  # (rows,), or 0
        scratch: Pointer,  # (rows, scratch_pitch) bytes
        n: Int64,
        scratch_pitch: Int64,
        team_shift: Int32,  # This launch has 2**team_shift blocks for each row.
        part_shift: Int32,  # A row has 2**part_shift parts.
        step: Int32,
        turn: Int32,  # Which weighing this is, from 0. For ADD_UP, how many there were.
        only_top_k: Int32,  # Whether the result is the k-th logit.
        refines: Int32,  # Whether the plan has the step TOTAL.
    ) -> None:
        row_index, team = Team.of_block(team_shift, can_be_several=False)
        settings = Settings.of(row_index, Int32(n), temperature, top_k, top_p, min_p)
        notes = Notes.take(Arena(View(scratch, BYTE).row(row_index, scratch_pitch).address))
        row = View(x, element(self.fmt)).row(row_index, n)
        shared = self.layout(Arena.of_block())
        block = Block(shared, notes, settings, row, Int32(n), team._replace(shift=part_shift))
        cut = View(result, element(self.fmt)).at(row_index)

        with when(step == PEAK):
            self.ask_for_kth(block, only_top_k != 0)
            with when(only_top_k == 0):
                self.take_peak(block)
        with when((step == PICK) & (only_top_k != 0)):
            self.write_cut(cut, self.coding.of_key(notes.cut.outcome(self.fmt.bits).low))
        with when(step == TOTAL):
            self.take_total(block)
        with when((step >= WEIGH) & (only_top_k == 0)):
            kept, keys = self.kept_so_far(block, turn, step == PICK, refines != 0)
            with when((step == WEIGH) & (keys.low != keys.high)):
                self.weigh(block, keys, kept.masses, turn)
            with when(step == ADD_UP):
                self.add_up(block, kept, bits != 0)
            with when((step == PICK) & (bits != 0)):
                shared.draw.start(bits, row_index, settings.greedy)
                self.draw(block, kept, Drawn(result, logprobs, row_index))
            with when((step == PICK) & (bits == 0)):
                lowest = Int32(self.of_each_part(block, notes.results)).bitcast(Float32)
                self.write_cut(cut, *shared.meetings[1].reduce(("min", lowest)))

    def logits(self, part: Part) -> Logits:
        return self.coding.logits(self.coding.share(part.elements, part.length))

    def of_each_part(self, block: Block, results: View) -> Any:
        """In thread i, that of part i modulo their count."""
        return results[thread_index() & (block.team.size - 1)]

    def write_cut(self, cut: View, logit: Float32) -> None:
        cut.set(0, floats.from_float(logit, self.coding.dtype), thread_index() == 0)

    def ask_for_kth(self, block: Block, is_result: Boolean) -> None:
        """A k of 0 asks for nothing. A k of 1 needs no search if the row has its peak."""
        k = block.settings.k
        k = choose(is_result, choose(k == 0, block.length, k), choose(k == 1, Int32(0), k))
        block.notes.cut.k.set(0, k, (thread_index() | block.team.rank) == 0)

    def take_peak(self, block: Block) -> None:
        notes, rank = block.notes, block.team.rank
        bins_to_clear = choose(rank == 0, Int32(self.turns * MOST_BINS), 0)
        for at in loop(thread_index(), bins_to_clear, THREADS):
            notes.histograms.of(WIDE)[at] = Int64(0)
        (peak,) = block.shared.meetings[0].reduce(("max", largest(self.logits(block.part(rank)))))
        notes.peaks.set(rank, peak, thread_index() == 0)

    def peak(self, block: Block) -> Float32:
        peaks = self.of_each_part(block, block.notes.peaks)
        return block.shared.meetings[0].reduce(("max", peaks))[0]

    def take_total(self, block: Block) -> None:
        masses = Masses.under(self.peak(block), block.settings, block.length)
        mine = added_up(self.logits(block.part(block.team.rank)), masses.of)
        (total,) = block.shared.meetings[1].reduce(("add", mine))
        block.notes.totals.set(block.team.rank, total, thread_index() == 0)

    def masses(self, block: Block, peak: Float32, refines: Boolean) -> Masses:
        coarse = Masses.under(peak, block.settings, block.length)
        unit = Var(coarse.unit)
        with when(refines):
            mine = block.notes.totals.get(thread_index(), thread_index() < block.team.size, 0)
            (total,) = block.shared.meetings[1].reduce(("add", mine))
            sync_block()  # The later steps use this meeting again.
            unit.value = coarse.refined(total, block.length).unit
        return coarse._replace(unit=unit.value)

    def kept_so_far(
        self, block: Block, turn: Int32, is_noted: Boolean, refines: Boolean
    ) -> tuple[Kept, Range]:
        """What is kept after `turn` weighings, and the keys that the floor may yet rise to."""
        notes, settings, coding = block.notes, block.settings, self.coding
        histogram = block.shared.histogram.started(THREADS)
        peak = self.peak(block)
        masses = self.masses(block, peak, refines)
        floor = Var(choose(settings.k == 1, peak, -math.inf))
        with when(settings.k > 1):
            floor.value = coding.of_key(notes.cut.outcome(self.fmt.bits).low)
        low = coding.key(floor.value)
        start = Range(low, choose(settings.p < 1, coding.key(peak), low), Int64(0))

        keys = Var(start)
        ranges = notes.ranges.of(record(start))
        with when(is_noted | (turn != 0)):
            keys.value = before = Range(*ranges[choose(is_noted, turn, turn - 1)])
            with when(before.low != before.high):
                filled = notes.histograms.at(turn - 1).of(WIDE)
                has_bin = thread_index() < MOST_BINS
                histogram.current.set(thread_index(), filled.get(thread_index(), has_bin), has_bin)
                keys.value = before.narrowed(histogram, coding, masses, settings, None)
        ranges.set(turn, keys.value, ~is_noted & ((thread_index() | block.team.rank) == 0))
        found = keys.value
        return Kept(masses, coding.of_key(found.low), settings.too_deep), found

    def weigh(self, block: Block, keys: Range, masses: Masses, turn: Int32) -> None:
        bins = block.shared.bins
        thread = thread_index()
        for at in range(0, MOST_BINS * _COPIES, THREADS):
            bins.of(WIDE).at(thread)[at] = Int64(0)
        sync_block()
        my_copies = bins.of(WIDE).at(lane_index() & (_COPIES - 1)).of(bins.item)
        keys.weigh(self.logits(block.part(block.team.rank)), self.coding, masses, my_copies)
        sync_block()
        with when(thread < MOST_BINS):  # Each starts at another copy, and so at another bank.
            copies = (
                bins.at(thread).of(WIDE)[(thread + i) & (_COPIES - 1)] for i in range(_COPIES)
            )
            block.notes.histograms.at(turn).of(WIDE).add(thread, sum(copies, Int64(0)))

    def add_up(self, block: Block, kept: Kept, draws: Boolean) -> None:
        logits = self.logits(block.part(block.team.rank))
        meeting = block.shared.meetings[1]
        result = block.notes.results.at(block.team.rank)
        leads = thread_index() == 0
        with when(draws):
            (mass,) = meeting.reduce(("add", added_up(logits, kept.mass)))
            result.set(0, mass, leads)
        with otherwise():
            (lowest,) = meeting.reduce(("min", lowest_kept(logits, kept)))
            result.set(0, Int64(lowest.bitcast(Int32)), leads)

    def draw(self, block: Block, kept: Kept, drawn: Drawn) -> None:
        draw = block.shared.draw
        has_part = thread_index() < block.team.size
        mine = block.notes.results.get(thread_index(), has_part, 0)
        (scan,) = block.shared.meetings[1].scan(mine)
        target = draw.aim(scan.total()) - scan.before()
        part = block.part(thread_index() & (block.team.size - 1))
        stretch = draw.announce(Stretch(part.first_index, part.length, target), mine)
        nothing = View(Int32(0), WORD)
        whole = Part(block.row, Int32(0), block.length)
        candidates = Candidates(
            self.coding, Boolean(False), List(nothing, nothing, Int32(0)), Int32(0), whole
        )
        draw.within(candidates, kept, stretch, drawn)
