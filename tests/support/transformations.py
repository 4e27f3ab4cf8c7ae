"""Each JAX transformation, as a function of a top-k function and its input."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.support.reference import loss

K = 3
SAVE_WINNERS = jax.checkpoint_policies.save_only_these_names("jax_topk")


def scalar(f):
    return lambda x: loss(f(x)[0])


def stepper(f):
    return lambda x: x + jnp.cos(x) * scalar(f)(x) / 64


def squared_gradient(f):
    return lambda x: jnp.sum(jax.grad(scalar(f))(x) ** 2)


def weighted_by_indices(f):
    return lambda x: jnp.sum(x[..., :K] * f(x)[1].astype(x.dtype))


def transposed_pull_back(f, x):
    values, pull_back = jax.vjp(lambda x: f(x)[0], x)
    return jax.linear_transpose(pull_back, values)((jnp.cos(x),))


# Each takes a top-k function of one array, and an array of shape (2, 4, 12).
REVERSE = {
    "eager": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "one row": lambda f, x: jax.value_and_grad(scalar(f))(x[0, 0]),
    "grad": lambda f, x: jax.grad(scalar(f))(x),
    "jit of grad": lambda f, x: jax.jit(jax.value_and_grad(scalar(f)))(x),
    "vmap": lambda f, x: jax.vmap(f)(x),
    "vmap of the last axis": lambda f, x: jax.vmap(f, 2, 1)(x),
    "nested vmap": lambda f, x: jax.vmap(jax.vmap(f, 1), 1, 2)(jnp.repeat(x[..., None], 5, -1)),
    "vmap of a constant": lambda f, x: jax.vmap(lambda s: f(x)[0] * s)(jnp.arange(3.0)),
    "vmap of grad": lambda f, x: jax.vmap(jax.grad(scalar(f)), 1)(x),
    "grad of vmap": lambda f, x: jax.grad(scalar(jax.vmap(f, 2)))(x),
    "grad of grad": lambda f, x: jax.grad(squared_gradient(f))(x),
    "third derivative": lambda f, x: jax.jit(jax.jacrev(jax.hessian(scalar(f))))(x[0, 0]) / 64,
    "hessian": lambda f, x: jax.hessian(scalar(f))(x[0]),
    "jacrev": lambda f, x: jax.jacrev(lambda x: f(x)[0])(x[0]),
    "transposed vjp": transposed_pull_back,
    "checkpoint": lambda f, x: jax.grad(jax.checkpoint(scalar(f)))(x),
    "checkpoint by name": lambda f, x: jax.grad(jax.checkpoint(scalar(f), policy=SAVE_WINNERS))(x),
    "scan": lambda f, x: jax.grad(lambda x: lax.map(scalar(f), x).sum())(x),
    "scan of checkpoint": lambda f, x: jax.grad(
        lambda x: lax.scan(lambda c, _: (jax.checkpoint(stepper(f))(c), ()), x, length=2)[0].sum()
    )(x),
    "while_loop": lambda f, x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, stepper(f)(c[1])), (0, x)
    ),
    "cond": lambda f, x: jax.grad(lambda x: lax.cond(x.max() > 0, scalar(f), jnp.sum, x))(x),
    "indices only": lambda f, x: jax.grad(weighted_by_indices(f))(x),
}
FORWARD = {
    "jvp": lambda f, x: jax.jvp(lambda x: f(x)[0], (x,), (jnp.cos(x),)),
    "jacfwd": lambda f, x: jax.jacfwd(lambda x: f(x)[0])(x[0]),
    "jacfwd of jacfwd": lambda f, x: jax.jacfwd(jax.jacfwd(scalar(f)))(x[0, 0]),
    "linearize": lambda f, x: jax.linearize(lambda x: f(x)[0], x)[1](jnp.cos(x)),
    "jvp of while_loop": lambda f, x: jax.jvp(partial(REVERSE["while_loop"], f), (x,), (x,))[1][1],
    **{
        name: REVERSE[name]
        for name in ("grad", "hessian", "checkpoint by name", "scan", "grad of vmap")
    },
}

_CHECKPOINTED = ("checkpoint", "checkpoint by name", "scan of checkpoint")
_SCANNED = ("scan", "scan of checkpoint")  # JAX cannot yet differentiate its own next scan.
assert {*_CHECKPOINTED, *_SCANNED} <= set(REVERSE)


def marks(name):
    """The settings of the newest jax under which CI runs this transformation again."""
    checkpoints = [pytest.mark.checkpoints] if name in _CHECKPOINTED else []
    return checkpoints + ([] if name in _SCANNED else [pytest.mark.next_defaults])
