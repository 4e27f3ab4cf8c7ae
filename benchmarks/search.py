"""`nearest` beside the bare 16-bit product, the inexact search of plain JAX, and flashlib."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

import jax_topk
from benchmarks import rivals, timing, workloads
from benchmarks.grid import DTYPES
from benchmarks.peers import flashlib
from benchmarks.summary import BARE, OURS, SEARCH_PEERS
from jax_topk._reference.oracle import nearest as nearest_oracle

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
    data: str = "normal"

    def __str__(self) -> str:
        clouds = f"{self.clouds} clouds of " * (self.clouds > 1)
        data = f", {self.data}" * (self.data != "normal")
        return f"{clouds}{self.queries} × {self.n} × {self.d}, {self.k}, {self.metric}{data}"


def _random(count: int, pairs: int, *exponents: tuple[float, float], step: int = 1) -> list[Search]:
    """With N, d and k log-uniform between these powers of two, and d in whole steps."""
    rng = random.Random(0)
    drawn = [[round(2 ** rng.uniform(*it)) for it in exponents] for _ in range(count)]
    return [Search(pairs // n, n, d - d % step, k) for n, d, k in drawn]


def _rows(z: Array) -> Array:
    return jnp.arange(z.shape[-2])


# Each makes a table from two sets of normal vectors. Its queries are some of its own rows.
DATA: dict[str, Callable[[Array, Array], Array]] = {
    "a tenth padded with 10⁴": lambda z, other: jnp.where(other[..., :1] > 1.28, 1e4, z),
    "offset by 40 deviations": lambda z, _: z + 40,
    "eight near-copies of each": lambda z, other: other[:, _rows(z) // 8] + z / 1000,
    "300 clusters": lambda z, other: (
        z + 3 * other[:, (abs(other[0, :, 0]) * 1e5).astype(int) % 300]
    ),
}


def _by_both_metrics(*shapes: Search) -> list[Search]:
    return [it._replace(metric=metric) for it in shapes for metric in ("l2", "dot")]


FAMILIES = {
    "narrow": [
        Search(16384, 65536, 16, 16),
        Search(8192, 131072, 64, 10),
        Search(16384, 98304, 128, 8),
        Search(1024, 2**20, 128, 100),
    ],
    "random narrow": _random(4, 2**30, (16, 20), (4, 7), (3, 6.6)),
    "points": [Search(4096, 4096, 3, 20, clouds=16)],
    "wide": [
        Search(1024, 2**20, 768, 10),
        Search(4096, 500_000, 384, 10),
        Search(8192, 32768, 768, 32, metric="dot"),
        Search(4096, 151936, 2048, 64, metric="dot"),
        Search(64, 2**20, 768, 10),
    ],
    "random wide": _random(6, 2**29, (16, 20), (8.6, 11), (0, 6.6), step=64),
    "data": [
        Search(count, 500_000, 768, 10, data=it) for count in (40, 1500) for it in ("normal", *DATA)
    ],
    "quantizing": [Search(200_000, 1024, 64, 1)],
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
    # Among copies the first must win, which a stable sort finds.
    order = torch.cat(scores, dim=1).sort(descending=True, stable=True).indices
    return order[:, : shape.k].cpu().numpy()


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


def _arrays(shape: Search, dtype: str) -> list[Array]:
    sizes = [(shape.clouds, count, shape.d) for count in (shape.queries, shape.n)]
    if shape.data == "normal":
        return workloads.independent(sizes, dtype)
    vectors = DATA[shape.data](*workloads.independent([sizes[1]] * 2, "float32")).astype(dtype)
    return [vectors[:, :: shape.n // shape.queries][:, : shape.queries], vectors]


def _times(shape: Search, dtype: str) -> dict[str, float]:
    """The rivals' times do not depend on the data, so they run on normal vectors alone."""
    arrays = queries, vectors = _arrays(shape, dtype)
    times = {OURS: _ours(shape, *arrays)}
    if shape.clouds * shape.queries * shape.n > _MOST_WRITTEN or shape.data != "normal":
        return times
    times[BARE] = timing.of(lambda a, b: a @ b.mT, *(it.astype(jnp.bfloat16) for it in arrays))

    def plainly(library: rivals.Plain, *arrays: Array) -> Any:
        return over_clouds(shape, library.nearest, *arrays)

    plain, other = SEARCH_PEERS
    by_way = rivals.times(plainly, *arrays, ways=rivals.IN_TWO_STAGES)
    times[plain] = min(it.summed for it in by_way.values())
    if shape.metric == "l2":
        times[other] = timing.measure(flashlib.bind(queries, vectors, shape.k)).summed
    return times


def measure() -> Iterator[dict[str, Any]]:
    for family, shapes in FAMILIES.items():
        for shape in shapes:
            for dtype in DTYPES:
                yield {"case": f"{family}: {shape}", "dtype": dtype, "times": _times(shape, dtype)}
