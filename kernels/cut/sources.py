"""What a search can run on: a sample of the row, or a run of adjacent elements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.device.collective import WARP, lane_index, warp_index
from kernels.device.flow import Vars, choose, loop, when
from kernels.device.keys import element_keys, group_key
from kernels.device.scalar import below, shift_right, thread_index, unsigned_minimum
from kernels.device.views import CHUNK, View, words
from kernels.encoding import LOWEST_BITS, Format, ordered

Visitor = Callable[[Int32], None]
Source = Callable[
    [Visitor], None
]  # Shows each key once, in any order, with 16-bit ones shifted down.

QUAD = 4  # Elements in one load from a run.
_BURST_SHIFT = 2  # The sample takes 2**2 chunks at a time: fewer waste memory's 64-byte bursts.
_SAMPLE_LOADS = 2  # Chunks that a thread has in flight: more cost registers and code.
_GOLDEN = -0x61C88647  # 2**32 over the golden ratio. Its multiples fall evenly, with no period.


def _show(packed: list[Int32], flip: Int32, fmt: Format, visit: Visitor) -> None:
    for key in element_keys([word ^ flip for word in packed], fmt):
        visit(key >> fmt.low_bits)


class Sample:
    """One burst from each stretch of 2**shift bursts, at a place that follows no period."""

    def __init__(
        self, fmt: Format, threads: int, row: View, length: Int32, shift: Int32, flip: Int32
    ) -> None:
        """Starts to load the first batch."""
        self._fmt, self._threads, self._shift, self._flip = fmt, threads, shift, flip
        burst = fmt.per_chunk << _BURST_SHIFT
        skipped = -(Int32(row.address) >> (fmt.size // 2)) & (burst - 1)  # Up to a burst's start.
        chunks = shift_right(length - unsigned_minimum(skipped, length), fmt.chunk_shift)
        self._chunks = row.at(skipped).of(CHUNK)
        self._count = chunks >> (shift + _BURST_SHIFT) << _BURST_SHIFT
        self.size = self._count * fmt.per_chunk
        self._first_batch = self._load(thread_index())

    def _load(self, first: Int32) -> list[Int32]:
        loaded = []
        for task in (first + i * self._threads for i in range(_SAMPLE_LOADS)):
            stretch, within = task >> _BURST_SHIFT, task & ((1 << _BURST_SHIFT) - 1)
            burst = (stretch << self._shift) + shift_right(stretch * _GOLDEN, 32 - self._shift)
            chunk = (burst << _BURST_SHIFT) + within
            loaded += self._chunks.get(chunk, task < self._count, self._flip ^ LOWEST_BITS)
        return loaded

    def my_peak(self) -> Int32:
        """The largest key of this thread's first batch."""
        return (
            group_key([word ^ self._flip for word in self._first_batch], self._fmt)
            >> self._fmt.low_bits
        )

    def keys(self, visit: Visitor) -> None:
        batch, step = Vars(self._first_batch), self._threads * _SAMPLE_LOADS
        for first in loop(thread_index(), self._count, step):
            loaded = batch.values
            with when(first + step < self._count):
                batch.values = self._load(first + step)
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
        """Aligned quads first, and then the few elements before and after them."""
        fmt, lane, loads = self.fmt, lane_index(), 4 if self._is_global else 1
        head = Int32(0)
        if self._is_global:
            head = unsigned_minimum(-self.elements.misalignment() & (QUAD - 1), self.length)
        quads, count = self.elements.at(head).of(words(fmt.size)), (self.length - head) >> 2
        for first in loop(lane, count, WARP * loads):
            real = [first + WARP * i < count for i in range(1, loads)]
            loaded = [
                quads[first],
                *(quads.at(first).get(WARP * i, ok) for i, ok in enumerate(real, 1)),
            ]
            _show(loaded[0], self.flip, fmt, visit)
            for ok, quad in zip(real, loaded[1:], strict=True):
                with when(ok):
                    _show(quad, self.flip, fmt, visit)
        place = choose(lane < head, lane, lane + count * QUAD)
        with when(place < self.length):
            visit(ordered(self.elements[place] ^ self.flip) >> fmt.low_bits)

    def in_order(self) -> Iterator[list[Entry]]:
        """A run-time loop over batches. Within one, the lanes hold adjacent entries."""
        loads = 8 if self._is_global else 4
        for first in loop(0, self.length, WARP * loads):
            start = first + lane_index()
            mine, left = self.elements.at(start), self.length - start
            steps = range(0, WARP * loads, WARP)
            yield [Entry(self.first + start + i, left > i, mine.get(i, left > i)) for i in steps]
