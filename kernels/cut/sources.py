"""What a search can run on: a sample of the row, or a run of adjacent elements."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.device.collective import WARP, lane_index, warp_index
from kernels.device.flow import loop, when
from kernels.device.keys import element_keys
from kernels.device.scalar import below, maximum, minimum, shift_right, thread_index
from kernels.device.views import CHUNK, View
from kernels.encoding import Format, ordered

Visitor = Callable[[Int32, Boolean], None]  # (key, whether it is real)
Source = Callable[[Visitor], None]  # Shows each key once. 16-bit keys are shifted down.

_BURST_SHIFT = 2  # The sample takes 2**2 chunks at a time: fewer waste memory's 64-byte bursts.
_SAMPLE_LOADS = 2  # Chunks that a thread has in flight: more waste work on small samples.
_GOLDEN = -0x61C88647  # 2**32 over the golden ratio. Its multiples fall evenly, with no period.


@dataclass(frozen=True)
class Sample:
    """One burst from each stretch of 2**shift bursts, at a place that follows no period."""

    fmt: Format
    threads: int
    chunks: View
    count: Int32  # Of sampled chunks.
    shift: Int32
    flip: Int32

    @classmethod
    def of(
        cls, fmt: Format, threads: int, row: View, length: Int64, shift: Int32, flip: Int32
    ) -> "Sample":
        burst = fmt.per_chunk << _BURST_SHIFT
        skipped = -(Int32(row.address) >> (fmt.size // 2)) & (burst - 1)  # Up to a burst's start.
        chunks = maximum(Int32((length - Int64(skipped)) >> fmt.chunk_shift), 0)
        count = chunks >> (shift + _BURST_SHIFT) << _BURST_SHIFT
        return cls(fmt, threads, row.at(skipped).of(CHUNK), count, shift, flip)

    @property
    def size(self) -> Int32:
        return self.count * self.fmt.per_chunk

    def _chunk(self, task: Int32) -> Int32:
        stretch = task >> _BURST_SHIFT
        burst = (stretch << self.shift) + shift_right(stretch * _GOLDEN, 32 - self.shift)
        return (burst << _BURST_SHIFT) + (task & ((1 << _BURST_SHIFT) - 1))

    def keys(self, visit: Visitor) -> None:
        for first in loop(thread_index(), self.count, self.threads * _SAMPLE_LOADS):
            tasks = [first + i * self.threads for i in range(_SAMPLE_LOADS)]
            loaded = [self.chunks.get(self._chunk(task), task < self.count) for task in tasks]
            for task, words in zip(tasks, loaded, strict=True):
                with when(task < self.count):
                    for key in element_keys([word ^ self.flip for word in words], self.fmt):
                        visit(key >> self.fmt.low_bits, Boolean(True))


class Entry(NamedTuple):
    place: Int32  # In the run.
    real: Boolean
    element: Int32
    key: Int32


@dataclass(frozen=True)
class Run:
    """Up to 2**31 elements in shared or global memory. Each warp takes a contiguous share."""

    fmt: Format
    threads: int
    elements: View
    length: Int32
    flip: Int32
    loads: int

    def entries(self) -> Iterator[Entry]:
        """A run-time loop over this warp's share, in order, with one entry in each lane."""
        batch, warps = WARP * self.loads, self.threads // WARP
        batches = shift_right(self.length + (batch - 1), batch.bit_length() - 1)
        share = (batches + (warps - 1)) >> (warps.bit_length() - 1)
        first = warp_index() * share
        for index in loop(first, minimum(first + share, batches)):
            start = index * batch + lane_index()
            real = [below(start + i, self.length) for i in range(0, batch, WARP)]
            mine = self.elements.at(start)
            loaded = [mine.get(i * WARP, ok) for i, ok in enumerate(real)]
            for i, (ok, element) in enumerate(zip(real, loaded, strict=True)):
                key = ordered(element ^ self.flip) >> self.fmt.low_bits
                yield Entry(start + i * WARP, ok, element, key)

    def keys(self, visit: Visitor) -> None:
        for entry in self.entries():
            visit(entry.key, entry.real)
