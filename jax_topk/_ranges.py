"""`starts` and `lengths`: their checks, and their form inside the library."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_topk import _checks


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


def clipped(value: Any, n: int) -> Array:
    """Integers of any kind, cut to the range from 0 to n, as uint32."""
    unsigned = jax.dtypes.canonicalize_dtype(jnp.uint64)
    return jnp.minimum(_parts(value, unsigned)[0], jnp.asarray(n, unsigned)).astype(jnp.uint32)


def _cut(starts: Any, lengths: Any, n: int) -> tuple[Array, Array]:
    """It never forms start + length, which could overflow."""
    unsigned = jax.dtypes.canonicalize_dtype(jnp.uint64)
    first, shortfall = _parts(jnp.int32(0) if starts is None else starts, unsigned)
    first = jnp.minimum(first, n)
    length = n - first
    if lengths is not None:
        wanted = _parts(lengths, unsigned)[0]
        length, wanted, shortfall = (
            lax.broadcast_to_rank(it, max(length.ndim, wanted.ndim))
            for it in (length, wanted, shortfall)
        )
        length = jnp.minimum(length, wanted - jnp.minimum(wanted, shortfall))
    return first.astype(jnp.int32), length.astype(jnp.int32)


def checked(starts: Any, lengths: Any, rows: tuple[int, ...], n: int) -> Ranges:
    """The caller's arguments as int32 arrays that broadcast to `rows`."""
    given = {"starts": starts, "lengths": lengths}
    starts, lengths = (
        None if it is None else _checks.for_each_row(name, it, rows, integers=True)
        for name, it in given.items()
    )
    arrays = [it for it in (starts, lengths) if it is not None]
    if arrays and not jax.export.is_symbolic_dim(n) and n >= 2**31:
        raise ValueError(f"starts and lengths need an axis shorter than 2**31, but it is {n} long")
    if all(it.dtype == jnp.int32 for it in arrays):
        return Ranges(starts, lengths)  # The kernels cut them to the row, which saves a launch.
    if isinstance(starts, np.ndarray) and isinstance(lengths, np.ndarray):
        overhang = np.minimum(starts, 0, dtype=object)
        lengths = np.array(lengths + overhang, object)
        starts = np.array(np.maximum(starts, 0, dtype=object), object)
    first, length = _cut(starts, lengths, n)
    return Ranges(None if starts is None else first, length)
