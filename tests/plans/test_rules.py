"""Every tuning rule decides some plan, and so does every family that a rule tries."""

import random
from dataclasses import dataclass, field

import pytest

from jax_topk import _plans
from jax_topk._plans import Problem, route, sample
from jax_topk._plans.target import Target
from tests.support import coverage, inputs, routers

FAMILIES = {"short": "short", "sieve": "short", "sort": "sort", "radix": "radix", "giant": "radix"}
TABLES = "sorted", "unsorted", "long", "radix", "sort", "sample", "backward", "route"


@dataclass(frozen=True)
class Watched(Target):
    consulted: dict = field(default_factory=dict)

    def first_rule(self, family, shape):
        rule = super().first_rule(family, shape)
        self.consulted[family] = self.rules(family).index(rule)
        return rule


@pytest.fixture(scope="module")
def reached():
    """Each (table, rule's number, family) that a random shape's plan came from."""
    rng, found = random.Random(0), set()
    for arch in ("sm_90", "sm_80"):
        target = Watched(coverage.target(arch).manifest, arch)
        for _ in range(12_000):
            sizes = 14, rng.choice((13, 24)), rng.choice((10, 15))
            rows, n, k = (round(2 ** rng.uniform(0, bits)) for bits in sizes)
            dtype, k = rng.choice(inputs.DTYPES), min(k, n) if rng.random() < 0.9 else k
            problem = Problem(dtype, n, k, sorted=rng.random() < 0.5)
            target.consulted.clear()
            kinds = [it.kernel["kind"] for it in _plans.select(problem, target, rows).launches]
            family = "long" if "long" in kinds else FAMILIES[kinds[0]]
            if "radix" not in kinds:
                target.consulted.pop("radix", None)
            _plans.scatter(problem, target, rows)
            if rng.random() < 0.05:
                sample.plan(dtype, 50257, ["bits"], target, rows)
                route.forward(route.Problem(routers.rules(64, 8), dtype, 64), target, rows)
            found |= {(table, i, family) for table, i in target.consulted.items()}
    return found


@pytest.mark.parametrize("table", TABLES)
def test_every_rule_is_reached(reached, table):
    for i, rule in enumerate(coverage.target().rules(table)):
        families = {family for *place, family in reached if place == [table, i]}
        assert families and families == set(rule.get("try", families)), rule
