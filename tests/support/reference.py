"""What the tests of JAX's transformations compare with: the same call through `lax.top_k`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def topk(x, k, softmax=False, *, axis=-1, mode="largest", select_by=None, forward_mode=False):
    ranking = x if select_by is None else lax.stop_gradient(select_by)
    _, indices = lax.top_k(ranking if mode == "largest" else -ranking, k, axis=axis)
    values = jnp.take_along_axis(x, indices, axis)
    return (jax.nn.softmax(values, axis) if softmax else values), indices


def assert_trees_close(actual, expected, atol=2e-6):
    def check(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=atol)

    jax.tree.map(check, actual, expected)


def _columns(x):
    return lax.broadcast_to_rank(jnp.arange(x.shape[-1], dtype=jnp.int32), x.ndim)


def loss(values):
    """Nonlinear, and different for each rank, so that a wrong order or a lost term shows."""
    return jnp.sum(jnp.sin(values * (1 + _columns(values).astype(values.dtype))))


def mesh_of(kind):
    return jax.make_mesh((2, 4), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def cuda_text(function, *arguments):
    """The StableHLO that an NVIDIA GPU would get. It needs no GPU."""
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def cuda_operations(function, *arguments):
    return set(re.findall(r"stablehlo\.(\w+)", cuda_text(function, *arguments)))


def launches(function, *arguments):
    return cuda_text(function, *arguments).count("custom_call @jax_topk_launch_v2")


COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)[\w-]*\(")


def both_ways(select):
    """Values, indices and a gradient, with no sum over rows."""

    def run(x, *others):
        values, pull_back, indices = jax.vjp(lambda x: select(x, *others), x, has_aux=True)
        return values, indices, *pull_back(jnp.cos(values * 3))

    return run


def topk_in_ranges(x, k, softmax=False, *, starts, lengths, mode="largest", select_by=None, **_):
    """For finite rows, by a mask. Missing winners have the value 0."""
    first, length = (jnp.broadcast_to(it, x.shape[:-1])[..., None] for it in (starts, lengths))
    inside = (_columns(x) >= first) & (_columns(x) < first + length)
    ranking = (x if select_by is None else select_by) * (1 if mode == "largest" else -1)
    best, indices = lax.top_k(jnp.where(inside, lax.stop_gradient(ranking), -jnp.inf), k)
    values, real = jnp.take_along_axis(x, indices, -1), best > -jnp.inf
    if softmax:
        values = jax.nn.softmax(jnp.where(real, values, jnp.finfo(x.dtype).min))
    return jnp.where(real, values, 0), jnp.where(real, indices, -1)
