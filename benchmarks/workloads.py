"""Inputs on the GPU, and functions compiled for them."""

from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks import timing
from benchmarks.grid import ELEMENTS, INTEGERS, Shape
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.topk.scatter import Dense, scatter

Name = TypeVar("Name")


def _column(x: Array) -> Array:
    return lax.broadcasted_iota("int32", x.shape, 1)


def _periodic(period: int, x: Array, k: int) -> Array:
    """A sawtooth, whose phase differs from row to row."""
    return ((_column(x) + (abs(x[:, :1]) * 1e6).astype("int32")) % period).astype("float32")


def _live(share: float, x: Array, k: int) -> Array:
    """About this share of k entries are finite."""
    least = -jax.scipy.special.ndtri(share * k / x.shape[-1])
    return jnp.where(jnp.roll(x, 1, -1) > least, x, -jnp.inf)


def _positive(share: float, x: Array, k: int) -> Array:
    """About this share of k entries are above zero, and the rest are zero."""
    return jnp.maximum(x + jax.scipy.special.ndtri(min(share * k / x.shape[-1], 0.5)), 0)


# Each maps normal random rows, and k, to another kind of data.
DATA_KINDS: dict[str, Callable[..., Array]] = {
    "normal": lambda x, k: x,
    "rounded": lambda x, k: jnp.round(x),
    "constant": lambda x, k: jnp.ones_like(x),
    "ascending": lambda x, k: jnp.linspace(-4, 4, x.shape[-1]) + x[:, :1],
    "descending": lambda x, k: jnp.linspace(4, -4, x.shape[-1]) + x[:, :1],
    **{f"period {period}": partial(_periodic, period) for period in (16, 256, 1000)},
    "every 8th -inf": lambda x, k: jnp.where(_column(x) % 8 == 0, -jnp.inf, x),
    "narrow": lambda x, k: 1 + 1e-5 * x,
    "narrow ramp": lambda x, k: 1e6 + _column(x) / 16,
    "sigmoid": lambda x, k: jax.nn.sigmoid(x),
    "saturated": lambda x, k: jax.nn.sigmoid(8 * x),
    "0.1 k live": partial(_live, 0.1),
    "0.9 k live": partial(_live, 0.9),
    "0.5 k positive": partial(_positive, 0.5),
    "rectified": lambda x, k: jnp.maximum(x - 1.65, 0),
    "fading": lambda x, k: x - jnp.log1p(_column(x)),
}


def cast(x: Array, dtype: str) -> Array:
    """float32 rows in another dtype. Integers are fixed-point, with 8 bits for the whole part."""
    if dtype not in INTEGERS:
        return x.astype(dtype)
    signed = (x * 2**24).astype("int32")
    return signed if dtype == "int32" else signed.view("uint32") ^ np.uint32(2**31)


@cache
def _pool(dtype: str) -> Any:
    if dtype != "float32":
        return _pool("float32").astype(jnp.dtype(dtype))
    return np.random.default_rng(0).standard_normal(ELEMENTS, np.float32)


def host_normal(rows: int, n: int, dtype: str) -> Any:
    pool = _pool(dtype)
    flat = pool[: rows * n] if rows * n <= pool.size else np.resize(pool, rows * n)
    return flat.reshape(rows, n)


@partial(jax.jit, static_argnums=(1, 2))
def _repeated(pool: Array, rows: int, n: int) -> Array:
    return pool[
        (lax.broadcasted_iota("uint32", (rows, n), 0) * n + jnp.arange(n, dtype="uint32"))
        % ELEMENTS
    ]


@cache
def _device_pool(dtype: str) -> Array:
    return jax.device_put(_pool(dtype))


def normal(rows: int, n: int, dtype: str) -> Array:
    """`host_normal`, on the GPU."""
    return jax.block_until_ready(_repeated(_device_pool(dtype), rows, n))


def independent(shapes: Sequence[tuple[int, ...]], dtype: str) -> list[Array]:
    """Normal arrays that share no numbers, unlike those from the pool."""
    keys = jax.random.split(jax.random.key(0), len(shapes))
    arrays = [jax.random.normal(*it).astype(dtype) for it in zip(keys, shapes, strict=True)]
    return jax.block_until_ready(arrays)


def input_type(shape: Shape, dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((shape.rows, shape.n), dtype)


def backward_types(shape: Shape, dtype: str) -> list[jax.ShapeDtypeStruct]:
    """The cotangent, the indices and the weights."""
    return [jax.ShapeDtypeStruct((shape.rows, shape.k), kind) for kind in (dtype, "int32", dtype)]


def backward(
    cotangent: Array, indices: Array, weights: Array, *, n: int, implementation: str
) -> Array:
    """The backward of a softmax top-k, with no forward."""
    options = Dense(n, Dispatch(implementation))
    return scatter(options, cotangent=cotangent, indices=indices, weights=weights)[0]


def compile_all(
    jobs: Mapping[Name, tuple[Any, ...]], optional: Container[Name] = ()
) -> dict[Name, Any]:
    """Compiles each (function, *argument types) on all cores, before anything is timed.

    An `optional` one is left out if XLA fails on it.
    """
    with timing.paused(), ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(jax.jit(function).lower(*types).compile)
            for name, (function, *types) in jobs.items()
        }
    return {
        name: future.result()
        for name, future in futures.items()
        if not (name in optional and future.exception())
    }
