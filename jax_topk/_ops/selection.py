"""Top-k along an unsharded last axis, joined to the backward kernel by a `jax.custom_vjp`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_topk import _bits
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.primitives import Dense, Selection, named_select, pick, scatter
from jax_topk._reference import plain

Winners = tuple[Array, Array]  # Values and indices.


class Options(NamedTuple):
    k: int
    softmax: bool
    smallest: bool
    forward_mode: bool
    dispatch: Dispatch


def _winners(options: Options, x: Array, indices: Array | None) -> Winners:
    if indices is None:
        selection = Selection(options.k, options.softmax, options.smallest, options.dispatch)
        return named_select(selection, x=x)
    (values,) = pick(Dense(x.shape[-1], options.dispatch), dense=x, indices=indices)
    return (plain.normalize(values) if options.softmax else values), indices


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _winners_with_vjp(options: Options, _: Dense, x: Array, indices: Array | None) -> Winners:
    return _winners(options, x, indices)


def _forward(
    options: Options, _: Dense, x: Array, indices: Array | None
) -> tuple[Winners, dict[str, Array | None]]:
    values, indices = _winners(options, x, indices)
    return (values, indices), {"indices": indices, "weights": values if options.softmax else None}


def _backward(
    _: Options, dense: Dense, saved: dict[str, Array | None], cotangents: Winners
) -> tuple[Array, None]:
    return scatter(dense, cotangent=cotangents[0], **saved)[0], None


_winners_with_vjp.defvjp(_forward, _backward)


def varying_with(array: Array, other: Array) -> Array:
    """`array`, typed as varying over the `shard_map` axes that `other` varies over."""
    return jnp.where(True, array, jnp.zeros_like(other, array.dtype, shape=()))  # It folds away.


def topk(options: Options, x: Array, indices: Array | None = None) -> Winners:
    """Selects from `x`, or takes the winners at `indices` if another array has chosen them."""
    dispatch = options.dispatch.quiet()
    if indices is not None:
        x, indices, dispatch = varying_with(x, indices), varying_with(indices, x), options.dispatch
    if options.forward_mode or not _bits.is_floating(x.dtype):
        return _winners(options, x, indices)
    return _winners_with_vjp(options, Dense(x.shape[-1], dispatch), x, indices)
