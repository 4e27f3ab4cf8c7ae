"""`threshold` and `sample` in plain JAX. Ranking is on integer keys, which no back end flushes."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk import _bits
from jax_topk._reference.plain import over_rows, places_in_row


class Settings(NamedTuple):
    """Each is None if it is off. Inside the operation, each has a last axis of length one."""

    temperature: Any = None
    top_k: Any = None
    top_p: Any = None
    min_p: Any = None

    @property
    def greedy(self) -> Any:
        return self.temperature is not None and ~(self.temperature > 0)


def _without_nans(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), -jnp.inf, x)


def _keys(x: Array) -> Array:
    """A NaN counts as -inf, and the two zeros share a key."""
    keys = _bits.ordered(_bits.encode(_without_nans(x)))
    return jnp.where(keys == -1, 0, keys)


class _Row(NamedTuple):
    keys: Array
    dtype: Any
    settings: Settings

    @property
    def peak(self) -> Array:
        return self.keys.max(-1, keepdims=True)

    def logits(self, keys: Array) -> Array:
        return _bits.decode(_bits.ordered(keys), self.dtype)

    def depth(self, keys: Array) -> Array:
        """The natural logarithm of how much less likely they are than the peak."""
        wide = jnp.float64 if self.dtype == jnp.float64 else jnp.float32
        peak, logits = (self.logits(it).astype(wide) for it in (self.peak, keys))
        if (temperature := self.settings.temperature) is None:
            gap = peak - logits
        else:  # Near the top of float32, the gap could overflow and a reciprocal be flushed.
            shrink = jnp.where(temperature > 1, 2.0**-32, 1.0).astype(wide)
            divisor = jnp.clip(shrink * temperature.astype(wide), 2.0**-126, 2.0**126)
            gap = (shrink * peak - shrink * logits) / divisor
        return jnp.where(keys == self.peak, 0, gap).astype(jnp.float32)

    def kept(self) -> Array:
        _, k, p, min_p = self.settings
        kept = ~jnp.asarray(self.settings.greedy) | (self.keys == self.peak)
        if k is not None or p is not None:
            kept &= self.keys >= self._floor(jnp.flip(lax.sort(self.keys, is_stable=False), -1))
        if min_p is not None:
            deepest = jnp.where(min_p > 0, -jnp.log(min_p), math.inf)
            # A tiny depth can round to 0, so the keys decide where only the peak is kept.
            kept &= jnp.where(min_p >= 1, self.keys == self.peak, self.depth(self.keys) <= deepest)
        return kept

    def _floor(self, ranked: Array) -> Array:
        """The lowest key that top-k and top-p keep."""
        _, k, p, _ = self.settings
        floor = ranked[..., -1:]
        if k is not None:
            rank = jnp.where((k > 0) & (k < ranked.shape[-1]), k, ranked.shape[-1]) - 1
            floor = jnp.where(places_in_row(ranked) <= rank, ranked, self.peak).min(
                -1, keepdims=True
            )
        if p is not None:
            masses = jnp.where(ranked >= floor, jnp.exp(-self.depth(ranked)), 0)
            rest = lax.associative_scan(jnp.add, masses, reverse=True, axis=masses.ndim - 1)
            reaches = rest > (1 - p) * rest[..., :1]  # Then the earlier ones hold less than p.
            threshold = jnp.where(reaches, ranked, self.peak).min(-1, keepdims=True)
            floor = jnp.where(p < 1, threshold, floor)
        return floor


def threshold(x: Array, settings: Settings) -> Array:
    row = _Row(_keys(x), x.dtype, settings)
    return row.logits(jnp.where(row.kept(), row.keys, row.peak).min(-1, keepdims=True))


def draw(x: Array, settings: Settings, bits: Array) -> list[Array]:
    """The token and its log-probability.

    A float32 running sum would round rare tokens away, so each token gets its own noise.
    """

    def one(words: Array, logits: Array) -> Array:
        key = jax.random.wrap_key_data(words, impl="threefry2x32")
        return jax.random.categorical(key, logits, mode="high")

    row = _Row(_keys(x), x.dtype, settings)
    logits = jnp.where(row.kept(), -row.depth(row.keys), -math.inf)
    drawn = over_rows(one, x.ndim - 1)(bits, logits)[..., None]
    logprob = jnp.take_along_axis(logits, drawn, -1) - jnp.log(
        jnp.exp(logits).sum(-1, keepdims=True)
    )
    token = jnp.where(settings.greedy, row.keys.argmax(-1, keepdims=True), drawn)
    return [token.astype(jnp.int32), jnp.where(settings.greedy, 0, logprob)]


def _comparable(x: Array, platform: str | None) -> Array:
    """A GPU flushes no floats, and compares them faster than it makes keys."""
    return _without_nans(x) if platform == "cuda" else _keys(x)


def unfiltered_cut(x: Array, platform: str | None, greedy: Any) -> Array:
    """The highest logit of a greedy row, and the lowest of any other."""
    ranked = _comparable(x, platform)
    end = jnp.where(greedy, ranked.max(-1, keepdims=True), ranked.min(-1, keepdims=True))
    return end if platform == "cuda" else _bits.decode(_bits.ordered(end), x.dtype)


def greedy_draw(x: Array, platform: str | None) -> list[Array]:
    token = lax.argmax(_comparable(x, platform), x.ndim - 1, jnp.int32)[..., None]
    return [token, jnp.zeros_like(token, jnp.float32)]
