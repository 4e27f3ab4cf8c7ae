"""A router's settings, and the steps between a lane's logits and its ranking values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.encoding import INT_MIN, ordered
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, choose, steps, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.ptx import lower_or_nan, times, touch
from kernels.primitives.dsl.scalar import count
from kernels.primitives.dsl.threads import lane_index
from kernels.primitives.dsl.views import HALF_WORD, WORD, View
from kernels.primitives.warp.collective import shuffle_from, shuffle_xor
from kernels.route import DTYPES, SCORES, scores
from kernels.route.scores import Across, Total, fmax

NEGATIVE_INFINITY = -(1 << 23)  # As a float32's bits.
_RIVALS = 4  # Groups that a lane compares its own with in one step, to overlap the shuffles.


class Logits(NamedTuple):
    address: Int64
    dtype: Int32

    @property
    def is_wide(self) -> Boolean:
        return self.dtype == DTYPES["float32"]

    def each_half_dtype(self) -> Iterator[str]:
        for name in ("bfloat16", "float16"):
            with when(self.dtype == DTYPES[name]):
                yield name

    def one(self, offset: Int64, real: Boolean) -> Float32:
        """With no branch, so that several loads overlap."""
        wide = View(self.address, WORD).get(offset, real & self.is_wide)
        half = View(self.address, HALF_WORD).get(offset, real & ~self.is_wide) << 16
        word = choose(self.is_wide, wide, half)
        is_float16 = self.dtype == DTYPES["float16"]
        return choose(is_float16, floats.to_float(word, "float16"), word.bitcast(Float32))


def unpacked(pairs: Sequence[Int32], dtype: str) -> list[Float32]:
    return [floats.to_float(half, dtype) for pair in pairs for half in (pair << 16, pair)]


class Call(NamedTuple):
    """The arrays of a forward kernel, and their sizes."""

    logits: Pointer  # (rows, n)
    bias: Pointer  # (n,) float32, or 0
    weights: Pointer  # (rows, k) float32
    experts: Pointer  # (rows, k)
    chosen: Pointer  # (rows, k): the experts' logits in float32, or 0
    rows: Int64
    n: Int32
    k: Int32
    dtype: Int32
    group_size: Int32


class Rules(NamedTuple):
    """The arguments that every forward kernel ends with."""

    score: Int32
    by_logits: Int32  # The logits rank as they are, with no scores.
    normalize: Int32
    scale: Float32
    groups: Int32
    kept_groups: Int32
    group_top: Int32
    group_shift: Int32  # A group has 2**group_shift lanes.

    @property
    def needs_softmax(self) -> Boolean:
        return (self.score == SCORES["softmax"]) & ((self.by_logits & self.normalize) == 0)

    @property
    def ranks_softmax(self) -> Boolean:
        return (self.score == SCORES["softmax"]) & (self.by_logits == 0)

    def with_softmax(
        self, logits: Sequence[Float32], across: Across
    ) -> tuple[list[Float32], Total]:
        """The softmax if it ranks, or else the logits. The total is set if anything needs it."""
        result, total = Var(logits), Var(Total(Float32(0), Float32(0)))
        with when(self.needs_softmax):
            powers, found = scores.softmax_terms(result.value, across)
            total.value = found
            pairs = zip(result.value, powers, strict=True)
            result.value = [
                choose(self.by_logits != 0, a, times(b, found.inverse)) for a, b in pairs
            ]
        return result.value, total.value

    def ranking(self, values: Sequence[Float32], biases: Sequence[Float32]) -> list[Float32]:
        """Score + bias, or the logits if they rank. A softmax must have been taken already."""
        result = Var(values)
        with when(self.by_logits == 0):
            for name, function in (
                ("sigmoid", scores.sigmoid),
                ("sqrt_softplus", scores.sqrt_softplus),
            ):
                with when(self.score == SCORES[name]):
                    result.value = [function(logit) for logit in result.value]
            result.value = [a + b for a, b in zip(result.value, biases, strict=True)]
        return result.value

    def is_kept(self, ranking: Sequence[Float32], lanes: int) -> Boolean:
        """Whether this lane's group can win. A token has `lanes` lanes, and unused slots -inf."""
        lane = lane_index() & (lanes - 1)
        mine = lane >> self.group_shift
        ahead = Var(Int32(0))
        with when(self.kept_groups < self.groups):
            key = ordered(self._group_value(ranking).bitcast(Int32))
            for first in steps(self.groups, _RIVALS):
                beaten = []
                for group in (first + i for i in range(_RIVALS)):
                    theirs = shuffle_from(key, lane_index() - lane + (group << self.group_shift))
                    is_ahead = (theirs > key) | ((theirs == key) & (group < mine))
                    beaten.append((group < self.groups) & is_ahead)
                ahead.value = count(beaten, ahead.value)
        return (mine < self.groups) & (ahead.value < self.kept_groups)

    def are_kept(self, ranking: Sequence[Float32], group_size: Int32) -> list[Boolean]:
        """The same for each slot, in a lane that holds a whole token.

        A group's last slot stands for it. Groups of unused slots rank last.
        """
        best = _no_best()
        seen = Int32(0)
        is_last = []
        keys = []
        for value in ranking:
            best = _with_value(best, value)
            ends = seen + 1 == group_size
            is_last.append(ends)
            keys.append(choose(ends, ordered(self._sum(*best).bitcast(Int32)), INT_MIN))
            best = [choose(~ends, it, -math.inf) for it in best]
            seen = choose(~ends, seen + 1, 0)
        kept = [Boolean(False)]
        for i in reversed(range(len(keys))):
            earlier = (it >= keys[i] for it in keys[:i])
            later = (it > keys[i] for it in keys[i + 1 :])
            wins = count([*earlier, *later]) < self.kept_groups
            kept.append((is_last[i] & wins) | (~is_last[i] & kept[-1]))
        return kept[:0:-1]

    def _sum(self, first: Float32, second: Float32) -> Float32:
        return choose(self.group_top == 2, first + second, first)

    def _group_value(self, ranking: Sequence[Float32]) -> Float32:
        """The sum of the group's best one or two."""
        best = Var(reduce(_with_value, ranking, _no_best()))
        for step in steps(self.group_shift):
            first, second = best.value
            their_first, their_second = (
                shuffle_xor(it, Int32(1) << step) for it in (first, second)
            )
            best.value = (
                fmax(first, their_first),
                fmax(lower_or_nan(first, their_first), fmax(second, their_second)),
            )
        return self._sum(*best.value)

    def weights(
        self, chosen: Sequence[Float32], real: Sequence[Boolean], total: Total, across: Across
    ) -> list[Float32]:
        found = scores.probabilities(chosen, real, self.score, self.normalize != 0, total, across)
        return [times(p, self.scale) for p in found]


def _no_best() -> list[Float32]:
    return [Float32(-math.inf)] * 2


def _with_value(best: list[Float32], value: Float32) -> list[Float32]:
    """The best two so far. A NaN counts for nothing."""
    first, second = best
    return [fmax(first, value), fmax(second, lower_or_nan(first, value))]


def facts(constants: Mapping[str, int]) -> dict[str, Any]:
    return {"dtypes": DTYPES, "scores": SCORES, "constants": constants}


def fitted(constants: Mapping[str, int], record: Any) -> Any:
    """The record, with a fit's constant for each field that has one. Those remove branches."""
    touch(*(it for it in record if isinstance(it, Int32)))
    return record._replace(**{it: Int32(constants[it]) for it in record._fields if it in constants})
