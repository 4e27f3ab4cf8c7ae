"""Seeded experts, and a check of any router against float64."""

from functools import partial

import jax
import numpy as np

import jax_topk
from jax_topk._reference.oracle import router as router_oracle
from jax_topk._reference.plain.router import Router
from tests.support import inputs


def rules(
    n, k, score="softmax", groups=1, kept_groups=None, group_top=2, normalize=True, scale=1.0
):
    return Router(
        k, score, groups, kept_groups or groups, min(group_top, n // groups), normalize, scale
    )


@partial(jax.jit, static_argnums=0)
def _both_ways(options, logits, bias, cotangent, given):
    route = partial(jax_topk.route, bias=bias, experts=given, **dict(options))
    weights, pull_back, experts = jax.vjp(route, logits, has_aux=True)
    return weights, experts, *pull_back(cotangent)


def both_ways(logits, bias, cotangent, experts=None, **options):
    """The weights, the experts and the gradient."""
    return _both_ways(tuple(options.items()), logits, bias, cotangent, experts)


def any_experts(tokens, n, k, seed=0):
    """With repeats, some that are out of range, and tokens that have none."""
    rng = np.random.default_rng(seed)
    gaps = rng.random((tokens, k)) < rng.choice((0, 0, 0.3, 1), (tokens, 1))
    outside = rng.choice((-1, -1, -n, n, 2**31 - 1, -(2**31)), gaps.shape)
    return np.where(gaps, outside, rng.integers(0, n, gaps.shape)).astype(np.int32)


def check(logits, bias, implementation, experts=None, **options):
    """Returns the results, and the share of tokens that a near tie sends to other experts."""
    cotangent = inputs.normal((*logits.shape[:-1], options["k"]), seed=2)
    results = both_ways(logits, bias, cotangent, experts, implementation=implementation, **options)
    router, logits = rules(logits.shape[-1], **options), np.asarray(logits)
    return results, router_oracle.check(router, logits, bias, results, cotangent, experts)
