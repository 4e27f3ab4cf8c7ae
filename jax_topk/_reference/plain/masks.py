"""`topk_mask` in plain JAX, along the last axis."""

import operator
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk import _bits
from jax_topk._ranges import Ranges
from jax_topk._reference import plain

MOST_COMPARED = 8  # Up to this length, comparing all pairs in one pass beats any search.


class Rows(NamedTuple):
    keys: Array  # Signed integers, of which the largest win.
    extent: tuple[Array, Array] | None  # The first index and the length of each row's range.

    @classmethod
    def of(cls, x: Array, smallest: bool, magnitude: bool, **ranges: Array) -> "Rows":
        keys = _bits.ordered(_bits.encode_magnitude(x) if magnitude else _bits.encode(x))
        extent = Ranges(**ranges).clip(x.shape[-1]) if ranges else None
        return cls(~keys if smallest else keys, extent)

    def _in_range(self, places: Any) -> Any:
        if self.extent is None:
            return True
        first, length = self.extent
        return (places >= first) & (places - first < length)

    @property
    def inside(self) -> Array:
        return jnp.ones_like(self.keys, bool) & self._in_range(plain.places_in_row(self.keys))

    def up_to(self, key: Array, last: Array) -> Array:
        """The higher keys, and the key's own ties up to an index."""
        key = key.astype(self.keys.dtype)
        wins_tie = plain.places_in_row(self.keys) <= last
        return self.inside & ((self.keys > key) | ((self.keys == key) & wins_tie))

    def best(self, k: Any, platform: str | None) -> Array:
        """k is a static integer or a uint32 column, from 0 to the length."""
        n = self.keys.shape[-1]
        if isinstance(k, int) and k in (0, n):
            return self.inside & (k != 0)
        if not jax.export.is_symbolic_dim(n) and n <= MOST_COMPARED:
            return self.inside & (self._ranks() < k)
        kth = self._kth(k, platform)
        above, ties = self.inside & (self.keys > kth), self.inside & (self.keys == kth)
        ranks = above.sum(-1, jnp.uint32, keepdims=True) + ties.cumsum(-1, jnp.uint32)
        return above | (ties & (ranks <= k))

    def _ranks(self) -> Array:
        """How many elements in range come before each."""
        places = plain.places_in_row(self.keys)

        def is_before(i: int) -> Array:
            rival = self.keys[..., i : i + 1]
            return self._in_range(i) & ((rival > self.keys) | ((rival == self.keys) & (i < places)))

        counts = (is_before(i).astype(jnp.uint32) for i in range(self.keys.shape[-1]))
        return reduce(operator.add, counts, jnp.uint32(0))

    def _kth(self, k: Any, platform: str | None) -> Array:
        """Or the lowest key of all, if fewer are in range."""
        keys = jnp.where(self.inside, self.keys, jnp.iinfo(self.keys.dtype).min)
        if isinstance(k, int):
            return plain.topk(keys, k, False, platform)[0][..., -1:]
        place = jnp.asarray(keys.shape[-1], jnp.uint32) - jnp.maximum(k, 1)
        return plain.gather(lax.sort(keys, is_stable=False), place.astype(jnp.int32))
