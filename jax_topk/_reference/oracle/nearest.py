"""The contract of `nearest` in NumPy and float64. It shares no code with the search.

It allows a score the rounding of its own sum, and nothing else.
"""

from typing import Any

import numpy as np

from jax_topk._reference.oracle import Array, wide

_SUM_ERROR, _SHORT_SUM_ERROR = 1e-5, 1e-6  # Of the terms' magnitudes. A short sum has up to eight.
_FLOAT32 = np.finfo(np.float32)


def scores(queries: Array, vectors: Array, metric: str) -> Array:
    """Every query's against every vector."""
    vectors = wide(vectors)
    return np.stack([_sums(query, vectors, metric)[0] for query in wide(queries)])


def winners(exact: Array, k: int, metric: str) -> Array:
    """NumPy sorts NaNs last, and both zeros as one."""
    return np.argsort(exact if metric == "l2" else -exact, axis=-1, kind="stable")[:, :k]


@np.errstate(invalid="ignore", over="ignore")
def _sums(query: Array, vectors: Array, metric: str) -> tuple[Array, Array]:
    """The scores, and the sums of their terms' magnitudes."""
    if metric == "dot":
        return np.einsum("nd,d->n", vectors, query), np.einsum("nd,d->n", abs(vectors), abs(query))
    gaps = vectors - query
    distances = np.einsum("nd,nd->n", gaps, gaps)
    return distances, distances


@np.errstate(invalid="ignore", over="ignore")
def _cost_limits(query: Array, vectors: Array, metric: str) -> tuple[Array, Array]:
    """The least and the greatest float32 that each score may be, negated for "dot"."""
    exact, size = _sums(query, vectors, metric)
    d = len(query)
    error = (_SHORT_SUM_ERROR if d <= 8 else _SUM_ERROR) * size
    error = np.where(size > 0, error + d * float(_FLOAT32.tiny), 0)  # Terms may underflow to zero.
    error = np.where(np.isfinite(size), error, 0)
    costs = exact if metric == "l2" else -exact
    return (costs - error).astype(np.float32), (costs + error).astype(np.float32)


def check(
    queries: Array, vectors: Array, k: int, result: Any, metric: str = "l2", where: Any = None
) -> None:
    """Raises unless `result` keeps the contract, for a matrix of queries."""
    found, indices = map(np.asarray, result)
    assert (found.dtype, indices.dtype) == (np.float32, np.int32), "wrong dtypes"
    assert found.shape == indices.shape == (len(queries), k), "wrong shapes"
    allowed = np.arange(len(vectors)) if where is None else np.flatnonzero(where)
    costs, real = found if metric == "l2" else -found, min(k, len(allowed))
    assert (indices[:, real:] == -1).all(), "a missing winner's index is not -1"
    assert (costs[:, real:] == np.inf).all(), "a missing winner's score is not the worst"
    costs, indices = costs[:, :real], indices[:, :real]
    assert np.isin(indices, allowed).all(), "a winner is out of range or not allowed"
    assert (np.diff(np.sort(indices), axis=-1) > 0).all(), "a winner is repeated"
    order = np.lexsort((indices, costs), axis=-1)
    assert (order == np.arange(real)).all(), "the winners are out of order"
    among = wide(np.asarray(vectors)[allowed])
    for row, query in enumerate(wide(queries) if real else ()):
        places = np.searchsorted(allowed, indices[row])
        _check_query(f"query {row}", query, among, metric, costs[row], places)


def _check_query(
    name: str, query: Array, vectors: Array, metric: str, costs: Array, places: Array
) -> None:
    low, high = _cost_limits(query, vectors, metric)
    is_within = (low[places] <= costs) & (costs <= high[places])
    assert (is_within | (np.isnan(costs) & np.isnan(low[places]))).all(), f"{name}: wrong scores"

    # Even at its greatest cost, no loser may rank before the last winner.
    losers = np.delete(np.arange(len(vectors)), places)
    theirs, last = high[losers], costs[-1]
    beats = ~np.isnan(theirs) if np.isnan(last) else theirs < last
    ties = np.isnan(theirs) if np.isnan(last) else theirs == last
    missed = losers[beats | (ties & (losers < places[-1]))]
    assert not len(missed), f"{name}: vector {missed[0]} should have won"

    # Copies have one score, so the first of them must win.
    close = losers[low[losers] <= last]
    firsts = {vectors[it].tobytes(): it for it in close[: 4 * len(places)][::-1]}
    for place in places if firsts else ():
        first = firsts.get(vectors[place].tobytes(), place)
        assert first >= place, f"{name}: vector {first} lost to its own copy"
