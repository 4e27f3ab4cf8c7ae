"""The dense gradient of any top-k."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class BackwardSpec(Spec):
    """Serves any row, and any k up to `threads * items`."""

    kind, source = "backward", "kernels.topk.backward.kernel:Backward"
    threads: int
    items: int  # Winners per thread.


@dataclass(frozen=True)
class SpreadSpec(Spec):
    """Serves any row and any k, with no softmax."""

    kind, source = "spread", "kernels.topk.backward.spread:Spread"
    threads: int
    items: int
