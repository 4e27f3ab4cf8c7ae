"""The three operations behind top-k, and their derivatives.

`select` gives values and indices. Its derivative, `pick`, takes a dense array's entries at those
indices. The transpose of that, `scatter`, spreads a cotangent into a dense gradient. If there was
a softmax, `pick` and `scatter` take its `weights` and apply its Jacobian too.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jax_topk import _bits, _plans
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays, Operation
from jax_topk._plans import FLOATS, Problem
from jax_topk._reference import plain
from jax_topk._runtime.custom_call import Column

CHECKPOINT_NAME = "jax_topk"
Launch = Callable[..., Arrays]  # `custom_call.launch`, for the call that is being lowered.


class Selection(NamedTuple):
    k: int
    softmax: bool
    smallest: bool
    dispatch: Dispatch


class Dense(NamedTuple):
    """The options of `pick` and `scatter`."""

    n: int
    dispatch: Dispatch


def _winners(options: Selection, x: Any) -> list[Column]:
    return [Column("values", options.k), Column("indices", options.k, jnp.int32)]


def _select_plainly(options: Selection, platform: str | None, x: Array) -> Arrays:
    values, indices = plain.topk(x, options.k, options.smallest, platform)
    return [plain.normalize(values) if options.softmax else values, indices]


def _select_on_kernels(options: Selection, launch: Launch, x: Array) -> Arrays:
    """A dtype that the kernels lack ranks as the float with the same order."""
    native = x.dtype.name in FLOATS
    ranked = x if native else _bits.encode(x)
    dtype = _plans.ranking_dtype(x.dtype.name, ranked.dtype.itemsize)
    problem = Problem(dtype, x.shape[-1], options.k, native and options.softmax, options.smallest)
    values, indices = launch(partial(_plans.select, problem), _winners(options, x), x=ranked)
    if not native:
        values = _bits.decode(values, x.dtype)
        values = plain.normalize(values) if options.softmax else values
    return [values, indices]


def _picked(_: Dense, indices: Any, **__: Any) -> list[Column]:
    return [Column("picked", indices.shape[-1])]


def _pick(_: Dense, __: Any, dense: Array, indices: Array, weights: Array | None = None) -> Arrays:
    return [plain.through_softmax(plain.gather(dense, indices), weights)]


def _gradient(options: Dense, **_: Any) -> list[Column]:
    return [Column("gradient", options.n)]


def _scatter_plainly(
    options: Dense, _: str | None, cotangent: Array, indices: Array, weights: Array | None = None
) -> Arrays:
    return [plain.scatter(plain.through_softmax(cotangent, weights), indices, options.n)]


def _scatter_on_kernels(
    options: Dense, launch: Launch, cotangent: Array, indices: Array, weights: Array | None = None
) -> Arrays:
    dtype = cotangent.dtype
    if dtype.itemsize == 1:  # bfloat16 holds every narrower float.
        cotangent, weights = plain.through_softmax(cotangent, weights).astype(jnp.bfloat16), None
    problem = Problem(cotangent.dtype.name, options.n, indices.shape[-1], weights is not None)
    operands = {"cotangent": cotangent, "indices": indices, "weights": weights}
    (gradient,) = launch(partial(_plans.scatter, problem), _gradient(options), **operands)
    return [gradient.astype(dtype)]


select = Operation("jax_topk", _winners, _select_plainly, _select_on_kernels)
pick = Operation("jax_topk_pick", _picked, _pick)
scatter = Operation("jax_topk_scatter", _gradient, _scatter_plainly, _scatter_on_kernels)


def named_select(options: Selection, **operands: Array | None) -> tuple[Array, Array]:
    """`select`, with results that a `jax.checkpoint` policy can save by name."""
    values, indices = select(options, **operands)
    return checkpoint_name(values, CHECKPOINT_NAME), checkpoint_name(indices, CHECKPOINT_NAME)


def _zero_tangent(array: Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _select_jvp(
    options: Selection, primals: Mapping[str, Array], tangents: Mapping[str, Any]
) -> Any:
    values, indices = named_select(options, **primals)
    tangent: Any = _zero_tangent(values)
    if not isinstance(tangents["x"], ad.Zero):
        dense = Dense(primals["x"].shape[-1], options.dispatch.quiet())
        weights = values if options.softmax else None
        (tangent,) = pick(dense, dense=tangents["x"], indices=indices, weights=weights)
    return [values, indices], [tangent, _zero_tangent(indices)]


def _linear_jvp(
    operation: Operation,
    linear: str,
    options: Dense,
    primals: Mapping[str, Array],
    tangents: Mapping[str, Any],
) -> Any:
    """`pick` and `scatter` are linear in the operand named `linear`, but not in the weights."""
    (tangent,) = operation(options, **{**primals, linear: ad.instantiate_zeros(tangents[linear])})
    if "weights" in primals and not isinstance(tangents["weights"], ad.Zero):
        indices, sparse = primals["indices"], primals[linear]
        if operation is pick:
            (sparse,) = pick(options, dense=sparse, indices=indices)
        jacobian = partial(plain.through_softmax, sparse)
        _, change = jax.jvp(jacobian, (primals["weights"],), (tangents["weights"],))
        if operation is scatter:
            (change,) = scatter(options, cotangent=change, indices=indices)
        tangent += change
    return operation(options, **primals), [tangent]


def _pick_transpose(options: Dense, cotangent: Array, /, dense: Any, **fixed: Array) -> Array:
    return scatter(options, cotangent=cotangent, **fixed)[0]


def _scatter_transpose(options: Dense, dense: Array, /, cotangent: Any, **fixed: Array) -> Array:
    return pick(options, dense=dense, **fixed)[0]


select.define_jvp(_select_jvp)
pick.define_jvp(partial(_linear_jvp, pick, "dense"))
scatter.define_jvp(partial(_linear_jvp, scatter, "cotangent"))
pick.define_transpose(_pick_transpose)
scatter.define_transpose(_scatter_transpose)
