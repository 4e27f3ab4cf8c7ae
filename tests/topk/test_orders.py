"""Magnitudes and 32-bit integers, through each family of kernels."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest

import jax_topk
from jax_topk._reference import oracle
from tests.support import inputs, orders, planning
from tests.support.orders import Order

ORDERS = [*(Order(it, magnitude=True) for it in inputs.DTYPES), *map(Order, orders.INTEGERS)]
pytestmark = [
    pytest.mark.parametrize("order", ORDERS, ids=str),
    pytest.mark.parametrize("mode", inputs.MODES),
]


class Path(NamedTuple):
    """A call, how its plan is forced, and the kinds of kernel that the plan must have."""

    n: int
    k: int
    kinds: set
    choices: dict
    sorted: bool = True


def by(family, **rules):
    tries = {"try": [family]}
    tables = {"sorted": tries, "unsorted": tries, "mask": tries, "short": {"least_lanes": 1}}
    return {"rules": tables | rules, "most_spread_rows": 0}


def by_radix(cluster):
    return {**by("radix", radix={"threads": 128, "cluster": cluster}), "least_partition": 1024}


def spread(capacity):
    choices = {"most_spread_rows": 64, "least_partition": 1024, "list_capacity": capacity}
    return {**by("radix"), **choices}


STRIPED = by("radix", radix={"threads": 512, "cluster": 2})
STRIPED |= {"least_partition": 1024, "list_room": 800}
SELECTIONS = {
    "short, a lane for each row": Path(16, 4, {"short"}, by("short")),
    "short, unaligned": Path(251, 8, {"short"}, by("short")),
    "short, most win": Path(31, 24, {"short"}, by("short")),
    "sieve, most win": Path(500, 250, {"sieve"}, by("short")),
    "sieve": Path(2001, 100, {"sieve"}, by("short")),
    "sift": Path(301, 100, {"sift"}, by("sift"), sorted=False),
    "sift, a warp for each row": Path(
        2001, 700, {"sift"}, by("sift", short={"least_lanes": 32}), sorted=False
    ),
    "sift, a block for each row": Path(9001, 700, {"sift_block"}, by("sift"), sorted=False),
    "sift and a sort": Path(9001, 300, {"sift_block", "sort"}, by("sift")),
    "long": Path(5001, 50, {"long"}, by("long", long={"threads": 128, "split": False})),
    "long in clusters": Path(
        9001, 50, {"long"}, by("long", long={"threads": 64, "split": False, "cluster": 4})
    ),
    "long with maxima": Path(
        9001, 20, {"long", "maxima"}, by("long", long={"threads": 128, "split": True})
    ),
    "radix": Path(5001, 300, {"radix"}, by_radix(1), sorted=False),
    "radix in clusters": Path(9001, 300, {"radix"}, by_radix(2), sorted=False),
    "radix in stripes": Path(9001, 300, {"radix_striped"}, STRIPED, sorted=False),
    "radix and a sort": Path(5001, 300, {"radix", "sort"}, by_radix(1)),
    "giant": Path(5001, 100, {"giant"}, spread(1024), sorted=False),
    "giant with full lists": Path(5001, 2000, {"giant"}, spread(8), sorted=False),
    "sort": Path(500, 400, {"sort"}, by("sort")),
    "merge": Path(4500, 4200, {"radix", "sort", "merge"}, by_radix(1)),
}
MASKS = {
    "short": Path(100, 30, {"sift"}, {}),
    "short, unaligned": Path(1001, 300, {"sift"}, {}),
    "a block for each row": Path(9001, 3000, {"sift_block"}, by("sift")),
    "radix in stripes": Path(9001, 2250, {"radix_mask_striped"}, STRIPED | {"list_room": 2560}),
    "radix": Path(9001, 300, {"radix_mask"}, by_radix(1)),
    "radix in clusters": Path(9001, 3000, {"radix_mask"}, by_radix(2)),
    "giant": Path(9001, 3000, {"giant"}, spread(256)),
}


@contextmanager
def taking(path):
    if any(kind.endswith("_striped") for kind in path.kinds):
        planning.skip_without_clusters()
    with planning.forced(**path.choices), planning.recorded() as calls:
        yield
    assert calls and all(kinds == path.kinds for kinds in calls), calls


def with_ranges(order, path):
    """Each kind of row twice: whole, and with a range, which is often shorter than k."""
    x = order.rows(2 * orders.KINDS, path.n)
    starts, lengths = inputs.ranges(len(x), path.n, path.k)
    starts[: orders.KINDS], lengths[: orders.KINDS] = 0, path.n
    starts[-8:], lengths[-8:] = 3, path.k - 1  # The extreme rows have a missing winner.
    return x, {"starts": starts, "lengths": lengths}


def check(x, k, order, mode, sorted, softmax=False, **ranges):
    how = mode == "smallest", order.magnitude
    options = {"mode": mode, "magnitude": order.magnitude, "sorted": sorted}
    result = jax_topk.topk(x, k, softmax, **options, **ranges, implementation="cuda")
    result = result if sorted else oracle.in_order(x, result, *how)
    if ranges:
        oracle.check_ranges(x, k, result, *ranges.values(), softmax, *how)
    else:
        oracle.check_forward(x, k, result, softmax, *how)
    if order.magnitude and not softmax:  # The oracle takes any NaN for another.
        values, indices = map(np.asarray, result)
        own = np.take_along_axis(x, indices, -1)
        np.testing.assert_array_equal(
            np.signbit(values)[indices >= 0], np.signbit(own)[indices >= 0]
        )


@pytest.mark.parametrize("name", SELECTIONS)
def test_winners(kernels, name, order, mode):
    path = SELECTIONS[name]
    x, ranges = with_ranges(order, path)
    with taking(path):
        check(x[: orders.KINDS], path.k, order, mode, path.sorted)
        check(x, path.k, order, mode, path.sorted, **ranges)
        if order.magnitude and path.sorted:  # The first winner need not be the greatest.
            check(x, path.k, order, mode, path.sorted, softmax=True, **ranges)


def test_a_lone_row_whose_winners_xla_sorts(kernels, order, mode, force):
    force(most_merged=100, **by_radix(1))
    for row in order.rows(orders.KINDS, 700):
        check(row[None], 300, order, mode, True)
        check(row[None], 300, order, mode, True, starts=np.int32([5]), lengths=np.int32([250]))


@pytest.mark.parametrize("name", MASKS)
def test_masks(kernels, name, order, mode):
    path = MASKS[name]
    x, ranges = with_ranges(order, path)
    how = {"smallest": mode == "smallest", "magnitude": order.magnitude}
    calls = (x[: orders.KINDS], path.k, {}), (x, inputs.counts(len(x), path.n), ranges)
    with taking(path):
        for rows, k, given in calls:
            options = {"mode": mode, "magnitude": order.magnitude, **given}
            mask = jax_topk.topk_mask(rows, k, **options, implementation="cuda")
            oracle.check_mask(rows, k, mask, **given, **how)
