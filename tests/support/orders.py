"""Seeded rows that break a kernel which mishandles magnitudes or integers."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_topk._reference import oracle
from tests.support import inputs

INTEGERS = ("int32", "uint32")
_ENDS = (0, 2**31 - 1, 2**31, 2**32 - 1)  # The least and the greatest word of each dtype.


def _constant(word):
    return lambda rng, n: np.full(n, word)


def _mostly(word):
    return lambda rng, n: np.where(rng.random(n) < 5 / n, rng.integers(0, 2**32, n), word)


def _around(word):
    return lambda rng, n: word + rng.integers(-4, 4, n)


def _floats(kind):
    """Words that a kernel might take for NaNs, infinities or zeros of either sign."""
    return lambda rng, n: oracle.bits(inputs.rows(1, n, "float32", rng.integers(99), [kind])[0])


_WORDS = [
    lambda rng, n: rng.integers(0, 2**32, n),
    lambda rng, n: (1e4 * rng.normal(size=n)).astype(np.int64),
    lambda rng, n: rng.choice(_ENDS, n),
    lambda rng, n: np.arange(n) - n // 2,
    lambda rng, n: 2**31 + n // 2 - np.arange(n),
    lambda rng, n: -1 - rng.integers(0, 2**20, n),
    *map(_around, (0, 2**31, 0x7F800000, 0xFF800000)),
    *map(_floats, ("specials", "one block")),
    *map(_constant, _ENDS),
    *map(_mostly, _ENDS),
]

_MAGNITUDES = [
    *inputs.KINDS.values(),
    lambda rng, n, dtype: np.zeros(n),  # They rank last, so padding must not pass for them.
    lambda rng, n, dtype: np.where(rng.random(n) < 5 / n, rng.normal(size=n), 0),
    lambda rng, n, dtype: rng.integers(0, 9, n) * float(jnp.finfo(dtype).smallest_subnormal),
    lambda rng, n, dtype: 200 * rng.normal(size=n),  # A softmax must find the greatest itself.
]
KINDS = max(len(_WORDS), len(_MAGNITUDES))  # So many rows have one of each kind.


def _with_any_signs(rng, row):
    raw = oracle.bits(row)
    signs = rng.integers(0, 2, len(row)).astype(raw.dtype) << (8 * raw.itemsize - 1)
    return (raw ^ signs).view(row.dtype)


class Order(NamedTuple):
    dtype: str
    magnitude: bool = False

    def __str__(self):
        return f"abs({self.dtype})" if self.magnitude else self.dtype

    @property
    def is_floating(self):
        return self.dtype not in INTEGERS

    def rows(self, count, n, seed=0):
        """Rows that cycle through the order's kinds, starting at one that depends on the seed."""
        if self.is_floating and not self.magnitude:
            return inputs.rows(count, n, self.dtype, seed)
        rng, dtype = np.random.default_rng([seed, n]), jnp.dtype(self.dtype)
        kinds = _MAGNITUDES if self.magnitude else _WORDS
        makers = [kinds[(seed + i) % len(kinds)] for i in range(count)]
        if self.magnitude:
            return np.stack(
                [_with_any_signs(rng, it(rng, n, dtype).astype(dtype)) for it in makers]
            )
        return np.stack([it(rng, n).astype(np.uint32) for it in makers]).view(dtype)
