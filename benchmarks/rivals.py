"""jax_topk's functions in the best plain JAX that we can write, on each of JAX's ways to select.

They need only be right on the benchmark's data, so they may keep ties and ignore NaNs.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from benchmarks import timing, workloads

TopK = Callable[[Array, int], Any]
HAS_UNSTABLE = "is_stable" in inspect.signature(lax.top_k).parameters
_MOST_DIFFERENCED = 8


def _by_sorting(x: Array, k: int) -> Any:
    """XLA drops the indices from the sort if nothing reads them."""
    values, indices = lax.sort((x, lax.broadcasted_iota("int32", x.shape, x.ndim - 1)), -1, False)
    return values[..., : -k - 1 : -1], indices[..., : -k - 1 : -1]


def _in_two_stages(top_k: TopK, x: Array, k: int) -> Any:
    """Among the elements of the k groups with the largest maxima."""
    n = x.shape[-1]
    size = math.gcd(n, 2 ** round(math.log2(n / k) / 2))
    groups = x.reshape(*x.shape[:-1], n // size, size)
    best = top_k(lax.stop_gradient(groups).max(axis=-1), k)[1]
    candidates = jnp.take_along_axis(groups, best[..., None], axis=-2)
    values, places = top_k(candidates.reshape(*x.shape[:-1], k * size), k)
    return values, jnp.take_along_axis(best, places // size, axis=-1) * size + places % size


def search(
    top_k: TopK, queries: Array, vectors: Array, k: int, metric: str = "l2", precision: Any = None
) -> Any:
    """Writes all the scores in float32, and selects the largest. A product makes it inexact."""
    if metric == "l2" and vectors.shape[-1] <= _MOST_DIFFERENCED:
        gaps = queries.astype("float32")[:, None] - vectors.astype("float32")
        best, indices = top_k(-reduce(jnp.add, jnp.unstack(jnp.square(gaps), axis=-1)), k)
        return -best, indices
    scores = jnp.matmul(queries, vectors.T, precision=precision, preferred_element_type="float32")
    if metric == "dot":
        return tuple(top_k(scores, k))
    ours, theirs = (jnp.square(it.astype("float32")).sum(axis=-1) for it in (queries, vectors))
    # Without the barrier, XLA may add this in a pass of its own, and not in the product.
    best, indices = top_k(scores + lax.optimization_barrier(theirs / -2), k)
    return ours[:, None] - 2 * best, indices


class Plain(NamedTuple):
    """Stands in for the module `jax_topk`, with the arguments that the whole jobs use."""

    topk: TopK

    def nearest(self, *arguments: Any, where: None = None, **options: Any) -> Any:
        return search(self.topk, *arguments, **options)

    def route(self, logits: Array, k: int, score: str, bias: Array) -> Any:
        scores = getattr(jax.nn, score)(logits)
        experts = self.topk(lax.stop_gradient(scores + bias), k)[1]
        weights = jnp.take_along_axis(scores, experts, axis=-1)
        return weights / weights.sum(axis=-1, keepdims=True), experts

    def topk_mask(self, x: Array, k: Any, lengths: Array | None = None) -> Array:
        if not isinstance(k, int):
            return x >= jnp.sort(x, stable=False)[..., -k]
        inside = True if lengths is None else jnp.arange(x.shape[-1]) < lengths[:, None]
        return inside & (x >= self.topk(jnp.where(inside, x, -jnp.inf), k)[0].min(-1)[..., None])

    def sample(
        self, key: Array, logits: Array, temperature: float, top_k: int, top_p: float
    ) -> Array:
        best, tokens = self.topk(logits, top_k or logits.shape[-1])
        scaled = best.astype("float32") / temperature
        shares = jax.nn.softmax(scaled)
        kept = jnp.where(shares.cumsum(axis=-1) - shares < top_p, scaled, -jnp.inf)
        return jnp.take_along_axis(tokens, jax.random.categorical(key, kept)[:, None], -1)[:, 0]


_MODES: dict[str, TopK] = {"`lax.top_k`": lax.top_k}
if HAS_UNSTABLE:
    _MODES["lax unstable"] = partial(lax.top_k, is_stable=False)
IN_TWO_STAGES = {
    f"{name} in two stages": Plain(partial(_in_two_stages, it)) for name, it in _MODES.items()
}
WAYS = {
    **{name: Plain(it) for name, it in _MODES.items()},
    **IN_TWO_STAGES,
    "a sort": Plain(_by_sorting),
}


def fastest(
    job: Callable[..., Any], *arrays: Array, ways: dict[str, Plain] = WAYS
) -> tuple[float, str]:
    """The least time of `job(library, *arrays)` in plain JAX, and the way that took it."""
    jobs = {name: (partial(job, library), *arrays) for name, library in ways.items()}
    times = []
    for name, run in workloads.compile_all(jobs, optional=jobs).items():
        try:
            times.append((timing.measure(partial(run, *arrays)).summed, name))
        except jax.errors.JaxRuntimeError:  # XLA's fast selection refuses some shapes.
            continue
    return min(times)
