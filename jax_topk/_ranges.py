"""`starts` and `lengths`: their checks, and their form inside the library."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_topk import _checks


class Ranges(NamedTuple):
    """Arrays of any values, int32 after `in_int32`. Under `topk` they gain a last axis of one."""

    starts: Any = None
    lengths: Any = None

    @property
    def given(self) -> bool:
        return self.starts is not None or self.lengths is not None

    def clip(self, n: int) -> tuple[Array, Array]:
        """The first index and the length of what lies in a row of n."""
        return _cut(self.starts, self.lengths, n)

    def in_int32(self, n: int) -> "Ranges":
        """What `checked` gave, for a row of n. Use it inside the call's jitted program."""
        if all(it.dtype == jnp.int32 for it in jax.tree.leaves(self)):
            return self  # The kernels clip them to the row, which saves a launch.
        first, length = self.clip(n)
        return Ranges(None if self.starts is None else first, length)


class _Parts(NamedTuple):
    """How far above zero an integer is, and how far below, as unsigned integers."""

    above: Any
    under: Any


def _parts_on_host(value: np.ndarray) -> _Parts:
    """Values past the range of JAX's widest integers saturate."""
    unsigned = jax.dtypes.canonicalize_dtype(jnp.uint64)
    most = int(jnp.iinfo(unsigned).max)
    return _Parts(*(_checks.clipped_on_host(it, most, unsigned) for it in (value, -value)))


def _parts(value: Any, unsigned: Any) -> _Parts:
    if isinstance(value, _Parts):
        return value
    value = value.astype(jnp.int32) if value.dtype.itemsize < 4 else value
    return _Parts(jnp.maximum(value, 0).astype(unsigned), -jnp.minimum(value, 0).astype(unsigned))


def clipped(value: Array, n: int) -> Array:
    """Integers of any dtype, clipped to the range from 0 to n, as uint32."""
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
    """The caller's arguments as arrays that broadcast to `rows`. It runs no program."""
    given = {"starts": starts, "lengths": lengths}
    starts, lengths = (
        None if it is None else _checks.for_each_row(name, it, rows, integers=True)
        for name, it in given.items()
    )
    arrays = [it for it in (starts, lengths) if it is not None]
    if arrays and not jax.export.is_symbolic_dim(n) and n >= 2**31:
        raise ValueError(f"starts and lengths need an axis shorter than 2**31, but it is {n} long")
    if not any(it.dtype == object for it in arrays):
        return Ranges(starts, lengths)
    if all(isinstance(it, np.ndarray) for it in arrays):
        return _narrowed(starts, lengths)
    return Ranges(*(_parts_on_host(it) if it.dtype == object else it for it in arrays))


def _narrowed(starts: Any, lengths: Any) -> Ranges:
    """Host integers of any size, as int32 ranges that hold the same part of any row."""
    if starts is not None and lengths is not None:
        lengths = np.add(lengths, np.minimum(starts, 0, dtype=object), dtype=object)
    return Ranges(
        *(
            None if it is None else _checks.clipped_on_host(it, 2**31 - 1, np.int32)
            for it in (starts, lengths)
        )
    )
