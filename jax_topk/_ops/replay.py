"""`route` with given experts: `pick` and then plain JAX, whose gradient ends in `scatter`."""

import jax.numpy as jnp
from jax import Array

from jax_topk._ops import sharding
from jax_topk._ops.route import Routing
from jax_topk._ops.topk.scatter import Dense, pick
from jax_topk._reference import plain, router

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
    """In float32. `scatter` needs distinct indices, so a repeated expert is picked only once."""
    if experts.shape[-1] > _MOST_COMPARED:
        return plain.gather(logits.astype(jnp.float32), experts, gaps=True)
    same = experts[..., None] == experts[..., None, :]
    places = plain.places_in_row(experts)
    is_repeat = (same & (places[..., None] > places[..., None, :])).any(axis=-1)
    dense = Dense(logits.shape[-1], options.dispatch, gaps=True)
    (once,) = pick(dense, dense=logits, indices=jnp.where(is_repeat, -1, experts))
    return jnp.where(same, once[..., None, :].astype(jnp.float32), 0).sum(axis=-1)
