"""Runs a function on a part of the queries at a time, which bounds its temporaries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk._plans.problem import ceil_div

_UNITS = 1, 8, 32  # A product is fastest on a multiple of the last, and of the second at least.
_is_symbolic = jax.export.is_symbolic_dim


def _shares_of(size: Any) -> int:
    """The most devices that XLA may have spread an axis of this size over."""
    return 1 if _is_symbolic(size) else math.gcd(size, jax.device_count())


def in_parts(
    function: Callable[..., Any],
    most: int,
    cuts_clouds: bool,
    by_query: Sequence[Array],
    by_cloud: Sequence[Any],
) -> Any:
    """`function(*by_query, *by_cloud)`, on at most `most` queries at once.

    The arrays of `by_query` and the results have one axis after the queries' leading ones. Those of
    `by_cloud` start with the clouds' axes, and the first is the vectors. Cutting those axes copies
    the vectors, so it needs `cuts_clouds`.
    """
    shape = by_query[0].shape[:-1]
    clouds = by_cloud[0].ndim - 2
    cuts = _cuts(shape, clouds, most, cuts_clouds)

    def from_axis(axis: int, by_query: Any, by_cloud: Any) -> Any:
        if axis == len(shape):
            return function(*by_query, *by_cloud)
        cut = cuts[axis]
        if cut.is_whole:
            return from_axis(axis + 1, by_query, by_cloud)

        def part(step: Array) -> Any:
            def cut_all(arrays: Any) -> Any:
                return jax.tree.map(lambda it: cut.take(it, step), arrays)

            return from_axis(
                axis + 1, cut_all(by_query), cut_all(by_cloud) if axis < clouds else by_cloud
            )

        return jax.tree.map(cut.join, lax.map(part, jnp.arange(cut.steps, dtype=jnp.int32)))

    return from_axis(0, by_query, by_cloud)


class _Cut:
    """An axis as equal shares, each of which gives up to `most` entries to every part.

    XLA may have spread the axis over devices by those shares. Each then keeps its own queries.
    """

    def __init__(self, axis: int, shares: int, length: Any, most: int) -> None:
        self.axis, self.shares, self.length = axis, shares, length
        self.is_whole = not _is_symbolic(length) and length <= most
        unit = 1 if self.is_whole else max(it for it in _UNITS if it <= most)
        self.stride = most = most - most % unit
        self.steps = (length + most - 1) // most
        if not _is_symbolic(length):
            self.stride = ceil_div(length, self.steps * unit) * unit

    def _reshaped(self, array: Array, old: int, *new: Any) -> Array:
        """With `old` axes from this one on replaced by axes of the `new` sizes."""
        return array.reshape(*array.shape[: self.axis], *new, *array.shape[self.axis + old :])

    def take(self, array: Array, step: Array) -> Array:
        """The last part is filled up with copies."""
        width = jax.core.min_dim(self.length, self.stride)
        places = step * self.stride + jnp.arange(width, dtype=jnp.int32)
        apart = self._reshaped(array, 1, self.shares, self.length)
        taken = jnp.take(apart, places, self.axis + 1, mode="clip")
        return self._reshaped(taken, 2, self.shares * width)

    def join(self, parts: Array) -> Array:
        width = jax.core.min_dim(self.length, self.stride)
        parts = jnp.moveaxis(parts, 0, self.axis)
        apart = self._reshaped(parts, 2, self.steps, self.shares, width)
        in_order = jnp.swapaxes(apart, self.axis, self.axis + 1)
        padded = self._reshaped(in_order, 3, self.shares, self.steps * width)
        real = jnp.take(padded, jnp.arange(self.length), self.axis + 1, mode="clip")
        return self._reshaped(real, 2, self.shares * self.length)


def _cuts(shape: Sequence[Any], clouds: int, most: int, cuts_clouds: bool) -> dict[int, _Cut]:
    """A cloud's queries stay together if they can, and short axes before long ones."""
    shares = [_shares_of(size) for size in shape]
    if math.prod(shares) > most:
        shares = [1] * len(shape)

    def turn(axis: int) -> tuple[bool, float]:
        is_late = (axis < clouds) == cuts_clouds
        return is_late, math.inf if _is_symbolic(shape[axis]) else shape[axis]

    cuts = {}
    left = most // math.prod(shares)
    for axis in sorted(range(len(shape)), key=turn):
        length = shape[axis] // shares[axis]
        is_kept = axis < clouds and not cuts_clouds and not _is_symbolic(length)
        cuts[axis] = _Cut(axis, shares[axis], length, length if is_kept else left)
        left = max(left // cuts[axis].stride, 1)
    return cuts
