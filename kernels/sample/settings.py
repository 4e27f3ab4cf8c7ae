"""A row's settings, and the integer masses that they give its logits."""

import math
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.scalar import below, ceil_log2, maximum
from kernels.primitives.dsl.views import FLOAT, WORD, View

_ONE = 0x3F800000  # The bits of 1.0.
_LEAST_SCALE, _MOST_SCALE = 2.0**-149, 2.0**127  # Neither 0 nor inf, which would make NaNs.
_TOTAL_BITS = 62  # A whole row's mass stays within them.
# Each mass is rounded by up to 1/2. In a row of up to this length, the sum of that stays under 1e-5
# of the peak's mass. A longer row needs `Masses.refined`.
MOST_UNREFINED = 2**23


class Operands(NamedTuple):
    """The arrays of every sampling kernel."""

    x: Pointer  # (rows, n)
    temperature: Pointer  # (rows,), or 0 for the default, like the next three
    top_k: Pointer
    top_p: Pointer
    min_p: Pointer
    bits: Pointer  # (rows, 2): random words. If 0, the result is the threshold and not a token.
    result: Pointer  # (rows,)
    logprobs: Pointer  # (rows,), or 0


class Settings(NamedTuple):
    """Any value of a setting, NaN included, becomes one that the steps can follow."""

    greedy: Boolean
    scale: Float32  # Turns half a gap between logits into octaves of probability.
    k: Int32  # 0 if it is off.
    p: Float32  # Off unless it is below 1.
    too_deep: Int32  # The first `level` that min_p drops.

    @classmethod
    def of(cls, operands: Operands, row: Int32 | Int64, n: Int32) -> "Settings":
        addresses = operands.temperature, operands.top_k, operands.top_p, operands.min_p
        temperature, k, p, min_p = (
            View(at, item).get(row, at != 0, default)
            for at, item, default in zip(
                addresses, (FLOAT, WORD, FLOAT, FLOAT), (_ONE, 0, _ONE, 0), strict=True
            )
        )
        greedy = ~(temperature > 0)
        scale = 2 * math.log2(math.e) / temperature
        scale = cute.arch.fmin(cute.arch.fmax(scale, _LEAST_SCALE), _MOST_SCALE)
        deepest = choose(min_p > 0, cute.arch.fmax(-ptx.log2(min_p), 0.0), math.inf)
        # A tiny depth can round to 0, so a min_p that keeps only the peak becomes a k of 1.
        k = choose(greedy | (min_p >= 1), Int32(1), choose(below(k, n), maximum(k, 0), 0))
        return cls(greedy, scale, k, choose(greedy, Float32(1), p), deepest.bitcast(Int32) + 1)

    def need_of(self, total: Int64) -> Int64:
        """p times `total`, rounded up, and at least 1."""
        kept = maximum(ptx.nearest_integer(cute.arch.fmax(self.p, 0.0) * 2.0**63), Int64(1))
        return maximum(total - ptx.high_product(total, -2 * kept), Int64(1))


class Masses(NamedTuple):
    """A logit's *depth* is how many octaves less likely it is than the row's peak.

    Its mass is an integer, so sums do not depend on their order, or on how a row is divided.
    """

    half_peak: Float32  # Gaps are taken between halves, which cannot overflow.
    scale: Float32
    unit: Float32  # The peak's mass.

    @classmethod
    def under(cls, peak: Float32, settings: Settings, n: Int32) -> "Masses":
        unit = (_ONE + ((_TOTAL_BITS - ceil_log2(n)) << 23)).bitcast(Float32)
        return cls(ptx.times(peak, 0.5), settings.scale, unit)

    def refined(self, total: Int64, n: Int32) -> "Masses":
        """With about the largest unit that fits, given the row's `total` mass in this unit."""
        most = Float32(total + Int64(n))  # It covers the rounding of each mass.
        bits = ((most.bitcast(Int32) - _ONE) >> 23) + 1
        spare = maximum(_TOTAL_BITS - bits, 0)
        return self._replace(unit=(self.unit.bitcast(Int32) + (spare << 23)).bitcast(Float32))

    def level(self, logit: Float32) -> Int32:
        """The depth's bits, which order as it does. An infinite peak has depth 0 too."""
        half_gap = self.half_peak - ptx.times(logit, 0.5)  # Fused, this would spill registers.
        return cute.arch.fmax(ptx.times(half_gap, self.scale), 0.0).bitcast(Int32)

    def unrounded(self, level: Int32) -> Float32:
        return ptx.exp2(-level.bitcast(Float32)) * self.unit

    def at(self, level: Int32) -> Int64:
        return ptx.nearest_integer(self.unrounded(level))

    def of(self, logit: Float32) -> Int64:
        return self.at(self.level(logit))


class Kept(NamedTuple):
    masses: Masses
    floor: Float32  # From top-k and top-p.
    too_deep: Int32  # From min-p.

    def holds(self, logit: Float32) -> Boolean:
        return (logit >= self.floor) & (self.masses.level(logit) < self.too_deep)

    def mass(self, logit: Float32) -> Int64:
        return choose(self.holds(logit), self.masses.of(logit), 0)
