"""What reinforcement learning adds to a call: log-probabilities, and given experts."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
from jax import Array

import jax_topk
from benchmarks import routers, samplers, timing, workloads
from benchmarks.grid import DTYPES, SAMPLED_ROWS, VOCABULARY

_MODEL = "DeepSeek-V3"


def log_probabilities() -> Iterator[dict[str, Any]]:
    sample = jax.jit(partial(jax_topk.sample, implementation="cuda"), static_argnames="logprobs")
    for rows in SAMPLED_ROWS:
        keys = jax.random.split(jax.random.key(0), rows)
        for name in ("top-p", "with top-k"):
            spread, settings = samplers.requests(rows)[name]
            for dtype in DTYPES:
                logits = spread * workloads.normal(rows, VOCABULARY, dtype)
                arrays = jax.block_until_ready((keys, logits))
                call = partial(sample, *arrays, **jax.device_put(settings._asdict()))
                times = {
                    f"`{logprobs=}`": timing.measure(partial(call, logprobs=logprobs)).summed
                    for logprobs in (False, True)
                }
                yield {
                    "case": f"{rows} × {VOCABULARY}, {name}",
                    "dtype": dtype,
                    "times": times,
                }


@jax.jit
def _step(logits: Array, bias: Array, cotangent: Array, experts: Array | None) -> list[Array]:
    return routers.step(partial(routers.fused, _MODEL, experts=experts), logits, bias, cotangent)


def replay() -> Iterator[dict[str, Any]]:
    for tokens in (routers.SOME, routers.MANY):
        for dtype in DTYPES:
            arrays = *routers.inputs(_MODEL, tokens, dtype), workloads.normal(tokens, 8, "float32")
            experts = jax.block_until_ready(_step(*arrays, None))[1]
            times = {
                name: timing.measure(partial(_step, *arrays, given)).summed
                for name, given in {"Selecting": None, "With `experts`": experts}.items()
            }
            yield {"case": f"{_MODEL}, {tokens} tokens", "dtype": dtype, "times": times}
