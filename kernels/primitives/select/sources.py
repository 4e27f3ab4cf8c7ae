"""What a search can run on: a sample of the row, or a run of adjacent elements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.encoding import LOWEST_BITS, QUAD, Format, ordered
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.keys import element_keys, group_key
from kernels.primitives.dsl.ptx import fresh
from kernels.primitives.dsl.scalar import (
    below,
    permute,
    shift_right,
    thread_index,
    unsigned_minimum,
)
from kernels.primitives.dsl.views import CHUNK, View, raw, words
from kernels.primitives.warp.collective import WARP, lane_index, warp_index
from kernels.primitives.warp.ends import Ends

Visitor = Callable[[Int32], None]
Source = Callable[[Visitor], None]  # Shows each key once, with 16-bit ones shifted down.

_BURST_SHIFT = 2  # The sample takes 2**2 chunks at a time: fewer waste memory's 64-byte bursts.
BURST_CHUNKS = 1 << _BURST_SHIFT
_SAMPLE_LOADS = 2  # Chunks that a thread has in flight: more cost registers and code.
_GOLDEN = -0x61C88647  # 2**32 over the golden ratio. Its multiples fall evenly, with no period.


def _show(packed: list[Int32], flip: Int32, fmt: Format, visit: Visitor) -> None:
    for key in element_keys([word ^ flip for word in packed], fmt):
        visit(key >> fmt.low_bits)


class Sample:
    """One burst from each stretch of 2**shift, or one element if `scattered`, with no period."""

    def __init__(
        self,
        fmt: Format,
        threads: int,
        row: View,
        length: Int32,
        shift: Int32,
        flip: Int32,
        scattered: Boolean,
    ) -> None:
        """Starts to load the first batch."""
        self._fmt, self._threads, self._shift, self._flip = fmt, threads, shift, flip
        self._scattered = scattered
        burst = fmt.per_chunk << _BURST_SHIFT
        skipped = -(Int32(row.address) >> (fmt.size // 2)) & (burst - 1)  # Up to a burst's start.
        chunks = shift_right(length - unsigned_minimum(skipped, length), fmt.chunk_shift)
        self._chunks = row.at(skipped).of(CHUNK)
        self._count = chunks >> (shift + _BURST_SHIFT) << _BURST_SHIFT
        self.size = self._count * fmt.per_chunk
        self._first_batch = self._load(thread_index())

    def _place(self, stretch: Int32) -> Int32:
        return (stretch << self._shift) + shift_right(stretch * _GOLDEN, 32 - self._shift)

    def _load(self, first: Int32) -> list[Int32]:
        fmt = self._fmt
        padding = self._flip ^ LOWEST_BITS
        tasks = [first + i * self._threads for i in range(_SAMPLE_LOADS)]
        loaded = Var([Int32(0)] * 4 * _SAMPLE_LOADS)
        with when(~self._scattered):
            within = first & ((1 << _BURST_SHIFT) - 1)
            chunks = [(self._place(it >> _BURST_SHIFT) << _BURST_SHIFT) + within for it in tasks]
            loaded.value = [
                word
                for task, chunk in zip(tasks, chunks, strict=True)
                for word in self._chunks.get(chunk, task < self._count, padding)
            ]
        with otherwise():
            # Fresh, or the compiler would hold every place in a register for the whole kernel.
            elements = self._chunks.of(raw(fmt.size))
            count = fresh(self._count)
            found = [
                elements.get(self._place(task + i * count), task < count, padding)
                for task in map(fresh, tasks)
                for i in range(fmt.per_chunk)
            ]
            pairs = zip(found[::2], found[1::2], strict=True)
            loaded.value = found if fmt.size == 4 else [permute(a, b, 0x5410) for a, b in pairs]
        return loaded.value

    def my_peak(self) -> Int32:
        """The largest key of this thread's first batch."""
        flipped = [word ^ self._flip for word in self._first_batch]
        return group_key(flipped, self._fmt) >> self._fmt.low_bits

    def keys(self, visit: Visitor) -> None:
        batch = Var(self._first_batch)
        step = self._threads * _SAMPLE_LOADS
        for first in loop(thread_index(), self._count, step):
            loaded = batch.value
            with when(first + step < self._count):
                batch.value = self._load(first + step)
            for i in range(_SAMPLE_LOADS):
                with when(first + i * self._threads < self._count):
                    _show(loaded[4 * i : 4 * i + 4], self._flip, self._fmt, visit)


class Entry(NamedTuple):
    place: Int32  # In the whole run.
    real: Boolean
    element: Int32


@dataclass(frozen=True)
class Run:
    """One warp's contiguous share of up to 2**31 elements, in shared or global memory."""

    fmt: Format
    elements: View
    first: Int32  # The share's place in the whole run.
    length: Int32
    flip: Int32
    loads: int = 4  # Quads in flight from global memory: more hide latency and cost registers.

    @classmethod
    def share(cls, fmt: Format, threads: int, whole: View, length: Int32, flip: Int32) -> "Run":
        step = threads // WARP * QUAD
        size = shift_right(length + (step - 1), step.bit_length() - 1) * QUAD
        first = unsigned_minimum(warp_index() * size, length & -QUAD)
        mine = choose(below(warp_index() * size, length), unsigned_minimum(length - first, size), 0)
        return cls(fmt, whole.at(first), first, mine, flip)

    @property
    def _is_global(self) -> bool:
        return isinstance(self.elements.address, Int64)

    def keys(self, visit: Visitor) -> None:
        self._scan(
            lambda quad: _show(quad, self.flip, self.fmt, visit),
            lambda element: visit(ordered(element ^ self.flip) >> self.fmt.low_bits),
        )

    def each(self, visit: Visitor) -> None:
        """Shows the elements themselves."""

        def unpack(quad: list[Int32]) -> None:
            for word in quad:
                for element in (word,) if self.fmt.size == 4 else (word << 16, word):
                    visit(element)

        self._scan(unpack, visit)

    def _scan(self, on_quad: Callable[[list[Int32]], None], on_element: Visitor) -> None:
        """Aligned quads first, and then the few elements before and after them."""
        lane = lane_index()
        loads = self.loads if self._is_global else 1
        skew = self.elements.misalignment() if self._is_global else Int32(0)
        ends = Ends.of(skew, self.length, QUAD)
        quads = self.elements.at(ends.head).of(words(self.fmt.size))
        count = ends.whole >> 2
        for first in loop(lane, count, WARP * loads):
            mine = quads.at(first)
            real = [first + WARP * i < count for i in range(1, loads)]
            loaded = [mine.get(), *(mine.get(WARP * i, ok) for i, ok in enumerate(real, 1))]
            on_quad(loaded[0])
            for ok, quad in zip(real, loaded[1:], strict=True):
                with when(ok):
                    on_quad(quad)
        place, exists = ends.taken_by(lane)
        with when(exists):
            on_element(self.elements[place])

    def in_order(self) -> Iterator[list[Entry]]:
        """A run-time loop over batches. Within one, the lanes hold adjacent entries."""
        loads = 8 if self._is_global else 4
        for first in loop(0, self.length, WARP * loads):
            start = first + lane_index()
            mine = self.elements.at(start)
            left = self.length - start
            steps = range(0, WARP * loads, WARP)
            yield [Entry(self.first + start + i, left > i, mine.get(i, left > i)) for i in steps]
