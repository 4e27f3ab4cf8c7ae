"""The start of a giant row's scratch, which the launches of topk/radix/giant.py pass along."""

from typing import NamedTuple

from cutlass import Boolean, Int32

from kernels.primitives.block.histogram import DIGIT_BITS
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.views import WORD, Item, View
from kernels.primitives.select.grid import GridSelect
from kernels.primitives.select.radix import State

MOST_PARTITIONS = 512  # Blocks per row: enough to fill a GPU with one row.
# What the split does: nothing, list the bracket, or also count the ties of the key just under it.
SKIP, LIST, LIST_AND_COUNT_TIES = range(3)


def passes(bits: int) -> int:
    """The most histograms of a select: one of the bracket, and then enough for every key."""
    return 1 + bits // DIGIT_BITS


class Bracket(NamedTuple):
    """The keys from `low` to `high`, which should include the k-th."""

    low: Int32
    high: Int32
    k: Int32
    mode: Int32


class Counts(NamedTuple):
    """Of the keys of a partition, or of the whole row. They are unsigned.

    The split takes the key just under the bracket for the k-th. If that is wrong, the last
    narrowing corrects each partition's `winners` and `ties`.
    """

    above: Int32  # Over the bracket.
    inside: Int32  # In the bracket.
    winners: Int32  # Over the k-th key.
    ties: Int32  # At the k-th key.

    def locate(self, k: Int32) -> tuple[Boolean, Boolean]:
        """From a row's counts: whether the k-th is in the bracket, or one of the ties under it."""
        is_under_top = below(self.above, k)
        in_bracket = is_under_top & below(k - self.above - 1, self.inside)
        return in_bracket, is_under_top & below(k - self.winners - 1, self.ties)


class Workspace(NamedTuple):
    select: GridSelect
    bracket: View
    totals: View  # The row's `Counts`, as the split found them.
    partitions: View  # Each one's `Counts`.
    requested_k: View  # The sampler writes it, before the bracket's launch.

    @classmethod
    def take(cls, arena: Arena) -> "Workspace":
        select = GridSelect.take(arena, passes(32), WORD, Int32(0))
        bracket, counts = Item(16, Bracket._make, list), Item(16, Counts._make, list)
        views = arena.take(bracket), arena.take(counts), arena.take(counts, MOST_PARTITIONS)
        return cls(select, *views, arena.take(WORD, whole_chunks=True))

    def kth(self, bits: int) -> State:
        """The result, after the last narrowing."""
        return self.select.load(passes(bits))
