"""The arithmetic of `nearest`, in plain JAX.

`vectors` is (*clouds, n, d) and `queries` is (*clouds, *rows, d). A *score* is what the user gets.
A *cost* only ranks, and the least wins. A *key* is either, made fit for the total order of `topk`.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk._reference import plain

MOST_DIFFERENCED = 8  # Up to this d, "l2" is always ranked by differences.
_FOLD = 8  # Terms that are added by name, since XLA would give each of them its own thread.
_MOST_AVERAGED = 1e18  # A larger element could make every square overflow, through the mean.


def widely(operation: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    dtype = jnp.float64 if jnp.float64 in (a.dtype, b.dtype) else jnp.float32
    return operation(a.astype(dtype), b.astype(dtype))


def scores(metric: str, queries: Array, vectors: Array) -> Array:
    """Directly, along the last axis of two arrays that broadcast together."""
    terms = _terms(metric, queries, vectors)
    *rows, d = terms.shape
    if d <= _FOLD:
        return _by_name(terms).astype(jnp.float32)
    sums = _by_name(terms.reshape(*rows, d // _FOLD, _FOLD)) if folds(d) else _rounded(terms)
    return sums.sum(axis=-1).astype(jnp.float32)


def scores_together(metric: str, queries: Sequence[Array], vectors: Array) -> list[Array]:
    """`scores` for several arrays of queries, in one sum. A GPU reads the vectors once for it."""
    terms = [_rounded(_terms(metric, it, vectors)) for it in queries]
    zeros = [jnp.zeros((), it.dtype) for it in terms]
    return lax.reduce(terms, zeros, partial(jax.tree.map, jnp.add), [terms[0].ndim - 1])


def _terms(metric: str, queries: Array, vectors: Array) -> Array:
    terms = widely(jnp.subtract if metric == "l2" else jnp.multiply, queries, vectors)
    return jnp.square(terms) if metric == "l2" else terms


def _by_name(terms: Array) -> Array:
    return reduce(operator.add, map(_rounded, jnp.unstack(terms, axis=-1)))


def _rounded(terms: Array) -> Array:
    """A compiler may fuse a product into the sum for only some vectors, and copies would not tie.

    It cannot do so through a selection.
    """
    return jnp.where(jnp.isnan(terms), -terms, terms)


def folds(d: int) -> bool:
    """Whether a GPU adds up this many terms at full speed. Others waste most of a warp."""
    return d <= _FOLD or d.bit_count() == 1


def as_keys(x: Array, for_nan: Array | float) -> Array:
    """Makes both zeros one, and every NaN one that ranks last."""
    return jnp.where(jnp.isnan(x), for_nan, jnp.where(x == 0, 0, x))


def take(vectors: Array, firsts: Array, size: int = 1) -> Array:
    """For each query, `size` vectors of its own cloud from each of its `firsts` on."""
    clouds = vectors.ndim - 2
    d = vectors.shape[-1]
    rank = firsts.ndim - clouds
    axes = lax.GatherDimensionNumbers((rank, rank + 1), (), (0,))
    gather = partial(lax.gather, dimension_numbers=axes, slice_sizes=(size, d), mode="clip")
    taken = plain.over_rows(gather, clouds)(vectors, firsts[..., None])
    return taken.reshape(*firsts.shape[:-1], firsts.shape[-1] * size, d)


def center(vectors: Array, axis_name: Hashable | None) -> Array:
    """The mean, without bad elements. Integers get an integer, which keeps their ties exact."""
    sums = lax.platform_dependent(vectors, cuda=partial(_sums, True), default=partial(_sums, False))
    total, count, fractions = sums if axis_name is None else lax.psum(sums, axis_name)
    mean = total / jnp.maximum(count, 1)
    return jnp.where(fractions > 0, mean, jnp.round(mean))


def _sums(in_one_pass: bool, vectors: Array) -> list[Array]:
    """Of each column's good elements: their total, their count, and whether any has a fraction."""
    counts = abs(vectors) <= _MOST_AVERAGED
    good = jnp.where(counts, vectors, 0)
    fractions = (good != jnp.round(good)).any(axis=0).astype(good.dtype)
    if not in_one_pass:
        # A CPU writes out what it adds up. Needing the total, the count can reuse its memory.
        total = good.sum(axis=0)
        return [
            total,
            (counts & jnp.isfinite(total)[None]).sum(axis=0, dtype=good.dtype),
            fractions,
        ]
    both = lax.complex(good, counts.astype(good.dtype)).sum(axis=0)  # A GPU fuses two, not three.
    return [both.real, both.imag, fractions]
