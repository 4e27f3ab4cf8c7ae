"""The forward and backward primitives, and their rules for JAX's transformations.

`topk_p(x)` gives values and indices along the last axis. `scatter_p(cotangent, indices)` gives
the dense gradient, and takes the softmax's weights as a third operand if there was a softmax.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_topk import _lowering, _plain

CHECKPOINT_NAME = "jax_topk"


@lru_cache(maxsize=256)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., Any]:
    return jax.jit(partial(primitive.bind, **params))


def _run_eagerly(primitive: Primitive, *operands: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive, **params)(*operands)


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Array], dims: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    """A mapped axis is one more leading axis, so any nesting of vmap stays one launch."""
    dim = None if all(dim is None for dim in dims) else 0
    if dim is not None:
        operands = [
            batching.bdim_at_front(operand, at, axis.size, axis.explicit_mesh_axis)
            for operand, at in zip(operands, dims, strict=True)
        ]
    outputs = primitive.bind(*operands, **params)
    return outputs, ([dim] * len(outputs) if primitive.multiple_results else dim)


def _define(name: str, lowering: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(partial(_run_eagerly, primitive))
    batching.fancy_primitive_batchers[primitive] = partial(_batch, primitive)
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(primitive, partial(lowering, platform), platform=platform)
    return primitive


topk_p = _define("jax_topk", _lowering.forward)
topk_p.multiple_results = True
scatter_p = _define("jax_topk_scatter", _lowering.backward)


@topk_p.def_abstract_eval
def _topk_shapes(x: Any, *, k: int, **_: Any) -> list[Any]:
    values = x.update(shape=(*x.shape[:-1], k))
    return [values, values.update(dtype=jnp.dtype(jnp.int32), weak_type=False)]


@scatter_p.def_abstract_eval
def _scatter_shape(cotangent: Any, *_: Any, n: int, **__: Any) -> Any:
    return cotangent.update(shape=(*cotangent.shape[:-1], n))


def named_topk(x: Array, **params: Any) -> tuple[Array, Array]:
    """`topk_p`, with results that a `jax.checkpoint` policy can save by name."""
    values, indices = topk_p.bind(x, **params)
    return checkpoint_name(values, CHECKPOINT_NAME), checkpoint_name(indices, CHECKPOINT_NAME)


def _pick(dense: Array, indices: Array, weights: Array | None = None) -> Array:
    """The forward's derivative applied to `dense`, and so the transpose of `scatter_p`."""
    picked = _plain.gather(dense, indices)
    return picked if weights is None else _plain.through_softmax(picked, weights)


def _topk_jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    values, indices = named_topk(*primals, **params)
    no_tangent = ad.Zero(jax.typeof(indices).to_tangent_aval())
    if isinstance(tangents[0], ad.Zero):
        return (values, indices), (ad.Zero(jax.typeof(values).to_tangent_aval()), no_tangent)
    tangent = _pick(tangents[0], indices, values if params["softmax"] else None)
    return (values, indices), (tangent, no_tangent)


def _scatter_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    cotangent, indices, *weights = primals
    tangent, _, *weights_tangent = tangents
    tangent = ad.instantiate_zeros(tangent)
    if weights:
        pair = tangent, ad.instantiate_zeros(*weights_tangent)
        _, tangent = jax.jvp(_plain.through_softmax, (cotangent, *weights), pair)
    return scatter_p.bind(*primals, **params), scatter_p.bind(tangent, indices, **params)


def _scatter_transpose(dense: Any, _: Any, *fixed: Array, **__: Any) -> list[Any]:
    return [_pick(ad.instantiate_zeros(dense), *fixed), *[None] * len(fixed)]


ad.primitive_jvps[topk_p] = _topk_jvp
ad.primitive_jvps[scatter_p] = _scatter_jvp
ad.primitive_transposes[scatter_p] = _scatter_transpose
