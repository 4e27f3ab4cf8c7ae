"""The one operation behind `threshold` and `sample`. Given random bits, it draws a token."""

from collections.abc import Hashable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk._ops import exchange, sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays, Launch, Operation
from jax_topk._plans import check_fixed
from jax_topk._plans import sample as plans
from jax_topk._reference import plain
from jax_topk._reference.plain import sampler
from jax_topk._reference.plain.sampler import Settings
from jax_topk._runtime.custom_call import Column

_RANDOM_WORDS = 2  # Per row, so that the rarest token keeps its share.


class Sampling(NamedTuple):
    dispatch: Dispatch
    greedy: bool = False  # Whether every temperature is known to be 0 or less.
    logprobs: bool = False


def _result(options: Sampling, **operands: Any) -> list[Column]:
    result = Column("result", 1, jnp.int32 if "bits" in operands else None)
    return [result, Column("logprobs", 1, jnp.float32)][: 1 + options.logprobs]


def _needs_only_an_end(options: Sampling, given: Iterable[str]) -> bool:
    """Whether a row's maximum or minimum is the answer."""
    return options.greedy or set(given) <= {"temperature"}


def _plainly(options: Sampling, platform: str | None, x: Array, **given: Array) -> Arrays:
    settings = Settings(**{name: it for name, it in given.items() if name != "bits"})
    if "bits" not in given and _needs_only_an_end(options, given):
        return [sampler.unfiltered_cut(x, platform, options.greedy or settings.greedy)]
    if "bits" not in given:
        return [sampler.threshold(x, settings)]
    if options.greedy:
        return sampler.greedy_draw(x, platform)[: 1 + options.logprobs]
    return sampler.draw(x, settings, given["bits"])[: 1 + options.logprobs]


def _on_kernels(options: Sampling, launch: Launch, x: Array, **given: Array) -> Arrays:
    check_fixed(x.shape[-1], 1)
    if _needs_only_an_end(options, given):  # XLA finds one as fast.
        return _plainly(options, "cuda", x, **given)
    buffers = (*given, *["logprobs"] * options.logprobs)
    planner = partial(plans.plan, x.dtype.name, x.shape[-1], buffers)
    return launch(planner, _result(options, **given), x=x, **given)


operation = Operation("jax_topk_sample", _result, _plainly, _on_kernels)


def _bits_from_one(key: Array, shape: tuple[int, ...]) -> Array:
    """Under `vmap`, JAX draws from the first rbg key alone, so those keys become threefry keys."""
    if jax.random.key_impl(key) in ("rbg", "unsafe_rbg"):
        words = jax.random.key_data(key)
        first_half = jax.random.wrap_key_data(words[:2], impl="threefry2x32")
        key = reduce(jax.random.fold_in, words[2:], first_half)
    return jax.random.bits(key, shape, jnp.uint32)


def _random_bits(key: Array, rows: tuple[int, ...]) -> Array:
    draw = partial(_bits_from_one, shape=(*rows[key.ndim :], _RANDOM_WORDS))
    draw_all = plain.over_rows(draw, key.ndim)
    if sharding.is_split(key):  # jax 0.9 cannot lower a draw from explicitly sharded keys.
        spec = sharding.spec_of(key)
        draw_all = jax.shard_map(
            draw_all,
            mesh=jax.typeof(key).sharding.mesh,
            in_specs=jax.P(*spec),
            out_specs=jax.P(*spec, None),
            axis_names=frozenset(jax.tree.leaves(spec)),
        )
    return draw_all(key)


def _in_32_bits(settings: Settings) -> Settings:
    k = settings.top_k
    if k is not None and k.dtype != jnp.int32:
        k = (jnp.clip(k, 0, 2**31 - 1) if k.dtype.itemsize >= 4 else k).astype(jnp.int32)
    floats = jax.tree.map(lambda it: it.astype(jnp.float32), settings._replace(top_k=None))
    return floats._replace(top_k=k)


def run(
    options: Sampling, axis_name: Hashable | None, x: Array, settings: Settings, key: Array | None
) -> Arrays:
    """The thresholds. With a key, the tokens and any log-probabilities."""
    x, settings = lax.stop_gradient((sharding.plainly_sharded(x), _in_32_bits(settings)))
    columns = {name: it[..., None] for name, it in settings._asdict().items() if it is not None}
    columns |= {} if key is None else {"bits": _random_bits(key, x.shape[:-1])}
    columns = {name: sharding.beside(x, it) for name, it in columns.items()}
    results = exchange.on_whole_rows(
        lambda x, columns: operation(options, x=x, **columns), axis_name, x, columns
    )
    return [it[..., 0] for it in results]
