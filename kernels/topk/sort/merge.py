"""Joins a row's sorted runs of winners, a few at a time, where they are too many for one block.

    runs      | 9 7 4 | 8 7 1 |
    ahead       0 1 2   1 2 3        in the other run, by bisection
    rank        0 2 4   1 3 5        that, plus the slot in its own

Why it is exact. Earlier runs hold earlier indices, so a tie in an earlier run is ahead and one in a
later run is not. The order is then total, and every rank is written once.
"""

from typing import Any

from cutlass import Boolean, Int32, cute

from kernels.encoding import Format, ordered
from kernels.primitives.dsl.flow import Var, choose, loop, repeat, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.scalar import divide, floor_log2, minimum
from kernels.primitives.dsl.threads import block_index, thread_index
from kernels.primitives.dsl.views import WORD, View, element
from kernels.topk.sort import MergeSpec


class Merge(Kernel):
    def __init__(self, spec: MergeSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads
        self.span = spec.threads * spec.items

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "winners_per_block": self.span}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, k)
        x_indices: Pointer,  # (rows, k)
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        k: Int32,
        smallest: Int32,
        missing: Int32,  # For a winner that a short range lacks. Until then, it ranks last.
        run_shift: Int32,  # A run has 2**run_shift winners, and at least a block's.
        fan_in: Int32,  # This many adjacent runs become one: a power of two.
        blocks_per_row: Int32,
    ) -> None:
        row, block = divide(block_index(), blocks_per_row)
        item = element(self.fmt)
        flip = smallest * self.fmt.signs
        source = View(x, item).row(row, k)
        given = View(x_indices, WORD).row(row, k)
        slots = [block * self.span + i + thread_index() for i in range(0, self.span, self.threads)]
        winners = [(source.get(it, it < k), given.get(it, it < k)) for it in slots]
        keys = [ordered(value ^ flip) for value, _ in winners]

        mine = block * self.span >> run_shift
        runs = (k - 1 >> run_shift) + 1
        first = mine & -fan_in
        ranks = Var([slot - (mine - first << run_shift) for slot in slots])
        for other in loop(first, minimum(first + fan_in, runs)):
            with when(other != mine):
                start = other << run_shift
                length = minimum(k - start, Int32(1) << run_shift)
                ahead = count_ahead(source.at(start).held(), length, flip, keys, other < mine)
                ranks.value = [a + b for a, b in zip(ranks.value, ahead, strict=True)]

        for slot, rank, (value, index) in zip(slots, ranks.value, winners, strict=True):
            View(values, item).row(row, k).set(rank, choose(index < 0, missing, value), slot < k)
            View(indices, WORD).row(row, k).set(rank, index, slot < k)


def count_ahead(
    run: View, length: Int32, flip: Int32, keys: list[Int32], wins_ties: Boolean
) -> list[Int32]:
    """How many of a sorted run come before each key."""
    counts = Var([Int32(0)] * len(keys))
    step = Var(Int32(1) << floor_log2(length))
    with repeat(lambda: step.value != 0):
        trials = [minimum(count + step.value, length) for count in counts.value]
        theirs = [ordered(run[trial - 1] ^ flip) for trial in trials]
        counts.value = [
            choose((rival > key) | (wins_ties & (rival == key)), trial, count)
            for key, rival, trial, count in zip(keys, theirs, trials, counts.value, strict=True)
        ]
        step.value = step.value >> 1
    return counts.value
