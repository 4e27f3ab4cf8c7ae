"""`lax_top_k` against `lax.top_k`. On a GPU a fallback would warn, which is an error here."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jax_topk
from jax_topk import lax_top_k
from tests.support import inputs
from tests.support.reference import assert_trees_close, cuda_text, launches, loss
from tests.support.transformations import FORWARD, REVERSE

TRANSFORMATIONS = {**REVERSE, **FORWARD}


def test_it_takes_every_argument_of_lax():
    ours = inspect.signature(lax_top_k).parameters
    for name, theirs in inspect.signature(lax.top_k).parameters.items():
        assert (ours[name].kind, ours[name].default) == (theirs.kind, theirs.default)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(device, name):
    x = jnp.asarray(inputs.normal((2, 4, 12)))
    assert_trees_close(*(TRANSFORMATIONS[name](partial(f, k=3), x) for f in (lax_top_k, lax.top_k)))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool"])
@pytest.mark.parametrize(("k", "axis"), [(0, -1), (2, 0), (7, 1)])
def test_results_and_their_container(device, dtype, k, axis):
    x = jnp.asarray(inputs.tied((5, 7))).astype(dtype)
    assert_trees_close(lax_top_k(x, k, axis=axis), lax.top_k(x, k, axis=axis))


def test_reverse_mode_has_the_backward_kernel():
    gradient, x = jax.grad(lambda x: loss(lax_top_k(x, 8)[0])), inputs.normal((4, 256))
    assert launches(gradient, x) == 2 and "stablehlo.scatter" not in cuda_text(gradient, x)


@pytest.mark.parametrize("replacement", [lax_top_k, jax_topk.topk])
def test_assigning_it_to_lax(device, replacement, monkeypatch):
    monkeypatch.setattr(jax.lax, "top_k", replacement)
    assert jax.lax.top_k(jnp.array([1.0, 5.0, 2.0, 5.0, 0.0]), 3)[1].tolist() == [1, 3, 2]


def test_errors_use_the_names_of_lax():
    with pytest.raises(ValueError, match="operand must have at least one axis"):
        lax_top_k(1.0, 1)
    with pytest.raises(TypeError, match="is_stable must be"):
        lax_top_k(jnp.ones(3), 1, is_stable="no")
