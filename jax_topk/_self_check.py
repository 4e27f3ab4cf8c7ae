"""Compares every kind of kernel with its NumPy reference, for `python -m jax_topk`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_topk
from jax_topk._plans import FLOATS
from jax_topk._reference import oracle
from jax_topk._reference.oracle import nearest as nearest_oracle
from jax_topk._reference.oracle import router as router_oracle
from jax_topk._reference.oracle import sampler as sampler_oracle
from jax_topk._reference.plain.router import Router
from jax_topk._reference.plain.sampler import Settings

_BIASED = Router(8, "sigmoid", groups=8, kept_groups=4, group_top=2, normalize=True, scale=2.5)
_DENSE = Router(8, "softmax", groups=1, kept_groups=1, group_top=2, normalize=False, scale=1.0)


def _tied_rows(shape: Sequence[int], dtype: str) -> Any:
    rows = np.random.default_rng(0).standard_normal(shape, np.float32)
    rows[::2] = (4 * rows[::2]).round()
    return rows.astype(jnp.dtype(dtype))


def _check_topk(rows: int, n: int, k: int, dtype: str) -> None:
    x, cotangent = _tied_rows((rows, n), dtype), _tied_rows((rows, k), dtype)
    select = partial(jax_topk.topk, k=k, softmax=True, implementation="cuda")
    weights, pull_back, indices = jax.vjp(select, x, has_aux=True)
    oracle.check_forward(x, k, (weights, indices), with_softmax=True)
    oracle.check_backward(pull_back(cotangent)[0], cotangent, indices, weights)


def _check_lengths(dtype: str) -> None:
    x = _tied_rows((67, 60), dtype)
    lengths = np.arange(67, dtype=np.int32)
    result = jax_topk.topk(x, 8, lengths=lengths, implementation="cuda")
    oracle.check_ranges(x, 8, result, 0 * lengths, lengths)


def _check_mask(rows: int, n: int, dtype: str) -> None:
    x = _tied_rows((rows, n), dtype)
    ks = np.linspace(n // 3, 0, rows).astype(np.int32)
    oracle.check_mask(x, ks, jax_topk.topk_mask(x, ks, implementation="cuda"))


def _check_router(router: Router, tokens: int, dtype: str) -> None:
    logits = _tied_rows((tokens, 256), dtype)
    bias = _tied_rows((2, 256), "float32")[1] / 8
    route = partial(jax_topk.route, bias=bias, implementation="cuda", **router._asdict())
    weights, pull_back, experts = jax.vjp(route, logits, has_aux=True)
    cotangent = _tied_rows((tokens, router.k), "float32")
    router_oracle.check(router, logits, bias, (weights, experts, *pull_back(cotangent)), cotangent)


def _check_sampler(rows: int, n: int, dtype: str) -> None:
    x = _tied_rows((rows, n), dtype)
    row = np.arange(rows, dtype=np.int32)
    settings = Settings(np.float32(0.4) * (row % 5), 40 * (row % 3), np.full(rows, 0.9, np.float32))
    options = {**settings._asdict(), "implementation": "cuda"}
    drawn = jax_topk.sample(jax.random.key(0), x, logprobs=True, **options)
    sampler_oracle.check(x, settings, jax_topk.threshold(x, **options), *drawn)


def _check_nearest(count: int, n: int, d: int, k: int, dtype: str) -> None:
    """Large enough for a filter to pay. The first query ties with many vectors, and is rescued."""
    queries, vectors = np.split(_tied_rows((count + n, d), dtype), [count])
    queries[0], vectors[::4] = 8, 9
    result = jax_topk.nearest(queries, vectors, k, implementation="cuda")
    some = [np.asarray(it)[:: count // 8] for it in (queries, *result)]
    nearest_oracle.check(some[0], vectors, k, some[1:])


_GIANT = 2**22 + 3
_SHAPES = (301, 256, 8), (37, 1001, 100), (140, 9001, 600), (5, 1500, 1500), (9, 9001, 20)
_LONG_SHAPES = (2, 151936, 50), (3, 70001, 5000), (1, 600001, 50), (1, 600001, 30000)
_CASES: dict[str, Callable[[str], None]] = {
    **{
        f"topk of {rows} x {n} with k = {k}": partial(_check_topk, rows, n, k)
        for rows, n, k in (*_SHAPES, *_LONG_SHAPES)
    },
    "topk with lengths": _check_lengths,
    "topk_mask of short rows": partial(_check_mask, 67, 200),
    "topk_mask of rows in shared memory": partial(_check_mask, 5, 9001),
    "topk_mask of long rows": partial(_check_mask, 5, 30011),
    "topk_mask of a very long row": partial(_check_mask, 1, 600001),
    "topk_mask of a giant row": partial(_check_mask, 1, _GIANT),
    "route of 16 tokens": partial(_check_router, _BIASED, 16),
    "route of 4099 tokens": partial(_check_router, _BIASED, 4099),
    "route with a dense gradient": partial(_check_router, _DENSE, 16),
    "sample from short rows": partial(_check_sampler, 30, 301),
    "sample from a vocabulary": partial(_check_sampler, 6, 50257),
    "sample from giant rows": partial(_check_sampler, 2, _GIANT),
    "nearest among points": partial(_check_nearest, 513, 16385, 3, 5),
    "nearest among narrow vectors": partial(_check_nearest, 255, 16385, 12, 5),
    "nearest for a few queries": partial(_check_nearest, 33, 16385, 64, 5),
    "nearest for many queries": partial(_check_nearest, 641, 4097, 40, 5),
    "nearest among a few codes": partial(_check_nearest, 16385, 257, 16, 1),
}


def run(dtypes: Iterable[str] = FLOATS) -> list[str]:
    """Prints the tally, and returns what failed."""
    problems = []
    cases = [(name, dtype) for dtype in dtypes for name in _CASES]
    for name, dtype in cases:
        try:
            _CASES[name](dtype)
        except (AssertionError, ValueError, jax.errors.JaxRuntimeError) as error:
            problems.append(f"{name} in {dtype} failed: {error}")
    print(f"check: {len(cases) - len(problems)} of {len(cases)} cases match the reference")
    return problems
