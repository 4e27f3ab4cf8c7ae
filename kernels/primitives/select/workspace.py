"""Where the blocks of a giant row meet: its scratch memory, from one launch to the next.

    | k | each pass's state | each pass's histogram | each part's counts | ... lists ... |

A launch reads only what earlier launches wrote, so no block waits for another.
"""

from typing import NamedTuple

from cutlass import Int32

from kernels.primitives.block.histogram import MOST_BINS
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.views import WORD, Item, View, words

MOST_PARTS = 512  # Blocks per row: enough to fill a GPU with one row.
DIGIT_BITS = MOST_BINS.bit_length() - 1


def passes(bits: int) -> int:
    """The most histograms of a search: one of the bracket, and then enough for every key."""
    return 1 + bits // DIGIT_BITS


class State(NamedTuple):
    """The search for the k-th key. Counts are unsigned, and the range is as in `Found`."""

    low: Int32
    high: Int32
    need: Int32
    inside: Int32
    k: Int32
    place: Int32  # Of the range: one of the four below.
    is_final: Int32
    shift: Int32


# The lists hold all keys of the bracket. A *crowd* is the many ties of the key just under it.
IN_BRACKET, IN_BRACKET_OVER_CROWD, IN_CROWD, ELSEWHERE = range(4)


class Counts(NamedTuple):
    """Of one part's keys."""

    above: Int32  # The bracket.
    inside: Int32
    winners: Int32  # Above the cut.
    ties: Int32  # At the cut.


class Ledger(NamedTuple):
    k: View  # For a sampler to ask for.
    states: View
    histograms: View  # The first is followed by the counts above the bracket, in it and of a crowd.
    parts: View

    @classmethod
    def take(cls, arena: Arena) -> "Ledger":
        k = arena.take(WORD, whole_chunks=True)
        count = passes(32)
        states = arena.take(Item(32, State._make, list), count + 1)
        histograms = arena.take(words(MOST_BINS + 4), count)
        return cls(k, states, histograms, arena.take(Item(16, Counts._make, list), MOST_PARTS))

    @classmethod
    def size(cls) -> int:
        cls.take(arena := Arena(0))
        return arena.size()

    def outcome(self, bits: int) -> State:
        return self.states[passes(bits)]
