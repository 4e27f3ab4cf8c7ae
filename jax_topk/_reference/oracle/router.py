"""`route` in NumPy's float64. It shares no code with the kernels or with the plain JAX path."""

from typing import Any

import numpy as np

from jax_topk._reference.oracle import Array, check_close
from jax_topk._reference.plain.router import Router

_NEAR_TIE = 2e-6  # Relative, above 1. Float32 may order values that are this close either way.


def _log_scores(router: Router, x: Array) -> Array:
    if router.score == "softmax":
        return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)
    if router.score == "sigmoid":
        return -np.logaddexp(0, -x)
    bounded = np.maximum(x, -40)
    softplus = np.logaddexp(0, bounded)
    log_softplus = np.log(softplus)
    return np.where(x < -40, x, log_softplus) / 2


def _best(values: Array, count: int) -> tuple[Array, Array]:
    """The first `count` in order, and for each row whether a near tie has a say in that."""
    order = np.argsort(-values, axis=-1, kind="stable")[..., : count + 1]
    top = np.take_along_axis(values, order, axis=-1)
    sizes = np.abs(top[..., 1:])
    scales = np.maximum(sizes, 1)
    with np.errstate(invalid="ignore"):
        near = -np.diff(top) < _NEAR_TIE * scales
    return order[..., :count], near & np.isfinite(top[..., 1:])


def experts(router: Router, logits: Array, bias: Array | None) -> tuple[Array, Array]:
    """The experts, and which tokens a near tie decides."""
    x = logits.astype(np.float64)
    if bias is None and router.groups == 1:
        return _best(x, router.k)[0], np.zeros(x.shape[:-1], bool)
    ranking = np.exp(_log_scores(router, x)) + (0 if bias is None else bias)
    doubtful = np.zeros(x.shape[:-1], bool)
    if router.kept_groups < router.groups:
        grouped = ranking.reshape(*x.shape[:-1], router.groups, -1)
        kept, near = _best(np.sort(grouped)[..., -router.group_top :].sum(-1), router.kept_groups)
        allowed = (kept[..., None] == np.arange(router.groups)).any(axis=-2)
        ranking = np.where(allowed[..., None], grouped, -np.inf).reshape(x.shape)
        doubtful = near[..., -1]
    chosen, near = _best(ranking, router.k)
    return chosen, near.any(axis=-1) | doubtful


def weights(router: Router, logits: Array, chosen: Array) -> Array:
    """An expert that is out of range has none."""
    real = (chosen >= 0) & (chosen < logits.shape[-1])
    logs = np.take_along_axis(_log_scores(router, logits.astype(np.float64)), chosen * real, -1)
    logs = np.where(real, logs, -np.inf)
    if router.normalize:
        logs = logs - np.where(real, np.logaddexp.reduce(logs, axis=-1, keepdims=True), 0)
    return router.scale * np.exp(logs)


def gradient(router: Router, logits: Array, chosen: Array, cotangent: Array) -> Array:
    x = logits.astype(np.float64)
    found = weights(router, logits, chosen)
    pulls = cotangent * found
    dense = np.zeros(logits.shape)
    if router.normalize:
        pulls = pulls - found / router.scale * pulls.sum(axis=-1, keepdims=True)
    rows = np.indices(chosen.shape, sparse=True)[:-1]
    np.add.at(dense, (*rows, chosen.clip(0, x.shape[-1] - 1)), pulls)
    if router.score == "softmax":
        drag = dense.sum(axis=-1, keepdims=True) if router.is_dense else 0
        return dense - np.exp(_log_scores(router, x)) * drag
    if router.score == "sigmoid":
        return dense * np.exp(-np.logaddexp(0, x))
    return dense * np.exp(-np.logaddexp(0, -x) - 2 * _log_scores(router, x)) / 2


def check(
    router: Router,
    logits: Array,
    bias: Array | None,
    results: Any,
    cotangent: Array,
    given: Any = None,
) -> float:
    """Raises AssertionError unless `results` are the weights, the experts and the gradient.

    Returns the share of tokens whose experts differ because of a near tie.
    """
    found, chosen, dense = map(np.asarray, results)
    expected, doubtful = experts(router, logits, bias) if given is None else (given, np.False_)
    differs = (chosen != expected).any(axis=-1)
    np.testing.assert_equal(np.count_nonzero(differs & ~doubtful), 0, "the experts differ")
    np.testing.assert_equal(
        [it.dtype.name for it in (found, chosen, dense)], ["float32", "int32", logits.dtype.name]
    )
    exact = weights(router, logits, chosen)
    np.testing.assert_array_less(
        np.abs(found - exact), 1e-6 * np.maximum(np.abs(exact), abs(router.scale))
    )
    size = np.abs(cotangent * exact).sum(axis=-1, keepdims=True)
    check_close(dense, gradient(router, logits, chosen, cotangent), size)
    return float(differs.mean())
