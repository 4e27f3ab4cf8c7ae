"""The kernels of `nearest`. bounds.py is the place to start.

prepare.py                 rounds the rows, and measures how far a product of them can be off
minima.py or wgmma.py      the filter: a lower bound for each group of vectors
refine.py and rescue.py    exact scores for all that the bounds cannot rule out
closest.py                 takes the place of refine.py for a tiny k among few vectors
"""

from dataclasses import dataclass
from typing import Any

from kernels.spec import Spec


@dataclass(frozen=True)
class PrepareSpec(Spec):
    kind, source = "prepare", "kernels.nearest.prepare:Prepare"
    dtype: str
    rounded: str  # The dtype of the copy. As "float32", it has the precision of TF32.


@dataclass(frozen=True)
class ProductsSpec(Spec):
    """The filter on `mma.sync`, for float16 copies of narrow vectors."""

    kind, source = "products", "kernels.nearest.products:Products"
    depth: int  # Elements of a vector. Narrower ones come padded with zeros.

    def flaw(self) -> str | None:
        return None if self.depth == 16 or self.depth % 32 == 0 else "depth is 16, or in 32s"


@dataclass(frozen=True)
class DifferencesSpec(Spec):
    """The filter for points: their exact squared distances, on the ordinary cores."""

    kind, source = "differences", "kernels.nearest.differences:Differences"
    depth: int


@dataclass(frozen=True)
class WgmmaSpec(Spec):
    """The filter on Hopper's own product, for any width."""

    kind, source, only_for = "wgmma", "kernels.nearest.wgmma:Wgmma", "sm_90"
    dtype: str
    # "copied": it reads a prepared copy. "prepared": it reads the vectors and prepared terms.
    # "raw": it reads only the vectors, and works out their terms itself.
    vectors: str
    group: int

    @classmethod
    def listed(cls, bits: int, **fields: Any) -> list[Spec]:
        return [cls(bits, **fields, group=it) for it in (16, 32, 64)]


@dataclass(frozen=True)
class RefineSpec(Spec):
    """A line of the catalog stands for both kinds of bounds."""

    kind, source = "refine", "kernels.nearest.refine:Refine"
    dtype: str
    threads: int
    tagged: bool  # Whether the bounds are those of wgmma.py. search.py explains tags.

    @classmethod
    def listed(cls, bits: int, **fields: Any) -> list[Spec]:
        return [cls(bits, **fields, tagged=it) for it in (False, True)]


@dataclass(frozen=True)
class RescueSpec(RefineSpec):
    kind, source = "rescue", "kernels.nearest.rescue:Rescue"


@dataclass(frozen=True)
class ClosestSpec(RefineSpec):
    kind, source = "closest", "kernels.nearest.closest:Closest"
