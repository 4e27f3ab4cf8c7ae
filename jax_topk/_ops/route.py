"""The two operations behind `route`, and their derivatives.

`forward` gives the weights, the experts and the experts' logits. `gradient` turns the weights'
cotangent into the logits'. Derivatives of either come from their forms in plain JAX.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jax_topk._ops import sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays, Launch, Operation, zero_tangent
from jax_topk._ops.saving import Operands, SavedOperation
from jax_topk._ops.topk import select
from jax_topk._ops.topk.scatter import Dense, pick, scatter
from jax_topk._plans import check_fixed
from jax_topk._plans import route as plans
from jax_topk._reference import plain
from jax_topk._reference.plain import router
from jax_topk._reference.plain.router import Router
from jax_topk._runtime.custom_call import Column


class Routing(NamedTuple):
    router: Router
    dispatch: Dispatch
    wants_chosen: bool = True  # False once JAX finds that nothing reads the experts' logits.


class Gradient(NamedTuple):
    router: Router
    n: int
    dtype: str
    dispatch: Dispatch

    @property
    def dense(self) -> Dense:
        return Dense(self.n, self.dispatch)


def _routed(options: Routing, **_: Any) -> list[Column]:
    names = {"weights": jnp.float32, "experts": jnp.int32, "chosen": jnp.float32}
    return [Column(name, options.router.k, dtype) for name, dtype in names.items()]


def _composed(
    options: Routing, best: Callable[[Array, int], Array], logits: Array, bias: Array | None
) -> Arrays:
    experts = router.choose(options.router, best, logits, bias)
    chosen = plain.gather(logits, experts).astype(jnp.float32)
    return [router.weights(options.router, chosen, logits), experts, chosen]


def _route_plainly(
    options: Routing, platform: str | None, logits: Array, bias: Array | None = None
) -> Arrays:
    return _composed(options, lambda x, k: plain.topk(x, k, False, platform)[1], logits, bias)


def _route_on_kernels(
    options: Routing, launch: Launch, logits: Array, bias: Array | None = None
) -> Arrays:
    def best(x: Array, k: int) -> Array:
        largest = select.Selection(k, False, False, True, options.dispatch)
        return select.on_kernels(largest, launch, x)[1]

    check_fixed(logits.shape[-1], options.router.k)
    problem = plans.Problem(
        options.router, logits.dtype.name, logits.shape[-1], bias is not None, options.wants_chosen
    )
    if not problem.is_fused:
        return _composed(options, best, logits, bias)
    return launch(partial(plans.forward, problem), _routed(options), logits=logits, bias=bias)


def _dense_column(options: Gradient, **_: Any) -> list[Column]:
    return [Column("gradient", options.n, options.dtype)]


def _pull_back(
    options: Gradient,
    cotangent: Array,
    indices: Array,
    chosen: Array | None = None,
    logits: Array | None = None,
) -> Array:
    """A dense router needs the `logits`, and any other only the `chosen` ones."""
    if chosen is not None:
        _, pull_back = jax.vjp(partial(router.weights, options.router, logits=None), chosen)
        (sparse,) = pull_back(cotangent)
        return scatter(options.dense, cotangent=sparse.astype(options.dtype), indices=indices)[0]
    assert logits is not None

    def weights(wide: Array) -> Array:
        return router.weights(
            options.router, pick(options.dense, dense=wide, indices=indices)[0], wide
        )

    return jax.vjp(weights, logits.astype(jnp.float32))[1](cotangent)[0].astype(options.dtype)


def _gradient_plainly(options: Gradient, _: str | None, **operands: Array) -> Arrays:
    return [_pull_back(options, **operands)]


def _gradient_on_kernels(options: Gradient, launch: Launch, **operands: Array) -> Arrays:
    check_fixed(options.n, options.router.k)
    ungrouped = options.router._replace(groups=1, kept_groups=1, group_top=1)
    problem = plans.Problem(ungrouped, options.dtype, options.n)
    if not problem.is_fused:
        return [_pull_back(options, **operands)]
    return launch(partial(plans.gradient, problem), _dense_column(options), **operands)


forward = SavedOperation(
    "jax_topk_route", _routed, _route_plainly, _route_on_kernels, shared=["bias"]
)
gradient = Operation(
    "jax_topk_route_gradient", _dense_column, _gradient_plainly, _gradient_on_kernels
)


def _forward_jvp(
    options: Routing, primals: Mapping[str, Array], tangents: Mapping[str, Any]
) -> Any:
    results = forward.named(options._replace(wants_chosen=True), **primals)
    logits = primals["logits"]
    _, experts, chosen = results
    if isinstance(tangents["logits"], ad.Zero):
        return results, list(map(zero_tangent, results))
    dense = Dense(logits.shape[-1], options.dispatch.quiet())
    change = tangents["logits"]
    if options.router.is_dense:  # Its two terms add up before they are rounded.
        logits = logits.astype(jnp.float32)
        change = change.astype(jnp.float32)
    moved = pick(dense, dense=change, indices=experts)[0].astype(jnp.float32)
    _, tangent = jax.jvp(partial(router.weights, options.router), (chosen, logits), (moved, change))
    return results, [tangent, zero_tangent(experts), moved]


def _gradient_jvp(
    options: Gradient, primals: Mapping[str, Array], tangents: Mapping[str, Any]
) -> Any:
    moving = {name: it for name, it in tangents.items() if not isinstance(it, ad.Zero)}
    start = {name: primals[name] for name in moving}
    _, tangent = jax.jvp(lambda it: _pull_back(options, **{**primals, **it}), (start,), (moving,))
    return gradient(options, **primals), [tangent]


def _gradient_transpose(
    options: Gradient, dense: Array, /, cotangent: Any, **fixed: Array
) -> Array:
    like = jnp.zeros_like(fixed["indices"], jnp.float32)
    return jax.vjp(partial(_pull_back, options, **fixed), like)[1](dense)[0]


def _skip_unused_logits(options: Routing, used: Sequence[bool]) -> Routing:
    return options._replace(wants_chosen=options.wants_chosen and used[2])


forward.define_jvp(_forward_jvp)
forward.define_pruning(_skip_unused_logits)
gradient.define_jvp(_gradient_jvp)
gradient.define_transpose(_gradient_transpose)


def _weights_and_experts(
    options: Routing, _: Gradient, logits: Array, rest: Operands
) -> tuple[Array, Array]:
    weights, experts = forward.named(options, logits=logits, **rest)[:2]
    return weights, experts


def _saving(options: Routing, _: Gradient, logits: Array, rest: Operands) -> Any:
    weights, experts, chosen = forward.named(options, logits=logits, **rest)
    saved = {"logits": logits} if options.router.is_dense else {"chosen": chosen}
    return (weights, experts), {"indices": experts, **saved}


def _backward(_: Routing, options: Gradient, saved: Mapping[str, Array], cotangents: Arrays) -> Any:
    return gradient(options, cotangent=cotangents[0], **saved)[0], None


_with_vjp = jax.custom_vjp(_weights_and_experts, nondiff_argnums=(0, 1))
_with_vjp.defvjp(_saving, _backward)


def route(
    options: Routing, forward_mode: bool, logits: Array, bias: Array | None
) -> tuple[Array, Array]:
    logits, bias = jax.tree.map(sharding.with_whole_rows, (logits, lax.stop_gradient(bias)))
    logits, bias = sharding.varying_together(logits, bias)
    backward = Gradient(
        options.router, logits.shape[-1], logits.dtype.name, options.dispatch.quiet()
    )
    rest = forward.ahead(options, logits=logits, bias=bias)
    return (_weights_and_experts if forward_mode else _with_vjp)(options, backward, logits, rest)
