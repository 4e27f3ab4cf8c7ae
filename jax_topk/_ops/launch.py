"""Plans an operation for every GPU and row count that it may meet, while it is being lowered."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.interpreters import mlir

from jax_topk._plans.target import Target, by_row_count
from jax_topk._runtime import custom_call, gpus, manifest
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.program import Plan, Plans

_MOST_ROWS = 2**32  # No plan changes beyond it.


class Launch(NamedTuple):
    """Launches kernels for the call that is being lowered."""

    ctx: mlir.LoweringRuleContext
    shared: Sequence[str]

    def __call__(
        self,
        planner: Callable[[Target, int], Plan],
        results: Sequence[Column],
        **operands: Array | None,
    ) -> Sequence[Array]:
        """Runs `planner(target, rows)` on the operands, or raises `NoKernel`.

        An operand that may be `shared` is so if it has no leading axes.
        """
        arrays = {name: array for name, array in operands.items() if array is not None}
        first = jax.typeof(next(iter(arrays.values())))
        vectors = [name for name, it in arrays.items() if name in self.shared and it.ndim == 1]
        return custom_call.emit(_variants(self.ctx, planner, first), arrays, vectors, results)

    def runs_only_on(self, arch: str) -> bool:
        """Whether the call may use that architecture's own kernels. An export never does."""
        for_export = self.ctx.module_context.lowering_parameters.for_export
        return not for_export and architectures(self.ctx, self.ctx.avals_in[0]) == [arch]


def architectures(ctx: Any, first: Any) -> list[str]:
    """Those that a call on this operand may meet, or `NoKernel`. An export may meet any."""
    return [target.arch for target in _targets(ctx, first)]


def _targets(ctx: Any, first: Any) -> list[Target]:
    """An export is not planned for the GPUs of the machine that makes it."""
    for_export = ctx.module_context.lowering_parameters.for_export
    return Target.of(
        manifest.installed(), [] if for_export else gpus.candidates(first.sharding.mesh)
    )


def _variants(ctx: Any, planner: Callable[[Target, int], Plan], first: Any) -> dict[str, Plans]:
    devices = _partitioned_over(ctx.module_context)
    rows = math.prod(first.shape[:-1])
    most = _MOST_ROWS if jax.export.is_symbolic_dim(rows) else rows
    least = max(most // devices, 1)
    return {it.arch: by_row_count(planner, it, least, most) for it in _targets(ctx, first)}


def _partitioned_over(module: Any) -> int:
    """How many devices XLA may yet spread the rows over."""
    context = module.axis_context
    if module.lowering_parameters.for_export:
        return _MOST_ROWS
    if isinstance(context, mlir.SPMDAxisContext):
        sizes = context.mesh.shape.items()
        return math.prod(size for name, size in sizes if name not in context.manual_axes)
    return getattr(context, "num_devices", 1)
