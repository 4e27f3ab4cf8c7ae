"""Giant rows beside a read at copy bandwidth, and the recipes for masks beside their rivals."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import DTYPES, ELEMENTS
from benchmarks.pages import recipes

_WEIGHTS = 59_000_000
_GIANT = (1, ELEMENTS), (4, ELEMENTS // 4), (3, ELEMENTS // 3), (1, _WEIGHTS)


def _indices(x: Array, k: int, **ranges: Array) -> Array:
    return jax_topk.topk(x, k, sorted=False, **ranges)[1]  # type: ignore[arg-type]


def giant_rows() -> Iterator[dict[str, Any]]:
    for rows, n in _GIANT:
        calls = {
            "A copy": jnp.negative,
            "Indices, k = 4096": partial(_indices, k=4096),
            "Indices, k = N / 64": partial(_indices, k=n // 64),
            "The median": recipes()["quantile"],
            "A written mask of half": partial(jax_topk.topk_mask, k=n // 2),
        }
        for dtype in DTYPES:
            x = workloads.normal(rows, n, dtype)
            times = {name: timing.of(call, x) for name, call in calls.items()}
            yield {"case": f"{rows} × {n}", "dtype": dtype, "times": times}


def _prune_by_sorting(x: Array) -> Array:
    return jnp.where(abs(x) >= jnp.sort(abs(x).ravel(), stable=False)[x.size // 2], x, 0)


def _two_by_comparing(x: Array) -> Array:
    mine = abs(x)[..., None]
    rivals = abs(x)[..., None, :]
    places = jnp.arange(4)
    return ((rivals > mine) | ((rivals == mine) & (places < places[:, None]))).sum(-1) < 2


def masks() -> Iterator[dict[str, Any]]:
    cases: dict[str, tuple[Any, ...]] = {
        "Pruning half of 59 million weights, beside a sort": (
            (1, _WEIGHTS),
            _prune_by_sorting,
            partial(recipes()["prune"], step=1, steps=1, final_sparsity=0.5),
        ),
        "A causal mask of 8192 × 8192, k = 2048, beside its indices": (
            (8192, 8192),
            partial(_indices, k=2048, lengths=jnp.arange(1, 8193)),
            partial(recipes()["causal_mask"], k=2048),
        ),
        "A 2:4 mask of 2²⁴ weights, beside plain comparisons": (
            (2**22, 4),
            _two_by_comparing,
            partial(jax_topk.topk_mask, k=2, magnitude=True),
        ),
    }
    for name, ((rows, n), other, ours) in cases.items():
        for dtype in DTYPES:
            x = workloads.normal(rows, n, dtype)
            times = {"Beside it": timing.of(other, x), "With `topk_mask`": timing.of(ours, x)}
            yield {"case": name, "dtype": dtype, "times": times}
