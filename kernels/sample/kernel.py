"""A sampler: each row finds the lowest logit that its settings keep, and draws from the kept ones.

    1. top-k      a *floor*, by radix select on a list of the row's best, or on the row itself
    2. the peak   which gives every logit its mass
    3. top-p      raises the floor, by radix select on the masses; see nucleus.py
    4. the draw   among the logits that reach the floor and pass min-p; see draw.py

A row belongs to a cluster, and each block has a partition of it. If step 1 leaves a list with all
that top-k keeps, block 0 takes the other steps alone on that list, and the row is read only once.
Any other row is read for its peak and for its masses, and once more for top-p.

Why it is exact, and repeats. Top-k keeps all ties of the k-th. Probabilities are integer masses
relative to the row's peak, so no sum depends on its order. The list is in index order, so both
paths give the same token, for any size of cluster.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.compaction import TILE, Compactor, List
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, otherwise, when
from kernels.primitives.dsl.kernel import Kernel
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below, maximum
from kernels.primitives.dsl.threads import sync_block
from kernels.primitives.dsl.views import FLOAT, Item, View, element
from kernels.primitives.select.probe import FACTS, Bound, Prober
from kernels.primitives.select.radix import ByCount, RadixSelect
from kernels.primitives.select.sources import Row
from kernels.sample import THREADS, SampleSpec
from kernels.sample.candidates import Candidates, Coding, gather_lists, largest, lowest_kept
from kernels.sample.draw import MOST_AT_ONCE, Draw, Drawn
from kernels.sample.nucleus import Nucleus
from kernels.sample.settings import Kept, Masses, Operands, Settings
from kernels.sample.stash import INFINITE, STASH_SLOTS

_MOST_TIES = MOST_AT_ONCE // 2  # That a list takes. More would often overflow it.
UNLISTED = 0


class Shared(NamedTuple):
    tiles: View  # The compaction's. Afterwards the gathered list lies here, or else the stash.
    gathered: List  # All the cluster's lists, end to end.
    own: List
    select: RadixSelect
    scanner: BlockScan
    # Each of these four serves one step. A second probe reuses the first two, after the cluster's
    # barrier in `Prober.bounds`. So none needs a barrier of its own before it is written.
    probe_peak: BlockReduce
    list_lengths: BlockReduce
    peak: BlockReduce
    threshold: BlockReduce
    nucleus: Nucleus
    draw: Draw


class TopK(NamedTuple):
    """What top-k has learned so far."""

    has_floor: Boolean
    floor: Int32  # A key that just the best k and their ties reach.
    # The gathered list's length, if it holds every kept logit that has mass. Otherwise `UNLISTED`.
    # With a flag of its own for that, the 16-bit kernels spill registers.
    listed: Int32


class Sampler(Kernel):
    def __init__(self, spec: SampleSpec, fmt: Format) -> None:
        self.fmt = fmt
        self.coding = Coding(fmt, spec.dtype)
        self.threads, self.resident_blocks = THREADS, 2

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **FACTS, "capacity": MOST_AT_ONCE}

    def layout(self, arena: Arena) -> Shared:
        tiles = arena.take(FLOAT, THREADS * STASH_SLOTS).of(Item(TILE * self.fmt.size))
        lists = [List.take(it, self.fmt, MOST_AT_ONCE) for it in (Arena(tiles.address), arena)]
        select = RadixSelect.take(arena, self.fmt, THREADS)
        scanner = BlockScan.take(arena, THREADS, 2)
        reducers = [BlockReduce.take(arena, THREADS) for _ in range(4)]
        later = Nucleus.take(arena, self.coding), Draw.take(arena)
        return Shared._make([tiles, *lists, select, scanner, *reducers, *later])

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        operands: Operands,
        n: Int64,
        cluster_shift: Int32,  # A row has 2**cluster_shift blocks.
        probe_shift: Int32,  # The probe is 1 / 2**probe_shift of the row.
        most_listed: Int32,  # The largest k whose list fits.
    ) -> None:
        index, cluster = Cluster.of_block(cluster_shift, is_supported=self.has_clusters)
        elements = View(operands.x, element(self.fmt)).row(index, n).held()
        row = Row(elements, first=Int32(0), length=Int32(n), order=Order.of_floats(self.fmt))
        greedy, _, k, *_ = Settings.of(operands, index, row.length)

        # Set up shared memory, behind one barrier.
        shared = self.layout(Arena.of_block(held=True))
        select, nucleus = shared.select.cleared(sync=False), shared.nucleus.cleared()
        shared = shared._replace(select=select, nucleus=nucleus)
        shared.draw.load_fraction(operands.bits, index, greedy)
        sync_block()

        # 1. Top-k. After it, a listed row needs only one block.
        candidates, floor = self.top_k(shared, row, k, most_listed, probe_shift, cluster)
        with when(~candidates.is_listed | (cluster.rank == 0)):
            active = replace(cluster, shift=choose(candidates.is_listed, Int32(0), cluster.shift))
            settings = Settings.of(operands, index, row.length)  # Again, to spare top-k registers.
            draws = operands.bits != 0

            # 2. The peak, and 3. top-p.
            (peak,) = shared.peak.reduce(("max", largest(candidates.logits)), cluster=active)
            kept = Kept(Masses.under(peak, settings, row.length), floor, settings.too_deep)
            kept, mass = nucleus.top_p(candidates, kept, settings, draws, shared.tiles, active)

            # 4. A token, or the threshold.
            with when(draws):
                drawn = Drawn(operands.result, operands.logprobs, index)
                shared.draw(candidates, kept, mass, active, drawn)
            with otherwise():
                lowest = self.threshold(shared.threshold, candidates, kept, settings, active)
                result = View(operands.result, element(self.fmt))
                result.set(index, floats.from_float(lowest, self.coding.dtype), active.leads)
        cluster.finish_reading()
        cluster.wait_for_readers()

    def top_k(
        self, shared: Shared, row: Row, k: Int32, most_listed: Int32, shift: Int32, cluster: Cluster
    ) -> tuple[Candidates, Float32]:
        """The candidates, and a floor that just the best k of them and their ties reach."""
        coding, select, partition = self.coding, shared.select, row.partition(cluster)
        every_key = select.every_key(k)
        state = Var(TopK(k == 0, every_key.low, Int32(UNLISTED)))  # A k of 0 keeps all.

        # A small k: list what reaches a bound, in one pass, and select from the list.
        with when(below(k - 1, most_listed)):
            compactor = Compactor(self.fmt, THREADS, partition, shared.tiles, shared.scanner)
            prober = Prober(select, shared.probe_peak, compactor, row, shift)
            too_many_ties = maximum(k, Int32(_MOST_TIES) >> shift)
            with prober.bounds(k, cluster, until=lambda: state.value.has_floor) as bound:
                state.value = self.from_list(shared, compactor, bound, too_many_ties, k, cluster)

        # A large k, or both bounds failed: select from the row itself.
        floor = Var(state.value.floor)
        with when(~state.value.has_floor):
            keys = coding.keys(partition.elements, partition.length)
            floor.value = select.run(ByCount(keys), every_key, cluster).low
        listed = state.value.listed
        candidates = Candidates(coding, listed != UNLISTED, shared.gathered, listed, partition)
        return candidates, coding.of_key(floor.value)

    def from_list(
        self,
        shared: Shared,
        compactor: Compactor,
        bound: Bound,
        too_many_ties: Int32,  # In the probe. It is at least k, so the row has k of them too.
        k: Int32,
        cluster: Cluster,
    ) -> TopK:
        # Top-k keeps all ties, so the list takes all of its bound's or none. It omits -inf, and a
        # value that the probe has too many of. The two zeros, keys -1 and 0, are one value.
        infinity, is_zero = self.coding.infinity, below(bound.key + 1, 2)
        is_common = (bound.ties >= too_many_ties) & (bound.key <= infinity)
        omits_ties = (bound.key <= ~infinity) | is_common
        above_ties = choose(is_zero, Int32(0), maximum(bound.key, ~infinity)) + 1
        least = choose(omits_ties, above_ties, choose(is_zero, Int32(-1), bound.key))

        # Every block gathers all the lists, so each can select alone and reach the same result.
        count = compactor.compact(least, Order.of_floats(self.fmt), shared.own, quota=Int32(0))
        lengths = shared.list_lengths.unguarded  # A second attempt starts with a cluster's barrier.
        total = gather_lists(shared.own, count, shared.gathered, cluster, lengths)
        keys = self.coding.keys(shared.gathered.elements, choose(total <= MOST_AT_ONCE, total, 0))

        # If fewer than k logits exceed the omitted value, that value is the k-th. The list lacks
        # its ties, so the list is then complete only if they are -inf and it is not empty.
        ties_are_kth = omits_ties & (total < k)
        start = shared.select.from_key(least, bound.shift, choose(ties_are_kth, Int32(1), k))
        kth = shared.select.run(ByCount(keys), start)
        is_complete = kth.found & (~ties_are_kth | (least - 1 == ~infinity))
        floor = choose(ties_are_kth, least - 1, kth.low)
        return TopK(kth.found | ties_are_kth, floor, choose(is_complete, total, UNLISTED))

    def threshold(
        self,
        reducer: BlockReduce,
        candidates: Candidates,
        kept: Kept,
        settings: Settings,
        cluster: Cluster,
    ) -> Float32:
        """The lowest kept logit. A list omits -inf, which is kept if no other setting drops it."""
        (lowest,) = reducer.reduce(("min", lowest_kept(candidates.logits, kept)), cluster=cluster)
        omits_kept = candidates.is_listed & (kept.floor == -math.inf)
        keeps_masked = omits_kept & ~(settings.p < 1) & (kept.too_deep > INFINITE)
        return choose(keeps_masked, Float32(-math.inf), lowest)
