"""`route` with given experts: `pick` and then plain JAX, whose gradient ends in `scatter`."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

from jax_topk._ops import sharding
from jax_topk._ops.route import Routing
from jax_topk._ops.topk.scatter import Dense, pick
from jax_topk._reference import plain
from jax_topk._reference.plain import router

_MOST_COMPARED = 32  # Past this k, comparing all pairs of experts costs more than XLA's scatter.


def weights(options: Routing, logits: Array, experts: Array) -> Array:
    logits, columns = sharding.rows_and_columns(logits, {}, experts=experts)
    experts = columns["experts"]
    real = (experts >= 0) & (experts <= logits.shape[-1] - 1)
    has_any = real.any(axis=-1, keepdims=True)
    if options.router.is_dense:  # Its gradient's two terms add up before they are rounded.
        logits = logits.astype(jnp.float32)
    chosen = jnp.where(real, _logits_of(options, logits, jnp.where(real, experts, -1)), -jnp.inf)
    shares = router.weights(options.router, chosen, jnp.where(has_any, logits, 0), real | ~has_any)
    return jnp.where(real, shares, 0)


def _logits_of(options: Routing, logits: Array, experts: Array) -> Array:
    """In float32."""
    if experts.shape[-1] > _MOST_COMPARED:
        return plain.gather(logits.astype(jnp.float32), experts, gaps=True)
    return _pick_with_repeats(Dense(logits.shape[-1], options.dispatch, gaps=True), logits, experts)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _pick_with_repeats(dense: Dense, logits: Array, experts: Array) -> Array:
    return pick(dense, dense=logits, indices=experts)[0].astype(jnp.float32)


@_pick_with_repeats.defjvp
def _pick_each_once(
    dense: Dense, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The tangent's transpose is a `scatter`, which needs distinct indices."""
    _, experts = primals
    (once,) = pick(dense, dense=tangents[0], indices=jnp.where(_is_repeat(experts), -1, experts))
    same = experts[..., None] == experts[..., None, :]
    tangent = jnp.where(same, once[..., None, :].astype(jnp.float32), 0).sum(axis=-1)
    return _pick_with_repeats(dense, *primals), tangent


def _is_repeat(experts: Array) -> Array:
    """Column by column, because XLA would give a reduction a launch of its own."""
    places = plain.places_in_row(experts)
    repeats = [(experts == experts[..., i, None]) & (places > i) for i in range(experts.shape[-1])]
    return reduce(jnp.logical_or, repeats)
