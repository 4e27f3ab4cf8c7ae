"""A call as a function of its arrays: in jax_topk, and as a user would write it in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_topk
from benchmarks import rivals
from benchmarks.cliffs.calls import Call
from benchmarks.grid import INTEGERS

Arrays = dict[str, Any]
_SCORES = {
    "softmax": jax.nn.softmax,
    "sigmoid": jax.nn.sigmoid,
    "sqrt_softplus": lambda x: jnp.sqrt(jax.nn.softplus(x)),
}


def arrays_of(call: Call) -> Arrays:
    """All but x."""
    rng = np.random.default_rng(0)
    _, rows, n, k, options, *_ = call
    causal = options.get("lengths") == "causal"
    makers = {
        "lengths": lambda: np.arange(rows) + 1 if causal else rng.integers(n // 2, n + 1, rows),
        "starts": lambda: rng.integers(0, n // 8 + 1, rows),
        "traced": lambda: np.full(rows, k),
        "bias": lambda: 0.1 * rng.standard_normal(n),
    }
    if call.function == "nearest":
        return {
            "queries": rng.standard_normal((rows, options["width"])).astype(jnp.dtype(call.dtype))
        }
    key = {"key": np.zeros(2, np.uint32)} if call.function == "sample" else {}
    return {**key, **{name: make() for name, make in makers.items() if name in options}}


def ours(call: Call, implementation: str, x: Array, arrays: Arrays) -> Any:
    options = {**call.options, **arrays, "implementation": implementation}
    if call.function == "nearest":
        del options["width"]
        return jax_topk.nearest(options.pop("queries"), x, call.k, **options)
    if call.function == "sample":
        return jax_topk.sample(options.pop("key"), x, top_k=call.k or None, **options)
    if call.function == "threshold":
        return jax_topk.threshold(x, top_k=call.k or None, **options)
    return getattr(jax_topk, call.function)(x, options.pop("traced", call.k), **options)


def obvious(call: Call, x: Array, arrays: Arrays) -> Any:
    if call.function == "nearest":
        metric = call.options.get("metric", "l2")
        return rivals.search(lax.top_k, arrays["queries"], x, call.k, metric, "highest")
    function = {"topk": _topk, "topk_mask": _mask, "route": _route}.get(call.function, _sampler)
    return function(x, call.k, {**call.options, **arrays})


def _reversed(x: Array) -> Array:
    return ~x if x.dtype.name in INTEGERS else -x


def _ranked(x: Array, options: Arrays) -> Array:
    x = abs(x) if "magnitude" in options else x
    x = _reversed(x) if "mode" in options else x
    if not {"starts", "lengths"} & options.keys():
        return x
    place = jnp.arange(x.shape[-1]) - jnp.reshape(options.get("starts", 0), (-1, 1))
    length = jnp.reshape(options.get("lengths", x.shape[-1]), (-1, 1))
    last = jnp.iinfo(x.dtype).min if x.dtype.name in INTEGERS else -jnp.inf
    return jnp.where((place >= 0) & (place < length), x, last)


def _topk(x: Array, k: int, options: Arrays) -> Any:
    values, indices = lax.top_k(_ranked(x, options), k)
    if "magnitude" in options:
        values = jnp.take_along_axis(x, indices, -1)
    elif "mode" in options:
        values = _reversed(values)
    return jax.nn.softmax(values) if "softmax" in options else values, indices


def _mask(x: Array, k: int, options: Arrays) -> Any:
    if "traced" in options:
        return jnp.argsort(jnp.argsort(_reversed(_ranked(x, options)))) < options["traced"][:, None]
    indices = lax.top_k(_ranked(x, options), k)[1]
    return jnp.put_along_axis(jnp.zeros_like(x, bool), indices, True, -1, inplace=False)


def _route(x: Array, k: int, options: Arrays) -> Any:
    scores = _SCORES[options.get("score", "softmax")](x.astype(jnp.float32))
    ranking = scores + options.get("bias", 0)
    if groups := options.get("groups"):
        grouped = ranking.reshape(len(x), groups, -1)
        worth = lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
        kept = (lax.top_k(worth, options["kept_groups"])[1][..., None] == jnp.arange(groups)).any(1)
        ranking = jnp.where(kept[..., None], grouped, -jnp.inf).reshape(x.shape)
    experts = lax.top_k(ranking, k)[1]
    weights = jnp.take_along_axis(scores, experts, -1)
    return weights / (1 if "normalize" in options else weights.sum(-1, keepdims=True)), experts


def _sampler(x: Array, k: int, options: Arrays) -> Any:
    temperature = options.get("temperature", 1)
    draws = "key" in options
    if temperature == 0:
        return x.argmax(-1) if draws else x.max(-1)
    x = x.astype(jnp.float32) / temperature
    kept = x
    if k or "top_p" in options:
        kept = lax.top_k(x, k)[0] if k else -jnp.sort(-x)
    if "top_p" in options:
        shares = jax.nn.softmax(kept)
        kept = jnp.where(shares.cumsum(-1) - shares < options["top_p"], kept, jnp.inf)
    if "min_p" in options:
        kept = jnp.where(kept >= x.max(-1, keepdims=True) + np.log(options["min_p"]), kept, jnp.inf)
    if not draws:
        return kept.min(-1) * temperature
    logits = x if kept is x else jnp.where(x >= kept.min(-1, keepdims=True), x, -jnp.inf)
    return jax.random.categorical(options["key"], logits)
