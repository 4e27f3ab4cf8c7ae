"""A shared-memory layout in which each lane of a warp owns one contiguous segment."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Int32

from kernels.device.collective import WARP, lane_index
from kernels.device.memory import LINE_BYTES
from kernels.device.scalar import divide
from kernels.encoding import CHUNK_BYTES


@dataclass(frozen=True)
class Swizzled:
    """Bytes in order, but for an XOR that moves chunks within their 128-byte line.

    Lanes that read the same chunk of their segments then use different banks, and so do lanes
    that take adjacent chunks. Padding would do that too, but it slows asynchronous copies.
    """

    base: Int32
    segment_bytes: int

    @property
    def _ways(self) -> int:
        """How many lanes would share a bank without the XOR."""
        return math.gcd(max(self.segment_bytes // CHUNK_BYTES, 1), LINE_BYTES // CHUNK_BYTES)

    @property
    def _step_bytes(self) -> int:
        """The XOR changes this often: always between segments."""
        return math.lcm(self.segment_bytes, LINE_BYTES)

    def _offset(self, byte: Int32) -> Int32:
        steps, _ = divide(byte, self._step_bytes)
        return byte ^ ((steps & (self._ways - 1)) * CHUNK_BYTES)

    def address(self, byte: Int32) -> Int32:
        return self.base + self._offset(byte)

    def run(self, byte: Int32, size: int) -> list[Int32]:
        """The address of each chunk of a segment, or of an aligned power-of-two part of one."""
        first, moved = self._offset(byte), self._ways * CHUNK_BYTES - 1
        return [
            self.base + (first ^ (at & moved)) + (at & ~moved) for at in range(0, size, CHUNK_BYTES)
        ]

    def across_lanes(self, size: int) -> Iterator[tuple[int, Int32]]:
        """Walks `size` bytes, a chunk a lane: each step's first chunk, and this lane's address."""
        period = math.lcm(WARP * CHUNK_BYTES, self._step_bytes * self._ways)
        for at in range(0, size, WARP * CHUNK_BYTES):
            address = self.address(lane_index() * CHUNK_BYTES + at % period)
            yield at // CHUNK_BYTES, address + (at - at % period)
