"""The derivatives of the winners' scores, to any order and in bounded memory.

A score is a sum of terms, one for each query, winner and column. So is each of its derivatives, and
each transpose of those. They differ in the term, and in the axes that the terms are summed over:

    an array by     has the shape           so its entries sum over
    "winner"        (*clouds, *rows, k)     columns
    "query"         (*clouds, *rows, d)     winners
    "vector"        (*clouds, n, d)         the queries that chose it

One operation does them all. It is a primitive, so that it sees the size of every `vmap`.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_topk._ops.nearest import scores
from jax_topk._ops.nearest.search import batched
from jax_topk._ops.operation import Arrays, Operation
from jax_topk._plans.nearest import method as plans
from jax_topk._reference import plain

_MODELS = {"winner": 0, "query": 1, "vector": 2}  # The operands are indices, queries and vectors.
_is_symbolic = jax.export.is_symbolic_dim


class Sum(NamedTuple):
    metric: str
    result: str = "winner"
    # Each derivative names the factor that it is taken by, and adds a factor: the direction.
    derivatives: tuple[int, ...] = ()
    factors: tuple[str, ...] = ("query", "vector")
    split: tuple[Any, ...] = ()  # While lowering: the mesh axes that the rows are split over.


def _term(metric: str, derivatives: Sequence[int], *factors: Array) -> Array:
    if not derivatives:
        return scores.terms(metric, *factors)
    *earlier, by = derivatives
    *point, direction = factors

    def along(x: Array) -> Array:
        return _term(metric, earlier, *point[:by], x, *point[by + 1 :])

    return jax.jvp(along, (point[by],), (direction,))[1]


def _summed(options: Sum, _: str | None, **operands: Array) -> Arrays:
    """It takes a few of each query's winners at a time. An index of -1 adds nothing."""
    indices, *factors = map(scores.as_given, operands.values())
    model = [indices, *factors][_MODELS[options.result]]
    (*clouds, n, d), k = factors[1].shape, indices.shape[-1]
    wide = scores.widened(*(it.ravel()[:0] for it in factors))[0].dtype
    held = math.prod(indices.shape[:-1]) * d * wide.itemsize * (len(factors) + 1)
    steps = k if _is_symbolic(held) else min(-(-k * held // plans.PART_BYTES), k)
    width = -(-k // steps)
    indices = plain.pad(indices, -k % width, -1)

    def add(first: Any, step: Array, total: Array) -> Array:
        def block(array: Array) -> Array:
            return lax.dynamic_slice_in_dim(array, step * width, width, -1)

        chosen = block(indices)
        views = {
            "winner": lambda it: block(plain.pad(it, -k % width, 0))[..., None],
            "query": lambda it: it[..., None, :],
            "vector": lambda it: scores.take(it, len(clouds), chosen),
        }
        spread = [
            views[by](it).astype(wide) for by, it in zip(options.factors, factors, strict=True)
        ]
        terms = _term(options.metric, options.derivatives, *jnp.broadcast_arrays(*spread))
        terms = jnp.where(chosen[..., None] < 0, 0, terms)
        if options.result == "query":
            return total + terms.sum(axis=-2)
        if options.result == "winner":
            return lax.dynamic_update_slice_in_dim(total, terms.sum(axis=-1), step * width, -1)
        return plain.over_rows(_scatter, len(clouds))(total, chosen - first, terms)

    def total(shape: Sequence[Any], first: Any = 0) -> Array:
        # The loop's state is flat. Otherwise, for the gradient of a transposed table, XLA gives it
        # that layout, and transposes it there and back in every step.
        def add_flat(step: Array, flat: Array) -> Array:
            return add(first, step, flat.reshape(shape)).ravel()

        zeros = jnp.zeros_like(indices, wide, [math.prod(shape)])
        sums = lax.fori_loop(jnp.int32(0), jnp.int32(-(-k // width)), add_flat, zeros)
        return sums.reshape(shape)

    def of_vectors(length: Any, first: Any) -> Array:
        sums = total((*clouds, length, d), first)
        return (lax.psum(sums, options.split) if options.split else sums).astype(model.dtype)

    if options.result == "winner":
        return [total(indices.shape)[..., :k].astype(jnp.float32)]
    if options.result == "query":
        return [total(model.shape).astype(model.dtype)]
    if model.dtype == wide:
        return [of_vectors(n, 0)]
    # Narrow vectors' sums are wider than they are, so those are taken a chunk at a time.
    row_bytes = math.prod(it for it in clouds if not _is_symbolic(it)) * d * wide.itemsize
    most = max(plans.CHUNK_BYTES // row_bytes, 1)
    length = jax.core.min_dim(n, most)

    def with_chunk(number: Array, gradient: Array) -> Array:
        first = jnp.minimum(number * most, n - length)
        return lax.dynamic_update_slice_in_dim(gradient, of_vectors(length, first), first, -2)

    chunks = jnp.int32((n + most - 1) // most)
    return [lax.fori_loop(jnp.int32(0), chunks, with_chunk, jnp.zeros_like(model))]


def _scatter(total: Array, places: Array, terms: Array) -> Array:
    return total.at[places].add(terms, mode="drop", wrap_negative_indices=False)


class _Sums(Operation):
    def on(self, options: Sum, *operands: Array) -> Array:
        return self(options, **{f"x{i}": it for i, it in enumerate(operands)})[0]

    def _result_types(self, *operands: Any, names: Sequence[str], options: Any) -> list[Any]:
        model = operands[_MODELS[options.result]]
        dtype = jnp.dtype(jnp.float32) if options.result == "winner" else model.dtype
        return [model.update(dtype=dtype, weak_type=False)]

    def _batch(self, axis: Any, operands: Arrays, dims: Sequence[Any], **params: Any) -> Any:
        """A mapped axis is one of queries if it leaves all that is by vector alone."""
        options, place = params["options"], 0
        if all(it is None for it in dims):
            return [self.on(options, *operands)], [None]
        pairs = list(zip(("winner", *options.factors), dims, strict=True))
        if options.result != "vector" and all(at is None for by, at in pairs if by == "vector"):
            dims = [False if by == "vector" else at for by, at in pairs]
            place = operands[2].ndim - 2
        return [self.on(options, *batched(axis, operands, dims, place))], [place]

    def lower(self, platform: str | None, ctx: Any, *operands: Any, **params: Any) -> Any:
        indices, _, vectors, *_ = ctx.avals_in
        split = tuple(jax.tree.leaves(tuple(indices.sharding.spec)[vectors.ndim - 2 :]))
        options = params["options"]._replace(split=split)
        return super().lower(platform, ctx, *operands, names=params["names"], options=options)


_sums = _Sums("jax_topk_winner_sums", lambda *_: [], _summed)


def _tangent(options: Sum, operands: Sequence[Array], directions: Sequence[Any]) -> Array:
    """From a direction for each factor, or None where it is zero."""
    parts = []
    for by, direction in enumerate(directions):
        if direction is not None:
            derivatives, factors = (
                (*options.derivatives, by),
                (*options.factors, options.factors[by]),
            )
            derived = options._replace(derivatives=derivatives, factors=factors)
            parts.append(_sums.on(derived, *operands, direction))
    return reduce(jnp.add, parts)


def _jvp(options: Sum, primals: Any, tangents: Any) -> Any:
    _, *directions = (None if isinstance(it, ad.Zero) else it for it in tangents.values())
    operands = list(primals.values())
    return [_sums.on(options, *operands)], [_tangent(options, operands, directions)]


def _transpose(cotangents: Any, *operands: Any, names: Any, options: Sum) -> list[Any]:
    """A term is proportional to its last direction, so that trades places with the result."""
    *others, direction = options.factors
    turned = options._replace(result=direction, factors=(*others, options.result))
    pulled = _sums.on(turned, *operands[:-1], ad.instantiate_zeros(*cotangents))
    return [*[None] * len(operands[:-1]), pulled]


_sums.define_jvp(_jvp)
ad.primitive_transposes[_sums.primitive] = _transpose


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def attach(metric: str, queries: Array, vectors: Array, found: Array, indices: Array) -> Array:
    """The scores that were `found`, with their derivatives. One that is not finite has none."""
    return found


@partial(attach.defjvp, symbolic_zeros=True)
def _attach_jvp(metric: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    queries, vectors, found, indices = primals
    operands = jnp.where(jnp.isfinite(found), indices, -1), queries, vectors
    directions = [None if isinstance(it, SymbolicZero) else it for it in tangents[:2]]
    return attach(metric, *primals), _tangent(Sum(metric), operands, directions)
