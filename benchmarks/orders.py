"""What it costs to rank by magnitude, or to rank integers, beside the same call on floats."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from jax import Array

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import DTYPES, ELEMENTS, INTEGERS, Shape


def _indices(x: Array, k: int, magnitude: bool = False) -> Array:
    return jax_topk.topk(x, k, magnitude=magnitude, sorted=False)[1]


_CALLS: dict[str, tuple[Any, list[Shape]]] = {
    "Sorted": (jax_topk.topk, [Shape(262144, 256, 8), Shape(2048, 32768, 64)]),
    "Unsorted indices": (_indices, [Shape(1024, 65536, 2048), Shape(1, ELEMENTS, 2**19)]),
    "A written mask": (
        jax_topk.topk_mask,
        [Shape(65536, 1024, 256), Shape(8192, 8192, 2048), Shape(1, ELEMENTS, ELEMENTS // 2)],
    ),
}


def _times(function: Any, shape: Shape, dtype: str) -> dict[str, float]:
    call, x = partial(function, k=shape.k), workloads.normal(shape.rows, shape.n, dtype)
    times = {"plain": timing.of(call, x), "magnitude": timing.of(partial(call, magnitude=True), x)}
    for integers in INTEGERS if dtype == "float32" else ():
        times[integers] = timing.of(call, workloads.cast(x, integers).block_until_ready())
    return times


def measure() -> Iterator[dict[str, Any]]:
    for name, (function, shapes) in _CALLS.items():
        for shape in shapes:
            for dtype in DTYPES:
                times = _times(function, shape, dtype)
                yield {"case": f"{name}: {shape}", "dtype": dtype, "times": times}
