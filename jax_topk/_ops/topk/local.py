"""Top-k along an unsharded last axis, joined to the backward kernel by a `jax.custom_vjp`."""

from functools import partial
from typing import Any, NamedTuple

import jax
from jax import Array

from jax_topk import _bits
from jax_topk._ops import sharding
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.saving import Operands
from jax_topk._ops.topk.scatter import Dense, pick, scatter
from jax_topk._ops.topk.select import Selection, select
from jax_topk._ranges import Ranges
from jax_topk._reference import plain

Winners = tuple[Array, Array]  # Values and indices.


class Options(NamedTuple):
    k: int
    softmax: bool
    smallest: bool
    sorted: bool
    forward_mode: bool
    dispatch: Dispatch
    magnitude: bool = False

    def for_ranking(self) -> "Options":
        """For a call of which only the indices are used."""
        return self._replace(softmax=False, forward_mode=True)


def _selection(options: Options) -> Selection:
    return Selection(*options[:4], options.dispatch, options.magnitude)


def _winners(options: Options, dense: Dense, x: Array, rest: Operands) -> Winners:
    """`rest` has the other operands of `select`, or else the indices that are `chosen`."""
    if (indices := rest.get("chosen")) is None:
        values, indices = select.named(_selection(options), x=x, **rest)
        return values, indices
    (values,) = pick(dense, dense=x, indices=indices)
    with_gaps = indices if dense.gaps else None
    return plain.finish(values, with_gaps, options.softmax, options.smallest), indices


_winners_with_vjp = jax.custom_vjp(_winners, nondiff_argnums=(0, 1))


def _forward(options: Options, dense: Dense, *arrays: Any) -> tuple[Winners, Operands]:
    values, indices = _winners(options, dense, *arrays)
    return (values, indices), {"indices": indices, "weights": values if options.softmax else None}


def _backward(_: Options, dense: Dense, saved: Operands, cotangents: Winners) -> tuple[Array, None]:
    return scatter(dense, cotangent=cotangents[0], **saved)[0], None


_winners_with_vjp.defvjp(_forward, _backward)


def _run(options: Options, dense: Dense, x: Array, rest: Operands) -> Winners:
    directly = options.forward_mode or not _bits.is_floating(x.dtype)
    return (_winners if directly else _winners_with_vjp)(options, dense, x, rest)


def topk(options: Options, x: Array, select_by: Array | None, ranges: Ranges) -> Winners:
    """The leading axes may be sharded in any way."""
    if select_by is not None:
        _, indices = topk(options.for_ranking(), select_by, None, ranges)
        return take_ranked(options, x, select_by, indices, ranges.given)
    x, ranges = sharding.varying_together(x, jax.tree.map(partial(sharding.beside, x), ranges))
    dense = Dense(x.shape[-1], options.dispatch.quiet(), ranges.given)
    return _run(options, dense, x, select.ahead(_selection(options), x=x, **ranges._asdict()))


def take_ranked(
    options: Options, x: Array, select_by: Array, indices: Array, gaps: bool
) -> Winners:
    """The winners of x that `select_by` has chosen."""
    x, indices = (sharding.like(x if sharding.is_split(x) else indices, it) for it in (x, indices))
    if x.dtype == select_by.dtype:  # Otherwise the gradient can lack a kernel that the ranking has.
        options = options._replace(dispatch=options.dispatch.quiet())
    return take(options, x, indices, gaps)


def take(options: Options, x: Array, indices: Array, gaps: bool) -> Winners:
    """With `gaps`, an index may be -1."""
    x, indices = sharding.varying_together(x, indices)
    return _run(options, Dense(x.shape[-1], options.dispatch, gaps), x, {"chosen": indices})
