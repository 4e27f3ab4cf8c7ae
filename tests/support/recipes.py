"""What the tests of docs/recipes.md share."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

from benchmarks.pages import recipes
from tests.support import inputs
from tests.support.reference import assert_trees_close, loss

LOGITS = inputs.normal((40, 64))


def compare(recipe, reference, *arrays, **tolerance):
    """Both return an array, or values and indices."""

    def evaluate(function):
        def scalar(*arrays):
            return loss(jax.tree.leaves(outputs := function(*arrays))[0]), outputs

        return jax.jit(jax.grad(scalar, range(len(arrays)), has_aux=True))(*arrays)

    assert_trees_close(evaluate(recipe), evaluate(reference), **tolerance)


def largest(x, k):
    return jnp.argsort(jnp.argsort(-x, stable=True)) < k


def best_tokens(logits):
    devices = jax.devices(jax.config.jax_default_device.platform)
    mesh = jax.make_mesh((len(devices),), ("model",), (AxisType.Auto,), devices=devices)
    return recipes()["best_tokens"](mesh, logits, 7)


def import_nnx():
    """A new jax can break Flax's import until Flax follows, so CI also tests on the oldest."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def flax_layer(*sizes):
    rngs = import_nnx().Rngs(0)
    return recipes(with_flax=True)["MixtureOfExperts"](*sizes, rngs=rngs)
