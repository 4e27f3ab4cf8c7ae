"""`select`: the winners of each row, in plain JAX and on the kernels."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jax_topk import _bits, _plans
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Arrays, Launch, zero_tangent
from jax_topk._ops.saving import SavedOperation
from jax_topk._ops.topk.scatter import Dense, pick
from jax_topk._plans import FLOATS, Problem
from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import last_infinity, last_nan
from jax_topk._ranges import Ranges
from jax_topk._reference import plain
from jax_topk._runtime.custom_call import Column

_MOST_SORTED_FOR_SOFTMAX = 512  # Up to this k, sorting costs less than a softmax in its own launch.
_MOST_MERGED = 2**20  # Past this k, XLA sorts a lone row faster than the merges do.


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
        most_merged = forced().most_merged or _MOST_MERGED
        xla_sorts = options.sorted and options.k > most_merged and set(x.shape[:-1]) <= {1}
        return cls(
            kernel_sorts=fuses or (options.sorted and not xla_sorts),
            kernel_softmax=fuses,
            xla_sorts=xla_sorts,
            xla_softmax=options.softmax and not fuses,
        )

    def missing(self, dtype: str, smallest: bool) -> int:
        """What the kernel writes for a missing winner."""
        if self.xla_sorts:
            return last_nan(smallest)  # It must rank after even a NaN.
        return 0 if self.kernel_softmax else last_infinity(dtype, smallest)


def on_kernels(options: Selection, launch: Launch, x: Array, **given: Array) -> Arrays:
    """A dtype that the kernels lack ranks as the float with the same order."""
    k, softmax, smallest = options[:3]
    _plans.check_fixed(x.shape[-1], k)
    if options.magnitude:
        ranking = options._replace(softmax=False, magnitude=False, wants_values=False)
        _, indices = on_kernels(ranking, launch, _absolute(x), **given)
        values = _values_at(x, indices, bool(given))
        return [plain.finish(values, indices if given else None, softmax, smallest), indices]
    native = x.dtype.name in FLOATS
    ranked = x if native else _bits.encode(x)
    dtype = _plans.ranking_dtype(x.dtype.name, ranked.dtype.itemsize)
    if x.shape[-1] == 1 and not given:
        return _alone(x, softmax, smallest)
    duties = _Duties.of(options, x)
    problem = Problem(
        dtype,
        x.shape[-1],
        k,
        softmax=duties.kernel_softmax,
        smallest=smallest,
        sorted=duties.kernel_sorts,
        ranges=tuple(given),
        missing=duties.missing(dtype, smallest),
        wants_values=options.wants_values or duties.xla_sorts,
    )

    results = _results(options)
    if problem.sorted and k > _plans.MOST_IN_BLOCK:
        results += [it._replace(name=name) for it, name in zip(results, _plans.SPARES, strict=True)]
    values, indices, *_ = launch(partial(_plans.select, problem), results, x=ranked, **given)
    if duties.xla_sorts:
        values, indices = _sorted(values, indices, smallest)
    if not native:
        values = _bits.decode(values, x.dtype)
    if duties.xla_softmax or duties.xla_sorts or not native:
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


def _sorted(values: Array, indices: Array, smallest: bool) -> tuple[Array, Array]:
    """For one row. Winners that tie are in index order, which a stable sort keeps."""
    bits = 8 * values.dtype.itemsize
    unsigned = f"uint{bits}"  # As XLA's radix sort needs.
    turn = np.array(2 ** (bits - 1) - (not smallest), unsigned)
    keys = _bits.ordered(lax.bitcast_convert_type(values, f"int{bits}")).view(unsigned) ^ turn
    keys, indices = lax.sort((keys.ravel(), indices.ravel()), is_stable=True, num_keys=1)
    found = lax.bitcast_convert_type(_bits.ordered((keys ^ turn).view(f"int{bits}")), values.dtype)
    return found.reshape(values.shape), indices.reshape(values.shape)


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
