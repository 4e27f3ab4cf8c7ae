"""The compile-time configuration of each kernel family. Plain data: it needs no DSL."""

from dataclasses import asdict, astuple, dataclass
from typing import Any, ClassVar

from kernels.encoding import Format

DTYPES = ("float32", "bfloat16", "float16")
MOST_SHARED_BYTES = 99 * 1024  # A block's limit on sm_86, sm_89 and sm_120, the smallest of all.


@dataclass(frozen=True)
class Spec:
    family: ClassVar[str]
    dtype: str

    @property
    def name(self) -> str:
        """Names the cubin and, in profiles and errors, the kernel."""
        fields = (
            "x".join(map(str, value)) or "0" if isinstance(value, tuple) else str(value)
            for value in astuple(self)
        )
        return "_".join([self.family, *fields])

    def fields(self) -> dict[str, Any]:
        return {"family": self.family, **asdict(self)}

    def flaw(self) -> str | None:
        """Why this configuration cannot be built, if it cannot."""
        return None


@dataclass(frozen=True)
class ShortSpec(Spec):
    """Serves any row of up to `n` elements and any k up to `k`."""

    family = "short"
    n: int
    k: int
    lanes: int  # Lanes a row: more shorten the latency and add shuffles.
    groups: tuple[int, ...] = ()  # The group size of each tournament round before the last.
    offload: int = 0  # See `WarpOps`.
    turns: int = 1  # Batches of rows a warp loads at once: more keeps tiny rows streaming.
    warps: int = 4

    def flaw(self) -> str | None:
        fmt, spans = Format(self.dtype), (self.n // self.lanes, *self.groups)
        if any(size.bit_count() != 1 for size in (self.k, self.lanes, *self.groups)):
            return "k, lanes and group sizes must be powers of two"
        if self.lanes > min(self.k, 32) or self.k > self.n or self.n > 2**15:
            return "it needs lanes <= 32 and lanes <= k <= n <= 32768"
        if self.n % (self.lanes * fmt.per_chunk):
            return "each lane's share of a row must be a multiple of 16 bytes"
        if any(span % group or group < 2 for span, group in zip(spans, self.groups, strict=False)):
            return "each group size must be at least 2 and divide the one before"
        if self.groups and self.k * self.groups[0] > self.n:
            return "a row must hold k groups"
        return None


@dataclass(frozen=True)
class LongSpec(Spec):
    """Serves any row of 16 elements or more, and any k whose lists fit in shared memory."""

    family = "long"
    threads: int


@dataclass(frozen=True)
class MaximaSpec(Spec):
    family = "maxima"
    threads: int
    loads: int  # Chunks a thread.


@dataclass(frozen=True)
class BackwardSpec(Spec):
    """Serves any row, and any k up to `threads * items`."""

    family = "backward"
    threads: int
    items: int  # Winners a thread.
