"""The configuration of a kernel that gives each short row a few lanes."""

from dataclasses import dataclass

from kernels.encoding import Format
from kernels.spec import Spec

MOST_SPREAD = 64  # Longer rows are cheaper to leave skewed, and shorter ones lack the room.


@dataclass(frozen=True)
class TiledSpec(Spec):
    """For rows of up to `n` elements, and any k up to `k`."""

    n: int
    k: int
    lanes: int  # Lanes per row: more shorten the latency and add shuffles.
    groups: tuple[int, ...] = ()  # The group size of each tournament round before the last.
    offload: int = 0  # See `WarpOps`.
    batches: int = 1  # Of rows, which a warp loads at once: more keep tiny rows streaming.
    warps: int = 4
    registers: int = 0  # If set, a cap, where the assembler's own choice would cost resident warps.

    @property
    def skews(self) -> bool:
        """Whether unaligned rows stay skewed in their tile. tile.py has a picture."""
        return self.n > MOST_SPREAD and self.batches == 1

    def flaw(self) -> str | None:
        fmt = Format(self.bits)
        spans = self.n // self.lanes, *self.groups
        if any(size.bit_count() != 1 for size in (self.lanes, *self.groups)):
            return "lanes and group sizes must be powers of two"
        if self.lanes > 32 or self.k % self.lanes or self.k > self.n or self.n > 2**15:
            return "it needs up to 32 lanes that divide k, and k <= n <= 32768"
        if self.n % (self.lanes * fmt.per_chunk):
            return "each lane's segment of a row must be a multiple of 16 bytes"
        if any(span % group or group < 2 for span, group in zip(spans, self.groups, strict=False)):
            return "each group size must be at least 2 and divide the one before"
        if self.groups and self.k * self.groups[0] > self.n:
            return "a row must hold k groups"
        return None
