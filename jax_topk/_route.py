"""`jax_topk.route`."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_topk import _checks, _packing
from jax_topk._ops import replay, sharding
from jax_topk._ops import route as routing
from jax_topk._ops.fallback import Dispatch
from jax_topk._reference.plain.router import Router


def route(
    logits: ArrayLike,
    k: int,
    *,
    score: Literal["softmax", "sigmoid", "sqrt_softplus"] = "softmax",
    bias: ArrayLike | None = None,
    groups: int = 1,
    kept_groups: int | None = None,
    group_top: int = 2,
    normalize: bool = True,
    scale: float = 1.0,
    experts: ArrayLike | None = None,
    forward_mode: bool = False,
    implementation: Literal["cuda", "xla"] | None = None,
) -> tuple[Array, Array]:
    """Routes each token to k experts. Returns their float32 weights and their int32 indices.

    Experts rank by score + bias, best first, with ties to the lowest index. With no bias and no
    groups they rank by the logits themselves. All arithmetic is in float32.

    Args:
      logits: A floating-point array whose last axis is the experts.
      k: How many experts each token gets: a static integer from 1.
      score: How a logit becomes a score. The softmax is over all the experts.
      bias: One number for each expert. It moves the ranking but not the weights, so its gradient
        is zero.
      groups: Splits the experts into this many equal runs.
      kept_groups: Only experts in this many best groups can win. The default is all of them.
      group_top: A group ranks by the sum of this many of its best ranking values.
      normalize: Divide the k scores by their sum. No epsilon is added, and none is needed.
      scale: A static factor on the weights.
      experts: Integers with the logits' leading axes and k last. Nothing is selected: they are
        returned with their weights. One that is out of range, such as -1, gets a weight of 0.
      forward_mode: Allow `jvp`, `jacfwd` and `linearize`, which a `jax.custom_vjp` forbids.
      implementation: As for `topk`.

    Example:
      >>> import jax.numpy as jnp, jax_topk
      >>> bias = jnp.array([0.0, 0.0, 1.0, 1.0])
      >>> weights, experts = jax_topk.route(jnp.zeros(4), 2, score="sigmoid", bias=bias)
      >>> weights.tolist(), experts.tolist()
      ([0.5, 0.5], [2, 3])
    """
    logits = _checks.floating_array("logits", logits)
    n = _checks.length("logits", logits.shape[-1])
    k = _checks.static_integer("k", k)
    _checks.one_of("score", score, ("softmax", "sigmoid", "sqrt_softplus"))
    _checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    if bias is not None:
        bias = _checked_bias(bias, n)
    grouping = _checked_groups(n, groups, kept_groups, group_top)
    _check_k(k, n, *(grouping[:2] if experts is None else (1, 1)))
    normalize = _checks.flag("normalize", normalize)
    scale = _checks.static_number("scale", scale)
    router = Router(k, score, *grouping, normalize, scale)
    options = routing.Routing(router, Dispatch.here(implementation, logits))
    forward_mode = _checks.flag("forward_mode", forward_mode)
    if experts is not None:
        experts = _checked_experts(experts, (*logits.shape[:-1], k))
    return _route(options, forward_mode, logits, _packing.pack(logits, (bias, experts)))


def _checked_bias(bias: Any, n: int) -> Any:
    bias = _checks.real_setting("bias", bias)
    if bias.shape != (n,):
        raise ValueError(f"bias must have shape ({n},), one per expert, but has {bias.shape}")
    return bias.astype(np.float32) if isinstance(bias, np.ndarray) else bias


def _checked_groups(experts: int, groups: int, kept: int | None, top: int) -> tuple[int, int, int]:
    groups, top = _checks.static_integer("groups", groups), _checks.static_integer("group_top", top)
    kept = groups if kept is None else _checks.static_integer("kept_groups", kept)
    if groups < 1 or experts % groups:
        raise ValueError(
            f"groups must be positive and divide the {experts} experts, but is {groups}"
        )
    if not 1 <= kept <= groups:
        raise ValueError(f"kept_groups must be from 1 to groups, {groups}, but is {kept}")
    if top < 1:
        raise ValueError(f"group_top must be at least 1, but is {top}")
    top = min(top, 2) if kept == groups else top  # No group is ranked, so the kernels can serve it.
    return groups, kept, top if groups == 1 else min(top, experts // groups)


def _check_k(k: int, experts: int, groups: int, kept: int) -> None:
    size = experts // groups
    if not 1 <= k <= kept * size:
        where = f" in {kept} kept groups of {size}" if groups > 1 else ""
        raise ValueError(f"k must be from 1 to the {kept * size} experts{where}, but is {k}")


def _checked_experts(experts: Any, shape: tuple[int, ...]) -> Any:
    is_array = isinstance(experts, Array | np.ndarray)
    if not is_array or not jnp.issubdtype(experts.dtype, jnp.integer):
        got = experts.dtype if is_array else type(experts).__name__
        raise TypeError(f"experts must be an array of integers, but got {got}")
    if experts.shape != shape:
        raise ValueError(
            f"experts must have shape {shape}, the logits' leading axes and then k, but has "
            f"{experts.shape}"
        )
    return _in_int32(experts) if isinstance(experts, np.ndarray) else experts


def _in_int32(experts: Any) -> Any:
    """One that is too large for int32 stays out of range."""
    if (limits := jnp.iinfo(experts.dtype)).max >= 2**31:
        experts = experts.clip(max(limits.min, -(2**31)), 2**31 - 1)
    return experts.astype(np.int32)


@partial(jax.jit, static_argnums=(0, 1))
@sharding.under_own_mesh
def _route(
    options: routing.Routing, forward_mode: bool, logits: Array, packed: Any
) -> tuple[Array, Array]:
    bias, experts = _packing.unpack(packed)
    if logits.dtype.itemsize < 4:  # Or XLA may skip the caller's rounding, since we widen them.
        logits = jax.lax.optimization_barrier(logits)
    if logits.dtype.name not in ("bfloat16", "float16"):
        logits = logits.astype(jnp.float32)
    if experts is not None:
        experts = _in_int32(experts)
        return replay.weights(options, logits, experts), experts
    return routing.route(
        options, forward_mode, logits, None if bias is None else bias.astype(jnp.float32)
    )
