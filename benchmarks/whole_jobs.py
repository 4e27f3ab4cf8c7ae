"""Whole jobs, with jax_topk and with the fastest of the plain ways in rivals.py.

A job's time runs from the start of its first kernel to the end of its last, so the gaps count.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jax_topk
from benchmarks import layer, rivals, timing, workloads
from benchmarks.grid import DTYPES
from benchmarks.pages import recipes_on
from benchmarks.summary import OURS, PLAIN

_VOCABULARY = 151936


def _training_layer(library: Any, k: int, x: Array, router: Array, matrices: Array) -> Any:
    loss = partial(layer.loss, library, k)
    return jax.value_and_grad(loss, (0, 1, 2))(x, router, matrices)


def _sampling(library: Any, k: int, logits: Array) -> Array:
    return library.sample(jax.random.key(0), 3 * logits, temperature=0.8, top_k=k, top_p=0.9)


def _decoding(library: Any, k: int, hidden: Array, embeddings: Array) -> Array:
    return _sampling(library, k, hidden @ embeddings)


def _attention_mask(library: Any, k: int, scores: Array) -> Array:
    return recipes_on(library)["causal_mask"](scores, k)


def _pruning(library: Any, _: int, weights: Array) -> Array:
    return recipes_on(library)["prune"](weights, 1, 1, 0.5)


def _autoencoder(library: Any, k: int, x: Array, *matrices: Array) -> Any:
    def plainly(x: Array, encoder: Array, decoder: Array, k: int) -> Array:
        """The latents keep their dtype, which is faster than the float32 scores of a search."""
        activations, latents = library.topk(x @ encoder, k)
        rows = decoder.astype(jnp.float32)[latents].astype(decoder.dtype)
        return jnp.einsum("...k,...kd->...d", jax.nn.relu(activations), rows)

    def loss(encoder: Array, decoder: Array) -> Array:
        reconstruct = recipes_on(library)["reconstruct"] if library is jax_topk else plainly
        return jnp.square(reconstruct(x, encoder, decoder, k) - x).sum(dtype=jnp.float32)

    return jax.value_and_grad(loss, (0, 1))(*matrices)


def _retrieval(library: Any, k: int, queries: Array, vectors: Array) -> Any:
    if library is jax_topk:
        return jax_topk.nearest(queries, vectors, k, metric="dot")
    best, indices = library.topk(queries @ vectors.T, k)  # 16-bit scores are half the bytes.
    return best, indices


def _graph(library: Any, k: int, clouds: Array) -> Any:
    return jax.vmap(recipes_on(library)["neighbours"], (0, None))(clouds, k)


class Job(NamedTuple):
    function: Callable[..., Any]
    k: int
    shapes: Sequence[tuple[int, ...]]
    inexact: str = "–"  # How the results of plain JAX differ from ours.
    ways: dict[str, rivals.Plain] = rivals.WAYS

    def arrays(self, dtype: str) -> list[Array]:
        """Those after the first are weights, scaled so that a product keeps its size."""
        first, *weights = workloads.independent(self.shapes, dtype)
        return [first, *(it / first.shape[-1] ** 0.5 for it in weights)]

    def run(self, library: Any, *arrays: Array) -> Any:
        return self.function(library, self.k, *arrays)


_ROUNDED = "It ranks bfloat16 scores / TF32 products."
_mask = partial(Job, inexact="Ties make it keep more than k.", ways=rivals.WAYS_TO_A_THRESHOLD)
_sampler = partial(Job, inexact="Its sorts split tied logits.", ways=rivals.WAYS_TO_A_THRESHOLD)
JOBS = {
    "A training layer of 64 experts, forward and backward": Job(
        _training_layer, layer.K, layer.SHAPES
    ),
    "Sampling 64 requests, top-k and top-p": _sampler(_sampling, 50, [(64, _VOCABULARY)]),
    "Sampling 64 requests, top-p alone": _sampler(_sampling, 0, [(64, _VOCABULARY)]),
    "The last product and sampling, top-k and top-p": _sampler(
        _decoding, 50, [(64, 4096), (4096, _VOCABULARY)]
    ),
    "A causal mask of 2048 in 8192 keys": _mask(_attention_mask, 2048, [(8192, 8192)]),
    "Pruning half of 59 million weights": _mask(_pruning, 0, [(59_000, 1000)]),
    "A sparse autoencoder of 32768 latents, forward and backward": Job(
        _autoencoder, 32, [(4096, 768), (768, 32768), (32768, 768)], _ROUNDED
    ),
    "Retrieving 100 of a million 768-wide vectors for 1024 queries": Job(
        _retrieval, 100, [(1024, 768), (2**20, 768)], _ROUNDED
    ),
    "The graphs of 16 clouds of 4096 points": Job(_graph, 20, [(16, 4096, 3)]),
}


def measure() -> Iterator[dict[str, Any]]:
    """Our calls are a user's, with no `implementation`."""
    for name, job in JOBS.items():
        for dtype in DTYPES:
            arrays = job.arrays(dtype)
            by_way = rivals.times(job.run, *arrays, ways=job.ways)
            plain, way = min((time.span, way) for way, time in by_way.items())
            spans = {PLAIN: plain, OURS: timing.under_jit(partial(job.run, jax_topk), *arrays).span}
            yield {"case": name, "dtype": dtype, "spans": spans, "way": way, "inexact": job.inexact}
