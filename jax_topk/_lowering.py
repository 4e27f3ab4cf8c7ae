"""Lowers the primitives: to the kernels on NVIDIA GPUs, and to plain JAX everywhere else."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir

from jax_topk import _bridge, _manifest, _plain, _plan
from jax_topk._manifest import Manifest, NoKernel
from jax_topk._program import Plan

_ASSUMED_BATCH = 64  # Stands in for a symbolic size when planning. It affects speed alone.


def visible_gpus() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def architectures(manifest: Manifest, gpus: Sequence[Any]) -> list[str]:
    """The built architectures that these GPUs need; with no GPU to ask, all of them."""
    needed = set()
    for gpu in gpus:
        major, _, minor = str(gpu.compute_capability).partition(".")
        if (arch := f"sm_{major}0") not in manifest.architectures:
            raise NoKernel(
                f"{gpu.device_kind} is sm_{major}{minor}, but the cubins are for "
                f"{', '.join(manifest.architectures)}. If the GPU is sm_8x, sm_90, sm_10x or "
                f"sm_12x, reinstall jax_topk with JAX_TOPK_ARCHS={arch}"
            )
        needed.add(arch)
    return sorted(needed) or list(manifest.architectures)


def _local_rows(aval: Any) -> int:
    """The rows on one device, as far as the array's type tells."""
    batch = [_ASSUMED_BATCH if jax.export.is_symbolic_dim(d) else d for d in aval.shape[:-1]]
    axes = jax.tree.leaves(tuple(aval.sharding.spec))
    return math.prod(batch) // math.prod(aval.sharding.mesh.shape[axis] for axis in axes)


def _launch(
    planner: Callable[[Manifest, _plan.Problem], Plan],
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[Any],
    n: int,
    k: int,
    **options: bool,
) -> Sequence[Any]:
    if jax.export.is_symbolic_dim(n) or jax.export.is_symbolic_dim(k):
        raise NoKernel(f"the kernels need a fixed length and k, but they are {n} and {k}")
    aval: Any = ctx.avals_in[0]
    manifest = _manifest.installed()
    plan = planner(manifest, _plan.Problem(aval.dtype.name, _local_rows(aval), n, k, **options))
    _bridge.check_loaded()
    exporting = ctx.module_context.lowering_parameters.for_export
    archs = architectures(manifest, [] if exporting else visible_gpus())
    return _bridge.custom_call(ctx, operands, plan, archs)


def _wants_kernel(platform: str | None, implementation: str | None, winners: Any) -> bool:
    if implementation == "cuda" and platform != "cuda":
        raise ValueError(
            "implementation='cuda' needs an NVIDIA GPU, but this call is compiled for another "
            "platform. Install jax[cuda12] or jax[cuda13], or pass implementation=None."
        )
    return platform == "cuda" and implementation != "xla" and 0 not in winners.shape


def _give_up(reason: NoKernel, implementation: str | None, warn: bool) -> None:
    if implementation == "cuda":
        raise ValueError(
            f"implementation='cuda' has no kernel for this call: {reason}."
        ) from reason
    if warn:
        message = f"jax_topk uses plain JAX, which is slower, because {reason}."
        warnings.warn(f"{message} implementation='xla' silences this warning.", stacklevel=1)


def forward(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    x: Any,
    *,
    k: int,
    softmax: bool,
    smallest: bool,
    implementation: str | None,
) -> Any:
    if _wants_kernel(platform, implementation, ctx.avals_out[0]):
        n = ctx.avals_in[0].shape[-1]  # type: ignore[attr-defined]
        try:
            return _launch(_plan.forward, ctx, [x], n, k, softmax=softmax, smallest=smallest)
        except NoKernel as reason:
            _give_up(reason, implementation, warn=True)

    def plain(x: Array) -> tuple[Array, Array]:
        return _plain.topk(x, k, softmax, smallest, on_cpu=platform == "cpu")

    return mlir.lower_fun(plain, multiple_results=True)(ctx, x)


def backward(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    n: int,
    implementation: str | None,
    warn: bool = False,  # Usually the forward has warned already.
) -> Any:
    winners: Any = ctx.avals_in[0]
    if _wants_kernel(platform, implementation, winners):
        k, softmax = winners.shape[-1], len(operands) == 3
        try:
            return _launch(_plan.backward, ctx, operands, n, k, softmax=softmax)
        except NoKernel as reason:
            _give_up(reason, implementation, warn)

    def plain(cotangent: Array, indices: Array, weights: Array | None = None) -> Array:
        if weights is not None:
            cotangent = _plain.through_softmax(cotangent, weights)
        return _plain.scatter(cotangent, indices, n)

    return mlir.lower_fun(plain, multiple_results=False)(ctx, *operands)
