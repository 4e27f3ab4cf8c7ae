"""Writes winners into a gradient that is already zero, for a k too large for kernel.py.

    indices   | 5 1 | 7 2 | ...      each block takes its own run of winners
    gradient   0 b d 0 0 a 0 c

There, every patch of a row reads all its winners, which costs N * k. Here each is read once.
"""

from typing import Any

from cutlass import Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.scalar import below, divide
from kernels.primitives.dsl.threads import block_index, thread_index
from kernels.primitives.dsl.views import WORD, View, raw
from kernels.topk.backward import SpreadSpec


class Spread(Kernel):
    def __init__(self, spec: SpreadSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "winners_per_block": self.threads * self.spec.items}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        cotangent: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        gradient: Pointer,  # (rows, n)
        n: Int64,
        k: Int32,
        blocks_per_row: Int32,
    ) -> None:
        self.take_turn()
        item = raw(self.fmt.size)
        row, block = divide(block_index(), blocks_per_row)
        first = block * self.threads * self.spec.items + thread_index()
        ranks = [first + i * self.threads for i in range(self.spec.items)]
        columns = [View(indices, WORD).row(row, k).get(rank, below(rank, k)) for rank in ranks]
        incoming = [View(cotangent, item).row(row, k).get(rank, below(rank, k)) for rank in ranks]
        for column, value in zip(columns, incoming, strict=True):
            View(gradient, item).row(row, n).set(column, value, (column >= 0) & (Int64(column) < n))
