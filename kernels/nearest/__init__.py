"""The least cost of each group of vectors, for `nearest`. kernel.py is the place to start."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class ProductsSpec(Spec):
    """Inner products on the tensor cores. At 32 bits, an element comes as two of `dtype`."""

    kind, source = "products", "kernels.nearest.products:Products"
    dtype: str
    depth: int  # Elements of a vector. Narrower ones come padded with zeros.

    def flaw(self) -> str | None:
        return None if self.depth == 16 or self.depth % 32 == 0 else "depth is 16, or in 32s"


@dataclass(frozen=True)
class DifferencesSpec(Spec):
    """Squared distances between float32 points, on the ordinary cores."""

    kind, source = "differences", "kernels.nearest.differences:Differences"
    depth: int
