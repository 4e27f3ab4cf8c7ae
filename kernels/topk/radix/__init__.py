"""Unsorted top-k, by radix select. Start with kernel.py."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class RadixSpec(Spec):
    """Serves any row and any k."""

    kind, source = "radix", "kernels.topk.radix.kernel:RadixRows"
    threads: int


@dataclass(frozen=True)
class RadixMaskSpec(RadixSpec):
    """Writes only mask thresholds, with a k for each row. One kernel for both is 4% slower."""

    kind = "radix_mask"


@dataclass(frozen=True)
class StripedSpec(RadixSpec):
    """For a cluster whose blocks must share a long list evenly."""

    kind, needs_clusters = "radix_striped", True


@dataclass(frozen=True)
class StripedMaskSpec(StripedSpec, RadixMaskSpec):
    kind = "radix_mask_striped"


@dataclass(frozen=True)
class GiantSpec(Spec):
    """One of the launches that spread a row over the whole GPU. giant.py describes them."""

    kind, source = "giant", "kernels.topk.radix.giant:step"
    step: str
    threads: int
