"""The contract in NumPy. It shares no code with the kernels or with the plain JAX path."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
_INFINITIES = -np.inf, np.inf


def bits(x: Array) -> Array:
    return x.view(f"uint{8 * x.dtype.itemsize}")


def _is_integer(x: Array) -> bool:
    return np.issubdtype(x.dtype, np.integer)


def indices(x: Array, k: int, smallest: bool = False, magnitude: bool = False) -> Array:
    """A stable argsort of integers, or of the bit patterns of floats, made monotonic."""
    raw = bits(x)
    sign = raw.dtype.type(1 << (8 * raw.itemsize - 1))
    if _is_integer(x):
        ascending = x
    else:
        ascending = raw & ~sign if magnitude else np.where(raw & sign, ~raw, raw | sign)
    order = np.argsort(ascending if smallest else ~ascending, axis=-1, kind="stable")
    return order[..., :k].astype(np.int32)


def wide(x: Array) -> Array:
    with np.errstate(invalid="ignore"):  # Signalling NaNs.
        return np.asarray(x).astype(np.float64)


def softmax(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        powers = np.exp(wide(values) - wide(values).max(axis=-1, keepdims=True))
        return powers / powers.sum(axis=-1, keepdims=True)


def gradient(cotangent: Array, winners: Array, n: int, weights: Array | None = None) -> Array:
    """The dense gradient in float64, through the softmax that gave `weights` if there was one."""
    sparse = wide(cotangent)
    if weights is not None:
        sparse = wide(weights) * (sparse - (sparse * wide(weights)).sum(axis=-1, keepdims=True))
    dense = np.zeros((*sparse.shape[:-1], n))
    np.put_along_axis(dense, winners, sparse, axis=-1)
    return dense


def check_close(actual: Array, exact: Array, scale: Array | float = 0.0) -> None:
    """Raises unless `actual` is `exact` after float32 arithmetic and one rounding.

    `scale` is the size of the terms that may have cancelled.
    """
    info = jnp.finfo(actual.dtype)
    float32_error = 2e-5 * np.abs(exact) + 1e-6 * scale + 2e-38
    allowed = float(info.eps) / 2 * np.abs(exact) + float(info.smallest_subnormal) + float32_error
    np.testing.assert_array_equal(np.isnan(wide(actual)), np.isnan(exact), "NaNs differ")
    with np.errstate(invalid="ignore"):
        is_close = np.isfinite(exact) & (np.abs(wide(actual) - exact) < allowed)
    is_right = is_close | (wide(actual) == exact) | np.isnan(exact)
    np.testing.assert_array_equal(np.where(is_right, exact, wide(actual)), exact, "too far apart")


def check_forward(
    x: Array,
    k: int,
    result: tuple[Any, Any],
    with_softmax: bool = False,
    smallest: bool = False,
    magnitude: bool = False,
) -> None:
    """Raises AssertionError unless `result` is the top-k of `x`."""
    values, winners = map(np.asarray, result)
    expected = indices(x, k, smallest, magnitude)
    np.testing.assert_array_equal(winners, expected, "indices differ", strict=True)
    chosen = np.take_along_axis(x, expected, axis=-1)
    np.testing.assert_equal(values.dtype, x.dtype)
    if with_softmax:
        check_close(values, softmax(chosen))
    else:
        both_nan = np.isnan(wide(values)) & np.isnan(wide(chosen))  # The payload may be lost.
        actual = np.where(both_nan, bits(chosen), bits(values))
        np.testing.assert_array_equal(actual, bits(chosen), "values differ")


def check_ranges(
    x: Array,
    k: int,
    result: tuple[Any, Any],
    starts: Any,
    lengths: Any,
    with_softmax: bool = False,
    smallest: bool = False,
    magnitude: bool = False,
) -> None:
    """`check_forward` for each row's own range, and the missing winners after it."""
    least, most = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if _is_integer(x) else _INFINITIES
    missing = 0 if with_softmax else most if smallest else least
    rows = zip(x, starts, lengths, *map(np.asarray, result), strict=True)
    for row, start, length, values, winners in rows:
        first = max(int(start), 0)
        part = row[first : max(int(start) + int(length), 0)]
        real = min(k, len(part))
        if real:
            found = values[:real], winners[:real] - first
            check_forward(part, real, found, with_softmax, smallest, magnitude)
        np.testing.assert_array_equal(winners[real:], -1, "a missing winner has an index")
        np.testing.assert_array_equal(wide(values[real:]), missing, "a missing winner has a value")


def check_mask(
    x: Array,
    k: Any,
    mask: Any,
    starts: Any = 0,
    lengths: Any = 2**32,
    smallest: bool = False,
    magnitude: bool = False,
) -> None:
    """For a 2-D x. The integers are scalars, or have an entry for each row."""
    expected = np.zeros(x.shape, bool)
    given = (np.broadcast_to(it, len(x)) for it in (k, starts, lengths))
    for row, winners, count, start, length in zip(x, expected, *given, strict=True):
        part = slice(max(int(start), 0), max(int(start) + int(length), 0))
        winners[part][indices(row[part], max(int(count), 0), smallest, magnitude)] = True
    np.testing.assert_array_equal(mask, expected, "the masks differ", strict=True)


def in_order(
    x: Array, result: tuple[Any, Any], smallest: bool = False, magnitude: bool = False
) -> tuple[Array, Array]:
    """An unsorted result as the sorted call would give it. Missing winners stay where they are."""
    values, winners = (np.array(array).reshape(-1, array.shape[-1]) for array in result)
    for row, row_values, row_winners in zip(
        x.reshape(-1, x.shape[-1]), values, winners, strict=True
    ):
        real = np.flatnonzero(row_winners >= 0)
        by_index = real[np.argsort(row_winners[real])]
        order = by_index[indices(row[row_winners[by_index]], len(real), smallest, magnitude)]
        row_values[real], row_winners[real] = row_values[order], row_winners[order]
    return values.reshape(result[0].shape), winners.reshape(result[0].shape)


def check_backward(dense: Any, cotangent: Any, winners: Any, weights: Any = None) -> None:
    """Raises AssertionError unless `dense` is the gradient, and exactly zero off the winners."""
    dense, winners = np.asarray(dense), np.asarray(winners)
    if (winners < 0).any():  # Missing winners get a column of their own, and no cotangent.
        dense = np.concatenate([dense, np.zeros_like(dense[..., :1])], axis=-1)
        cotangent = np.where(winners < 0, 0, wide(cotangent))
    exact = gradient(cotangent, winners, dense.shape[-1], weights)
    np.put_along_axis(
        exact, winners, np.where(winners < 0, 0, np.take_along_axis(exact, winners, -1)), -1
    )
    scale = 0.0 if weights is None else np.abs(wide(cotangent)).max() * np.abs(wide(weights))
    picked = (np.take_along_axis(array, winners, axis=-1) for array in (dense, exact))
    check_close(next(picked), next(picked), scale)
    losers = bits(dense).copy()
    np.put_along_axis(losers, winners, 0, axis=-1)
    np.testing.assert_equal(np.count_nonzero(losers), 0, "a loser has a gradient")
