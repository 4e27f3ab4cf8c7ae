"""The gradient of a router's weights w, for a cotangent g, in float32 until it is stored.

    chosen expert   slope * (g w - p * sum(g w))     the second term only with `normalize`
    any other       0

`slope` is the derivative of the score's logarithm, and `p` is w without the scale. The softmax
without `normalize` is the exception: there every expert gets -softmax * sum(g w).
"""

import math
import operator
from collections.abc import Iterator
from functools import partial
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.patch import Geometry, PatchKernel
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, loop, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.threads import WARP, block_index, lane_index, sync_warp, warp_index
from kernels.primitives.dsl.views import FLOAT, WORD, View, element
from kernels.primitives.warp.collective import reduce_lanes, reduce_run
from kernels.route import SCORES, DenseGradientSpec, scores
from kernels.route.scores import Total, fmax


class SparseGradient(PatchKernel):
    """A token's winners lie within one warp."""

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "scores": SCORES}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        cotangent: Pointer,  # (rows, k) float32
        indices: Pointer,  # (rows, k)
        chosen: Pointer,  # (rows, k): the experts' logits in float32
        gradient: Pointer,  # (rows, n)
        rows: Int64,
        n: Int64,
        k: Int32,
        dtype: Int32,  # Its softmax code.
        score: Int32,
        normalize: Int32,
        scale: Float32,
        row_shift: Int32,
        rows_per_block: Int32,
        blocks_per_row: Int32,
        span: Int32,
        period: Int32,
    ) -> None:
        across = partial(reduce_run, shift=row_shift)
        geometry = Geometry(rows, n, k, row_shift, rows_per_block, blocks_per_row, span, period)
        inputs = [View(address, WORD) for address in (indices, cotangent, chosen)]
        with self.patch(gradient, inputs, geometry) as winners:
            incoming, logits = ([word.bitcast(Float32) for word in it] for it in winners.loaded[1:])
            no_total = Total(Float32(0), Float32(1))
            ps = scores.probabilities(logits, winners.real, score, normalize != 0, no_total, across)
            pulls = [g * p * scale for g, p in zip(incoming, ps, strict=True)]
            drag = scores.tree_sum(pulls, across) * Float32(normalize)
            results = Var([pull - p * drag for pull, p in zip(pulls, ps, strict=True)])
            for name in scores.each_score(score):
                pairs = zip(results.value, logits, strict=True)
                results.value = [value * scores.slope(name, logit) for value, logit in pairs]
            for name in floats.if_softmax(dtype, self.fmt):
                winners.elements.value = [floats.from_float(it, name) for it in results.value]


class DenseGradient(Kernel):
    """For the softmax without `normalize`. A warp takes a token, and computes its softmax again."""

    def __init__(self, spec: DenseGradientSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "rows_per_block": self.threads // WARP}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        cotangent: Pointer,  # (rows, k) float32
        indices: Pointer,  # (rows, k)
        logits: Pointer,  # (rows, n)
        gradient: Pointer,  # (rows, n)
        rows: Int64,
        n: Int32,
        k: Int32,
        dtype: Int32,  # Its softmax code.
        scale: Float32,
    ) -> None:
        token = Int64(block_index()) * (self.threads // WARP) + Int64(warp_index())
        source, output = (View(it, element(self.fmt)).row(token, n) for it in (logits, gradient))
        lane = lane_index()
        across = partial(reduce_lanes, lanes=WARP)
        with when(token < rows):
            expert = View(indices, WORD).row(token, k).get(lane, lane < k)
            incoming = View(cotangent, FLOAT).row(token, k).get(lane, lane < k, 0)
            real = below(expert, n)
            for name in floats.if_softmax(dtype, self.fmt):

                def columns(name: str = name) -> Iterator[tuple[Int32, Float32]]:
                    for column in loop(lane_index(), n, WARP):
                        yield column, floats.to_float(source[column], name)

                largest, total = Var(Float32(-math.inf)), Var(Float32(0))
                for _, logit in columns():
                    largest.value = fmax(largest.value, logit)
                peak = across(largest.value, fmax)
                for _, logit in columns():
                    total.value = total.value + floats.exp(logit - peak)
                inverse = floats.reciprocal(across(total.value, operator.add))
                chosen = floats.to_float(source.get(expert, real), name)
                p = choose(real, floats.exp(chosen - peak) * inverse, 0.0)
                drag = across(incoming * p, operator.add)
                for column, logit in columns():
                    pull = -scale * drag * inverse * floats.exp(logit - peak)
                    output[column] = floats.from_float(pull, name)
                sync_warp()  # The winners overwrite what other lanes have just stored.
                output.set(expert, floats.from_float(scale * p * (incoming - drag), name), real)
