"""Top-k along an unsharded last axis, joined to the backward kernel by a `jax.custom_vjp`."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk import _plain
from jax_topk._primitives import named_topk, scatter_p


class Options(NamedTuple):
    k: int
    softmax: bool
    smallest: bool
    forward_mode: bool
    implementation: str | None


def _select(options: Options, x: Array, select_by: Array | None) -> tuple[Array, Array]:
    k, softmax, smallest, _, implementation = options
    rank = partial(named_topk, k=k, smallest=smallest, implementation=implementation)
    if select_by is None:
        return rank(x, softmax=softmax)
    _, indices = rank(select_by, softmax=False)
    values = _plain.gather(x, indices)
    return (_plain.normalize(values) if softmax else values), indices


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _select_with_kernel_gradient(
    options: Options, x: Array, select_by: Array | None
) -> tuple[Array, Array]:
    return _select(options, x, select_by)


def _forward(
    options: Options, x: Array, select_by: Array | None
) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
    values, indices = _select(options, x, select_by)
    # Carries N, which may be symbolic, and the dtype that was ranked, but no data.
    ranked = jnp.empty((0, x.shape[-1]), (x if select_by is None else select_by).dtype)
    return (values, indices), (ranked, indices, values)[: 3 if options.softmax else 2]


def _backward(
    options: Options, residuals: tuple[Array, ...], cotangents: tuple[Array, Array]
) -> tuple[Array, None]:
    (ranked, *saved), cotangent = residuals, cotangents[0]
    gradient = scatter_p.bind(
        cotangent,
        *saved,
        n=ranked.shape[-1],
        implementation=options.implementation,
        warn=ranked.dtype != cotangent.dtype,
    )
    return gradient, None


_select_with_kernel_gradient.defvjp(_forward, _backward)


def topk(options: Options, x: Array, select_by: Array | None) -> tuple[Array, Array]:
    if select_by is not None:
        select_by = lax.stop_gradient(select_by)
        # These fold away, and leave both arrays with the same sharding and varying axes.
        x, select_by = (
            jnp.where(True, x, jnp.zeros_like(select_by, x.dtype)),
            jnp.where(True, select_by, jnp.zeros_like(x, select_by.dtype)),
        )
    if options.forward_mode or not jnp.issubdtype(x.dtype, jnp.floating):
        return _select(options, x, select_by)
    return _select_with_kernel_gradient(options, x, select_by)
