"""A sampler: each row finds the lowest logit that its settings keep, and draws from the kept ones.

    a small top_k     list the row's best, in one pass  ->  the k-th  --+
    otherwise         the row itself  ->  the k-th, if there is a k  ---+
                                                                        |
    a token  <-  draw.py  <-  min_p  <-  top_p, in nucleus.py  <-  the peak

Why it is exact, and repeats. Top-k uses the search of primitives/select, and keeps all ties.
Probabilities are integer masses relative to the row's peak, so no sum depends on its order. The
list is in index order and holds all that top-k keeps, so both paths give the same token, for any
size of team. A listed row is read once. Any other is read for its peak and for its masses, and
once more for top-p.
"""

import math
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import TILE, List, Part, Stream
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below, maximum, thread_index
from kernels.primitives.dsl.views import FLOAT, WORD, Item, View, element, raw
from kernels.primitives.select.bound import FACTS, Bound, Shortlist
from kernels.primitives.select.radix import Found, Search
from kernels.primitives.warp.collective import sync_block
from kernels.sample import THREADS, SampleSpec
from kernels.sample.candidates import Candidates, Coding, largest, lowest_kept, pool
from kernels.sample.draw import MOST_AT_ONCE, Draw, Drawn, added_up
from kernels.sample.nucleus import Nucleus, Range
from kernels.sample.settings import Kept, Masses, Settings
from kernels.sample.stash import INFINITE, STASH_SLOTS, Bracket, Stash

_MOST_TIES = MOST_AT_ONCE // 2  # That a list takes. More would often overflow it.
_MOST_STASHED = THREADS * STASH_SLOTS // 4  # A k whose best fit the stash, which saves the survey.


class Shared(NamedTuple):
    tiles: View  # The stream's. Then the pooled list lies here, or else the stash.
    pooled: List
    search: Search
    tallies: Meeting
    sample_peaks: Meeting
    list_lengths: Meeting
    peaks: Meeting
    cuts: Meeting
    nucleus: Nucleus
    draw: Draw
    list: List


class Sampler(Kernel):
    def __init__(self, spec: SampleSpec, fmt: Format) -> None:
        self.fmt = fmt
        self.coding = Coding(fmt, spec.dtype)
        self.threads, self.resident_blocks = THREADS, 2

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **FACTS, "capacity": MOST_AT_ONCE}

    def layout(self, arena: Arena) -> Shared:
        item = raw(self.fmt.size)
        tiles = arena.take(FLOAT, THREADS * STASH_SLOTS).of(Item(TILE * self.fmt.size))
        pooled, own = (
            List(it.take(WORD, MOST_AT_ONCE), it.take(item, MOST_AT_ONCE), MOST_AT_ONCE)
            for it in (Arena(tiles.address), arena)
        )
        search = Search.take(arena, self.fmt, THREADS)
        tallies = Meeting.take(arena, THREADS, 2)
        sample_peaks, lengths, peaks, cuts = (Meeting.take(arena, THREADS) for _ in range(4))
        nucleus = Nucleus.take(arena)
        draw = Draw.take(arena)
        return Shared(
            tiles, pooled, search, tallies, sample_peaks, lengths, peaks, cuts, nucleus, draw, own
        )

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
        n: Int64,
        team_shift: Int32,  # A row has 2**team_shift blocks.
        sample_shift: Int32,  # The sample is one part in 2**sample_shift of the row.
        most_listed: Int32,  # The largest k whose list fits.
    ) -> None:
        row_index, team = Team.of_block(team_shift, self.has_clusters)
        row = View(x, element(self.fmt)).row(row_index, n).held()
        length = Int32(n)
        # They are read again after top-k, which spares that step some registers.
        read_settings = partial(Settings.of, row_index, length, temperature, top_k, top_p, min_p)
        greedy, _, k, *_ = read_settings()
        shared = self.layout(Arena.of_block(held=True))
        shared = shared._replace(search=shared.search.started(), nucleus=shared.nucleus.started())
        shared.draw.start(bits, row_index, greedy)
        sync_block()

        candidates, floor = self.top_k(shared, row, length, k, most_listed, sample_shift, team)
        with when(~candidates.is_listed | (team.rank == 0)):  # One block finishes a list alone.
            crew = team._replace(shift=choose(candidates.is_listed, Int32(0), team.shift))
            settings = read_settings()
            draws = bits != 0
            (peak,) = shared.peaks.reduce(("max", largest(candidates.logits)), team=crew)
            kept = Kept(Masses.under(peak, settings, length), floor, settings.too_deep)
            kept, mass = self.top_p(shared, candidates, kept, settings, draws, crew)
            with when(draws):
                shared.draw(candidates, kept, mass, crew, Drawn(result, logprobs, row_index))
            with otherwise():
                cut = View(result, element(self.fmt)).at(row_index)
                self.write_cut(shared, candidates, kept, settings, crew, cut)
        team.finish_reading()
        team.wait_for_readers()

    def top_k(
        self,
        shared: Shared,
        row: View,
        length: Int32,
        k: Int32,
        most_listed: Int32,
        sample_shift: Int32,
        team: Team,
    ) -> tuple[Candidates, Float32]:
        """The candidates, and a floor that just the best k of them and their ties reach."""
        coding, search = self.coding, shared.search
        zero = Int32(0)
        part = Part.of(row, zero, length, team)
        found, count, floor = Var(k == 0), Var(zero), Var(search.everything[0])
        with when(below(k - 1, most_listed)):
            stream = Stream(self.fmt, THREADS, part, shared.tiles, shared.tallies)
            adjust = partial(self.with_all_ties, maximum(k, Int32(_MOST_TIES) >> sample_shift))
            shortlist = Shortlist(
                search, stream, row, length, zero, shared.sample_peaks, shared.list, adjust
            )
            settle = partial(self.settle, shared, k, team)
            cut, listed = shortlist.collect(k, sample_shift, team, settle)
            found.value, count.value, floor.value = cut.found, listed, cut.low
        with when(~found.value):
            floor.value = search.run(coding.keys(part.elements, part.length), k, team).low
        candidates = Candidates(coding, count.value != 0, shared.pooled, count.value, part)
        return candidates, coding.of_key(floor.value)

    def with_all_ties(self, too_many: Int32, bound: Bound) -> Bound:
        """A list takes all ties of its bound, with both zeros, or else none: then `crowd` is 1.

        It leaves out -inf, and a key that the sample has `too_many` of, which is at least k.
        """
        infinity = self.coding.infinity
        is_zero = below(bound.key + 1, 2)
        is_crowded = (bound.key <= ~infinity) | (bound.crowd >= too_many) & (bound.key <= infinity)
        above = choose(is_zero, Int32(0), maximum(bound.key, ~infinity)) + 1
        key = choose(is_crowded, above, choose(is_zero, Int32(-1), bound.key))
        return Bound(key, bound.shift, Int32(0), Int32(is_crowded))

    def settle(
        self, shared: Shared, k: Int32, team: Team, count: Int32, bound: Bound
    ) -> tuple[Found, Int32]:
        """The floor, and the list's length if it holds all the mass that is kept. Otherwise 0.

        If fewer than k lie above a crowd, the crowd is the floor. Only one of -inf has no mass.
        """
        total = pool(shared.list, count, shared.pooled, team, shared.list_lengths)
        is_short = (bound.crowd != 0) & (total < k)
        keys = self.coding.keys(shared.pooled.elements, choose(total <= MOST_AT_ONCE, total, 0))
        cut = shared.search.run(keys, choose(is_short, Int32(1), k), start=bound.start)
        suffices = cut.found & (~is_short | (bound.key == -self.coding.infinity))
        floor = choose(is_short, bound.key - 1, cut.low)
        return cut._replace(found=cut.found | is_short, low=floor), choose(suffices, total, 0)

    def top_p(
        self,
        shared: Shared,
        candidates: Candidates,
        kept: Kept,
        settings: Settings,
        draws: Boolean,
        team: Team,
    ) -> tuple[Kept, Int64]:
        """Raises the floor. For a draw from the row itself, it also gives this thread's mass."""
        whole = ~candidates.is_listed
        raises_floor, bracket = self.bracket(shared.nucleus, candidates, kept, settings, team)
        above = choose(whole, kept.floor, -math.inf)  # A list's search needs the floor's ties too.
        stash = Stash(candidates.logits, above, kept.masses, bracket, shared.tiles)
        with when((raises_floor | draws) & whole):
            stash.fill()

        floor, mass = Var(kept.floor), Var(stash.mass_above.value)
        with when(raises_floor):
            lowest = self.coding.key(kept.floor)
            highest = self.coding.key(2 * kept.masses.half_peak) + 1  # Halving rounds denormals.
            start = Var(Range(lowest, highest, Int64(0)))
            with when(whole):
                start.value = shared.nucleus.measure(stash, self.coding, settings, team)
            keeps_all = (start.value.high == lowest) & kept.holds(kept.floor)
            mass.value = choose(keeps_all, stash.mass.value, mass.value)
            floor.value = shared.nucleus.search(
                stash.logits, start.value, self.coding, kept.masses, settings, team
            )
            with when(draws & whole & ~keeps_all):
                mass.value += added_up(stash.logits, kept._replace(floor=floor.value).mass)
        return kept._replace(floor=floor.value), mass.value

    def bracket(
        self, nucleus: Nucleus, candidates: Candidates, kept: Kept, settings: Settings, team: Team
    ) -> tuple[Boolean, Bracket]:
        """Whether top-p can drop what min-p keeps, and where its cut lies. If not, min-p's cut."""
        ends = Var(Bracket(Int32(0), Int32(INFINITE + 1)))
        with when((settings.p < 1) & ~candidates.is_listed & ~below(settings.k - 1, _MOST_STASHED)):
            ends.value = nucleus.survey(
                candidates.logits, kept.floor, kept.masses, settings.p, team
            )
        matters = (settings.p < 1) & (ends.value.near < kept.too_deep)
        return matters, Bracket(*(choose(matters, end, kept.too_deep) for end in ends.value))

    def write_cut(
        self,
        shared: Shared,
        candidates: Candidates,
        kept: Kept,
        settings: Settings,
        team: Team,
        cut: View,
    ) -> None:
        (lowest,) = shared.cuts.reduce(("min", lowest_kept(candidates.logits, kept)), team=team)
        is_short = candidates.is_listed & (kept.floor == -math.inf)
        keeps_masked = is_short & ~(settings.p < 1) & (kept.too_deep > INFINITE)
        lowest = choose(keeps_masked, Float32(-math.inf), lowest)
        cut.set(0, floats.from_float(lowest, self.coding.dtype), (thread_index() | team.rank) == 0)
