"""Sorts a row's winners with a bitonic network in kernel.py, and for a large k, merge.py."""

from dataclasses import dataclass

from kernels.spec import Spec


@dataclass(frozen=True)
class SortSpec(Spec):
    """Serves rows of up to `slots` elements."""

    kind, source = "sort", "kernels.topk.sort.kernel:Sort"
    slots: int
    items: int  # Slots per thread: more save shuffles and barriers, and fewer shorten the latency.

    def flaw(self) -> str | None:
        if self.slots.bit_count() != 1 or self.items not in (4, 8, 16):
            return "slots must be a power of two, and items one from 4 to 16"
        if not 32 <= self.slots // self.items <= 1024:
            return "it needs from 32 to 1024 threads"
        return None


@dataclass(frozen=True)
class MergeSpec(Spec):
    """Joins sorted runs of any length."""

    kind, source = "merge", "kernels.topk.sort.merge:Merge"
    threads: int
    items: int  # Winners per thread: more share the cost of a search, and leave fewer blocks.
