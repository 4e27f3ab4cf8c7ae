"""Unsorted top-k, by a search for the k-th key. kernel.py is the place to start."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class CutSpec(Spec):
    """Serves any row and any k."""

    kind, source = "cut", "kernels.cut.kernel:Cut"
    threads: int
