"""The logits that may yet be kept: a short list of the row's best, or a block's part of the row."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from kernels.encoding import Format, ordered
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import List, Part
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.views import View, element
from kernels.primitives.select.sources import Run, Source
from kernels.primitives.warp.collective import (
    WARP,
    lane_index,
    running_sum,
    shuffle_from,
    sync_block,
    warp_index,
)
from kernels.sample import THREADS
from kernels.sample.settings import Kept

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
            logits = self.logits(self.share(elements, length))
            logits(lambda logit: visit(self.key(logit)))

        return show

    def share(self, elements: View, length: Int32) -> Run:
        run = Run.share(self.fmt, THREADS, elements.of(element(self.fmt)), length, Int32(0))
        return replace(run, loads=_LOADS)

    def logits(self, run: Run) -> Logits:
        return lambda visit: run.each(lambda bits: visit(self.logit(bits)))


def largest(logits: Logits) -> Float32:
    """Of the logits that this thread is shown."""
    found = Var(Float32(-math.inf))

    def see(logit: Float32) -> None:
        found.value = cute.arch.fmax(found.value, logit)

    logits(see)
    return found.value


def lowest_kept(logits: Logits, kept: Kept) -> Float32:
    return -largest(lambda see: logits(lambda it: see(choose(kept.holds(it), -it, -math.inf))))


def pool(own: List, count: Int32, pooled: List, team: Team, meeting: Meeting) -> Int32:
    """Gives every block the team's lists, end to end. Returns their length, even if too long."""
    (counts,) = meeting.of_each_block(team, [count])
    upto = running_sum(counts)
    source = warp_index() & (team.size - 1)
    total = shuffle_from(upto, team.size - 1)
    with when(total <= own.capacity):
        start, length = shuffle_from(upto - counts, source), shuffle_from(counts, source)
        first = (warp_index() >> team.shift) * WARP + lane_index()
        for i in loop(first, length, Int32(THREADS) >> team.shift):
            found = [team.read(it.at(i), source, Boolean(True)) for it in own[:2]]
            pooled.indices[start + i], pooled.elements[start + i] = found
    sync_block()
    return total


@dataclass(frozen=True)
class Candidates:
    """A *place* counts from the start of the list or of the part."""

    coding: Coding
    is_listed: Boolean
    list: List
    count: Int32
    part: Part

    def logits(self, visit: Callable[[Float32], None]) -> None:
        with when(self.is_listed):
            self.coding.logits(self.coding.share(self.list.elements, self.count))(visit)
        with otherwise():
            self.coding.logits(self.in_part(Int32(0), self.part.length))(visit)

    def in_part(self, first: Int32, length: Int32) -> Run:
        return self.coding.share(self.part.elements.at(Int64(Uint32(first))), length)

    def logit_at(self, place: Int32, where: Boolean) -> Float32:
        listed = self.list.elements.of(element(self.coding.fmt)).get(place, where & self.is_listed)
        whole = self.part.elements.get(place, where & ~self.is_listed)
        return self.coding.logit(choose(self.is_listed, listed, whole))

    def index_at(self, place: Int32) -> Int32:
        listed = self.list.indices.get(place, self.is_listed)
        return choose(self.is_listed, listed, self.part.first_index + place)
