"""`nearest` beside a product and `topk`, the best plain JAX and flashlib."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
from jax import Array

import jax_topk
from benchmarks import rivals, timing, workloads
from benchmarks.grid import DTYPES
from benchmarks.peers import flashlib
from benchmarks.summary import OURS, SEARCH_PEERS
from jax_topk._reference import nearest_oracle

_CHECKED = 16  # Queries.
_PART = 2**15  # Vectors that are in float64 at a time.
_MOST_WRITTEN = 2**31  # Scores. Past this, only our search runs.


class Search(NamedTuple):
    queries: int
    n: int
    d: int
    k: int
    clouds: int = 1
    metric: str = "l2"

    def __str__(self) -> str:
        clouds = f"{self.clouds} clouds of " * (self.clouds > 1)
        return f"{clouds}{self.queries} × {self.n} × {self.d}, {self.k}, {self.metric}"


def _random(count: int = 4, seed: int = 0) -> list[Search]:
    """About 2³⁰ scores, with N, d and k log-uniform."""
    rng = random.Random(seed)
    drawn = [
        [round(2 ** rng.uniform(*it)) for it in ((16, 20), (4, 7), (3, 6.6))] for _ in range(count)
    ]
    return [Search(2**30 // n, n, d, k) for n, d, k in drawn]


def _by_both_metrics(*shapes: Search) -> list[Search]:
    return [it._replace(metric=metric) for it in shapes for metric in ("l2", "dot")]


FAMILIES = {
    "narrow": [
        Search(16384, 65536, 16, 16),
        Search(8192, 131072, 64, 10),
        Search(16384, 98304, 128, 8),
        Search(1024, 2**20, 128, 100),
    ],
    "random": _random(),
    "points": [Search(4096, 4096, 3, 20, clouds=16)],
    "wide": _by_both_metrics(
        Search(1024, 2**20, 768, 10), Search(8192, 32768, 768, 32), Search(256, 65536, 4096, 10)
    ),
    "few queries": _by_both_metrics(*(Search(count, 2**20, 128, 10) for count in (1, 8, 64))),
    "small": _by_both_metrics(Search(64, 1024, 32, 1), Search(4096, 256, 128, 25)),
    "past memory": [Search(100_000, 10_000_000, 128, 10)],
}


def over_clouds(shape: Search, nearest: Callable[..., Any], *arrays: Array) -> Any:
    search = partial(nearest, k=shape.k, metric=shape.metric)
    if shape.clouds > 1:
        return jax.vmap(search)(*arrays)
    return [it[None] for it in search(*(array[0] for array in arrays))]


def _true_winners(shape: Search, queries: Array, vectors: Array) -> Any:
    """By torch in float64. The oracle would take minutes over millions of vectors."""
    asked, among = (torch.from_dlpack(it.block_until_ready()) for it in (queries, vectors))
    scores = [
        asked.double() @ part.T - (shape.metric == "l2") * part.square().sum(dim=1) / 2
        for part in map(torch.Tensor.double, among.split(_PART))
    ]
    return torch.cat(scores, dim=1).topk(shape.k).indices.cpu().numpy()


def _check(shape: Search, queries: Array, vectors: Array, scores: Array, indices: Array) -> None:
    """The oracle sees the vectors that won, and those that should have."""
    seen = np.union1d(indices, _true_winners(shape, queries, vectors))
    result = scores, np.searchsorted(seen, indices).astype("int32")
    asked, among = np.asarray(queries), np.asarray(vectors[seen])
    nearest_oracle.check(asked, among, shape.k, result, shape.metric)


def _ours(shape: Search, queries: Array, vectors: Array) -> float:
    run = jax.jit(partial(over_clouds, shape, jax_topk.nearest))
    result = [it[0, :_CHECKED] for it in run(queries, vectors)]
    _check(shape, queries[0, :_CHECKED], vectors[0], *result)
    return timing.measure(partial(run, queries, vectors)).summed


def _times(shape: Search, dtype: str) -> dict[str, float]:
    sizes = [(shape.clouds, count, shape.d) for count in (shape.queries, shape.n)]
    arrays = queries, vectors = workloads.independent(sizes, dtype)
    times = {OURS: _ours(shape, *arrays)}
    if shape.clouds * shape.queries * shape.n > _MOST_WRITTEN:
        return times
    others = [
        timing.of(partial(over_clouds, shape, rivals.Plain(jax_topk.topk).nearest), *arrays),
        rivals.fastest(lambda library, *it: over_clouds(shape, library.nearest, *it), *arrays)[0],
    ]
    if shape.metric == "l2":
        others.append(timing.measure(flashlib.bind(queries, vectors, shape.k)).summed)
    return times | dict(zip(SEARCH_PEERS, others, strict=False))


def measure() -> Iterator[dict[str, Any]]:
    for family, shapes in FAMILIES.items():
        for shape in shapes:
            for dtype in DTYPES:
                yield {"case": f"{family}: {shape}", "dtype": dtype, "times": _times(shape, dtype)}
