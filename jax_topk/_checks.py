"""Turns bad arguments into errors that name the argument, its value and what is allowed."""

import numbers
import operator
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_LONGEST = 2**31  # Indices are int32.


@cache
def _is_one_of(dtype: Any, *kinds: Any) -> bool:
    return any(jnp.issubdtype(dtype, kind) for kind in kinds)


def real_array(name: str, value: Any) -> Array:
    array = real_setting(name, value)
    return array if isinstance(array, Array) else jnp.asarray(array)


def real_setting(name: str, value: Any) -> Any:
    """Like `real_array`, but a NumPy array stays on the host until the call's program takes it."""
    array: Any = value
    if type(value) is not np.ndarray and not isinstance(value, Array):
        array_like = np.ndarray | np.generic | int | float | complex
        if not isinstance(value, array_like) and not hasattr(value, "__jax_array__"):
            raise TypeError(f"{name} must be an array, but got {type(value).__name__}")
        array = jnp.asarray(value)
    if not _is_one_of(array.dtype, jnp.floating, jnp.integer, bool):
        raise TypeError(
            f"{name} must be real, since only reals have an order, but is {array.dtype}"
        )
    if array.ndim == 0:
        raise ValueError(f"{name} must have at least one axis, but is a scalar")
    return array


def floating_array(name: str, value: Any) -> Array:
    array = real_array(name, value)
    if not _is_one_of(array.dtype, jnp.floating):
        raise TypeError(f"{name} must be floating-point, but is {array.dtype}")
    return array


def for_each_row(name: str, value: Any, rows: tuple[int, ...], integers: bool) -> Any:
    """An array that broadcasts to `rows`.

    A host value stays on the host, as float32 or int32. Integers that do not fit in int32 become
    an array of Python's own, so that none is cut.
    """
    # The usual Python scalars skip the rest, which would take much of an eager call's time.
    if integers and type(value) is int and abs(value) < 2**31:
        return np.array(value, np.int32)
    if not integers and type(value) is float and abs(value) < 1e38:
        return np.array(value, np.float32)
    is_array = isinstance(value, (np.ndarray, np.generic, Array))
    kinds = (jnp.integer,) if integers else (jnp.integer, jnp.floating)
    is_number = is_array or isinstance(value, int | float)
    dtype: Any = value.dtype if is_array else type(value)
    if not is_number or not _is_one_of(dtype, *kinds):
        wanted = "an integer or an array of integers" if integers else "a real number or array"
        got = value.dtype if is_array else type(value).__name__
        raise TypeError(f"{name} must be {wanted}, but got {got}")
    shape = value.shape if is_array else ()
    pairs = zip(shape[::-1], rows[::-1], strict=False)
    if len(shape) > len(rows) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to {rows}, the input's shape without the ranked axis, but has "
            f"shape {shape}"
        )
    if isinstance(value, Array):
        return value
    if integers:
        return _host_integers(np.asarray(value))
    return np.asarray(value if is_array else _as_float(name, value)).astype(np.float32)


def _host_integers(array: np.ndarray) -> np.ndarray:
    if array.dtype != object:
        narrow = array.astype(np.int32)
        if array.dtype.itemsize < 4 or array.dtype == np.int32 or (narrow == array).all():
            return narrow
    return array.astype(object)


def clipped_on_host(integers: Any, most: int, dtype: Any) -> np.ndarray:
    """Integers of any size, clipped to the range from 0 to `most`."""
    return np.array(np.clip(np.asarray(integers, object), 0, most), dtype)


def _as_float(name: str, value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must fit in a float, but is over 1e308 in size") from None


def static_number(name: str, value: Any) -> float:
    """A Python number, or a NumPy or JAX scalar of any real dtype."""
    if isinstance(value, jax.core.Tracer):
        raise _traced(name, "number")
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if isinstance(value, Array | np.ndarray | np.generic) and value.ndim == 0:
        is_real = any(jnp.issubdtype(value.dtype, kind) for kind in (jnp.integer, jnp.floating))
    if not is_real:
        raise TypeError(f"{name} must be a static number, but got {value!r}")
    number = _as_float(name, value)
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, but is {number}")
    return number


def _traced(name: str, kind: str) -> TypeError:
    return TypeError(
        f"{name} must be a static {kind}, but is traced. Under jax.jit, close over it or list it "
        "in static_argnames."
    )


def static_integer(name: str, value: Any) -> int:
    if isinstance(value, jax.core.Tracer):
        raise _traced(name, "integer")
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, but got {value!r}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a static True or False, but got {value!r}")
    return bool(value)


def magnitude(value: Any, name: str, ranked: Array) -> bool:
    """Checks the flag against the array that it would rank."""
    if flag("magnitude", value) and not _is_one_of(ranked.dtype, jnp.floating):
        raise TypeError(
            f"magnitude=True needs a floating-point {name}, but {name} is {ranked.dtype}"
        )
    return bool(value)


def one_of(name: str, value: Any, allowed: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in allowed:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, allowed))}, but got {value!r}"
        )


def axis_of(x: Array, axis: Any) -> int:
    axis = static_integer("axis", axis)
    if not -x.ndim <= axis < x.ndim:
        raise ValueError(
            f"axis must be from {-x.ndim} to {x.ndim - 1} for shape {x.shape}, but is {axis}"
        )
    return axis % x.ndim


def shards(axis_name: Hashable | None) -> int:
    """The size of a named axis, or of a tuple of them."""
    if axis_name is None:
        return 1
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    # JAX's collectives would take an integer for one of the array's own axes.
    if any(isinstance(name, numbers.Integral) or not isinstance(name, Hashable) for name in names):
        raise TypeError(
            "axis_name must be the name of a shard_map or vmap axis, or a tuple of names, but got "
            f"{axis_name!r}. To choose an axis of x by its number, pass axis."
        )
    try:
        return lax.axis_size(axis_name)
    except NameError as error:
        raise ValueError(
            f"axis_name must name an axis of an enclosing shard_map or vmap, but is {axis_name!r}"
        ) from error


def count(k: Any, n: int, has_ranges: bool) -> int:
    """Checks k against the length of the axis, which it may exceed if there are ranges."""
    k = k if jax.export.is_symbolic_dim(k) else static_integer("k", k)
    if has_ranges and (k < 0 or (not jax.export.is_symbolic_dim(k) and k >= _LONGEST)):
        raise ValueError(f"k must be from 0 to 2**31 - 1, but is {k}")
    if not has_ranges and not 0 <= k <= n:
        raise ValueError(f"k must be from 0 to the axis's length, {n}, but is {k}")
    return k


def length(name: str, n: int) -> int:
    """Checks the length of the axis that is ranked."""
    if not jax.export.is_symbolic_dim(n) and n > _LONGEST:
        raise ValueError(
            f"the ranked axis of {name} can be 2**31 long, for int32 indices, but its length is {n}"
        )
    return n
