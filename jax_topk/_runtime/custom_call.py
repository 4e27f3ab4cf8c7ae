"""The custom call that carries a program, with its barriers and its sharding rule."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_topk._runtime import bridge, program
from jax_topk._runtime.program import SCRATCH, Layout, Plans


class Column(NamedTuple):
    """A result: this many entries for each row."""

    name: str
    width: int
    dtype: Any = None  # By default, the first operand's.

    def beside(self, first: Any) -> Any:
        """The result's type, given the first operand's."""
        aval = first.update(shape=(*first.shape[:-1], self.width))
        return aval.update(dtype=jnp.dtype(self.dtype), weak_type=False) if self.dtype else aval


def emit(
    variants: Mapping[str, Plans],
    arrays: Mapping[str, Array],
    shared: Sequence[str],
    results: Sequence[Column],
) -> Sequence[Array]:
    """Runs each architecture's plans on the operands, or raises `NoKernel`."""
    first = jax.typeof(next(iter(arrays.values())))
    bridge.check_loaded()
    choices = (it for plans in variants.values() for plan in plans.values() for it in plan.choices)
    scratch = max(plan.scratch_bytes for plan in choices)
    columns = [*results, Column(SCRATCH.name, scratch, jnp.uint8)] if scratch else results
    types = {**arrays, **{column.name: column.beside(first) for column in columns}}
    buffers = {
        name: Layout(array.shape[-1] * array.dtype.itemsize, name in shared)
        for name, array in types.items()
    }
    # XLA's partitioner replicates an operand only if it has fewer axes than the batch has.
    units = tuple(range(3 - first.ndim)) if arrays.keys() & shared else ()
    inputs = [it if name in shared else lax.expand_dims(it, units) for name, it in arrays.items()]
    # Without the barriers, XLA passes views into larger arrays, which can be misaligned or overlap.
    # Each array has its own, because XLA warns about results that share one.
    inputs = [lax.optimization_barrier(array) for array in inputs]
    outputs = _call_p.bind(
        *inputs, columns=tuple(columns), program=program.encode(buffers, variants)
    )
    return [lax.squeeze(lax.optimization_barrier(it), units) for it in outputs[: len(results)]]


def _partitioning(operands: Sequence[Any], results: Sequence[Any]) -> Mapping[str, ir.Attribute]:
    """Tells XLA that the leading axes split freely and that each last axis must stay whole."""
    batch = operands[0].shape[:-1]
    avals = *operands, *results
    count = ir.StringAttr.get(str(len(batch)))
    attributes = {"mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": count})}
    if any(jax.export.is_symbolic_dim(size) for size in batch):
        return attributes  # A sharding rule must state its sizes.
    sizes = [*batch, *(aval.shape[-1] for aval in avals)]
    # Older jax parses these as int32. An axis of one factor splits alike whatever its stated size.
    sizes = [size if size < 2**31 else 2**30 for size in sizes]
    names = [chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in range(len(sizes))]
    own = names[len(batch) :]
    arrays = [
        f"[{', '.join([*names[: aval.ndim - 1], name])}]"
        for aval, name in zip(avals, own, strict=True)
    ]
    mapping = f"({', '.join(arrays[: len(operands)])})->({', '.join(arrays[len(operands) :])})"
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    rule = f"{mapping} {{{factors}}} need_replication={{{', '.join(own)}}}, custom"
    return {**attributes, "sdy.sharding_rule": ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>")}


def _result_types(first: Any, *_: Any, columns: Sequence[Column], program: bytes) -> list[Any]:
    return [column.beside(first) for column in columns]


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, columns: Any, program: bytes) -> Any:
    attributes = _partitioning(ctx.avals_in, ctx.avals_out)
    rule = jax.ffi.ffi_lowering(bridge.TARGET, extra_attributes=attributes)
    return rule(ctx, *operands, program=program)


_call_p = Primitive("jax_topk_launch")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_result_types)
mlir.register_lowering(_call_p, _lower)
