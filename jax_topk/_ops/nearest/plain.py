"""The steps of a search in plain JAX: scoring every pair, XLA's product as a filter, and refining.

kernels/nearest/bounds.py explains the bounds, and these follow its conventions.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_topk._ops.nearest.scores import Chunk, Search, as_keys, exact, take, widened
from jax_topk._ops.operation import Arrays
from jax_topk._plans.nearest import method as plans
from jax_topk._plans.nearest.method import Problem
from jax_topk._reference import plain

_UNDERFLOW, _MOST_QUERY, _MOST_VECTOR = 2.0**-100, 2.0**100, 2.0**120
_MOST_COST, _ALWAYS = 2.0**118, -(2.0**126)
_MOST_RESCUED = 16  # Queries at once. More waste time where only a few are hard.
# Where the centre's sample lies among the vectors. These follow no period that a table may have.
_SAMPLE = (np.arange(1, 28) * 0.6180339887498949 % 1).astype(np.float32)


class Bounds(NamedTuple):
    """What a filter gives. kernels/nearest/search.py explains them."""

    least: Array
    second: Array | None
    lines: Array | None


def reach_terms(error: float, rounds: bool) -> dict[str, float]:
    """A squared reach, from the relative error of a product of rows that may have been rounded.

    By Cauchy-Schwarz, any weight serves. The best is about the loss that rounding gives.
    """
    weight = 2.0**-12 if rounds else 2.0**-20
    return {"by_square": error + weight, "by_loss": 1.02 / weight}


def centre_of(vectors: Array, where: Array | None) -> Array:
    """Any point gives the same results, but one amid the vectors gives tighter bounds.

    It is 0 in a column that lies about 0 anyway, so that 16-bit queries need no rounding there.
    """
    clouds = vectors.ndim - 2
    places = (_SAMPLE * jnp.asarray(vectors.shape[-2], jnp.float32)).astype(jnp.int32)
    (sample,) = widened(jnp.take(vectors, places, clouds, mode="clip"))
    counts = jnp.isfinite(sample)
    if where is not None:
        counts &= jnp.take(where, places, clouds, mode="clip")[..., None]
    sample = jnp.where(counts, sample, jnp.nan)
    median = _median_of_medians(sample)
    is_off = abs(median) > 2 * _median_of_medians(abs(sample - median))
    return lax.optimization_barrier(jnp.where(is_off, median, 0)[..., 0, :].astype(vectors.dtype))


def _median_of_medians(sample: Array) -> Array:
    """Of threes, ignoring NaNs. The result is one of the sample's values."""
    while sample.shape[-2] > 1:
        a, b, c = jnp.split(sample, 3, axis=-2)
        sample = jnp.fmax(jnp.fmin(a, b), jnp.fmin(jnp.fmax(a, b), c))
    return sample


def _product(queries: Array, vectors: Array, precision: lax.Precision) -> Array:
    clouds = tuple(range(vectors.ndim - 2))
    axes = ((queries.ndim - 1,), (vectors.ndim - 1,)), (clouds, clouds)
    wide = jnp.float64 if vectors.dtype == jnp.float64 else jnp.float32
    return lax.dot_general(queries, vectors, axes, precision, wide).astype(jnp.float32)


def direct(options: Search, problem: Problem, queries: Array, chunk: Chunk) -> Arrays:
    """Scores every pair."""
    vectors = chunk.sliced()
    allowed = None if chunk.allowed is None else chunk.for_rows(queries, chunk.allowed)
    # On a CPU, a thin product sums the last vectors in another order, and copies would not tie.
    thin = (1, 1) if problem.is_gpu else (4, plans.MOST_DIFFERENCED)
    if options.is_l2 or problem.queries <= thin[0] or problem.d <= thin[1]:
        scores = exact(
            options.metric, problem.is_gpu, queries[..., None, :], chunk.for_rows(queries, vectors)
        )
        return options.best(scores, None, allowed)
    queries = lax.optimization_barrier(queries)  # The host would fold constants to other NaNs.
    queries, vectors = (queries, vectors) if problem.is_half else widened(queries, vectors)
    if allowed is not None or vectors.dtype == jnp.float64:
        return options.best(_product(queries, vectors, lax.Precision.HIGHEST), None, allowed)
    # A GPU's sums start from +0, and its NaNs are positive. So negated products are keys already.
    sides = (queries, -vectors) if problem.n < problem.queries else (-queries, vectors)
    costs = _product(*sides, lax.Precision.HIGHEST)
    costs = lax.platform_dependent(
        costs, cuda=lambda it: it, default=partial(as_keys, for_nan=jnp.nan)
    )
    costs, indices = options.least(costs, options.k, True)
    return [as_keys(-costs, jnp.nan), indices]


def bounds(
    problem: Problem, queries: Array, chunk: Chunk, centre: Array | None, width: Any
) -> Bounds:
    """A bound for each vector, and NaNs up to `width`. With the kernels, the product is rounded."""
    rounds, is_l2 = problem.has_kernels, problem.metric == "l2"
    is_narrow = rounds and is_l2 and problem.is_half and problem.dtype == "bfloat16"
    dtype, bits = ("bfloat16", 7) if is_narrow else ("float32", 10)  # The second is read as TF32.
    # The product, the lengths and the exact scores may each be summed in any order.
    weights = reach_terms((4 * problem.d + 64) * 2.0**-23, rounds)

    def rounded(x: Array) -> Array:
        return lax.reduce_precision(x, 8, bits) if rounds else x  # XLA would drop a cast.

    def prepared(x: Array) -> list[Array]:
        """The rows to multiply, their squared lengths, and their squared reaches."""
        if centre is not None:
            x = jnp.subtract(*widened(x, chunk.for_rows(x, centre)))
        x = x.astype(jnp.float32)
        kept = rounded(x if is_l2 else jnp.where(abs(x) <= _MOST_VECTOR**0.5, x, 0))
        square = jnp.square(x).sum(axis=-1)
        loss = weights["by_loss"] * jnp.square(x - kept).sum(axis=-1) if rounds else 0
        return [kept, square, weights["by_square"] * square + loss + _UNDERFLOW]

    vectors, square, reach = prepared(chunk.sliced())
    unbounded = jnp.where((square > _MOST_VECTOR) & (not is_l2), _ALWAYS, jnp.nan)
    biases = jnp.maximum((square - reach) / 2 if is_l2 else -jnp.sqrt(reach), _ALWAYS)
    biases = jnp.where(square <= _MOST_VECTOR, biases, unbounded)
    biases = biases if chunk.allowed is None else jnp.where(chunk.allowed, biases, jnp.nan)
    padding = width - chunk.length
    biases = plain.pad(biases, padding, jnp.nan)
    vectors = jnp.pad(vectors, [(0, 0)] * (vectors.ndim - 2) + [(0, padding), (0, 0)])

    kept, square, reach = prepared(queries)
    zeros, ones = jnp.zeros_like(square), jnp.ones_like(square)
    if is_l2:
        factor, slope, offset, least = ones, ones / 2, (reach - square) / 2, zeros
    else:  # A power of two folds into the queries exactly. This one is under 1 / reach.
        factor = slope = ((253 - (jnp.sqrt(reach).view(jnp.int32) >> 23)) << 23).view(jnp.float32)
        offset, least = zeros, jnp.where((queries == 0).all(axis=-1), zeros, -jnp.inf)
    offset = jnp.where(square <= _MOST_QUERY, offset, jnp.nan)
    lines = jnp.stack([factor, slope, offset, jnp.where(square >= 0, least, jnp.nan)], axis=-1)
    precision = lax.Precision.HIGH if rounds else lax.Precision.HIGHEST
    queries = kept * -factor[..., None]
    if not rounds or problem.queries < problem.d:
        products = _product(queries.astype(dtype), vectors.astype(dtype), precision)
        return Bounds(products + chunk.for_rows(queries, biases), None, lines)

    # A GPU would add the biases in a pass of their own. So they join the product, in three parts.
    def extended(rows: Array, *columns: Array) -> Array:
        rows = jnp.concatenate([rows, jnp.stack(columns, axis=-1)], axis=-1).astype(dtype)
        return plain.pad(rows, -rows.shape[-1] % 8, 0)

    high = rounded(biases)
    middle = rounded(biases - high)
    vectors = extended(vectors, high, middle, rounded(biases - high - middle))
    return Bounds(_product(extended(queries, ones, ones, ones), vectors, precision), None, lines)


def refine(
    options: Search, problem: Problem, listed: int, queries: Array, chunk: Chunk, found: Bounds
) -> Arrays:
    """Scores the vectors with the least bounds. A query for which others may win is rescued."""
    clouds, keys = chunk.vectors.ndim - 2, as_keys(found.least, jnp.nan)
    least, places = options.least(keys, listed, False)
    assert found.lines is not None
    _, slope, offset, _ = jnp.unstack(found.lines, axis=-1)

    def best_of(places: Array) -> Arrays:
        # Index order breaks ties. The kernels sort fastest if the high bits differ.
        shift = 31 - (problem.n + listed + 8).bit_length()
        places = options.least(places << shift, listed, True)[0] >> shift
        allowed = (places >= 0) & (places < chunk.length)
        if chunk.allowed is not None:
            allowed &= take(chunk.allowed, clouds, places)
        rows = take(chunk.vectors, clouds, places + (0 if chunk.start is None else chunk.start))
        return options.best(
            exact(options.metric, problem.is_gpu, queries[..., None, :], rows), places, allowed
        )

    def attempt(state: Any) -> Any:
        """The second has the rescued winners. One piece of code scores both, so that copies tie."""
        number, is_hard, _ = state
        results = best_of(_rescued(options, problem, queries, chunk, is_hard, places))
        cost = results[0][..., -1] if options.is_l2 else -results[0][..., -1]
        most = jnp.maximum(slope * cost + offset, _ALWAYS / 2)
        is_hard = (least <= most[..., None]).all(axis=-1) | jnp.isnan(most) | ~(cost < _MOST_COST)
        return number + 1, is_hard, results

    def goes_on(state: Any) -> Array:
        return (state[0] == 0) | ((state[0] == 1) & state[1].any())

    first = jnp.int32(0), jnp.zeros_like(slope, bool), options.missing(queries)
    return lax.while_loop(goes_on, attempt, first)[2]


def _rescued(
    options: Search, problem: Problem, queries: Array, chunk: Chunk, is_hard: Array, places: Array
) -> Array:
    """Replaces the hard queries' candidates by their winners, by scoring all their pairs."""
    *clouds, _, d = chunk.vectors.shape
    count, listed = math.prod(is_hard.shape[len(clouds) :]), places.shape[-1]
    is_hard, queries = is_hard.reshape(*clouds, count), queries.reshape(*clouds, count, d)
    order, hard = jnp.argsort(~is_hard), is_hard.sum(axis=-1, dtype=jnp.int32).max()
    fitting = plans.PART_BYTES // (problem.clouds * problem.n * (8 * d + 24))
    size = jax.core.min_dim(count, min(max(fitting, 1), _MOST_RESCUED))  # From each cloud at once.
    put = plain.over_rows(lambda array, rows, new: array.at[rows].set(new), len(clouds))

    def step(number: Array, places: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(order, number * size, size, -1)
        _, winners = direct(options, problem, take(queries, len(clouds), rows), chunk)
        return put(places, rows, plain.pad(winners, listed - options.k, -1))

    flat = places.reshape(*clouds, count, listed)
    return lax.fori_loop(jnp.int32(0), (hard + size - 1) // size, step, flat).reshape(places.shape)
