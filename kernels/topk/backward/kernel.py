"""The gradient of a top-k: each winner's cotangent at its index, and zeros elsewhere.

    cotangent  g        after a softmax with weights p:  p * (g - sum(g * p))

block/patch.py writes it. The cotangent of a missing winner does not enter the softmax.
"""

import operator

from cutlass import Float32, Int32, Int64, cute

from kernels.primitives.block.patch import Geometry, PatchKernel
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.views import WORD, View, raw


class Backward(PatchKernel):
    @cute.kernel(preprocess=False)
    def kernel(
        self,
        cotangent: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        weights: Pointer,  # (rows, k): the forward's softmax, or else the cotangent again
        gradient: Pointer,  # (rows, n)
        rows: Int64,
        n: Int64,
        k: Int32,
        softmax: Int32,
        row_shift: Int32,  # 2**row_shift threads share a row's winners.
        rows_per_block: Int32,
        blocks_per_row: Int32,
        span: Int32,  # Columns per block.
        period: Int32,  # Bands between bursts of prefetches, a power of two; or 0.
    ) -> None:
        fmt = self.fmt
        geometry = Geometry(rows, n, k, row_shift, rows_per_block, blocks_per_row, span, period)
        inputs = View(indices, WORD), View(cotangent, raw(fmt.size)), View(weights, raw(fmt.size))
        with self.patch(gradient, inputs, geometry, reads_last=softmax != 0) as winners:
            columns, *rest = winners.loaded
            incoming, saved = ([word << fmt.low_bits for word in it] for it in rest)
            winners.elements.value = incoming
            for dtype in floats.if_softmax(softmax, fmt):
                g, p = ([floats.to_float(word, dtype) for word in it] for it in (incoming, saved))
                g = [choose(at < 0, Float32(0), it) for at, it in zip(columns, g, strict=True)]
                result = self.through_softmax(g, p, row_shift, winners.reducer)
                winners.elements.value = [floats.from_float(value, dtype) for value in result]

    def through_softmax(
        self,
        cotangents: list[Float32],
        weights: list[Float32],
        row_shift: Int32,
        reducer: BlockReduce,
    ) -> list[Float32]:
        """p * (g - sum(g * p))"""
        pairs = list(zip(cotangents, weights, strict=True))
        mine = sum((g * p for g, p in pairs), Float32(0))
        mean = reducer.reduce_runs(mine, operator.add, row_shift)
        return [p * (g - mean) for g, p in pairs]
