"""The same functions in plain JAX, along the last axis."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.lax import top_k  # Bound now: users may assign our functions to `jax.lax.top_k`.

from jax_topk import _bits

_LEAST_GROUP = 4  # Smaller groups save less sorting than their extra passes cost.
_MOST_GROUP = 64  # Larger groups make fewer rounds, but longer sorts.


def topk(x: Array, k: int, smallest: bool, platform: str | None) -> tuple[Array, Array]:
    """Each back end gets what it selects both quickly and in total order."""
    bits = _bits.encode(x)
    if smallest:
        bits = _bits.flip_sign(bits)
    if bits.dtype.itemsize == 8 or platform in ("cuda", "rocm"):
        # XLA's GPU kernel for floats misplaces negative NaNs, so rank integers.
        keys, indices = _topk_by_groups(_bits.ordered(bits), k)
        bits = _bits.ordered(keys)
    elif platform == "cpu" and x.dtype != jnp.float32:
        # The CPU selects without sorting only for float32.
        shift = 32 - 8 * bits.dtype.itemsize
        wide, indices = _topk_as(bits.astype(jnp.int32) << shift, k, jnp.float32)
        bits = (wide >> shift).astype(bits.dtype)
    elif x.dtype.name in ("float32", "bfloat16", "float16"):
        bits, indices = _topk_as(bits, k, x.dtype)
    else:
        keys, indices = top_k(_bits.ordered(bits), k)
        bits = _bits.ordered(keys)
    return _bits.decode(_bits.flip_sign(bits) if smallest else bits, x.dtype), indices


def _topk_as(bits: Array, k: int, dtype: jax.typing.DTypeLike) -> tuple[Array, Array]:
    values, indices = top_k(lax.bitcast_convert_type(bits, dtype), k)
    return lax.bitcast_convert_type(values, bits.dtype), indices


def _topk_by_groups(keys: Array, k: int) -> tuple[Array, Array]:
    """XLA sorts integers to select them, so this gives it little to sort.

    The best k groups of adjacent keys hold the winners. Padding ranks last, and the groups are
    taken in index order, so ties fall as in the whole row.
    """
    *batch, n = keys.shape
    fixed = not jax.export.is_symbolic_dim(n) and not jax.export.is_symbolic_dim(k)
    if not fixed or not 0 < k * _LEAST_GROUP**2 <= n:
        values, indices = top_k(keys, k)
        return values, indices
    size = min(2 ** round(math.log2(n / k) / 2), _MOST_GROUP)
    padded = _pad(keys, -n % size, jnp.iinfo(keys.dtype).min)
    groups = padded.reshape(*batch, padded.shape[-1] // size, size)
    best = jnp.sort(_topk_by_groups(groups.max(axis=-1), k)[1], stable=False)
    candidates = jnp.take_along_axis(groups, best[..., None], axis=-2, mode="promise_in_bounds")
    values, places = top_k(candidates.reshape(*batch, k * size), k)
    return values, gather(best, places // size) * size + places % size


def _pad(x: Array, count: int, value: int) -> Array:
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, count, 0)])


def _widen(x: Array) -> Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def normalize(values: Array) -> Array:
    """The softmax, in float32 or wider, rounded once."""
    return jax.nn.softmax(_widen(values), axis=-1).astype(values.dtype)


def through_softmax(vector: Array, weights: Array | None) -> Array:
    """Applies the softmax's Jacobian, which is symmetric, at the point that gave any `weights`."""
    if weights is None:
        return vector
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
    zeros = _pad(jnp.zeros_like(values), n - values.shape[-1], 0)
    return jax.linear_transpose(lambda x: gather(x, indices), zeros)(values)[0]
