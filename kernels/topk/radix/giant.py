"""The cut of a giant row, on the whole GPU. Each block has a *part* of the row, and its own list.

    bracket   a sample gives two keys that should lie around the k-th:       low ... k-th ... high
    split     one pass counts the keys above, and lists and bins those inside
    narrow    each launch bins the range that the last histogram left; the last one counts winners
    finish    each block writes its winners after those of the parts before it, or finds the edge

Why it is exact. The counts show whether the k-th is in the bracket. If not, the search starts again
from every key, on the row itself, and there are launches enough for that. A part whose list
overflowed reads its own elements instead. So the sample and the lists decide only the time. If the
sample ends in a crowd of ties, those are just counted, and read again only where some win.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import TILE, List, Stream
from kernels.primitives.block.histogram import MOST_BINS
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import touch
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below, bit_length, maximum, minimum, thread_index
from kernels.primitives.dsl.views import BYTE, WORD, Item, View, element, raw, words
from kernels.primitives.select.bound import FACTS, find_in_sample, margin
from kernels.primitives.select.radix import Found, Search
from kernels.primitives.select.sources import BURST_CHUNKS, Run, Sample
from kernels.primitives.select.workspace import (
    ELSEWHERE,
    IN_BRACKET,
    IN_BRACKET_OVER_CROWD,
    IN_CROWD,
    MOST_PARTS,
    Ledger,
    State,
    passes,
)
from kernels.primitives.warp.collective import WARP, lane_index, sync_block
from kernels.topk.radix import GiantSpec
from kernels.topk.radix.row import Row
from kernels.topk.radix.winners import Output, count_winners

_LEAST_SAMPLE_SHIFT = 2  # For a short range. Its sample must still be a few bursts apart.


class Shared(NamedTuple):
    tiles: View
    search: Search
    meetings: tuple[Meeting, Meeting]


class Block(NamedTuple):
    """What every step works with."""

    shared: Shared
    row: Row
    team: Team
    ledger: Ledger
    list: List
    ceiling: Int32

    @property
    def is_exact(self) -> Boolean:
        """A sampler, which alone has a ceiling, needs the k-th key itself and not a range."""
        return self.ceiling != self.shared.search.highest

    @property
    def counts(self) -> View:
        return self.ledger.parts.at(self.team.rank).of(words(2))

    def has_listed(self, state: State, inside: Int32) -> Boolean:
        """Whether this part's list holds all that it has of the state's range."""
        return (state.place <= IN_BRACKET_OVER_CROWD) & below(inside, self.list.capacity + 1)


class Giant(Kernel):
    def __init__(self, spec: GiantSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads
        self.resident_blocks = 1024 // spec.threads
        self.step = spec.step

    def facts(self) -> dict[str, Any]:
        ledger = {"ledger_bytes": Ledger.size(), "most_parts": MOST_PARTS}
        return {
            **super().facts(),
            **FACTS,
            **ledger,
            "passes": passes(self.fmt.bits),
            "burst": BURST_CHUNKS * self.fmt.per_chunk,
        }

    def layout(self, arena: Arena) -> Shared:
        streaming_warps = self.threads // WARP if self.step == "split" else 0
        tiles = arena.take(Item(TILE * self.fmt.size), streaming_warps)
        search = Search.take(arena, self.fmt, self.threads)
        meetings = Meeting.take(arena, self.threads, 2), Meeting.take(arena, self.threads, 2)
        return Shared(tiles, search, meetings)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        ks: Pointer,  # (rows,): each row's own k, or 0
        values: Pointer,  # (rows, k), or 0 if nothing reads them
        indices: Pointer,  # (rows, k)
        thresholds: Pointer,  # (rows, 2), in place of those two; or 0
        scratch: Pointer,  # (rows, scratch_pitch) bytes: the ledger, and from `lists_at` the lists
        n: Int64,
        scratch_pitch: Int64,
        lists_at: Int32,
        capacity: Int32,  # Of each part's list: a multiple of eight.
        k: Int32,
        smallest: Int32,
        missing: Int32,  # The value of a winner that a short range lacks.
        ceiling: Int32,  # The highest key that counts. If it is +inf, the ledger has the k.
        team_shift: Int32,  # A row has 2**team_shift blocks. The bracket has one for each end.
        sample_bits: Int32,  # The sample has up to 2**sample_bits elements.
        lists_winners: Int32,  # Whether the bracket is open above, so that lists hold every winner.
        turn: Int32,  # Which narrowing this is, from 1.
    ) -> None:
        touch(ks, values, indices, thresholds, lists_at, capacity, k)  # Each step reads only some.
        touch(missing, ceiling, sample_bits, lists_winners, turn)
        row_index, team = Team.of_block(team_shift, can_be_several=False)
        row = Row.of(self.fmt, x, row_index, Ranges(starts, lengths, n), smallest)
        memory = View(scratch, BYTE).row(row_index, scratch_pitch)
        entry_bytes = WORD.size + self.fmt.size
        lists = Arena(memory.at(lists_at).row(team.rank, capacity * entry_bytes).address)
        own = List(lists.take(WORD, capacity), lists.take(raw(self.fmt.size), capacity), capacity)
        shared = self.layout(Arena.of_block(held=True))
        shared = shared._replace(search=shared.search.started())
        block = Block(shared, row, team, Ledger.take(Arena(memory.address)), own, ceiling)

        if self.step == "bracket":
            k = block.ledger.k.get(0, block.is_exact, View(ks, WORD).get(row_index, ks != 0, k))
            self.bracket(block, k, sample_bits, lists_winners != 0)
        elif self.step == "split":
            self.split(block)
        elif self.step == "narrow":
            self.narrow(block, turn)
        else:
            output = Output.of(self.fmt, self.threads, row_index, k, values, indices, thresholds)
            self.finish(block, output, missing)

    def bracket(self, block: Block, k: Int32, sample_bits: Int32, is_open: Boolean) -> None:
        """Block 0 finds the low end, and block 1 the high one. They also clear the histograms."""
        row, search = block.row, block.shared.search
        is_high = block.team.rank == 1
        shift = maximum(bit_length(row.length - 1) - sample_bits, _LEAST_SAMPLE_SHIFT)
        sample = Sample(
            self.fmt, self.threads, row.elements, row.length, shift, row.flip, Boolean(False)
        )
        self.clear_histograms(block)

        searches = row.needs_search(k) | (block.is_exact & (k != 0))
        expected = minimum(Int32(Int64(Uint32(k)) >> Int64(shift)), sample.size)
        variance = Float32(expected) * Float32(sample.size - expected) / Float32(sample.size + 1)
        reach = Int32(margin(variance)) + BURST_CHUNKS * self.fmt.per_chunk  # A burst may be alike.
        slack = reach >> 3  # The search may end this much further down.
        rank = choose(is_high, expected - reach - slack, expected + reach)
        end, is_crowded = Var(block.ceiling), Var(Boolean(False))
        with when(searches & (rank > 0) & ~(is_high & is_open)):
            (peak,) = block.shared.meetings[0].reduce(("max", sample.my_peak()))
            found = find_in_sample(search, sample, peak, rank, slack)
            overflows = (found.low == found.high) & (found.inside > 2 * reach)
            is_crowded.value = overflows & is_open & (found.low < block.ceiling)
            end.value = minimum(found.low, block.ceiling) + Int32(is_crowded.value)

        fields = block.ledger.states.of(WORD)
        with when(thread_index() == 0):
            fields[block.team.rank] = end.value  # `low` or `high`.
            for name, value in {
                "need": k,
                "k": k,
                "place": choose(is_crowded.value, Int32(IN_BRACKET_OVER_CROWD), IN_BRACKET),
                "is_final": ~searches,
                "inside": 0,
                "shift": 0,
            }.items():
                fields.set(State._fields.index(name), Int32(value), ~is_high)

    def clear_histograms(self, block: Block) -> None:
        """The bracket's two blocks take every other word."""
        first = 2 * thread_index() + block.team.rank
        for at in loop(first, passes(32) * (MOST_BINS + 4), 2 * self.threads):
            block.ledger.histograms.of(WORD)[at] = Int32(0)

    def split(self, block: Block) -> None:
        state = self.state(block, Int32(0))
        tallies, totals = block.shared.meetings
        counts = Var([Int32(0)] * 4)
        leads = thread_index() == 0
        with when(state.is_final == 0):
            part = block.row.part(block.team)
            bracket = state.low, state.high, block.ceiling
            stream = Stream(self.fmt, self.threads, part, block.shared.tiles, tallies)
            stream.start()
            has_crowd = state.place == IN_BRACKET_OVER_CROWD
            inside, *mine = stream.collect_between(*bracket, has_crowd, block.row.flip, block.list)
            above, crowd = totals.reduce(*(("add", it) for it in mine))
            counts.value = above, inside, above + inside, crowd
            for i, count in enumerate((above, inside, crowd)):
                block.ledger.histograms.of(WORD).add(MOST_BINS + i, choose(leads, count, 0))
            run = self.holder(block, block.has_listed(state, inside), inside)
            self.add_to_histogram(block, state, Int32(0), run)
        block.ledger.parts.set(block.team.rank, counts.value, leads)

    def narrow(self, block: Block, turn: Int32) -> None:
        above, inside = block.counts[0]
        state = self.advance(block, turn - 1)
        block.ledger.states.set(turn, state, (thread_index() | block.team.rank) == 0)
        listed = block.has_listed(state, inside)
        run = self.holder(block, listed, inside)
        with when(state.is_final == 0):
            self.add_to_histogram(block, state, turn, run)
        needs_counts = block.row.needs_search(state.k) & ~block.is_exact & (state.place != IN_CROWD)
        with when((turn == passes(self.fmt.bits)) & needs_counts):
            counts = (choose(lane_index() == 0, it, 0) for it in count_winners(run, _found(state)))
            winners, ties = block.shared.meetings[0].reduce(*(("add", it) for it in counts))
            block.counts.set(1, [winners + choose(listed, above, 0), ties], thread_index() == 0)

    def finish(self, block: Block, output: Output, missing: Int32) -> None:
        state = block.ledger.outcome(self.fmt.bits)
        row = block.row
        tallies, totals = block.shared.meetings
        with when(~row.needs_search(state.k)):
            output.write_without_search(self.fmt, row, state.k, missing, block.team)
        with otherwise():
            above, inside, _, ties = block.ledger.parts[block.team.rank]
            above_before, inside_before = self.in_earlier_parts(block, totals)
            cut = _found(state)._replace(above_before=above_before, inside_before=inside_before)

            none_win = (ties == 0) | ~below(inside_before, state.need)
            place = choose((state.place == IN_CROWD) & none_win, Int32(IN_BRACKET), state.place)
            listed = block.has_listed(state._replace(place=place), inside)
            listed &= output.wants_edge | (above == 0)
            first_index = row.part(block.team).first_index

            def index_of(place: Int32, real: Boolean) -> Int32:
                return block.list.indices.get(place, real & listed, first_index + place)

            with when(~output.wants_edge | below(state.need - inside_before - 1, ties)):
                output.write(self.holder(block, listed, inside), index_of, cut, tallies)

    def in_earlier_parts(self, block: Block, meeting: Meeting) -> list[Int32]:
        """Their winners above the cut, and their ties at it."""
        sums = Var([Int32(0)] * 2)
        for part in loop(thread_index(), block.team.rank, self.threads):
            winners, ties = sums.value
            theirs = block.ledger.parts[part]
            sums.value = winners + theirs.winners, ties + theirs.ties
        return meeting.reduce(*(("add", it) for it in sums.value))

    def state(self, block: Block, turn: Int32) -> State:
        state = block.ledger.states[turn]
        return state._replace(
            shift=block.shared.search.shift_for(bit_length(state.high - state.low))
        )

    def advance(self, block: Block, turn: Int32) -> State:
        """The state after that turn's histogram. Every block works it out for itself."""
        search = block.shared.search
        filled = block.ledger.histograms.at(turn).of(WORD)
        now = self.state(block, turn)
        count = filled[thread_index()]
        above, inside, crowd, _ = filled.at(MOST_BINS).of(words(4)).get()
        result = Var(now)
        with when(now.is_final == 0):
            search.histogram.current[thread_index()] = count
            may_hold = below(above, now.need)
            crossing = search.histogram.crossing(choose(may_hold, now.need - above, 1))
            cut = search.narrowed(_found(now), crossing)
            is_final = (cut.low == cut.high) | ((cut.inside == cut.need) & ~block.is_exact)
            result.value = now._replace(
                low=cut.low,
                high=cut.high,
                need=cut.need,
                inside=cut.inside,
                shift=cut.shift,
                is_final=Int32(is_final),
            )
            with when(~may_hold | (crossing.inside == 0)):
                # After the bracket, try every key. After that, too few lie under the ceiling.
                lowest, shift = search.everything
                high = choose(turn == 0, block.ceiling, lowest)
                result.value = now._replace(
                    low=lowest,
                    high=high,
                    shift=shift,
                    place=Int32(ELSEWHERE),
                    is_final=Int32(turn != 0),
                )
                left, key = now.need - above - inside, now.low - 1
                with when(may_hold & below(left - 1, crowd)):
                    result.value = now._replace(
                        low=key, high=key, need=left, place=Int32(IN_CROWD), is_final=Int32(1)
                    )
        return result.value

    def holder(self, block: Block, listed: Boolean, inside: Int32) -> Run:
        """The part's list, or its own elements."""
        part = block.row.part(block.team)
        address = choose(listed, block.list.elements.address, part.elements.address)
        elements = View(address, element(self.fmt), changes=self.step == "split")
        return Run.share(
            self.fmt, self.threads, elements, choose(listed, inside, part.length), block.row.flip
        )

    def add_to_histogram(self, block: Block, state: State, turn: Int32, run: Run) -> None:
        search = block.shared.search
        search.count(run.keys, _found(state))
        sync_block()
        mine = search.histogram.current[thread_index()]
        block.ledger.histograms.at(turn).of(WORD).add(thread_index(), mine)


def _found(state: State) -> Found:
    zero = Int32(0)
    return Found(
        Boolean(True), state.low, state.high, state.need, state.inside, state.shift, zero, zero
    )
