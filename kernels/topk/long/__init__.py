"""Top-k of long rows, by a tournament of group maxima. Start with kernel.py."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class LongSpec(Spec):
    """Serves any row, and any k whose lists fit in shared memory."""

    kind, source = "long", "kernels.topk.long.kernel:LongRows"
    threads: int


@dataclass(frozen=True)
class MaximaSpec(Spec):
    kind, source = "maxima", "kernels.topk.long.maxima:Maxima"
    threads: int
    loads: int  # Chunks per thread.
