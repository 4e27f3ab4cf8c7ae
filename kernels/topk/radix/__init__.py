"""Unsorted top-k, by a search for the k-th key. kernel.py is the place to start."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class RadixSpec(Spec):
    """Serves any row and any k."""

    kind, source = "cut", "kernels.topk.radix.kernel:RadixRows"
    threads: int


@dataclass(frozen=True)
class RadixMaskSpec(RadixSpec):
    """Writes only each row's edge, and takes a k for each. One kernel for both is 4% slower."""

    kind = "cut_edge"


@dataclass(frozen=True)
class GiantSpec(Spec):
    """One of the launches that spread a row over the whole GPU. giant.py describes them."""

    kind, source = "giant", "kernels.topk.radix.giant:Giant"
    step: str
    threads: int
