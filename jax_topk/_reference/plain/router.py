"""`route` in plain JAX, around any top-k."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk._reference import plain

_TINY_LOGIT = -17.0  # Below it, softplus(x) is exp(x) to float32's precision.


class Router(NamedTuple):
    """The static arguments of `route`."""

    k: int
    score: str
    groups: int
    kept_groups: int
    group_top: int
    normalize: bool
    scale: float

    @property
    def is_dense(self) -> bool:
        """Whether the weights depend on every logit, and not only on the chosen ones."""
        return self.score == "softmax" and not self.normalize

    def ranks_logits(self, has_bias: bool) -> bool:
        """A softmax keeps the logits' order, so groups that rank by their best need none."""
        by_best = self.score == "softmax" and self.group_top == 1
        return not has_bias and (self.groups == 1 or by_best)


def choose(
    router: Router, best: Callable[[Array, int], Array], logits: Array, bias: Array | None
) -> Array:
    """The experts. `best(x, k)` gives the indices of a top-k."""
    ranking = logits.astype(jnp.float32)
    if not router.ranks_logits(bias is not None):
        ranking = (
            jax.nn.softmax(ranking)
            if router.score == "softmax"
            else _lifted(router.score, ranking, 0.0)
        )
        ranking = ranking if bias is None else ranking + lax.broadcast_to_rank(bias, ranking.ndim)
    if router.kept_groups == router.groups:
        return best(ranking, router.k)
    grouped = ranking.reshape(
        *ranking.shape[:-1], router.groups, ranking.shape[-1] // router.groups
    )
    values = plain.gather(grouped, best(grouped, router.group_top)).sum(axis=-1)
    kept = (
        best(values, router.kept_groups)[..., None] == plain.places_in_row(values[..., None, :])
    ).any(axis=-2)
    # In bits, so that the dropped groups rank below even -inf, and the others above them.
    bits = lax.bitcast_convert_type(grouped, jnp.int32)
    bits = jnp.where(kept[..., None], jnp.where(bits == -1, -2, bits), -1)
    return best(lax.bitcast_convert_type(bits, jnp.float32).reshape(ranking.shape), router.k)


def _lifted(score: str, x: Array, offset: Array | float) -> Array:
    """The score, times a factor that depends on `offset` alone and is 1 at 0.

    Each branch gets only inputs at which its derivatives are finite.
    """
    if score == "sigmoid":
        low = jnp.where(x < 0, x, offset)
        return jnp.where(x < 0, jnp.exp(low - offset) * jax.nn.sigmoid(-low), jax.nn.sigmoid(x))
    tiny = x < _TINY_LOGIT
    factor = jnp.exp(-jnp.maximum(offset, _TINY_LOGIT) / 2)
    root = jnp.sqrt(jax.nn.softplus(jnp.where(tiny, 0, x))) * factor
    return jnp.where(tiny, jnp.exp((jnp.where(tiny, x, offset) - offset) / 2), root)


def weights(
    router: Router, chosen: Array, logits: Array | None, counted: Array | None = None
) -> Array:
    """Of the chosen logits, in float32. Only a dense router needs all the `logits`.

    Those that are not `counted` must be -inf, and stay out of the sum.
    """
    chosen = jnp.where(chosen == -jnp.inf, jnp.finfo(jnp.float32).min, chosen)
    if logits is not None and router.is_dense:
        wide = logits.astype(jnp.float32)
        peak = lax.stop_gradient(wide.max(axis=-1, keepdims=True))
        shares = jnp.exp(chosen - peak) / jnp.exp(wide - peak).sum(axis=-1, keepdims=True)
    elif router.score == "softmax":
        shares = jax.nn.softmax(chosen, where=counted)
    elif router.normalize:  # Relative to the largest, so that no sum underflows.
        peak = lax.stop_gradient(chosen.max(axis=-1, keepdims=True))
        lifted = _lifted(router.score, chosen, jnp.minimum(peak, 0))
        shares = lifted / lifted.sum(axis=-1, keepdims=True, where=counted)
    else:
        shares = _lifted(router.score, chosen, 0.0)
    return shares * jnp.float32(router.scale)
