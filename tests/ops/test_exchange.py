"""`threshold` and `sample` on a vocabulary that is split over devices."""

import math
import re
from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import inputs, samplers
from tests.support.reference import COLLECTIVE, mesh_of

pytestmark = pytest.mark.parametrize("implementation", ["cpu", "emulator"], indirect=True)
BOTH = "data", "model"


def request(rows, n=320):
    return samplers.keys(rows), inputs.rows(rows, n, "bfloat16"), samplers.settings(rows, n)


def results(implementation, axis_name, keys, x, given):
    return samplers.both(keys, x, given, implementation, True, axis_name)


def assert_same(found, expected):
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), rtol=0, atol=1e-6)


def on_mesh(under, function, spec, keys, x, given):
    mesh = mesh_of(AxisType.Explicit)
    arguments = keys, jax.device_put(x, NamedSharding(mesh, spec)), given
    with under(mesh):
        compiled = jax.jit(function).lower(*arguments).compile()
        return compiled(*arguments), compiled.as_text()


@pytest.mark.parametrize(
    ("rows", "spec"),
    [(1, P(None, BOTH)), (13, P(None, BOTH)), (6, P(*BOTH)), (0, P(*BOTH))],
    ids=str,
)
def test_an_explicit_sharding(under, implementation, rows, spec):
    _, x, given = request(max(rows, 1))
    arguments = jax.random.key(1), *jax.tree.map(lambda it: it[:rows], (x, given))
    run = partial(results, implementation, None)
    assert_same(on_mesh(under, run, spec, *arguments)[0], run(*arguments))


@pytest.mark.parametrize(
    ("rows", "manual", "check_vma"),
    [(13, BOTH, True), (13, BOTH, False), (13, BOTH[:1], True), (0, BOTH, True)],
    ids=str,
)
def test_a_named_axis(under, implementation, rows, manual, check_vma):
    """With one manual axis, the other still splits the vocabulary by type."""
    arguments = jax.tree.map(lambda it: it[:rows], request(13))
    mapped = jax.shard_map(
        partial(results, implementation, manual),
        mesh=mesh_of(AxisType.Explicit),
        in_specs=(P(), P(None, manual), P()),
        out_specs=P(),
        axis_names=set(manual),
        check_vma=check_vma,
    )
    found, _ = on_mesh(under, mapped, P(None, BOTH), *arguments)
    assert_same(found, results(implementation, None, *arguments))


def test_an_axis_that_vmap_names(implementation):
    keys, x, given = request(5)
    mapped = jax.vmap(partial(results, implementation, "i"), (None, 1, None), None, "i")
    assert_same(
        mapped(keys, x.reshape(5, 4, 80), given), results(implementation, None, keys, x, given)
    )


def test_a_device_receives_an_eighth_of_the_logits(under, implementation):
    keys, _, given = request(16)
    x = inputs.normal((16, 8192))

    def sample(*arguments):
        return results(implementation, None, *arguments)[1]

    received = " ".join(
        COLLECTIVE.findall(on_mesh(under, sample, P(None, BOTH), keys, x, given)[1])
    )
    shapes = re.findall(r"\w32\[([\d,]+)\]", received)
    assert len(shapes) == received.count("[")
    assert 1 / 8 <= sum(math.prod(map(int, it.split(","))) for it in shapes) / x.size < 1 / 7
