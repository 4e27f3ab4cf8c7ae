"""The result types that a user's type checker sees. mypy checks this file, and nothing runs it."""

from typing import assert_type

from jax import Array

import jax_topk


def sampling(key: Array, x: Array, wanted: bool) -> None:
    assert_type(jax_topk.sample(key, x), Array)
    assert_type(jax_topk.sample(key, x, top_p=0.9, logprobs=False), Array)
    assert_type(jax_topk.sample(key, x, top_k=5, logprobs=True), tuple[Array, Array])
    assert_type(jax_topk.sample(key, x, logprobs=wanted), Array | tuple[Array, Array])
    jax_topk.sample(key, x, top_q=0.9)  # type: ignore[call-overload]
    assert_type(jax_topk.threshold(x), Array)


def selection(x: Array) -> None:
    assert_type(jax_topk.topk(x, 2), tuple[Array, Array])
    assert_type(jax_topk.lax_top_k(x, 2), list[Array])
    assert_type(jax_topk.topk_mask(x, 2), Array)
    assert_type(jax_topk.route(x, 2), tuple[Array, Array])
    assert_type(jax_topk.nearest(x, x, 2, where=x), tuple[Array, Array])
