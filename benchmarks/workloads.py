"""Inputs on the GPU, and functions compiled for them."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.grid import ELEMENTS, Shape
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.primitives import Dense, scatter

Name = TypeVar("Name")

# Each maps normal random rows to another kind of data.
DATA_KINDS: dict[str, Callable[[Array], Array]] = {
    "normal": lambda x: x,
    "rounded": jnp.round,
    "constant": jnp.ones_like,
    "ascending": lambda x: jnp.linspace(-4, 4, x.shape[-1]) + x[:, :1],
    "mostly -inf": lambda x: jnp.where(jnp.roll(x, 1, -1) > 2.33, x, -jnp.inf),  # 1% finite.
    "sigmoid": jax.nn.sigmoid,
}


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


def compile_all(jobs: Mapping[Name, tuple[Any, ...]]) -> dict[Name, Any]:
    """Compiles each (function, *argument types) on all cores, before anything is timed."""
    with ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(jax.jit(function).lower(*types).compile)
            for name, (function, *types) in jobs.items()
        }
    return {name: future.result() for name, future in futures.items()}
