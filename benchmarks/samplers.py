"""`sample` with a key and traced settings for each row, beside FlashInfer and a bare `topk`."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import Array

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import CAPPED, SAMPLED_ROWS, VOCABULARY, Shape
from benchmarks.peers import cake, native
from jax_topk._reference.oracle import sampler as sampler_oracle
from jax_topk._reference.plain.sampler import Settings

_WORKSPACE_BYTES = 1 << 20
_CHECKED_ROWS = 3


@jax.jit
def ours(keys: Array, logits: Array, settings: Settings) -> Array:
    return jax_topk.sample(keys, logits, **settings._asdict(), implementation="cuda")


def requests(rows: int) -> dict[str, tuple[float, Settings]]:
    """The logits' spread, and the settings."""
    ones = np.ones(rows, np.float32)
    row = np.arange(rows)
    k = np.random.default_rng(0).integers(20, CAPPED["with top-k"] + 1, rows, np.int32)
    uncapped = Settings(ones, 0 * k, 0.9 * ones, 0 * ones)
    return {
        "top-p": (3, uncapped),
        "with top-k": (3, uncapped._replace(top_k=k)),
        "top-k 50": (3, uncapped._replace(top_k=np.full_like(k, CAPPED["top-k 50"]))),
        "mixed": (
            3,
            uncapped._replace(temperature=ones * (row % 3 != 2), top_k=k * (row % 3 == 1)),
        ),
        "flat": (0.1, uncapped),
        "peaked": (30, uncapped),
    }


def _ours(rows: int, spread: float, settings: Settings) -> timing.Time:
    logits = spread * workloads.normal(rows, VOCABULARY, "float32")
    keys = jax.random.split(jax.random.key(0), rows)
    given = jax.device_put(settings)
    cuts = jax_topk.threshold(logits, **given._asdict(), implementation="cuda")
    sampler_oracle.check(logits[:_CHECKED_ROWS], settings, cuts, ours(keys, logits, given))
    return timing.measure(partial(ours, keys, logits, given))


def _softmax(logits: Array) -> tuple[Any, float]:
    """Probabilities for FlashInfer's samplers, and the faster of its own softmax and torch's."""
    x = torch.from_dlpack(logits)
    probabilities = x.clone()
    workspace = x.new_zeros(_WORKSPACE_BYTES // 4)
    arguments = x, probabilities, workspace, _WORKSPACE_BYTES, *logits.shape

    def torch_softmax() -> None:
        x.softmax(-1)
        torch.cuda.synchronize()

    calls = torch_softmax, native.bind("flashinfer_sample", "Softmax", *arguments)
    return probabilities, min(timing.measure(it).summed for it in calls)


def _check_drawn(peer: str, logits: Array, tokens: Any, top_k: Any = None) -> None:
    """The nucleus is a little wider than the peer's, to allow for its rounding."""
    cuts = np.asarray(jax_topk.threshold(logits, top_k=top_k, top_p=0.901))
    drawn = tokens.cpu().numpy()
    in_row = ((drawn >= 0) & (drawn < logits.shape[1])).all()
    if not in_row or not (np.asarray(logits)[np.arange(len(drawn)), drawn] >= cuts).all():
        raise RuntimeError(f"{peer} drew from outside the nucleus")


def _flashinfer(logits: Array, probabilities: Any) -> float:
    """Its top-p sampler, with a new seed for each call."""
    rows, n = logits.shape
    seeds = itertools.count(1)
    top_p = probabilities.new_full((rows,), 0.9)
    tokens, valid = (top_p.new_zeros(rows, dtype=kind) for kind in (torch.int32, torch.bool))

    def draw() -> None:
        tensors = probabilities, top_p, tokens, valid
        native.bind("flashinfer_sample", "TopP", *tensors, rows, n, next(seeds))()

    time = timing.measure(draw).summed
    _check_drawn("FlashInfer", logits, tokens)
    return time


def _cake(logits: Array, probabilities: Any, request: str) -> float:
    rows, n = logits.shape
    _, settings = requests(rows)[request]
    top_k, top_p = (torch.tensor(it, device="cuda") for it in (settings.top_k, settings.top_p))
    tokens = torch.full_like(top_k, -1)
    draw = cake.bind(Shape(rows, n, CAPPED[request]), probabilities, top_k, top_p, tokens)
    draw()
    _check_drawn("cake_sampling", logits, tokens, settings.top_k)
    return timing.measure(draw).summed


def measure() -> Iterator[dict[str, Any]]:
    topk = jax.jit(partial(jax_topk.topk, k=50, implementation="cuda"))
    for rows in SAMPLED_ROWS:
        logits = jax.block_until_ready(3 * workloads.normal(rows, VOCABULARY, "float32"))
        probabilities, softmax = _softmax(logits)
        yield {
            "rows": rows,
            "sample": {name: _ours(rows, *it)._asdict() for name, it in requests(rows).items()},
            "softmax": softmax,
            "FlashInfer": softmax + _flashinfer(logits, probabilities),
            "cake_sampling": {name: _cake(logits, probabilities, name) for name in CAPPED},
            "topk": timing.measure(partial(topk, logits)).summed,
        }
