"""Whole routers, from logits to weights and back, with this library and with `lax.top_k`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import DTYPES

TOKENS, K = 16384, 8
TopK = Callable[..., tuple[Array, Array]]


def lax_topk(
    x: Array, k: int, softmax: bool = False, select_by: Array | None = None
) -> tuple[Array, Array]:
    values, indices = lax.top_k(x if select_by is None else select_by, k)
    if select_by is not None:
        values = jnp.take_along_axis(x, indices, axis=-1)
    return (
        jax.nn.softmax(values.astype(jnp.float32)).astype(x.dtype) if softmax else values
    ), indices


def qwen3(topk: TopK, logits: Array, bias: Array) -> tuple[Array, Array]:
    return topk(logits, K, softmax=True)


def sigmoid_router(topk: TopK, logits: Array, bias: Array, groups: int) -> tuple[Array, Array]:
    scores = jax.nn.sigmoid(logits.astype(jnp.float32))  # These models gate in float32.
    ranking = lax.stop_gradient(scores + bias)
    if groups > 1:
        grouped = ranking.reshape(TOKENS, groups, -1)
        _, best = topk(topk(grouped, 2)[0].sum(-1), groups // 2)
        kept = (best[:, :, None] == jnp.arange(groups)).any(1)
        ranking = jnp.where(kept[:, :, None], grouped, -jnp.inf).reshape(logits.shape)
    weights, experts = topk(scores, K, select_by=ranking)
    return (2.5 * weights / weights.sum(-1, keepdims=True)).astype(logits.dtype), experts


ROUTERS: dict[str, tuple[int, Callable[..., tuple[Array, Array]]]] = {
    "Qwen3": (128, qwen3),
    "DeepSeek-V3": (256, partial(sigmoid_router, groups=8)),
    "Kimi K2": (384, partial(sigmoid_router, groups=1)),
}
_TOPKS: dict[str, TopK] = {
    "jax_topk": partial(jax_topk.topk, implementation="cuda"),
    "lax.top_k": lax_topk,
}


def _step(route: Any, topk: TopK, logits: Array, bias: Array, cotangent: Array) -> list[Array]:
    weights, pull_back, experts = jax.vjp(lambda x: route(topk, x, bias), logits, has_aux=True)
    return [weights, experts, *pull_back(cotangent)]


def measure() -> Iterator[dict[str, Any]]:
    for name, (experts, route) in ROUTERS.items():
        for dtype in DTYPES:
            logits, cotangent = (workloads.normal(TOKENS, n, dtype) for n in (experts, K))
            inputs = logits, 0.1 * logits[-1], cotangent
            jobs = {key: (partial(_step, route, topk), *inputs) for key, topk in _TOPKS.items()}
            steps = {
                key: partial(step, *inputs) for key, step in workloads.compile_all(jobs).items()
            }
            for actual, expected in zip(*(step() for step in steps.values()), strict=True):
                # XLA may round the ranking differently in the two programs and move a near tie.
                close = np.isclose(np.float32(actual), np.float32(expected), rtol=0.02, atol=0.02)
                if close.all(axis=-1).mean() < 0.99:
                    raise RuntimeError(f"the two {name} routers disagree in {dtype}")
            times = {key: timing.measure(step)._asdict() for key, step in steps.items()}
            yield {"router": name, "experts": experts, "dtype": dtype, "times": times}
