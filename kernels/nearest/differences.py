"""A bound is the squared distance itself, summed in the order in which rows.py sums a score.

Differences keep near points apart however far from the origin they lie, which a product cannot.
"""

from collections.abc import Sequence

from cutlass import Float32

from kernels.encoding import QUAD, Format
from kernels.nearest import DifferencesSpec
from kernels.nearest.minima import ACROSS, Bounds, Minima, Step
from kernels.nearest.rows import add_terms
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.dsl.views import View, record

Point = list[Float32]


class Differences(Minima):
    lane_queries, pieces, unrolled, has_terms = 8, 1, False, False

    def __init__(self, spec: DifferencesSpec, fmt: Format) -> None:
        self.fmt = fmt
        self.point = record([Float32(0)] * spec.depth)
        self.piece_bytes = self.point.size

    def hold(self, query: View, line: View) -> Point:
        return query.of(self.point)[0]

    def bounds(self, queries: Sequence[Point], step: Step) -> Bounds:
        mine = step.planes[0].of(self.point).at((lane_index() & (ACROSS - 1)) * QUAD)
        vectors = [mine[i] for i in range(QUAD)]
        return [[add_terms(True, query, it, Float32(0)) for it in vectors] for query in queries]
