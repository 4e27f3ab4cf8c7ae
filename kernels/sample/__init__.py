"""Top-k, top-p and min-p for each row, and a draw from what they keep. Start with kernel.py."""

from dataclasses import dataclass

from kernels.spec import FLOATS, Spec

THREADS = 512  # A cluster has no more blocks than this has warps.


@dataclass(frozen=True)
class SampleSpec(Spec):
    """Serves any settings. Past 2**23 logits, only giant.py's masses are fine enough."""

    kind, source = "sample", "kernels.sample.kernel:Sampler"
    dtype: str

    def flaw(self) -> str | None:
        return None if FLOATS.get(self.dtype) == self.bits else "the dtype must have its width"


@dataclass(frozen=True)
class GiantSampleSpec(SampleSpec):
    """The steps that spread a row over the whole GPU."""

    kind, source = "sample_giant", "kernels.sample.giant:GiantSampler"


@dataclass(frozen=True)
class ShortSampleSpec(Spec):
    """Serves rows of up to `lanes` times `items` logits, in any dtype and with any settings."""

    kind, source = "sample_short", "kernels.sample.short:ShortSampler"
    lanes: int  # Threads per row: a power of two, like `items`.
    items: int  # Logits per thread: more save shuffles, and cost registers.
