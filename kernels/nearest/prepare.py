"""Gives each query or vector its terms (bounds.py), and may write a rounded copy of it.

    first reading     the squared length of row - centre, and from that a power-of-two scale
    second reading    copy = round((row - centre) / scale), and the squared length of what that lost

The second reading comes from the cache. The scale puts the length between 2**14 and 2**15, so no
element overflows in float16, and rows of any length keep their precision.
"""

from collections.abc import Sequence

from cutlass import Float32, Int32, Int64, cute

from kernels.encoding import Format
from kernels.nearest import PrepareSpec
from kernels.nearest.bounds import MOST_QUERY, MOST_VECTOR, NAN, UNDERFLOW, Line, bias_of, floats
from kernels.nearest.rows import Matrix, Subwarp, first_of_chunk, is_allowed, unpack
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.floats import reciprocal
from kernels.primitives.dsl.flow import Var, choose, loop, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.scalar import count, divide
from kernels.primitives.dsl.views import View, raw, words
from kernels.spec import FLOATS

_EXPONENT = 0x7F800000
_TF32_STEP = 1 << 13  # The last bit that TF32 keeps of a float32.


class Prepare(Kernel):
    threads = 256

    def __init__(self, spec: PrepareSpec, fmt: Format) -> None:
        self.spec, self.fmt = spec, fmt

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        rows: Pointer,  # (clouds, pitch, d)
        start: Pointer,  # (1,), or 0
        centre: Pointer,  # (clouds, d), or 0
        allowed: Pointer,  # (clouds, n), or 0
        copy: Pointer,  # (clouds, padded, width), or 0
        terms: Pointer,  # (clouds, padded): a `Line` for a query, a bias and a scale for a vector.
        clouds: Int32,
        pitch: Int64,
        n: Int32,  # The rows of each cloud to prepare, from `start` on.
        padded: Int32,
        d: Int32,
        width: Int32,
        lane_shift: Int32,  # A row has 2**lane_shift lanes.
        by_square: Float32,  # A squared reach is these two times the squared length and loss.
        by_loss: Float32,
        by_centre: Float32,  # A product's relative error if the vectors are not centred, or else 0.
        is_l2: Int32,
        for_queries: Int32,
    ) -> None:
        lanes, per_chunk = Subwarp(lane_shift), self.fmt.per_chunk
        number = lanes.number(self.threads)
        cloud, index = divide(number, padded)
        in_grid = cloud < clouds
        exists = is_allowed(allowed, cloud, n, index, in_grid & (index < n))
        first = Int64(cloud) * pitch + first_of_chunk(start)
        row = Matrix(rows, self.spec.dtype, d).from_row(first + Int64(index))
        origin = Matrix(centre, self.spec.dtype, d).from_row(cloud), centre != 0

        total, nonzero = Var(Float32(0)), Var(Int32(0))
        for _, elements, centres in row.pieces(lanes, exists, origin):
            gaps = [a - b for a, b in zip(elements, centres, strict=True)]
            total.value = _dot(gaps, gaps, total.value)
            with when(for_queries != 0):  # The squares of tiny elements underflow.
                nonzero.value = count((it != 0.0 for it in elements), nonzero.value)
        square = lanes.sum(total.value)
        length = ptx.square_root(square + UNDERFLOW)
        scale = (length.bitcast(Int32) & _EXPONENT).bitcast(Float32) * 2.0**-14
        is_tame = exists & (square <= choose(for_queries != 0, Float32(MOST_QUERY), MOST_VECTOR))
        scale = choose(is_tame, scale, 1.0)

        # The squared loss; and for queries, their product with the centre and its squared length.
        sums = Var([Float32(0)] * 3)
        with when(copy != 0):
            output = View(copy, raw(FLOATS[self.spec.rounded] // 8)).row(number, width)
            inverse = (0x7F000000 - scale.bitcast(Int32)).bitcast(Float32)  # Exact.
            for column, elements, centres in row.pieces(lanes, is_tame, origin):
                wanted = [(a - b) * inverse for a, b in zip(elements, centres, strict=True)]
                kept = self._write(output.at(column), wanted)
                lost = [a - b for a, b in zip(wanted, kept, strict=True)]
                loss, along, centre_square = sums.value
                sums.value = _dot(lost, lost, loss), along, centre_square
                with when(by_centre > 0.0):
                    loss, along, centre_square = sums.value
                    along = _dot(kept, centres, along)
                    sums.value = loss, along, _dot(centres, centres, centre_square)
            zeros_from = choose(is_tame, (d + per_chunk - 1) & -per_chunk, 0) + lanes.lane
            for column in loop(zeros_from, choose(in_grid, width, 0), lanes.size):
                output[column] = Int32(0)
        loss = lanes.sum(sums.value[0]) * scale * scale
        reach_squared = by_square * square + by_loss * loss + UNDERFLOW

        writes = in_grid & (lanes.lane == 0)
        with when(for_queries == 0):
            bias = bias_of(square, reach_squared, is_l2 != 0, exists)
            View(terms, floats(2)).set(number, [bias, scale], writes)
        with when(for_queries != 0):
            along, centre_square = map(lanes.sum, sums.value[1:])
            # Vectors that are not centred add query · centre to each product, and its rounding.
            excess = by_centre * length * ptx.square_root(centre_square) - along * scale
            for_l2 = Line(scale, Float32(0.5), (reach_squared - square) * 0.5 + excess, Float32(0))
            slope = reciprocal(ptx.square_root(choose(is_tame, reach_squared, 1.0)))
            least = choose(lanes.sum(nonzero.value) == 0, Float32(0), float("-inf"))
            for_dot = Line(scale * slope, slope, Float32(0), least)
            line = Line(*(choose(is_l2 != 0, *it) for it in zip(for_l2, for_dot, strict=True)))
            line = line._replace(
                offset=choose(is_tame & (centre_square <= MOST_QUERY), line.offset, NAN),
                least_cost=choose(square >= 0.0, line.least_cost, NAN),
            )
            View(terms, floats(4)).set(number, line, writes)

    def _write(self, target: View, values: Sequence[Float32]) -> list[Float32]:
        """Rounds and writes adjacent elements, and returns them as they were written."""
        dtype = self.spec.rounded
        if dtype == "float32":
            packed = [(it.bitcast(Int32) + _TF32_STEP // 2) & -_TF32_STEP for it in values]
        else:
            pairs = zip(values[1::2], values[::2], strict=True)
            packed = [ptx.round_to_halves(*it, dtype) for it in pairs]
        target.of(words(len(packed)))[0] = packed
        return unpack(packed, dtype)


def _dot(a: Sequence[Float32], b: Sequence[Float32], total: Float32) -> Float32:
    for pair in zip(a, b, strict=True):
        total = ptx.fma(*pair, total)
    return total
