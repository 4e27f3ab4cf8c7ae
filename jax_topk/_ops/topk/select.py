"""`select`: the winners of each row, in plain JAX and on the kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_topk import _bits, _plans
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays, Launch, zero_tangent
from jax_topk._ops.ranking import Ranking
from jax_topk._ops.saving import SavedOperation
from jax_topk._ops.topk.scatter import Dense, pick
from jax_topk._plans import FLOATS, Problem
from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import last_infinity
from jax_topk._ranges import Ranges
from jax_topk._reference import plain
from jax_topk._runtime.custom_call import Column

_MOST_SORTED_FOR_SOFTMAX = 512  # Up to this k, sorting costs less than a softmax in its own launch.
_MOST_MERGED = 2**21  # Past this k, XLA sorts a lone row faster than the merges do.
_NEARLY_ALL = 0.8  # Of such a row. If more wins, selecting first costs more than it saves.


class Selection(NamedTuple):
    k: int
    softmax: bool
    smallest: bool
    sorted: bool
    dispatch: Dispatch
    magnitude: bool = False  # Whether absolute values rank. The winners keep their signs.
    wants_values: bool = True  # False once JAX finds that nothing reads them.


def _results(options: Selection, **_: Any) -> list[Column]:
    return [Column("values", options.k), Column("indices", options.k, jnp.int32)]


def _absolute(x: Array) -> Array:
    return _bits.decode(_bits.encode_magnitude(x), x.dtype)


def _values_at(x: Array, indices: Array, gaps: bool) -> Array:
    return _bits.decode(plain.gather(_bits.encode(x), indices, gaps), x.dtype)


def _plainly(options: Selection, platform: str | None, x: Array, **given: Array) -> Arrays:
    """It always sorts."""
    k, softmax, smallest = options[:3]
    ranked = _absolute(x) if options.magnitude else x
    if given:
        extent = Ranges(**given).clip(x.shape[-1])
        values, indices = plain.topk_in_ranges(ranked, k, smallest, platform, *extent)
    else:
        values, indices = plain.topk(ranked, k, smallest, platform)
    if options.magnitude:
        values = _values_at(x, indices, bool(given))
    return [plain.finish(values, indices if given else None, softmax, smallest), indices]


class _Duties(NamedTuple):
    """Who sorts and who takes the softmax. XLA does what a kernel cannot, on the winners alone."""

    kernel_sorts: bool
    kernel_softmax: bool
    xla_sorts: bool
    xla_softmax: bool

    @classmethod
    def of(cls, options: Selection, x: Array) -> "_Duties":
        in_block = options.k <= _plans.MOST_IN_BLOCK
        worth_fusing = in_block if options.sorted else options.k <= _MOST_SORTED_FOR_SOFTMAX
        fuses = options.softmax and x.dtype.name in FLOATS and worth_fusing
        fuses &= not options.magnitude  # The largest value need not be the first winner.
        most_merged = forced().most_merged or _MOST_MERGED
        xla_sorts = options.sorted and options.k > most_merged and set(x.shape[:-1]) <= {1}
        return cls(
            kernel_sorts=fuses or (options.sorted and not xla_sorts),
            kernel_softmax=fuses,
            xla_sorts=xla_sorts,
            xla_softmax=options.softmax and not fuses,
        )

    def missing(self, problem: Problem) -> int:
        """What the kernel writes for a missing winner."""
        if self.xla_sorts or problem.order in ("int32", "uint32"):
            return problem.last  # For a sort, it must rank after even a NaN.
        return 0 if self.kernel_softmax else last_infinity(problem.dtype, problem.smallest)


def on_kernels(options: Selection, launch: Launch, x: Array, **given: Array) -> Arrays:
    k, softmax, smallest = options[:3]
    _plans.check_fixed(x.shape[-1], k)
    ranking = Ranking.of(x, options.magnitude)
    if x.shape[-1] == 1 and not given:
        return _alone(x, softmax, smallest)
    duties = _Duties.of(options, x)
    gathers = options.magnitude and not ranking.is_native  # XLA has cleared the signs.
    problem = Problem(
        ranking.dtype,
        x.shape[-1],
        k,
        softmax=duties.kernel_softmax,
        smallest=smallest,
        sorted=duties.kernel_sorts,
        ranges=tuple(given),
        wants_values=(options.wants_values and not gathers) or duties.xla_sorts,
        order=ranking.order,
    )
    problem = replace(problem, missing=duties.missing(problem))

    results = _results(options)
    if problem.sorted and k > _plans.MOST_IN_BLOCK:
        results += [it._replace(name=name) for it, name in zip(results, _plans.SPARES, strict=True)]
    planner = partial(_plans.select, problem)
    if duties.xla_sorts and not given and k > _NEARLY_ALL * problem.n:
        values, indices = ranking.array, lax.broadcasted_iota("int32", x.shape, x.ndim - 1)
    else:
        values, indices, *_ = launch(planner, results, x=ranking.array, **given)
    if duties.xla_sorts:
        values, indices = (it[..., :k] for it in _sorted(values, indices, problem))
    if gathers:
        values = _values_at(x, indices, bool(given))
    elif not ranking.is_native:
        values = _bits.decode(values, x.dtype)
    if duties.xla_softmax or duties.xla_sorts or not ranking.is_native:
        values = plain.finish(values, indices if given else None, softmax, smallest)
    return [values, indices]


def _alone(x: Array, softmax: bool, smallest: bool) -> Arrays:
    """Rows of one element, which XLA copies.

    It makes one launch of results that derive from the same zeros. That pays for narrow dtypes.
    """
    bits = _bits.encode(x)
    zeros = (bits & 1) >> 1 if bits.dtype.itemsize < 4 else jnp.zeros_like(bits)
    values = _bits.decode(bits | zeros, x.dtype)
    return [plain.finish(values, None, softmax, smallest), zeros.astype(jnp.int32)]


def _sorted(values: Array, indices: Array, problem: Problem) -> tuple[Array, Array]:
    """For one row. Winners that tie are in index order, which a stable sort keeps."""
    signed, unsigned = f"int{problem.bits}", f"uint{problem.bits}"  # XLA's radix sort needs this.
    clear, set_ = (np.array(it >> (32 - problem.bits), signed) for it in problem.masks)
    turn = np.array(np.iinfo(signed).max, signed)  # So that the best key is the least.
    bits = lax.bitcast_convert_type(values, signed).ravel()
    keys = (bits ^ jnp.where(bits < 0, set_, clear) ^ turn).view(unsigned)
    if problem.order == "magnitude":  # Its keys lack the signs, so the ranks carry them.
        keys, ranks = lax.sort((keys, lax.iota("int32", keys.size)), is_stable=True, num_keys=1)
        bits, found = bits[ranks], indices.ravel()[ranks]
    else:
        keys, found = lax.sort((keys, indices.ravel()), is_stable=True, num_keys=1)
        bits = keys.view(signed) ^ turn
        bits ^= jnp.where(bits ^ clear < 0, set_, clear)
    bits = lax.bitcast_convert_type(bits, values.dtype)
    return bits.reshape(values.shape), found.reshape(values.shape)


select = SavedOperation("jax_topk", _results, _plainly, on_kernels)


def _select_jvp(
    options: Selection, primals: Mapping[str, Array], tangents: Mapping[str, Any]
) -> Any:
    values, indices = select.named(options._replace(wants_values=True), **primals)
    tangent: Any = zero_tangent(values)
    if not isinstance(tangents["x"], ad.Zero):
        gaps = "starts" in primals or "lengths" in primals
        dense = Dense(primals["x"].shape[-1], options.dispatch.quiet(), gaps)
        weights = values if options.softmax else None
        (tangent,) = pick(dense, dense=tangents["x"], indices=indices, weights=weights)
    return [values, indices], [tangent, zero_tangent(indices)]


def _skip_unused_values(options: Selection, used: Sequence[bool]) -> Selection:
    return options._replace(wants_values=options.wants_values and used[0])


select.define_pruning(_skip_unused_values)
select.define_jvp(_select_jvp)
