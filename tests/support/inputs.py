"""Seeded rows of the kinds that break top-k kernels."""

import jax.numpy as jnp
import numpy as np

MODES = ("largest", "smallest")
DTYPES = ("float32", "bfloat16", "float16")


def _from_bits(bits, dtype):
    return np.asarray(bits).astype(f"uint{8 * dtype.itemsize}").view(dtype)


def _last_bits(rng, n, dtype, centre=1.0, spread=8):
    start = int(np.array(centre, dtype).view(f"uint{8 * dtype.itemsize}"))
    return _from_bits(start + rng.integers(0, spread, n), dtype)


def _one_block(rng, n, dtype):
    row, start = rng.normal(size=n), rng.integers(n)
    row[start : start + 5000] += 20
    return row


def _specials(rng, n, dtype):
    sign = 1 << (8 * dtype.itemsize - 1)
    infinity = int(np.array(np.inf, dtype).view(f"uint{8 * dtype.itemsize}"))
    magnitudes = [0, 1, infinity - 1, infinity, infinity + 1, sign - 1]
    return _from_bits(rng.choice(magnitudes, n) + sign * rng.integers(0, 2, n), dtype)


def _extreme(rng, n, dtype):
    """The first or the last bit pattern in total order, which padding must not pass for."""
    sign = 1 << (8 * dtype.itemsize - 1)
    return _from_bits(np.full(n, sign - 1 + sign * rng.integers(2)), dtype)


KINDS = {
    "normal": lambda rng, n, dtype: rng.normal(size=n),
    "negative": lambda rng, n, dtype: -1 - rng.random(n),
    "mixed signs": lambda rng, n, dtype: np.where(rng.random(n) < 3 / n, 1, -1) * rng.random(n),
    "rounded": lambda rng, n, dtype: rng.normal(size=n).round(),
    "constant": lambda rng, n, dtype: np.full(n, rng.normal()),
    "ascending": lambda rng, n, dtype: np.sort(rng.normal(size=n)),
    "descending": lambda rng, n, dtype: -np.sort(rng.normal(size=n)),
    "masked": lambda rng, n, dtype: np.where(rng.random(n) < 5 / n, rng.normal(size=n), -np.inf),
    "last bits": _last_bits,
    "negative last bits": lambda rng, n, dtype: _last_bits(rng, n, dtype, -1.0, 4 * min(n, 256)),
    "ascending last bits": lambda rng, n, dtype: np.sort(_last_bits(rng, n, dtype, spread=500)),
    "one block": _one_block,
    "raw bits": lambda rng, n, dtype: _from_bits(rng.integers(0, 2**32, n), dtype),
    "specials": _specials,
    "extreme": _extreme,
    "extreme again": _extreme,
}


def rows(count, n, dtype, seed=0, kinds=tuple(KINDS)):
    """Rows that cycle through `kinds`, starting at one that depends on the seed."""
    rng, dtype = np.random.default_rng([seed, n]), jnp.dtype(dtype)
    made = [KINDS[kinds[(seed + i) % len(kinds)]](rng, n, dtype) for i in range(count)]
    return np.stack([row.astype(dtype) for row in made])


def normal(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(jnp.dtype(dtype))


def backward_operands(count, n, k, dtype, seed=0):
    """A cotangent, distinct indices and softmax weights."""
    rng = np.random.default_rng([seed, n, k])
    winners = np.stack([rng.choice(n, k, replace=False) for _ in range(count)]).astype(np.int32)
    weights = rng.dirichlet(np.ones(k), count).astype(jnp.dtype(dtype))
    return normal((count, k), dtype, seed), winners, weights


def tied(shape, seed=0):
    return (4 * normal(shape, seed=seed)).round() + np.float32(0)  # No negative zeros.


def ranges(count, n, k, seed=0):
    """Starts and lengths: empty, tiny, near k, near the whole row, and past either end."""
    rng = np.random.default_rng([seed, n, k])
    some = rng.integers(0, n + 1, (2, count))
    starts = [0, 0, 1, 3, -5, n - 3, n, 2**31 - 1, some[0], some[0] // 8, some[0] // 64]
    lengths = [-1, 0, 1, 2, 9, k - 1, k, k + 1, 2 * k, n - 1, n, 2**31 - 1, *[some[1]] * 6]
    return [
        np.choose(rng.integers(0, len(it), count), it).astype(np.int32) for it in (starts, lengths)
    ]


def counts(rows, n, seed=0):
    """A k for each row: mostly anywhere in the row, and some at or past either end."""
    rng = np.random.default_rng([seed, rows, n])
    some = rng.integers(0, n + 1, rows)
    ks = [-(2**31), 0, 1, n - 1, n, 2**31 - 1, *[some] * 6, *[some // 8] * 3, some // 200]
    return np.choose(rng.integers(0, len(ks), rows), ks).astype(np.int32)
