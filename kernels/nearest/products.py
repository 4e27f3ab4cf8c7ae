"""A cost is the vector's bias plus its inner product with the query, on the tensor cores.

One instruction multiplies 16 queries by 8 vectors over 16 elements. It wants each lane to have
certain elements, but a sum has no order: any serve, if the query's and the vector's are the same.
So each of four lanes simply takes a quarter of every piece, in one load.

A float32 comes as a high and a low bfloat16, and a row has all its high parts first. The product
of two low parts is under 2**-16 of the whole, and is left out.
"""

from collections.abc import Sequence
from itertools import product

from cutlass import Int32

from kernels.device import ptx
from kernels.device.collective import lane_index
from kernels.device.scalar import divide
from kernels.device.views import View, words
from kernels.encoding import QUAD, Format
from kernels.nearest import ProductsSpec
from kernels.nearest.kernel import ACROSS, Costs, Minima, Step

_MOST_PIECE_BYTES = 64
_QUERY_REGISTERS = 128  # A lane's. More queries share each load of a vector, until they spill.
_MOST_LANE_QUERIES = 8  # Each also takes eight registers for its costs and minima.
_LONGEST_UNROLLED = 64  # Bytes of a row.
Quarters = list[list[Int32]]  # A lane's words of each piece.


class Products(Minima):
    def __init__(self, spec: ProductsSpec, fmt: Format) -> None:
        self.spec, self.fmt = spec, fmt
        row_bytes = spec.depth * fmt.size
        self.piece_bytes = min(2 * spec.depth, _MOST_PIECE_BYTES)
        self.pieces = row_bytes // self.piece_bytes
        self.lane_queries = min(_QUERY_REGISTERS * 4 * ACROSS // row_bytes, _MOST_LANE_QUERIES)
        self.unrolled = row_bytes <= _LONGEST_UNROLLED

    def _quarter(self, piece: View) -> list[Int32]:
        return piece.of(words(self.piece_bytes // ACROSS // 4))[lane_index() & (ACROSS - 1)]

    def hold(self, query: View) -> Quarters:
        return [self._quarter(query.at(i)) for i in range(self.pieces)]

    def _partners(self, piece: int) -> list[int]:
        """The pieces of a query that a vector's piece is multiplied by."""
        if self.fmt.bits == 16:
            return [piece]
        half = self.pieces // 2
        return [piece, piece + half] if piece < half else [piece - half]

    def costs(self, queries: Sequence[Quarters], step: Step) -> Costs:
        # A lane supplies one column of a tile, and gets the sums of two adjacent ones. So the two
        # tiles take the band's vectors in alternate pairs, and a lane's four are adjacent.
        pair, second = divide(divide(lane_index(), ACROSS)[0], 2)
        # With one register for both rows of a tile, the assembler would copy it for every tile.
        again = [ptx.times(bias, 1.0) for bias in step.biases]
        sums = [list(again if i % 2 else step.biases) for i in range(len(queries))]
        for piece, plane in enumerate(step.planes):
            for left in (0, 2):
                vector = self._quarter(plane.at(pair * QUAD + second).at(left))
                terms = self._partners(piece), range(0, len(vector), 2), range(0, len(queries), 2)
                for partner, word, top in product(*terms):
                    columns, depth = slice(left, left + 2), slice(word, word + 2)
                    sums[top][columns], sums[top + 1][columns] = ptx.multiply_tiles(
                        self.spec.dtype,
                        [query[partner][depth] for query in queries[top : top + 2]],
                        vector[depth],
                        [row[columns] for row in sums[top : top + 2]],
                    )
        return sums
