"""A shared-memory layout in which each lane of a warp owns one contiguous segment."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Int32

from kernels.encoding import CHUNK_BYTES
from kernels.primitives.dsl.scalar import divide
from kernels.primitives.dsl.threads import WARP, lane_index
from kernels.primitives.dsl.views import BYTE, CHUNK, LINE_BYTES, Item, View


@dataclass(frozen=True)
class Swizzled:
    """Bytes in order, but for an XOR that moves chunks within their 128-byte line.

        segment 0:  chunks 0 1 2 3 4 5 6 7
        segment 1:  chunks 1 0 3 2 5 4 7 6
        segment 2:  chunks 2 3 0 1 6 7 4 5

    Lanes that read the same chunk of their segments then use different banks, and so do lanes
    that take adjacent chunks. Padding would do that too, but it slows asynchronous copies.
    """

    memory: View
    segment_bytes: int

    @property
    def _conflicts(self) -> int:
        """How many lanes would share a bank without the XOR."""
        return max(math.gcd(self.segment_bytes, LINE_BYTES) // CHUNK_BYTES, 1)

    @property
    def _step_bytes(self) -> int:
        """The XOR changes this often: always between segments."""
        return math.lcm(self.segment_bytes, LINE_BYTES)

    def _moved(self, byte: Int32) -> Int32:
        steps, _ = divide(byte, self._step_bytes)
        return byte ^ ((steps & (self._conflicts - 1)) * CHUNK_BYTES)

    def at(self, index: Int32, item: Item) -> View:
        """Where one item of up to a chunk lies."""
        return self.memory.of(BYTE).at(self._moved(index * item.size)).of(item)

    def run(self, index: Int32, item: Item, count: int, step: int = 0) -> list[View]:
        """Each chunk of `count` items: a segment, or an aligned power-of-two piece of one."""
        first = self._moved(index * item.size)
        moving = (self._conflicts - 1) * CHUNK_BYTES
        return [
            self.memory.of(BYTE).at(first ^ (byte & moving)).at(byte & ~moving)
            for byte in range(0, count * item.size, step * item.size or CHUNK_BYTES)
        ]

    def chunk(self, first: int, offset: Int32) -> View:
        """Where chunk `first + offset` lies. The XOR repeats, so many calls share their work."""
        period = self._step_bytes * self._conflicts // CHUNK_BYTES if self._conflicts > 1 else 1
        return self.at(offset + first % period, CHUNK).at(first - first % period)

    def across_lanes(self, chunks: int) -> Iterator[tuple[int, View]]:
        """Walks the chunks, one per lane: each step's first chunk, and where this lane's lies."""
        for first in range(0, chunks, WARP):
            yield first, self.chunk(first, lane_index())
