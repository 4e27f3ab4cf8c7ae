"""A router's arithmetic, which all its kernels share so that a token gets the same bits in each.

For that, no product may fuse with a sum unless `fma` says so, and no sum may depend on how a
token's experts are spread over lanes. The sum over the winners is one fixed tree, and the softmax's
sum over all experts takes them in fours, which it adds up as integers.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Uint32, cute

from kernels.primitives.dsl.floats import exp, reciprocal
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.ptx import fma, square_root, times
from kernels.primitives.warp.collective import Combine
from kernels.route import SCORES

Across = Callable[[Any, Combine], Any]  # Combines over a token's lanes, nearest lanes first.
fmax = cute.arch.fmax  # It ignores a NaN.

# (log(1 + t) / t - 1) / t for t from 0 to 1, lowest power first. The logarithm is right to 3e-7.
_LOG_SERIES = (
    -0.499979287,
    0.33279556,
    -0.245093018,
    0.177684531,
    -0.107874095,
    0.0441569164,
    -0.00854356401,
)
_COARSE, _FINE = 2.0**-19, 2.0**-40  # The units of the two integers that hold a sum.


class Total(NamedTuple):
    """The softmax over all of a token's experts is exp(logit - peak) * inverse."""

    peak: Float32
    inverse: Float32


def _negative_size(logit: Float32) -> Float32:
    return -cute.math.absf(logit)


def _log_ratio(t: Float32) -> Float32:
    """log(1 + t) / t"""
    highest, *others = *reversed(_LOG_SERIES), 1.0
    return reduce(lambda total, term: fma(total, t, term), others, Float32(highest))


def sigmoid(logit: Float32) -> Float32:
    return reciprocal(exp(-logit) + 1.0)


def sqrt_softplus(logit: Float32) -> Float32:
    t = exp(_negative_size(logit))
    return square_root(fma(t, _log_ratio(t), fmax(logit, Float32(0))))


def each_score(score: Int32) -> Iterator[str]:
    """Emits the loop's body once for each score, under the branch that selects it."""
    for name, code in SCORES.items():
        with when(score == code):
            yield name


def tree_sum(terms: Sequence[Float32], across: Across) -> Float32:
    """Of a power-of-two number of terms per lane, in rank order."""
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=True)]
    return across(terms[0], operator.add)


def _in_units(value: Float32, unit: float) -> tuple[Int32, Float32]:
    """A small value in whole units, and the rest. Adding a large float does the rounding."""
    anchor = Float32(1.5 * 2**23 * unit)
    rounded = value + anchor
    return rounded.bitcast(Int32) - anchor.bitcast(Int32), value - (rounded - anchor)


def _as_integers(sums: Iterable[Float32]) -> list[Int32]:
    """Their total, in coarse and fine units. A NaN counts for nothing."""
    coarse, fine = Int32(0), Int32(0)
    for value in sums:
        units, rest = _in_units(fmax(value, Float32(0)), _COARSE)
        coarse, fine = coarse + units, fine + _in_units(rest, _FINE)[0]
    return [coarse, fine]


def _fours(powers: Sequence[Float32]) -> Iterator[Float32]:
    for a, b, c, d in (powers[i : i + 4] for i in range(0, len(powers), 4)):
        yield (a + b) + (c + d)


def _fours_of_groups(powers: Sequence[Float32], group_size: Int32) -> Iterator[Float32]:
    """The same sums, from groups with no gaps between them, and a zero for every other slot."""
    offset = Int32(0)
    first_pair = Float32(0)
    pair = Float32(0)
    for power in powers:
        pair = choose(offset & 1 == 1, pair, 0.0) + power
        first_pair = choose(offset & 2 == 0, pair, first_pair)
        ends = offset + 1 == group_size
        total = choose(offset & 2 == 0, pair, first_pair + pair)
        yield choose(ends | (offset & 3 == 3), total, 0.0)
        offset = choose(~ends, offset + 1, 0)


def softmax_terms(
    logits: Sequence[Float32], across: Across, group_size: Int32 | None = None
) -> tuple[list[Float32], Total]:
    """exp(logit - peak) for each logit. Unused slots hold -inf or a NaN.

    Each group starts a four, unless a lane holds several, which are then of `group_size`.
    """
    peak = across(reduce(fmax, logits, Float32(-math.inf)), fmax)
    powers = [exp(logit - peak) for logit in logits]
    units = Var(_as_integers(_fours(powers)))
    if group_size is not None:
        with when(group_size & 3 != 0):
            units.value = _as_integers(_fours_of_groups(powers, group_size))
    coarse, fine = units.value
    coarse = Uint32(across(coarse, operator.add))
    fine = across(fine, operator.add)
    total = fma(Float32(fine), _FINE, times(Float32(coarse), _COARSE))
    return powers, Total(peak, reciprocal(total))


def _lifted(name: str, logit: Float32, offset: Float32) -> Float32:
    """The score, times a factor that depends on `offset` alone and is 1 at 0.

    With the largest chosen logit as the offset, the largest result is near 1 even if all the scores
    underflow.
    """
    if name == "softmax":
        return exp(choose(logit == offset, Float32(0), logit - offset))
    t = exp(_negative_size(logit))
    gap = choose(logit == offset, Float32(0), logit - offset)
    if name == "sigmoid":
        return times(choose(logit >= 0, Float32(1), exp(gap)), reciprocal(t + 1.0))
    ratio = _log_ratio(t)
    root = square_root(choose(logit >= 0, fma(t, ratio, logit), ratio))
    return times(choose(logit >= 0, Float32(1), exp(times(gap, 0.5))), root)


def slope(name: str, logit: Float32) -> Float32:
    """The derivative of the score's logarithm. For the softmax, of its numerator's."""
    if name == "softmax":
        return Float32(1)
    if name == "sigmoid":
        return sigmoid(-logit)
    t = exp(_negative_size(logit))
    ratio = _log_ratio(t)
    softplus = choose(logit < 0, ratio, fma(t, ratio, logit))  # Over t, if negative.
    return reciprocal(2.0 * (t + 1.0) * softplus)


def probabilities(
    chosen: Sequence[Float32],
    real: Sequence[Boolean],
    score: Int32,
    normalize: Boolean,
    total: Total,
    across: Across,
) -> list[Float32]:
    """The weights of the chosen logits, before the scale. Those that are not `real` get zero."""
    pairs = list(zip(real, chosen, strict=True))
    peak = across(reduce(fmax, (choose(ok, logit, -math.inf) for ok, logit in pairs)), fmax)
    lifted = Var(chosen)
    is_softmax = score == SCORES["softmax"]
    for name in each_score(score):
        if name == "softmax":
            offset = choose(normalize, peak, total.peak)
        else:
            offset = choose(normalize & (peak < 0), peak, 0.0)
        lifted.value = [choose(ok, _lifted(name, logit, offset), 0.0) for ok, logit in pairs]
    unnormalized = choose(is_softmax, total.inverse, 1.0)
    factor = choose(normalize, reciprocal(tree_sum(lifted.value, across)), unnormalized)
    return [times(value, factor) for value in lifted.value]
