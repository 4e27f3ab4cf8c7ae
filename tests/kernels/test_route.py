"""Every router kernel against float64, and against the others bit for bit."""

import itertools
from functools import partial

import numpy as np
import pytest

from jax_topk._plans import route as plans
from jax_topk._reference.oracle import router as router_oracle
from tests.support import coverage, inputs, planning, routers

pytestmark = pytest.mark.usefixtures("kernels")
SCORES = ("softmax", "sigmoid", "sqrt_softplus")


def settings(kernel):
    """Shapes at the kernel's capacity and under it, with groups and without."""
    if kernel["fit"]:
        return [[kernel["constants"][name] for name in ("n", "k", "groups")]]
    if kernel["kind"] == "route_warp":
        per_lane = kernel["per_lane"]
        full, groups = min(32 * per_lane, 1024), {64: 17, 32: 32}.get(per_lane, 8)
        sizes = [
            (groups * min(32 // groups * per_lane, 60), min(32, 4 * per_lane), groups),
            (3 * (min(8 * per_lane, 341) - 1), 5, 3),
        ]
        return sizes if per_lane == 64 else [*sizes, (full, 8, 1), (full - 3, 1, 1)]
    n, k, lanes = kernel["n"], kernel["k"], kernel["lanes"]
    grouped = [(n, k, lanes), (n // 4 * 3 - 3, max(k // 2 - 1, 1), 3)] if lanes >= 4 else []
    if kernel["lane_holds_groups"]:
        grouped = [(n, k, n), (n, k, n // 2), (n, k, 2), (n // 3 * 3, k, 3)]
    sizes = [(n, k, 1), (max(n - 4, 2), max(k - 1, 1), 1), (n - 1, k, 1), *grouped]
    return [(n, min(k, n // groups * kept(groups)), groups) for n, k, groups in sizes]


def kept(groups):
    return max(groups - 1 - groups // 4, 1)


def on(kernel):
    """A tile itself, or else whichever warp router serves the call."""
    tile = kernel if kernel and kernel["kind"] == "route_tile" else None
    return planning.forced(rules={"route": {"prefer": "warps"}}, router_tile=tile)


@pytest.mark.parametrize(
    "kernel", coverage.kernels("route_warp", "route_tile"), ids=lambda it: it.name
)
def test_forward(kernel):
    variants = list(itertools.product(SCORES, (True, False), (True, False)))
    for i, (n, k, groups) in enumerate(settings(kernel)):
        turn = 5 * i + coverage.kernels("route_warp", "route_tile").index(kernel)
        (score, normalize, biased), dtype = variants[turn % 12], inputs.DTYPES[turn // 2 % 3]
        options = {"k": k, "score": score, "normalize": normalize, "scale": 1.5, "groups": groups}
        options |= {"kept_groups": kept(groups), "group_top": 1 + turn % 2}
        if kernel["fit"]:
            fit = kernel["constants"]
            options |= {
                "score": SCORES[fit["score"]],
                "normalize": bool(fit["normalize"]),
                "group_top": fit["group_top"],
                "kept_groups": fit["kept_groups"],
            }
            biased, dtype = not fit["by_logits"], inputs.DTYPES[fit["dtype"]]
        bias = 0.1 * inputs.normal(n, seed=1) if biased else None
        logits = np.vstack([inputs.normal((67, n), dtype, turn), inputs.rows(32, n, dtype)])
        cotangent = inputs.normal((99, k), seed=2)
        run = partial(routers.both_ways, logits, bias, cotangent, implementation="cuda", **options)

        with on(kernel):
            weights, experts, _ = results = [np.asarray(it) for it in run()]
            if kernel["fit"]:
                problem = plans.Problem(routers.rules(n, **options), dtype, n, biased)
                assert plans.forward(problem, coverage.target(), 99).launches[0].kernel is kernel
        router, finite = routers.rules(n, **options), [it[:67] for it in results]
        assert router_oracle.check(router, logits[:67], bias, finite, cotangent[:67]) < 0.05
        assert experts.min() >= 0 and experts.max() < n and (np.diff(np.sort(experts)) > 0).all()
        if kernel["kind"] == "route_tile":
            with on(None):
                others = run()
            np.testing.assert_array_equal(others[1], experts)
            np.testing.assert_array_equal(
                np.asarray(others[0]).view(np.int32), weights.view(np.int32)
            )
