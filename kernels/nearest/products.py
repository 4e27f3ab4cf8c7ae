"""Bounds from the product of float16 copies, on the tensor cores.

One instruction multiplies 16 queries by 8 vectors over 16 elements. It wants each lane to have
certain elements, but a sum has no order: any serve, if the query's and the vector's are the same.
So each of four lanes simply takes a quarter of every piece, in one load.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from cutlass import Float32, Int32

from kernels.encoding import QUAD, Format
from kernels.nearest import ProductsSpec
from kernels.nearest.bounds import floats
from kernels.nearest.minima import ACROSS, Bounds, Minima, Step
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.scalar import divide
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.dsl.views import FLOAT, View, words

_MOST_PIECE_BYTES = 64
_QUERY_REGISTERS = 128  # A lane's. More queries share each load of a vector, until they spill.
_MOST_LANE_QUERIES = 8  # Each also takes eight registers for its bounds and minima.
_LONGEST_UNROLLED = 64  # Bytes of a row.


class Query(NamedTuple):
    quarters: list[list[Int32]]  # A lane's words of each piece.
    factor: Float32


class Products(Minima):
    has_terms = True

    def __init__(self, spec: ProductsSpec, fmt: Format) -> None:
        self.fmt = fmt
        row_bytes = spec.depth * fmt.size
        self.piece_bytes = min(row_bytes, _MOST_PIECE_BYTES)
        self.pieces = row_bytes // self.piece_bytes
        self.lane_queries = min(_QUERY_REGISTERS * 4 * ACROSS // row_bytes, _MOST_LANE_QUERIES)
        self.resident_blocks = 4 if spec.depth <= 32 else 0
        self.unrolled = row_bytes <= _LONGEST_UNROLLED

    def _quarter(self, piece: View) -> list[Int32]:
        return piece.of(words(self.piece_bytes // ACROSS // 4))[lane_index() & (ACROSS - 1)]

    def hold(self, query: View, line: View) -> Query:
        return Query([self._quarter(query.at(i)) for i in range(self.pieces)], line.of(FLOAT)[0])

    def bounds(self, queries: Sequence[Query], step: Step) -> Bounds:
        # A lane supplies one column of a tile, and gets the sums of two adjacent ones. So the two
        # tiles take the band's vectors in alternate pairs, and a lane's four are adjacent.
        pair, second = divide(divide(lane_index(), ACROSS)[0], 2)
        sums = [[Float32(0)] * QUAD for _ in queries]
        for piece, plane in enumerate(step.planes):
            for left in (0, 2):
                vector = self._quarter(plane.at(pair * QUAD + second).at(left))
                for word, top in product(range(0, len(vector), 2), range(0, len(queries), 2)):
                    columns, depth = slice(left, left + 2), slice(word, word + 2)
                    sums[top][columns], sums[top + 1][columns] = ptx.multiply_tiles(
                        [query.quarters[piece][depth] for query in queries[top : top + 2]],
                        vector[depth],
                        [row[columns] for row in sums[top : top + 2]],
                    )
        terms = step.terms.of(floats(2 * QUAD))[0]
        return [
            [
                ptx.fma(-query.factor, ptx.times(value, scale), bias)
                for value, bias, scale in zip(row, terms[::2], terms[1::2], strict=True)
            ]
            for query, row in zip(queries, sums, strict=True)
        ]
