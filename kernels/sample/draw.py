"""Draws a token: the one at which the kept mass, added in index order, passes a random target.

    blocks   | .... | .X.. | .... |
    warps           |.|X|.|.|
    threads           |X|

Each level scans the masses that it already has, so only the stretch with the target is read again.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import QUAD
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.scan import BlockScan, Scan
from kernels.primitives.dsl import floats, ptx
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.threads import sync_block, thread_index
from kernels.primitives.dsl.views import FLOAT, WIDE, WORD, View, record
from kernels.primitives.warp.collective import sum_before
from kernels.sample import THREADS
from kernels.sample.candidates import Candidates, added_up
from kernels.sample.settings import Kept, Masses

MOST_AT_ONCE = QUAD * THREADS  # The logits that the last step takes.


class Stretch(NamedTuple):
    """Adjacent candidates, and how far into their mass the target lies."""

    first: Int32
    length: Int32
    target: Int64


class Drawn(NamedTuple):
    """Where a row's results go."""

    tokens: Pointer
    logprobs: Pointer  # Or 0.
    row: Int32 | Int64

    def write(
        self, token: Int32, logit: Float32, masses: Masses, total: Int64, greedy: Boolean
    ) -> None:
        """A rare token's mass has few digits, so its log-probability comes from its logit."""
        View(self.tokens, WORD)[self.row] = token
        with when(self.logprobs != 0):
            level = masses.level(logit)
            probability = masses.unrounded(level) * floats.reciprocal(Float32(total))
            is_certain = greedy | (masses.at(level) == total)
            logprob = choose(is_certain, Float32(0), cute.arch.fmin(ptx.log2(probability), 0.0))
            View(self.logprobs, FLOAT)[self.row] = logprob * math.log(2)


@dataclass(frozen=True)
class Draw:
    scanner: BlockScan  # Unguarded: a barrier in `announce` follows every scan but the last.
    mailbox: View
    # These wait here, where they take no registers.
    fraction: View  # Of the kept mass, in 64 bits.
    total: View  # The kept mass, unless it is a list's.
    greedy: View

    @classmethod
    def take(cls, arena: Arena) -> "Draw":
        waiting = (arena.take(it, 1, whole_chunks=True) for it in (WIDE, WIDE, WORD))
        return cls(BlockScan.take(arena, THREADS, 2).unguarded, arena.take(WIDE, 2), *waiting)

    def load_fraction(self, bits: Pointer, row: Int32, greedy: Boolean) -> None:
        """Call once, before a barrier. A greedy row takes the first of its maxima."""
        leads = thread_index() == 0
        fraction = View(bits, WIDE).get(row, leads & (bits != 0), 0)
        self.fraction.set(0, choose(greedy, Int64(0), fraction), leads)
        self.greedy.set(0, Int32(greedy), leads)

    def aim(self, total: Int64) -> Int64:
        """The target, from the row's kept mass. The barrier of `announce` publishes that mass."""
        self.total.set(0, total, thread_index() == 0)
        return ptx.high_product(self.fraction[0], total)

    def __call__(
        self,
        candidates: Candidates,
        kept: Kept,
        mine: Int64,
        cluster: Cluster,
        drawn: Drawn,
    ) -> None:
        """`mine` is the kept mass of this thread's candidates."""
        stretch = Var(Stretch(Int32(0), candidates.count, Int64(0)))  # A list is short as it is.
        with when(~candidates.is_listed):
            stretch.value = self._in_cluster(candidates, mine, cluster)
        self.within(candidates, kept, stretch.value, drawn)

    def within(self, candidates: Candidates, kept: Kept, start: Stretch, drawn: Drawn) -> None:
        """Narrows a stretch until each thread can take four of its logits, and then picks one."""
        stretch = Var(start)
        with repeat(lambda: stretch.value.length > MOST_AT_ONCE):
            first, length, target = stretch.value
            run = candidates.in_partition(first, length)
            mine = added_up(candidates.coding.logits(run), kept.mass)
            (scan,) = self.scanner.scan(mine)
            stretch.value = self._choose_warp(
                mine, scan, Stretch(first + run.first, run.length, target)
            )
        with when(stretch.value.length != 0):
            self._pick(candidates, kept, stretch.value, drawn)

    def _in_cluster(self, candidates: Candidates, mine: Int64, cluster: Cluster) -> Stretch:
        """The warp's run that holds the target. It is empty in all blocks but one."""
        (scan,) = self.scanner.scan(mine)
        total = scan.total()
        (by_block,) = self.scanner.all_gather(cluster, [total])
        target = self.aim(sum_before(by_block, cluster.size)) - sum_before(by_block, cluster.rank)
        stretch = Var(Stretch(Int32(0), Int32(0), target))
        with when(_holds(Int64(0), total, target)):
            run = candidates.in_partition(Int32(0), candidates.partition.length)
            stretch.value = self._choose_warp(mine, scan, Stretch(run.first, run.length, target))
        return stretch.value

    def _choose_warp(self, mine: Int64, scan: Scan, warps: Stretch) -> Stretch:
        """Tells the block which of its warps' stretches holds the target."""
        in_warp = warps._replace(target=warps.target - scan.before_warp())
        return self.announce(in_warp, mine, scan.in_warp)

    def announce(self, stretch: Stretch, mass: Int64, before: Int64 | int = 0) -> Stretch:
        """The stretch of the one thread whose mass, `before` into it, holds the target."""
        mailbox = self.mailbox.of(record(stretch))
        with when(_holds(Int64(before), mass, stretch.target)):
            mailbox[0] = stretch
        sync_block()
        return Stretch(*mailbox.get())

    def _pick(self, candidates: Candidates, kept: Kept, stretch: Stretch, drawn: Drawn) -> None:
        """Each thread takes four logits, and the one whose mass holds the target writes it."""
        first, length, target = stretch
        steps = [QUAD * thread_index() + i for i in range(QUAD)]
        logits = [candidates.logit_at(first + step, step < length) for step in steps]
        masses = [choose(i < length, kept.mass(it), 0) for i, it in zip(steps, logits, strict=True)]
        (scan,) = self.scanner.scan(sum(masses[1:], masses[0]))
        # A list comes here whole, so this scan is the first to know its mass and its target.
        total = choose(candidates.is_listed, scan.total(), self.total[0])
        target = choose(candidates.is_listed, ptx.high_product(self.fraction[0], total), target)
        before = scan.before()
        for step, logit, mass in zip(steps, logits, masses, strict=True):
            with when(_holds(before, mass, target)):
                token = candidates.index_at(first + step)
                drawn.write(token, logit, kept.masses, total, self.greedy[0] != 0)
            before = before + mass


def _holds(before: Int64, mass: Int64, target: Int64) -> Boolean:
    return (before <= target) & (target < before + mass)
