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
from benchmarks.peers import native
from jax_topk._reference.oracle import sampler as sampler_oracle
from jax_topk._reference.plain.sampler import Settings

VOCABULARY = 151936
ROWS = 1, 64, 256
_WORKSPACE_BYTES = 1 << 20
_CHECKED_ROWS = 3


@jax.jit
def ours(keys: Array, logits: Array, settings: Settings) -> Array:
    return jax_topk.sample(keys, logits, **settings._asdict(), implementation="cuda")


def requests(rows: int) -> dict[str, tuple[float, Settings]]:
    """The logits' spread, and the settings."""
    ones = np.ones(rows, np.float32)
    row = np.arange(rows)
    k = np.random.default_rng(0).integers(20, 101, rows, np.int32)
    uncapped = Settings(ones, 0 * k, 0.9 * ones, 0 * ones)
    return {
        "top-p": (3, uncapped),
        "with top-k": (3, uncapped._replace(top_k=k)),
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


def _flashinfer(logits: Array) -> float:
    """The faster of its softmax and torch's, then its sampler, with a new seed for each call."""
    x = torch.from_dlpack(logits)
    rows, n = logits.shape
    seeds = itertools.count(1)
    probabilities = x.clone()
    top_p = x.new_full((rows,), 0.9)
    workspace = x.new_zeros(_WORKSPACE_BYTES // 4)
    tokens, valid = (x.new_zeros(rows, dtype=kind) for kind in (torch.int32, torch.bool))
    bind = partial(native.bind, "flashinfer_sample")

    def torch_softmax() -> None:
        x.softmax(-1)
        torch.cuda.synchronize()

    def draw() -> None:
        bind("TopP", probabilities, top_p, tokens, valid, rows, n, next(seeds))()

    softmax = bind("Softmax", x, probabilities, workspace, _WORKSPACE_BYTES, rows, n)
    time = min(timing.measure(it).summed for it in (torch_softmax, softmax))
    time += timing.measure(draw).summed
    cuts = torch.from_dlpack(jax_topk.threshold(logits, top_p=0.901).block_until_ready())
    if not (x.gather(1, tokens[:, None].long())[:, 0] >= cuts).all():
        raise RuntimeError("FlashInfer drew from outside the nucleus")
    return time


def measure() -> Iterator[dict[str, Any]]:
    topk = jax.jit(partial(jax_topk.topk, k=50, implementation="cuda"))
    for rows in ROWS:
        logits = jax.block_until_ready(3 * workloads.normal(rows, VOCABULARY, "float32"))
        yield {
            "rows": rows,
            "sample": {name: _ours(rows, *it)._asdict() for name, it in requests(rows).items()},
            "FlashInfer": _flashinfer(logits),
            "topk": timing.measure(partial(topk, logits)).summed,
        }
