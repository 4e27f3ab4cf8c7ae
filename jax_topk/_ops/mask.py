"""The operation behind `topk_mask`.

The kernels find each row's *mask threshold*: a key, and the index up to which its ties win too.
XLA makes the mask from that by comparisons, which it fuses into whatever uses them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax_topk import _plans
from jax_topk._ops import sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays, Launch, Operation
from jax_topk._ops.ranking import Ranking
from jax_topk._plans import Problem
from jax_topk._reference.plain import masks
from jax_topk._runtime.custom_call import Column

_GUESSED_SHARE = 4  # Lists are planned for a k of up to N over this, if k is traced.


class Masking(NamedTuple):
    k: int | None  # From 0 to N, or None if the operand `ks` has each row's.
    smallest: bool
    magnitude: bool
    dispatch: Dispatch


def _result(_: Masking, x: Any, **__: Any) -> list[Column]:
    return [Column("mask", x.shape[-1], jnp.bool)]


def _plainly(
    options: Masking, platform: str | None, x: Array, ks: Array | None = None, **given: Array
) -> Arrays:
    rows = masks.Rows.of(x, options.smallest, options.magnitude, **given)
    return [rows.best(options.k if ks is None else ks, platform)]


def _on_kernels(
    options: Masking, launch: Launch, x: Array, ks: Array | None = None, **given: Array
) -> Arrays:
    n = x.shape[-1]
    _plans.check_fixed(n, 1)
    if n <= masks.MOST_COMPARED or options.k in (0, n):
        return _plainly(options, "cuda", x, ks, **given)
    ranking = Ranking.of(x, options.magnitude)
    problem = Problem(
        ranking.dtype,
        n,
        options.k or n // _GUESSED_SHARE,
        smallest=options.smallest,
        sorted=False,
        ranges=tuple(given),
        mask=True,
        has_ks=ks is not None,
        order=ranking.order,
    )
    planner = partial(_plans.mask_thresholds, problem)
    result = Column("thresholds", 2, jnp.int32)
    (thresholds,) = launch(planner, [result], x=ranking.array, ks=ks, **given)
    key, last_tie = thresholds[..., :1], thresholds[..., 1:]
    return [masks.Rows.of(x, options.smallest, options.magnitude, **given).up_to(key, last_tie)]


operation = Operation("jax_topk_mask", _result, _plainly, _on_kernels)


def run(options: Masking, x: Array, **for_each_row: Array | None) -> Array:
    x, columns = sharding.rows_and_columns(lax.stop_gradient(x), for_each_row)
    return operation(options, x=x, **columns)[0]
