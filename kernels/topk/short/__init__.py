"""Top-k of short rows, in registers: a tournament in kernel.py, and a sieve in sieve.py."""

from dataclasses import dataclass
from typing import Any

from kernels.primitives.warp.tiled_spec import TiledSpec
from kernels.spec import Spec

_TINY = 16  # Rows this short gain the most from two copies, which cost them the least.


@dataclass(frozen=True)
class ShortSpec(TiledSpec):
    """Serves any row of up to `n` elements, any k up to `k`, and any ranges."""

    kind, source = "short", "kernels.topk.short.kernel:ShortRows"
    two_copies: bool = False  # Ranges get their own code: a longer build, and up to 8% less time.

    @property
    def has_two_copies(self) -> bool:
        return self.two_copies or self.n <= _TINY


@dataclass(frozen=True)
class SieveSpec(ShortSpec):
    """The same, by a radix selection, which is faster where k is a large fraction of the row."""

    kind, source = "sieve", "kernels.topk.short.sieve:SievedRows"
    offload: int = 60
    warps: int = 2

    def flaw(self) -> str | None:
        if self.groups or self.batches > 1:
            return "a sieve has no groups, and one batch"
        return super().flaw()


@dataclass(frozen=True)
class MaskSpec(TiledSpec):
    """Serves masks of any row of up to `n` elements, with any k and any ranges."""

    kind, source = "short_mask", "kernels.topk.short.mask:ShortMasks"
    warps: int = 2

    @classmethod
    def listed(cls, bits: int, **fields: Any) -> list[Spec]:
        return [cls(bits, k=fields["lanes"], **fields)]  # It holds no winners, so the least k.
