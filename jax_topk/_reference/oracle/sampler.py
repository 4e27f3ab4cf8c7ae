"""What `threshold` and `sample` must give, one row at a time, in NumPy's float64."""

from typing import Any

import numpy as np

from jax_topk._reference.oracle import wide
from jax_topk._reference.plain.sampler import Settings

MASS_TOLERANCE = 1e-5
LOGPROB_TOLERANCE = 1e-4
_DEPTH_TOLERANCE = 1e-5  # Of the logarithm that min-p compares.


def _as_float64(x: Any) -> Any:
    logits = wide(x)
    return np.where(np.isnan(logits), -np.inf, logits)


def _log_weights(row: Any, temperature: float) -> Any:
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = (row - row.max()) / min(temperature, np.finfo(np.float64).max)
    return np.where(row == row.max(), 0, scaled)


def threshold(row: Any, settings: Settings, error: int = 0) -> float:
    """The lowest kept value. An `error` of 1 or -1 keeps as much more or less as is tolerated."""
    row = np.sort(_as_float64(row))[::-1]
    temperature, k, p, min_p = settings
    temperature = 1.0 if temperature is None else float(temperature)
    if not temperature > 0:
        return row[0]
    if k is not None and 0 < k < len(row):
        row = row[row >= row[k - 1]]
    logs = _log_weights(row, temperature)
    kept = np.ones(len(row), bool)
    if p is not None and p < 1:
        weights = np.exp(logs)
        kept &= np.cumsum(weights) - weights < (p + error * MASS_TOLERANCE) * weights.sum()
    if min_p is not None and min_p > 0:
        least = min(np.log(float(min_p)), 0)
        kept &= logs >= least - error * _DEPTH_TOLERANCE * (1 - least)
    return row[kept].min(initial=row[0])


def probabilities(row: Any, settings: Settings) -> Any:
    """For a temperature above 0."""
    logs = _log_weights(_as_float64(row), settings.temperature or 1.0)
    weights = np.where(_as_float64(row) >= threshold(row, settings), np.exp(logs), 0)
    return weights / weights.sum()


def check(x: Any, settings: Settings, thresholds: Any, tokens: Any, logprobs: Any = None) -> None:
    """For a 2-D x, and settings that are None or have an entry for each row."""
    thresholds = _as_float64(thresholds)
    tokens = np.asarray(tokens)
    found = np.asarray(logprobs)
    for i, row in enumerate(_as_float64(x)):
        mine = Settings(*(None if it is None else np.asarray(it)[i] for it in settings))
        lowest, highest = (threshold(row, mine, error) for error in (1, -1))
        if not (lowest <= thresholds[i] <= highest and thresholds[i] in row):
            raise AssertionError(
                f"row {i}, {mine}: threshold {thresholds[i]}, not {lowest} to {highest}"
            )
        greedy = mine.temperature is not None and not mine.temperature > 0
        allowed = (row >= thresholds[i]) & ((row > -np.inf) | (row.max() == -np.inf))
        if tokens[i] not in ([row.argmax()] if greedy else np.flatnonzero(allowed)):
            raise AssertionError(f"row {i}, {mine}: token {tokens[i]} may not be drawn")
        if logprobs is not None:
            logs = _log_weights(row, 1.0 if greedy else float(mine.temperature or 1))
            kept = logs[row >= thresholds[i]]
            exact = 0 if greedy else logs[tokens[i]] - np.log(np.exp(kept).sum())
            if not (abs(found[i] - exact) <= LOGPROB_TOLERANCE and found[i] <= 0):
                raise AssertionError(f"row {i}, {mine}: log-probability {found[i]}, not {exact}")
