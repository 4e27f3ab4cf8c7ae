"""`jax_topk.threshold` and `jax_topk.sample`."""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any, Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_topk import _checks, _packing
from jax_topk._ops import sample as sampling
from jax_topk._ops import sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._reference.plain.sampler import Settings


def threshold(
    x: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    implementation: Literal["cuda", "xla"] | None = None,
) -> Array:
    """The lowest element that each row keeps, so that `x >= cut[..., None]` is the mask.

    The settings apply in the order below, and the maximum is always kept. Each is a scalar or an
    array that broadcasts to the leading axes, and may be traced. The result has no gradient.

    Args:
      x: Floating-point logits along the last axis. A NaN counts as -inf.
      temperature: Probabilities are the softmax of x / temperature, in float32. At 0 or below, only
        the maximum is kept.
      top_k: Keeps all that is at least the k-th largest. It is off at 0 or below.
      top_p: After renormalizing, keeps a value if the strictly larger ones hold less than this.
      min_p: Keeps a value whose probability is at least this share of the largest.
      axis_name: In `shard_map` or `vmap`, the named axis that the last axis is split over. Every
        shard then gets the result of the unsharded call.
      implementation: As for `topk`.

    Example:
      >>> import jax.numpy as jnp, jax_topk
      >>> x = jnp.array([[3.0, 1.0, 2.0], [3.0, 1.0, 2.0]])
      >>> jax_topk.threshold(x, top_k=jnp.array([1, 2])).tolist()
      [3.0, 2.0]
    """
    x = _checked_logits("x", x, axis_name)
    settings = _checked_settings(x.shape[:-1], temperature, top_k, top_p, min_p)
    options = _options(implementation, x, settings)
    return _run(options, axis_name, x, _packing.pack(x, (settings, None)))[0]


class _Keywords(TypedDict, total=False):
    temperature: ArrayLike
    top_k: ArrayLike | None
    top_p: ArrayLike | None
    min_p: ArrayLike | None
    axis_name: Hashable | None
    implementation: Literal["cuda", "xla"] | None


@overload
def sample(
    key: ArrayLike, logits: ArrayLike, *, logprobs: Literal[False] = False, **_: Unpack[_Keywords]
) -> Array: ...
@overload
def sample(
    key: ArrayLike, logits: ArrayLike, *, logprobs: Literal[True], **_: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def sample(
    key: ArrayLike, logits: ArrayLike, *, logprobs: bool, **_: Unpack[_Keywords]
) -> Array | tuple[Array, Array]: ...
def sample(
    key: ArrayLike,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    logprobs: bool = False,
    axis_name: Hashable | None = None,
    implementation: Literal["cuda", "xla"] | None = None,
) -> Array | tuple[Array, Array]:
    """Draws an int32 token for each row from what `threshold` keeps, by its probabilities.

    At a temperature of 0 or below, the token is the maximum's lowest index.

    Args:
      key: One key, or an array with one for each row. A row's token then depends only on its own
        key, logits and settings.
      logits: Floating-point logits along the last axis.
      logprobs: Return `(tokens, logprobs)`. Each is the float32 log of the probability that its
        token was drawn with, and 0 for a greedy row. It has no gradient.
      temperature, top_k, top_p, min_p, axis_name, implementation: As for `threshold`.

    Example:
      >>> import jax, jax.numpy as jnp, jax_topk
      >>> logits = jnp.array([[0.0, 1.0, 0.5], [9.0, 1.0, 2.0]])
      >>> temperature = jnp.array([0.0, 0.7])
      >>> jax_topk.sample(jax.random.key(0), logits, temperature=temperature, top_p=0.9).tolist()
      [1, 0]
    """
    logits = _checked_logits("logits", logits, axis_name)
    rows = logits.shape[:-1]
    settings = _checked_settings(rows, temperature, top_k, top_p, min_p)
    options = _options(implementation, logits, settings, _checks.flag("logprobs", logprobs))
    _check_key(key, rows)
    results = _run(options, axis_name, logits, _packing.pack(logits, (settings, key)))
    return (results[0], results[1]) if logprobs else results[0]


def _options(
    implementation: str | None, x: Array, settings: Settings, logprobs: bool = False
) -> sampling.Sampling:
    _checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    is_known = isinstance(settings.temperature, np.ndarray)
    greedy = is_known and bool((settings.temperature <= 0).all())
    return sampling.Sampling(Dispatch.here(implementation, x), greedy, logprobs)


def _checked_logits(name: str, value: Any, axis_name: Hashable | None) -> Array:
    array = _checks.floating_array(name, value)
    n = array.shape[-1] * _checks.shards(axis_name)
    if not jax.export.is_symbolic_dim(n) and not 0 < n < 2**31:
        raise ValueError(f"the last axis of {name} must be from 1 to 2**31 - 1 long, but is {n}")
    return array


def _checked_settings(
    rows: tuple[int, ...], temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> Settings:
    def number(name: str, value: Any) -> Any:
        return None if value is None else _checks.for_each_row(name, value, rows, integers=False)

    if top_k is not None:
        top_k = _checks.for_each_row("top_k", top_k, rows, integers=True)
        if top_k.dtype == object:
            top_k = _checks.clipped_on_host(top_k, 2**31 - 1, np.int32)
    temperature = _checks.for_each_row("temperature", temperature, rows, integers=False)
    if isinstance(temperature, np.ndarray) and (temperature == 1).all():
        temperature = None  # The kernels' default, which saves a launch.
    return Settings(temperature, top_k, number("top_p", top_p), number("min_p", min_p))


def _typed(key: Array) -> Array:
    return jax.random.wrap_key_data(key) if key.dtype == jnp.uint32 else key


@lru_cache(maxsize=64)
def _shape_of_raw_keys(shape: tuple[int, ...], kind: str) -> tuple[int, ...]:
    try:
        wrap = partial(jax.random.wrap_key_data, impl=kind)
        return jax.eval_shape(wrap, jax.ShapeDtypeStruct(shape, jnp.uint32)).shape
    except TypeError as error:
        raise TypeError(f"key has shape {shape}, which no raw uint32 key has") from error


def _check_key(key: Any, rows: tuple[int, ...]) -> None:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key):
        shape = key.shape
    elif dtype == np.uint32:
        shape = _shape_of_raw_keys(key.shape, jax.config.jax_default_prng_impl)
    else:
        kind = type(key).__name__ if dtype is None else dtype
        raise TypeError(f"key must come from jax.random.key or PRNGKey, but got {kind}")
    if shape not in ((), rows):
        raise ValueError(
            f"key must be one key, or one for each row in shape {rows}, but has shape {shape}"
        )


@partial(jax.jit, static_argnums=(0, 1))
@sharding.under_own_mesh
def _run(
    options: sampling.Sampling, axis_name: Hashable | None, x: Array, packed: Any
) -> list[Array]:
    settings, key = _packing.unpack(packed)
    key = None if key is None else _typed(key)
    logits = x if x.dtype.itemsize > 1 else x.astype(jnp.float32)
    results = sampling.run(options, axis_name, logits, settings, key)
    return [it.astype(x.dtype) if key is None else it for it in results]
