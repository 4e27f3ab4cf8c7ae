"""Registers the C++ bridge with XLA, and emits the custom call that runs a plan through it."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_topk import _manifest, _program

TARGET = "jax_topk_launch_v1"  # Exports store this name: a new encoding needs a new one beside it.

EXPORT_CHECKS = (jax.export.DisabledSafetyCheck.custom_call(TARGET),)
"""Pass as `jax.export.export(f, disabled_checks=jax_topk.EXPORT_CHECKS)`."""


def _register() -> str | None:
    """Returns what went wrong, if anything. Plain JAX works without the bridge."""
    try:
        library = ctypes.CDLL(str(_manifest.BUILT / "bridge.so"))
        stages = {"prepare": library.JaxTopkPrepare, "execute": library.JaxTopkExecute}
    except (OSError, AttributeError) as error:
        return f"the bridge does not load ({error})"
    handlers = {stage: jax.ffi.pycapsule(handler) for stage, handler in stages.items()}
    jax.ffi.register_ffi_target(TARGET, handlers, platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(TARGET)
    return None


# At import, because a deserialized export is never lowered again.
_LOAD_FAILURE = _register()


def check_loaded() -> None:
    if _LOAD_FAILURE:
        raise _manifest.broken(_LOAD_FAILURE)


def _partitioning(operands: Sequence[Any], results: Sequence[Any]) -> Mapping[str, ir.Attribute]:
    """Tells XLA that the leading axes split freely and that each last axis must stay whole."""
    batch = operands[0].shape[:-1]
    count = ir.StringAttr.get(str(len(batch)))
    attributes = {"mhlo.frontend_attributes": ir.DictAttr.get({"num_batch_dims": count})}
    if any(jax.export.is_symbolic_dim(size) for size in batch):
        return attributes  # A sharding rule must state its sizes.
    sizes = [*batch, *(aval.shape[-1] for aval in (*operands, *results))]
    names = [chr(ord("i") + i) if i < 18 else f"z_{i - 17}" for i in range(len(sizes))]
    shared, own = names[: len(batch)], names[len(batch) :]
    arrays = [f"[{', '.join([*shared, name])}]" for name in own]
    mapping = f"({', '.join(arrays[: len(operands)])})->({', '.join(arrays[len(operands) :])})"
    factors = ", ".join(f"{name}={size}" for name, size in zip(names, sizes, strict=True))
    rule = f"{mapping} {{{factors}}} need_replication={{{', '.join(own)}}}, custom"
    return {**attributes, "sdy.sharding_rule": ir.Attribute.parse(f"#sdy.op_sharding_rule<{rule}>")}


def custom_call(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    plan: _program.Plan,
    archs: Sequence[str],
) -> Sequence[Any]:
    inputs: list[Any] = list(ctx.avals_in)
    results: list[Any] = list(ctx.avals_out)
    if plan.scratch:
        results.append(inputs[0].update(shape=(*inputs[0].shape[:-1], plan.scratch)))
    row_bytes = [aval.shape[-1] * aval.dtype.itemsize for aval in (*inputs, *results)]
    program = _program.encode(plan, row_bytes, archs)
    rule = jax.ffi.ffi_lowering(TARGET, extra_attributes=_partitioning(inputs, results))
    outputs = rule(ctx.replace(avals_out=results), *operands, program=program)
    return list(outputs)[: len(ctx.avals_out)]
