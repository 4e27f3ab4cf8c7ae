"""The plain JAX path, along the last axis. This file has `topk`, and what the others use too."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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


def topk_in_ranges(
    x: Array, k: int, smallest: bool, platform: str | None, first: Array, length: Array
) -> tuple[Array, Array]:
    """Each range moves to the start of its row, so that the padding after it loses every tie.

    The values of missing winners are left to `finish`.
    """
    bits = pad(_bits.encode(x), max(k - x.shape[-1], 0), 0)
    columns = places_in_row(bits)
    moved = gather(bits, jnp.where(columns < length, columns + first, -1), gaps=True)
    last = jnp.iinfo(bits.dtype).max if smallest else -1
    padded = lax.bitcast_convert_type(
        jnp.where(columns < length, moved, last), f"float{8 * bits.dtype.itemsize}"
    )
    values, places = topk(padded, k, smallest, platform)
    indices = jnp.where(places < length, places + first, -1)
    return _bits.decode(_bits.encode(values), x.dtype), indices


def places_in_row(x: Array) -> Array:
    """0, 1, 2 and so on, with as many axes as x."""
    return lax.broadcasted_iota(jnp.int32, (*[1] * (x.ndim - 1), x.shape[-1]), x.ndim - 1)


def over_rows(function: Callable[..., Array], axes: int) -> Callable[..., Array]:
    return over_rows(jax.vmap(function), axes - 1) if axes else function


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
    padded = pad(keys, -n % size, jnp.iinfo(keys.dtype).min)
    groups = padded.reshape(*batch, padded.shape[-1] // size, size)
    best = jnp.sort(_topk_by_groups(groups.max(axis=-1), k)[1], stable=False)
    candidates = jnp.take_along_axis(groups, best[..., None], axis=-2, mode="promise_in_bounds")
    values, places = top_k(candidates.reshape(*batch, k * size), k)
    return values, gather(best, places // size) * size + places % size


def pad(x: Array, count: int, value: float) -> Array:
    return lax.pad(x, jnp.array(value, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(0, count, 0)])


def widen(x: Array) -> Array:
    return x if x.dtype == jnp.float64 else x.astype(jnp.float32)


def _last(dtype: Any, smallest: bool) -> Array:
    """The infinity that ranks last, or if the dtype has none, its extreme."""
    if dtype == jnp.bool:
        return jnp.array(smallest)
    limits = _bits.limits(dtype)
    if _bits.is_floating(dtype) and np.isinf(np.array(np.inf, np.float32).astype(dtype)):
        return jnp.array(np.inf if smallest else -np.inf, dtype)
    return jnp.array(limits.max if smallest else limits.min, dtype)


def finish(values: Array, indices: Array | None, softmax: bool, smallest: bool) -> Array:
    """Takes any softmax, in float32 or wider. Given `indices`, it fills in the missing winners."""
    if not softmax:
        if indices is None:
            return values
        return jnp.where(indices < 0, _last(values.dtype, smallest), values)
    logits = widen(values)
    if indices is None:
        return jax.nn.softmax(logits).astype(values.dtype)
    empty = indices[..., :1] < 0  # Such a row gets zeros, with no NaN on the way.
    logits = jnp.where(empty, 0, jnp.where(indices < 0, -jnp.inf, logits))
    return jnp.where(indices < 0, 0, jax.nn.softmax(logits)).astype(values.dtype)


def through_softmax(vector: Array, weights: Array | None) -> Array:
    """Applies the softmax's Jacobian, which is symmetric, at the point that gave any `weights`."""
    if weights is None:
        return vector
    g, p = widen(vector), widen(weights)
    return (p * (g - jnp.sum(g * p, axis=-1, keepdims=True))).astype(vector.dtype)


def gather(x: Array, indices: Array, gaps: bool = False) -> Array:
    """With `gaps`, an index of -1 gives zero."""
    if 0 in (x.shape[-1], indices.shape[-1]):
        return pad(x[..., :0], indices.shape[-1], 0)
    last = (x.ndim - 1,)
    batch = tuple(range(x.ndim - 1))
    axes = lax.GatherDimensionNumbers((), last, last, batch, batch)
    mode = "fill" if gaps else "promise_in_bounds"
    how = {"unique_indices": not gaps, "mode": mode, "fill_value": np.zeros((), x.dtype).item()}
    return lax.gather(x, indices[..., None], axes, (1,) * x.ndim, **how)


def scatter(values: Array, indices: Array, n: int, gaps: bool) -> Array:
    """The transpose of `gather`."""
    # Padding, unlike a new array, keeps the sharding and the varying axes.
    zeros = pad(jnp.zeros_like(values), n - values.shape[-1], 0)
    return jax.linear_transpose(lambda x: gather(x, indices, gaps), zeros)(values)[0]
