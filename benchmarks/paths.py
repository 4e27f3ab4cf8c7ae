"""The two other ways into `topk`: the plain JAX path, and an export with a symbolic batch."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import DTYPES, Shape

PLAIN = [Shape(1024, 16384, 8), Shape(64, 151936, 4), Shape(16384, 256, 8)]
EXPORTED = [Shape(1, 1048576, 100), Shape(8, 151936, 50), Shape(8192, 8192, 32)]


def _compare(shape: Shape, dtype: str, names: Sequence[str], *functions: Any) -> dict[str, Any]:
    x = workloads.normal(shape.rows, shape.n, dtype)
    calls = [partial(jax.jit(function), x) for function in functions]
    np.testing.assert_array_equal(*(call()[1] for call in calls))
    times = {name: timing.measure(call).summed for name, call in zip(names, calls, strict=True)}
    return {"shape": shape, "dtype": dtype, "times": times}


def plain() -> Iterator[dict[str, Any]]:
    for shape in PLAIN:
        ours = partial(jax_topk.topk, k=shape.k, implementation="xla")
        for dtype in DTYPES:
            yield _compare(
                shape, dtype, ("lax.top_k", "Plain"), partial(lax.top_k, k=shape.k), ours
            )


def export() -> Iterator[dict[str, Any]]:
    for shape in EXPORTED:
        direct = jax.jit(partial(jax_topk.topk, k=shape.k, implementation="cuda"))
        for dtype in DTYPES:
            rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"b, {shape.n}"), dtype)
            stored = jax.export.export(direct, disabled_checks=jax_topk.EXPORT_CHECKS)(rows)
            yield _compare(shape, dtype, ("Direct", "Exported"), direct, stored.call)
