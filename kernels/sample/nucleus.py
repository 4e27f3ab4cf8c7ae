"""Top-p: two passes over the row, and then radix select by mass on the few logits near the floor.

    depth         0 ........... near ...... far ..............
    1. survey     counts in bins, whose bounds on the mass put the floor from near up to far
    2. stash      | added up    | stashed   | added up
    3. select                     down to one logit or key

The survey's bounds always hold, so it decides the time and never the result. A list is short, so
it skips the first two steps.
"""

import math
from dataclasses import dataclass, replace

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.scan import BlockScan, Scan
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below, maximum, minimum
from kernels.primitives.dsl.threads import sync_block, thread_index
from kernels.primitives.dsl.views import WIDE, WORD, View, words
from kernels.primitives.select.radix import FROM_TOTAL, RadixSelect, State
from kernels.sample import THREADS
from kernels.sample.candidates import Candidates, Coding, Logits, added_up
from kernels.sample.settings import Kept, Settings
from kernels.sample.stash import INFINITE, STASH_SLOTS, Bracket, Stash

_BIN_SHIFT = 18  # The survey has 32 bins for each doubling of depth: fewer widen the stash.
_FIRST_BIN = (0x42000000 >> _BIN_SHIFT) - THREADS  # Its last bin reaches depth 32 and runs on.
_MARGIN = 1.001  # Covers the rounding of the survey's bounds.
_MOST_STASHED = THREADS * STASH_SLOTS // 4  # A k whose best fit the stash, which saves the survey.
_HALF_FULL_BITS = (THREADS * STASH_SLOTS // 2).bit_length() - 1


@dataclass(frozen=True)
class Nucleus:
    coding: Coding
    counts: View  # The survey's, a bin per thread.
    short_bins: View  # How many bins surely fall short of p, and how many may.
    scanner: BlockScan
    reducer: BlockReduce
    select: RadixSelect

    @classmethod
    def take(cls, arena: Arena, coding: Coding) -> "Nucleus":
        views = arena.take(WORD, THREADS + 4), arena.take(WORD, 2, whole_chunks=True)
        scanner, reducer = BlockScan.take(arena, THREADS, 4), BlockReduce.take(arena, THREADS, 8)
        select = RadixSelect.take(arena, coding.fmt, THREADS, WIDE)
        return cls(coding, *views, scanner, reducer, select)

    def cleared(self) -> "Nucleus":
        """Call once, before the barrier that ends the kernel's setup."""
        self.counts[thread_index()] = Int32(0)
        self.short_bins.set(thread_index(), Int32(0), thread_index() < 2)
        return replace(self, select=self.select.cleared(sync=False))

    def top_p(
        self,
        candidates: Candidates,
        kept: Kept,
        settings: Settings,
        draws: Boolean,
        memory: View,  # For the stash.
        cluster: Cluster,
    ) -> tuple[Kept, Int64]:
        """Raises the floor. For a draw from an unlisted row, it also gives this thread's mass."""
        coding, is_unlisted = self.coding, ~candidates.is_listed

        # 1. Bracket top-p's floor. If min-p drops more than top-p can, or there is no top-p, the
        # bracket is empty and lies at min-p's limit, so that the mass before it is the kept mass.
        surveyed = Var(Bracket(Int32(0), Int32(INFINITE + 1)))
        with when((settings.p < 1) & is_unlisted & ~below(settings.k - 1, _MOST_STASHED)):
            surveyed.value = self.survey(candidates.logits, kept, settings.p, cluster)
        raises_floor = (settings.p < 1) & (surveyed.value.near < kept.too_deep)
        bracket = choose(raises_floor, surveyed.value, (kept.too_deep, kept.too_deep))

        # 2. Add up the masses, and stash the bracket. For a list the stash stays unfilled, and
        # then shows the whole list, the floor's ties included.
        stash_floor = choose(is_unlisted, kept.floor, -math.inf)
        stash = Stash(candidates.logits, stash_floor, kept.masses, bracket, memory)
        with when((raises_floor | draws) & is_unlisted):
            stash.fill()

        # 3. Select by mass.
        floor, mass = Var(kept.floor), Var(stash.mass_above.value)
        with when(raises_floor):
            lowest = coding.key(kept.floor)
            highest = coding.key(2 * kept.masses.half_peak) + 1  # Halving rounds denormals.
            start = Var([lowest, highest, Int64(FROM_TOTAL)])
            with when(is_unlisted):
                start.value = self.range_in(stash, settings, cluster)
            state = State.between(*start.value)
            keeps_all = (state.high == lowest) & kept.holds(kept.floor)  # The floor does not rise.
            mass.value = choose(keeps_all, stash.mass.value, mass.value)
            measure = coding.by_mass(stash.logits, kept.masses, settings)
            floor.value = coding.of_key(self.select.run(measure, state, cluster).low)
            with when(draws & is_unlisted & ~keeps_all):
                mass.value += added_up(stash.logits, kept._replace(floor=floor.value).mass)
        return kept._replace(floor=floor.value), mass.value

    def survey(self, logits: Logits, kept: Kept, p: Float32, cluster: Cluster) -> Bracket:
        def count(logit: Float32) -> None:
            digit = (kept.masses.level(logit) >> _BIN_SHIFT) - _FIRST_BIN
            digit = minimum(maximum(digit, 0), THREADS - 1)
            self.counts.increment(choose(logit >= kept.floor, digit, THREADS))

        def first_level(digit: Int32) -> Int32:
            inner = choose(digit == 0, Int32(0), (digit + _FIRST_BIN) << _BIN_SHIFT)
            return choose(digit >= THREADS, Int32(INFINITE + 1), inner)

        logits(count)
        cluster.sync()  # Thread i then takes bin i of the whole row, and bounds its mass.
        digit = thread_index()
        mine = Int64(Uint32(cluster.add_up(self.counts.at(digit))[0]))
        levels = (minimum(first_level(it), INFINITE) for it in (digit, digit + 1))
        most, least = (mine * kept.masses.at(level) for level in levels)
        upper, lower = self.scanner.scan(most, least)
        most_head, most_tail = _around(upper, most)
        least_head, least_tail = _around(lower, least)
        # Whether the mass up to this bin's end is short of p: surely, or perhaps.
        is_short = (1 - p) * most_head * _MARGIN < p * least_tail
        may_be_short = (1 - p) * least_head < p * most_tail * _MARGIN
        for i, holds in enumerate((is_short, may_be_short)):  # Each holds for the first few bins.
            with when(holds):
                self.short_bins.increment(Int32(i))
        sync_block()
        first, last = self.short_bins.of(words(2)).get()
        return Bracket(first_level(first), first_level(last + 1))

    def range_in(self, stash: Stash, settings: Settings, cluster: Cluster) -> list[Int32 | Int64]:
        """The lowest and the highest key that the new floor can be, and the mass needed of them."""
        ends = Var([Float32(-math.inf)] * 2)  # The stash's largest logit, and its least, negated.
        stashed = Var(Int64(0))

        def see(logit: Float32) -> None:
            ends.value = list(map(cute.arch.fmax, ends.value, (logit, -logit)))
            stashed.value += stash.masses.of(logit)

        stash.logits(see)
        sums = [("add", it.value) for it in (stash.mass, stash.mass_above, stashed)]
        steps = [*sums, *(("max", it) for it in ends.value)]
        total, above, inside, high, negated = self.reducer.reduce(*steps, cluster=cluster)
        need = settings.need_of(total) - above

        # A stash that is over half full often has many ties at its least logit, such as zeros. One
        # more sum shows if they are the floor, which the select would take four passes to find.
        highest = Var(high)
        with when(inside >> _HALF_FULL_BITS + Int64(cluster.shift) > stash.masses.of(high)):
            over = added_up(stash.logits, lambda it: choose(it > -negated, stash.masses.of(it), 0))
            (over_least,) = self.scanner.reduce(("add", over), cluster=cluster)
            highest.value = choose(need > over_least, -negated, high)

        # If the whole stash falls short, the rest comes from the ties of the old floor.
        keys = choose(need > inside, (stash.floor, stash.floor), (-negated, highest.value))
        return [*map(self.coding.key, keys), need]


def _around(scan: Scan, mine: Int64) -> tuple[Float32, Float32]:
    """The mass up to this thread's and with it, and the mass after it."""
    through = scan.before() + mine
    return Float32(through), Float32(scan.total() - through)
