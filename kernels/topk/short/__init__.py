"""Top-k of short rows, in registers: a tournament, a sorted sieve and an unsorted one."""

from dataclasses import dataclass
from typing import Any

from kernels.primitives.warp.tiled_spec import TiledSpec
from kernels.spec import Spec

_TINY = 16  # Rows this short gain the most from two copies, which cost them the least.


@dataclass(frozen=True)
class ShortSpec(TiledSpec):
    """Serves any row of up to `n` elements, any k up to `k`, and any ranges."""

    kind, source = "short", "kernels.topk.short.kernel:ShortRows"
    offload: int = 60
    warps: int = 2
    two_copies: bool = False  # Ranges get their own code: a longer build, and up to 8% less time.

    @property
    def has_two_copies(self) -> bool:
        return self.two_copies or self.n <= _TINY

    def flaw(self) -> str | None:
        if not self.skews and 32 // self.lanes * self.batches * self.bits % 128:
            return "a tile whose rows are not skewed must start on a chunk, whatever their length"
        return super().flaw()


@dataclass(frozen=True)
class SieveSpec(ShortSpec):
    """The same, by a radix selection, which is faster where k is a large fraction of the row."""

    kind, source = "sieve", "kernels.topk.short.sieve:SievedRows"

    def flaw(self) -> str | None:
        if self.groups or self.batches > 1:
            return "a sieve has no groups, and one batch"
        return super().flaw()


@dataclass(frozen=True)
class UnsortedSpec(TiledSpec):
    """Serves any row of up to `n` elements with any k and any ranges, unsorted or as a mask."""

    kind, source = "sift", "kernels.topk.short.unsorted:UnsortedRows"
    warps: int = 2

    @classmethod
    def listed(cls, bits: int, **fields: Any) -> list[Spec]:
        return [cls(bits, k=fields["lanes"], **fields)]  # No lane holds winners, so the least k.


@dataclass(frozen=True)
class BlockSpec(UnsortedSpec):
    """The same for longer rows. Each takes a block, whose threads are the `lanes`."""

    kind, source = "sift_block", "kernels.topk.short.unsorted:UnsortedBlock"

    def flaw(self) -> str | None:
        if self.lanes < 64 or self.n % (32 * self.lanes) or self.n >= 2**16:
            return "it needs several warps, whole planes for each thread, and n under 65536"
        return None
