"""A histogram in shared memory, and the choice of the bin in which its sum reaches a need.

bins, highest first    |  2 |  4 |  9 | 17 | 31 | 40 |        need = 20
before each               0    2    6   15                    15 < 20 <= 15 + 17
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.threads import WARP, sync_block, thread_index
from kernels.primitives.dsl.views import WIDE, WORD, Item, View, record
from kernels.primitives.warp.collective import over_warp

MOST_BINS = 256  # More would save a pass now and then, but a cluster must add them all up.
DIGIT_BITS = MOST_BINS.bit_length() - 1
_SPARE_BINS = 4  # Counting what belongs in no bin is cheaper than a branch. Four fill a chunk.


class Picked(NamedTuple):
    """The highest bin that holds the need together with those above it."""

    inside: Any  # 0 if all the bins together fall short.
    above: Any
    need: Any  # What is still needed of this bin.
    digit: Int32
    above_before: Int32  # How much of `above` is in the cluster's earlier blocks.
    inside_before: Int32


@dataclass(frozen=True)
class Histogram:
    """Of unsigned 32-bit counts, or of 64-bit masses. Each `pick` leaves it empty."""

    bins: int
    copies: View  # Two for a cluster: one is cleared while the other may still be read.
    item: Item
    scanner: BlockScan  # Of the threads that pick. Each takes a run of bins, the highest first.
    mailbox: View
    for_clusters: bool
    parity: Any = None  # Which copy is being filled.

    @classmethod
    def take(
        cls, arena: Arena, bins: int, item: Item = WORD, for_clusters: bool = True
    ) -> "Histogram":
        """A cluster reads each bin from all its blocks at once. A lone block needs only a warp."""
        copies = arena.take(Item((bins + _SPARE_BINS) * item.size), 1 + for_clusters)
        scanner = BlockScan.take(arena, bins if for_clusters else WARP, 2).unguarded
        return cls(bins, copies, item, scanner, arena.take(WIDE, 4), for_clusters)

    def cleared(self, threads: int, sync: bool = True) -> "Histogram":
        """Call once, first. Without `sync`, the caller's own barrier must follow."""
        for first in range(0, self.bins, threads):
            digit = thread_index() + first
            self.copies.of(self.item).set(digit, self._zero, digit < self.bins)
        if sync:
            sync_block()
        return replace(self, parity=Var(Int32(0)) if self.for_clusters else None)

    @property
    def digit_bits(self) -> int:
        return self.bins.bit_length() - 1

    @property
    def _zero(self) -> Any:
        return Int32(0) if self.item is WORD else Int64(0)

    @property
    def current(self) -> View:
        """The bins to add to. The one after the last is ignored."""
        return (self.copies.at(self.parity.value) if self.parity else self.copies).of(self.item)

    def pick(self, need: Any | Callable[[Any], Any], cluster: Cluster | None = None) -> Picked:
        """The need may be a function of the total. Masses are not told apart by block."""
        # This barrier completes the histogram. The bins are then scanned from the highest down.
        cluster.sync() if cluster else sync_block()
        pickers = self.scanner.warps * WARP
        picks = thread_index() < pickers
        run = self.bins // pickers
        lowest = self.bins - run * (thread_index() + 1)
        *mine, earlier = self._take_bins(lowest, run, picks, cluster)
        by_block = [earlier] if cluster and self.item is WORD else []
        total = sum(mine[1:], mine[0])
        scan, *block_scans = self.scanner.scan(total, among=picks, by_warps=by_block)

        # The one thread whose bins hold the need publishes its bin, behind the last barrier.
        fields = 4 + 2 * len(by_block)
        mailbox = self.mailbox.of(record([*[self._zero] * 3, *[Int32(0)] * (fields - 3)]))
        with when(picks):
            wanted = need(scan.total()) if callable(need) else need
            before = scan.before()
            digit = lowest + (run - 1)
            above = before
            inside = mine[-1]
            for count in reversed(mine[:-1]):
                goes_on = _less(above + inside, wanted)
                digit = digit - Int32(goes_on)
                above = choose(goes_on, above + inside, above)
                inside = choose(goes_on, count, inside)
            enough = ~_less(above + inside, wanted)
            in_blocks = []
            if by_block:  # The lanes that fall short hold this warp's bins above the picked one.
                in_warp = over_warp(choose(~enough, earlier, 0), "add")
                in_blocks = [block_scans[0].before_warp() + in_warp, earlier]
            with when(_less(before, wanted) & (enough | (lowest == 0))):
                mailbox[0] = [choose(enough, inside, 0), above, wanted - above, digit, *in_blocks]
        sync_block()
        return Picked(*mailbox.get(), *[Int32(0)] * (6 - fields))

    def _take_bins(
        self, lowest: Int32, run: int, picks: Boolean, cluster: Cluster | None
    ) -> list[Any]:
        """Reads this thread's bins and readies empty ones. Last is the earlier blocks' sum."""
        filled = self.current.at(lowest)
        zeros = [self._zero] * run
        if self.parity:
            self.parity.value = self.parity.value ^ 1
        taken = Var([*zeros, self._zero])
        with when(picks):
            taken.value = (
                cluster.add_up(filled) if cluster else [*filled.of(record(zeros)).get(), self._zero]
            )
            self.current.at(lowest).of(record(zeros))[0] = zeros
        return taken.value


def add_mass(total: View, mass: Int64) -> None:
    """Shared memory adds only words at once, so the carry goes with the high one."""
    low, high = ptx.split(mass)
    halves = total.of(WORD)
    carry = below(halves.fetch_add(0, low) + low, low)
    halves.fetch_add(1, high + Int32(carry))


def _less(a: Any, b: Any) -> Boolean:
    return below(a, b) if isinstance(a, Int32) else a < b
