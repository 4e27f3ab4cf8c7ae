"""How the kernels rank an array of any real dtype."""

from typing import NamedTuple

from jax import Array

from jax_topk import _bits, _plans
from jax_topk._plans import FLOATS


class Ranking(NamedTuple):
    array: Array  # What the kernels read: x itself, or floats that XLA makes in the same order.
    dtype: str  # The float of its width.
    order: str  # See `Problem`.
    is_native: bool  # Whether it is x.

    @classmethod
    def of(cls, x: Array, magnitude: bool) -> "Ranking":
        name = x.dtype.name
        if name in FLOATS:
            return cls(x, name, "magnitude" if magnitude else "float", True)
        if name in ("int32", "uint32"):
            return cls(x, "float32", name, True)
        bits = _bits.encode_magnitude(x) if magnitude else _bits.encode(x)
        return cls(bits, _plans.ranking_dtype(name, bits.dtype.itemsize), "float", False)
