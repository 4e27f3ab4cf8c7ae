"""How a rounded product gives a lower bound of a cost. docs/algorithms.md has the proof.

A *cost* is a squared distance or a negated inner product, so the least wins. Each row, measured
from the centre, has a *reach*: a product of two rows is off by at most the product of their
reaches. For each pair, a filter computes

    bound = bias[v] - factor[q] * scale[v] * product[q, v]

and the bound is at most `slope[q] * cost + offset[q]`. A NaN bound is ignored, and stands for a
vector that is absent, or whose cost is a NaN or at least `MOST_COST`.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32

from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.views import Item, record

NAN = float("nan")
UNDERFLOW = 2.0**-100  # A squared reach is at least this, which covers all that underflows.
MOST_QUERY, MOST_VECTOR = 2.0**100, 2.0**120  # Squared lengths at which nothing overflows.
MOST_COST = 2.0**118  # A vector that is too long is farther than this from a query that is not.
ALWAYS = -(2.0**126)  # A bound that never rules its vector out.


class Line(NamedTuple):
    """A query's terms."""

    factor: Float32
    slope: Float32
    offset: Float32  # NaN if the query is too long or not finite. Nothing is then ruled out.
    least_cost: Float32  # That any vector can have.

    def bound_of(self, cost: Float32) -> Float32:
        """No vector of at most this cost has a larger bound. It is NaN if there is no telling."""
        bound = ptx.higher_or_nan(ptx.fma(self.slope, cost, self.offset), Float32(ALWAYS / 2))
        return choose(cost < MOST_COST, bound, NAN)


def floats(count: int) -> Item:
    """Adjacent floats, such as a `Line` or a vector's bias and scale."""
    return record([Float32(0)] * count)


def bias_of(square: Float32, reach_squared: Float32, is_l2: Boolean, allowed: Boolean) -> Float32:
    """A vector's bias, from its squared length."""
    ordinary = choose(is_l2, (square - reach_squared) * 0.5, -ptx.square_root(reach_squared))
    # An inner product with a vector that is too long may be the best of all.
    unbounded = choose((square > MOST_VECTOR) & ~is_l2, Float32(ALWAYS), NAN)
    return choose(allowed, choose(square <= MOST_VECTOR, ordinary, unbounded), NAN)
