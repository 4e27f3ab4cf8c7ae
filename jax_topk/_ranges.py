"""`starts` and `lengths`: their checks, and their form inside the library."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Ranges(NamedTuple):
    """int32 arrays of any values. Under `topk` they gain a last axis of length one."""

    starts: Array | None = None
    lengths: Array | None = None

    @property
    def given(self) -> bool:
        return self.starts is not None or self.lengths is not None

    def cut_to(self, n: int) -> tuple[Array, Array]:
        """The first index and the length of what lies in a row of n."""
        return _cut(self.starts, self.lengths, n)


def _parts(value: Any, unsigned: Any) -> tuple[Array, Array]:
    """How far above zero it is, and how far below. Host values past the dtype's range saturate."""
    if isinstance(value, np.ndarray):
        most = int(jnp.iinfo(unsigned).max)
        above, under = (np.clip(it, 0, most) for it in (value, -value))
        return jnp.asarray(np.array(above, unsigned)), jnp.asarray(np.array(under, unsigned))
    value = value.astype(jnp.int32) if value.dtype.itemsize < 4 else value
    return jnp.maximum(value, 0).astype(unsigned), -jnp.minimum(value, 0).astype(unsigned)


def _cut(starts: Any, lengths: Any, n: int) -> tuple[Array, Array]:
    """It never forms start + length, which could overflow."""
    unsigned = jax.dtypes.canonicalize_dtype(jnp.uint64)
    first, shortfall = _parts(jnp.int32(0) if starts is None else starts, unsigned)
    first = jnp.minimum(first, n)
    length = n - first
    if lengths is not None:
        wanted = _parts(lengths, unsigned)[0]
        length = jnp.minimum(length, wanted - jnp.minimum(wanted, shortfall))
    return first.astype(jnp.int32), length.astype(jnp.int32)


def _integers(name: str, value: Any, rows: tuple[int, ...]) -> Any:
    """Host values become arrays of Python's integers, so that none is cut to 32 bits."""
    if isinstance(value, int) and not isinstance(value, bool):
        return np.array(value, object)
    if not isinstance(value, Array | np.ndarray | np.generic) or not jnp.issubdtype(
        value.dtype, jnp.integer
    ):
        kind = getattr(value, "dtype", type(value).__name__)
        raise TypeError(f"{name} must be an integer or an array of integers, but got {kind}")
    pairs = zip(value.shape[::-1], rows[::-1], strict=False)
    if value.ndim > len(rows) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} must broadcast to {rows}, the shape of x without the top-k axis, but has "
            f"shape {value.shape}"
        )
    return value if isinstance(value, Array) else np.asarray(value).astype(object)


def checked(starts: Any, lengths: Any, rows: tuple[int, ...], n: int) -> Ranges:
    """The caller's arguments as int32 arrays that broadcast to `rows`."""
    given = {"starts": starts, "lengths": lengths}
    starts, lengths = (
        None if it is None else _integers(name, it, rows) for name, it in given.items()
    )
    arrays = [it for it in (starts, lengths) if it is not None]
    if arrays and not jax.export.is_symbolic_dim(n) and n >= 2**31:
        raise ValueError(f"starts and lengths need an axis shorter than 2**31, but it is {n} long")
    if all(it.dtype == jnp.int32 for it in arrays):
        return Ranges(starts, lengths)  # The kernels cut them to the row, which saves a launch.
    if isinstance(starts, np.ndarray) and isinstance(lengths, np.ndarray):
        lengths = np.array(lengths + np.minimum(starts, 0, dtype=object), object)
        starts = np.array(np.maximum(starts, 0, dtype=object), object)
    first, length = _cut(starts, lengths, n)
    return Ranges(None if starts is None else first, length)
