"""The logits that may yet be kept: a list of the row's best, or a block's partition of the row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from kernels.encoding import Format, ordered
from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.compaction import List, Partition
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.threads import WARP, lane_index, sync_block, warp_index
from kernels.primitives.dsl.views import View, element
from kernels.primitives.select.radix import ByMass
from kernels.primitives.select.sources import Run, Source
from kernels.primitives.warp.collective import running_sum, shuffle_from
from kernels.sample import THREADS
from kernels.sample.settings import Kept, Masses, Settings

Logits = Callable[[Callable[[Float32], None]], None]  # Shows each once. A warp's are contiguous.

_LOADS = 5  # Quads in flight. Every pass is unrolled this far, so more would lengthen the code.


@dataclass(frozen=True)
class Coding:
    """A NaN counts as -inf, and the two zeros share a key."""

    fmt: Format
    dtype: str

    @property
    def infinity(self) -> int:
        """The key of +inf. That of -inf is its complement."""
        return {"float32": 0x7F800000, "bfloat16": 0x7F80, "float16": 0x7C00}[self.dtype]

    def logit(self, bits: Int32) -> Float32:
        return cute.arch.fmax(floats.to_float(bits, self.dtype), -math.inf)

    def key(self, logit: Float32) -> Int32:
        return ordered(floats.from_float(logit + 0.0, self.dtype)) >> self.fmt.low_bits

    def of_key(self, key: Int32) -> Float32:
        return self.logit(ordered(key << self.fmt.low_bits))

    def keys(self, elements: View, length: Int32) -> Source:
        def show(visit: Callable[[Int32], None]) -> None:
            logits = self.logits(self.run(elements, length))
            logits(lambda logit: visit(self.key(logit)))

        return show

    def run(self, elements: View, length: Int32) -> Run:
        order = Order.of_floats(self.fmt)
        run = Run.of_warp(self.fmt, THREADS, elements.of(element(self.fmt)), length, order)
        return replace(run, loads=_LOADS)

    def logits(self, run: Run) -> Logits:
        return lambda visit: run.each(lambda bits: visit(self.logit(bits)))

    def by_mass(self, logits: Logits, masses: Masses, settings: Settings) -> ByMass:
        return ByMass(logits, self.key, self.of_key, masses.of, settings.need_of)


def largest(logits: Logits) -> Float32:
    """Of the logits that this thread is shown."""
    found = Var(Float32(-math.inf))

    def see(logit: Float32) -> None:
        found.value = cute.arch.fmax(found.value, logit)

    logits(see)
    return found.value


def added_up(logits: Logits, mass_of: Callable[[Float32], Int64]) -> Int64:
    """The mass of the logits that this thread is shown."""
    total = Var(Int64(0))

    def add(logit: Float32) -> None:
        total.value = total.value + mass_of(logit)

    logits(add)
    return total.value


def lowest_kept(logits: Logits, kept: Kept) -> Float32:
    return -largest(lambda see: logits(lambda it: see(choose(kept.holds(it), -it, -math.inf))))


def gather_lists(
    own: List, count: Int32, gathered: List, cluster: Cluster, reducer: BlockReduce
) -> Int32:
    """Gives every block the cluster's lists, end to end. Returns their whole length."""
    (counts,) = reducer.all_gather(cluster, [count])
    upto = running_sum(counts)
    source = warp_index() & (cluster.size - 1)
    total = shuffle_from(upto, cluster.size - 1)
    with when(total <= own.capacity):  # Each warp copies from one block.
        start, length = shuffle_from(upto - counts, source), shuffle_from(counts, source)
        first = (warp_index() >> cluster.shift) * WARP + lane_index()
        for i in loop(first, length, Int32(THREADS) >> cluster.shift):
            found = [cluster.read(it.at(i), source, Boolean(True)) for it in own[:2]]
            gathered.indices[start + i], gathered.elements[start + i] = found
    sync_block()
    return total


@dataclass(frozen=True)
class Candidates:
    """An offset counts from the start of the list or of the partition."""

    coding: Coding
    is_listed: Boolean
    list: List
    count: Int32
    partition: Partition

    def logits(self, visit: Callable[[Float32], None]) -> None:
        with when(self.is_listed):
            self.coding.logits(self.coding.run(self.list.elements, self.count))(visit)
        with otherwise():
            self.coding.logits(self.in_partition(Int32(0), self.partition.length))(visit)

    def in_partition(self, first: Int32, length: Int32) -> Run:
        return self.coding.run(self.partition.elements.at(Int64(Uint32(first))), length)

    def logit_at(self, offset: Int32, where: Boolean) -> Float32:
        listed = self.list.elements.of(element(self.coding.fmt)).get(offset, where & self.is_listed)
        whole = self.partition.elements.get(offset, where & ~self.is_listed)
        return self.coding.logit(choose(self.is_listed, listed, whole))

    def index_at(self, offset: Int32) -> Int32:
        listed = self.list.indices.get(offset, self.is_listed)
        return choose(self.is_listed, listed, self.partition.first_index + offset)
