"""jax_topk's functions in the best plain JAX that we can write, on each of JAX's ways to select.

They need only be right on the benchmark's data, so they may keep ties and ignore NaNs.
"""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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

    def largest(self, x: Array, k: Any) -> Array:
        """Whether each element is at least the k-th largest."""
        if not isinstance(k, int):
            return x >= jnp.sort(x, stable=False)[..., -k]
        return x >= self.topk(x, k)[0].min(-1)[..., None]

    def topk_mask(
        self, x: Array, k: Any, magnitude: bool = False, lengths: Array | None = None
    ) -> Array:
        x = abs(x) if magnitude else x
        inside = True if lengths is None else jnp.arange(x.shape[-1]) < lengths[:, None]
        return inside & self.largest(jnp.where(inside, x, -jnp.inf), k)

    def sample(
        self, key: Array, logits: Array, temperature: float, top_k: int, top_p: float
    ) -> Array:
        best, tokens = self.topk(logits, top_k or logits.shape[-1])
        scaled = best.astype("float32") / temperature
        shares = jax.nn.softmax(scaled)
        kept = jnp.where(shares.cumsum(axis=-1) - shares < top_p, scaled, -jnp.inf)
        return jnp.take_along_axis(tokens, jax.random.categorical(key, kept)[:, None], -1)[:, 0]


def _fewest_largest(x: Array, weights: Any, wanted: Any) -> Array:
    """Whether each element is among the fewest largest ones whose weights add up to `wanted`.

    The threshold is an unsigned integer with the floats' order. Each pass finds one of its bits.
    """
    bits = 8 * x.dtype.itemsize
    sign = np.array(1 << bits - 1, f"uint{bits}")

    def as_float(order: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(order >= sign, order ^ sign, ~order), x.dtype)

    threshold = jnp.zeros((*x.shape[:-1], 1), sign.dtype)
    for bit in range(bits):
        higher = threshold | sign >> bit
        held = jnp.where(x >= as_float(higher), weights, 0).sum(axis=-1, keepdims=True)
        threshold = jnp.where(held >= wanted, higher, threshold)
    return ~(x < as_float(threshold))  # If a row holds too little, this is a NaN and keeps all.


class Bisecting(Plain):
    """Finds the threshold of a mask or of top-p by a binary search, and sorts nothing."""

    def largest(self, x: Array, k: Any) -> Array:
        return _fewest_largest(x, 1, k)

    def sample(
        self, key: Array, logits: Array, temperature: float, top_k: int, top_p: float
    ) -> Array:
        logits = jnp.where(self.largest(logits, top_k), logits, -jnp.inf) if top_k else logits
        scaled = logits.astype("float32") / temperature
        kept = _fewest_largest(logits, jax.nn.softmax(scaled), top_p)
        return jax.random.categorical(key, jnp.where(kept, scaled, -jnp.inf))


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
WAYS_TO_A_THRESHOLD = {**WAYS, "a binary search": Bisecting(lax.top_k)}


def times(
    job: Callable[..., Any], *arrays: Array, ways: dict[str, Plain]
) -> dict[str, timing.Time]:
    """The time of `job(library, *arrays)` in each way that XLA can run."""
    jobs = {name: (partial(job, library), *arrays) for name, library in ways.items()}
    found = {}
    for name, run in workloads.compile_all(jobs, optional=jobs).items():
        with suppress(jax.errors.JaxRuntimeError):  # XLA's fast selection refuses some shapes.
            found[name] = timing.measure(partial(run, *arrays))
    return found
