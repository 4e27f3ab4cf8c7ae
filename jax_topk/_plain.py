"""The same functions in plain JAX, along the last axis."""

import jax
import jax.numpy as jnp
from jax import Array, lax

_BIT_RANKED = ("float16", "bfloat16", "float32", "float64")


def topk(x: Array, k: int, softmax: bool, smallest: bool, on_cpu: bool) -> tuple[Array, Array]:
    if x.dtype.name in _BIT_RANKED:
        values, indices = _topk_of_bits(x, k, smallest, on_cpu)
    elif smallest:
        floating = jnp.issubdtype(x.dtype, jnp.floating)
        _, indices = lax.top_k(-x.astype(jnp.float32) if floating else ~x, k)
        values = gather(x, indices)
    else:
        values, indices = lax.top_k(x, k)
    return (normalize(values) if softmax else values), indices


def _topk_of_bits(x: Array, k: int, smallest: bool, on_cpu: bool) -> tuple[Array, Array]:
    """Ranks bit patterns, so that no back end's handling of NaNs or denormals shows."""
    width = 8 * x.dtype.itemsize
    integer = jnp.dtype(f"int{width}")
    flip = integer.type(jnp.iinfo(integer).min if smallest else 0)
    bits = lax.bitcast_convert_type(x, integer) ^ flip
    if on_cpu and width <= 32:
        # The CPU selects without sorting only for float32, and does so in total order.
        widened = lax.bitcast_convert_type(bits.astype(jnp.int32) << (32 - width), jnp.float32)
        _, indices = lax.top_k(widened, k)
    else:
        _, indices = lax.top_k(bits ^ ((bits >> (width - 1)) & jnp.iinfo(integer).max), k)
    return lax.bitcast_convert_type(gather(bits, indices) ^ flip, x.dtype), indices


def _widen(x: Array) -> Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def normalize(values: Array) -> Array:
    """The softmax, in float32 or wider, rounded once."""
    return jax.nn.softmax(_widen(values), axis=-1).astype(values.dtype)


def through_softmax(vector: Array, weights: Array) -> Array:
    """Applies the softmax's Jacobian, which is symmetric, at the point that gave `weights`."""
    g, p = _widen(vector), _widen(weights)
    return (p * (g - jnp.sum(g * p, axis=-1, keepdims=True))).astype(vector.dtype)


def gather(x: Array, indices: Array) -> Array:
    if indices.shape[-1] == 0:
        return x[..., :0]
    last, batch = (x.ndim - 1,), tuple(range(x.ndim - 1))
    axes = lax.GatherDimensionNumbers((), last, last, batch, batch)
    mode = lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return lax.gather(x, indices[..., None], axes, (1,) * x.ndim, unique_indices=True, mode=mode)


def scatter(values: Array, indices: Array, n: int) -> Array:
    """The transpose of `gather`."""
    # Padding, unlike a new array, keeps the sharding and the varying axes.
    padding = [(0, 0, 0)] * (values.ndim - 1) + [(0, n - values.shape[-1], 0)]
    zeros = lax.pad(jnp.zeros_like(values), jnp.zeros((), values.dtype), padding)
    return jax.linear_transpose(lambda x: gather(x, indices), zeros)(values)[0]
