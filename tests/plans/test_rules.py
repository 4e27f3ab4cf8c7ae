"""Every tuning rule decides some plan, and so does every family that a rule prefers."""

import random
from dataclasses import dataclass, field

import pytest

from jax_topk import _plans
from jax_topk._plans import Problem, route, sample
from jax_topk._plans.target import Target
from tests.support import coverage, inputs, routers

FAMILIES = {"sieve": "short", "giant": "radix", "maxima": "long"}  # Others begin with its name.
TABLES = ("sorted", "unsorted", "mask", "short", "long", "radix", "sort")
TABLES += ("sample", "backward", "route")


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
        for _ in range(20_000):
            sizes = rng.choice((14, 14, 14, 20)), rng.choice((13, 24)), rng.choice((10, 15))
            rows, n, k = (round(2 ** rng.uniform(0, bits)) for bits in sizes)
            dtype = rng.choice(inputs.DTYPES)
            (k,) = rng.choices((min(k, n), k, rng.randint(1, n)), weights=(8, 1, 1))
            call = rng.choice(("sorted", "sorted", "unsorted", "mask"))
            problem = Problem(dtype, n, k, sorted=call == "sorted", mask=call == "mask")
            target.consulted.clear()
            planner = _plans.mask_thresholds if problem.mask else _plans.select
            kind = planner(problem, target, rows).launches[0].kernel["kind"]
            family = FAMILIES.get(kind, kind.partition("_")[0])
            if not kind.startswith("radix"):
                target.consulted.pop("radix", None)
            _plans.scatter(problem, target, rows)
            if rng.random() < 0.05:
                sample.plan(dtype, 50257, ["bits"], target, rows)
                route.forward(route.Problem(routers.rules(64, 8), dtype, 64), target, rows)
            found |= {(table, i, family) for table, i in target.consulted.items()}
    return found


@pytest.mark.parametrize("table", TABLES)
def test_every_rule_is_reached(reached, table):
    """The last family of a rule serves whatever the others cannot, which may be rare."""
    for i, rule in enumerate(coverage.target().rules(table)):
        families = {family for *place, family in reached if place == [table, i]}
        assert families and families >= set(rule.get("try", [])[:-1]), rule
