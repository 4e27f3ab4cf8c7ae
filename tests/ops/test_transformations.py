"""Each JAX transformation against `lax.top_k`, on the CPU and on the kernels."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support import inputs, reference
from tests.support.reference import loss
from tests.support.transformations import FORWARD, REVERSE, K, marks, scalar

VARIANTS = {
    "values": lambda topk, x: topk(x, K),
    "softmax": lambda topk, x: topk(x, K, True),
    "smallest": lambda topk, x: topk(x, K, True, mode="smallest"),
    "select_by": lambda topk, x: topk(x, K, True, select_by=x * x),
}


def cases(names):
    """The softmax has the most rules, so it stands for the others in most of CI's further runs."""
    for name, variant in itertools.product(names, VARIANTS):
        further = [it for it in marks(name) if it.name == "checkpoints"]
        if variant == "softmax":
            further = [pytest.mark.versions, *marks(name)]
        yield pytest.param(name, variant, marks=further)


def compare(transformation, variant, topk):
    x = jnp.asarray(inputs.normal((2, 4, 12)))
    actual, expected = (transformation(partial(variant, f), x) for f in (topk, reference.topk))
    reference.assert_trees_close(actual, expected)


@pytest.mark.parametrize(("name", "variant"), [*cases(REVERSE)])
def test_reverse_mode(topk, name, variant):
    compare(REVERSE[name], VARIANTS[variant], topk)


@pytest.mark.parametrize(("name", "variant"), [*cases(FORWARD)])
def test_forward_mode(topk, name, variant):
    compare(FORWARD[name], VARIANTS[variant], partial(topk, forward_mode=True))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 1), (1, 0)])
def test_vmap_over_either_array_with_select_by(topk, in_axes):
    shapes = {0: (5, 4, 12), 1: (4, 5, 12), None: (4, 12)}
    arrays = [inputs.normal(shapes[axis], seed=i) for i, axis in enumerate(in_axes)]

    def gradients(f):
        mapped = jax.vmap(lambda x, ranking: f(x, K, True, select_by=ranking)[0], in_axes)
        return jax.value_and_grad(lambda *both: loss(mapped(*both)), (0, 1))(*arrays)

    reference.assert_trees_close(gradients(topk), gradients(reference.topk))


def test_gradient_along_another_axis(topk):
    compare(REVERSE["grad"], lambda f, x: f(x, K, True, axis=1), topk)


def test_jvp_needs_forward_mode(topk):
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: topk(x, 1)[0], (jnp.ones(3),), (jnp.ones(3),))


def test_slices_that_start_off_a_16_byte_boundary(topk):
    """The kernels need aligned buffers, so XLA must not hand them such a slice in place."""
    x = inputs.normal((5, 3, 7))

    def sliced(f):
        return jax.jit(lambda x: (f(x[1], K), lax.map(jax.grad(scalar(partial(f, k=K))), x)))(x)

    reference.assert_trees_close(sliced(topk), sliced(reference.topk))
