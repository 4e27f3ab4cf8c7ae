"""Plans for kernels/route: one launch each way."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from jax_topk._plans import backward, problem
from jax_topk._plans.problem import ceil_div
from jax_topk._plans.target import Target
from jax_topk._reference.router import Router
from jax_topk._runtime.manifest import Kernel, broken
from jax_topk._runtime.program import ROWS, Arguments, Buffer, Launch, Plan

_WARP, _QUAD = 32, 4
_MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Problem:
    router: Router
    dtype: str
    n: int
    has_bias: bool = False
    wants_chosen: bool = True

    @property
    def is_fused(self) -> bool:
        """A lane stands for a winner or a group, so there can be 32 of each."""
        return self.n <= _MOST_EXPERTS and max(self.router.k, self.router.groups) <= _WARP

    @property
    def groups(self) -> int:
        """Groups that are all kept need no lanes of their own."""
        return self.router.groups if self.router.kept_groups < self.router.groups else 1


def forward(call: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `logits`, any `bias`, `weights`, `experts` and `chosen`."""
    warps = with_warps(call, target)
    prefer = target.settings("route", rows, _QUAD * call.n, call.router.k)["prefer"]
    if prefer == "warps" or (prefer == "fits" and warps.kernel["constants"]):
        return Plan([warps])
    kernels = [it for it in target.manifest.find("route_tile", 32) if _tile_serves(it, call)]
    return Plan([_best((with_tiles(call, it) for it in kernels), _tile_cost) or warps])


def _tile_cost(kernel: Kernel) -> int:
    """About n log² k, as for a sorting network."""
    return kernel["n"] * (2 + kernel["k"].bit_length() ** 2)


def _best(launches: Iterable[Launch], cost: Callable[[Kernel], int]) -> Launch | None:
    """The cheapest, and of those a fit. A fit serves only calls with its own constants."""
    serving = [it for it in launches if it.kernel["constants"].items() <= it.arguments.items()]
    return min(serving, key=lambda it: (cost(it.kernel), not it.kernel["constants"]), default=None)


def _tile_serves(kernel: Kernel, call: Problem) -> bool:
    lanes, rest = divmod(call.n // call.groups, kernel["n"] // kernel["lanes"])  # Of a group.
    groups_fit = call.groups == 1 or (not rest and lanes.bit_count() == 1)
    fits = call.n <= kernel["n"] and call.router.k <= kernel["k"] and call.n % _QUAD == 0
    needs_whole_row = call.router.score == "softmax" and not call.router.ranks_logits(call.has_bias)
    return fits and groups_fit and not needs_whole_row


def with_tiles(call: Problem, kernel: Kernel) -> Launch:
    grouped = call.n // call.groups * kernel["lanes"] // kernel["n"]
    lanes = kernel["lanes"] if call.groups == 1 else grouped
    return Launch(kernel, _arguments(call, kernel, lanes), kernel["rows_per_block"])


def with_warps(call: Problem, target: Target) -> Launch:
    lanes, size = 1 << (_WARP // call.groups).bit_length() - 1, call.n // call.groups  # Of a group.
    share = ceil_div(size, lanes * _QUAD) * _QUAD
    sizes = {"group_size": size, "share": share}
    launches = (
        Launch(it, {**_arguments(call, it, lanes), **sizes}, it["rows_per_block"])
        for it in target.manifest.find("route_warp", 32)
        if it["share"] >= share
    )
    best = _best(launches, lambda kernel: kernel["share"])
    if best is None:
        raise broken(f"the manifest is stale: it has no route_warp kernel for {call.n} experts")
    return best


def _arguments(call: Problem, kernel: Kernel, group_lanes: int) -> Arguments:
    router = call.router
    return {
        **{name: Buffer(name) for name in ("logits", "weights", "experts")},
        "bias": Buffer("bias") if call.has_bias else 0,
        "chosen": Buffer("chosen") if call.wants_chosen else 0,
        "rows": ROWS,
        "n": call.n,
        "k": router.k,
        "dtype": kernel["dtypes"][call.dtype],
        "score": kernel["scores"][router.score],
        "by_logits": router.ranks_logits(call.has_bias),
        "normalize": router.normalize,
        "scale": router.scale,
        "groups": call.groups,
        "kept_groups": min(router.kept_groups, call.groups),
        "group_top": router.group_top,
        "group_shift": group_lanes.bit_length() - 1,
    }


def gradient(call: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `cotangent`, `indices`, `chosen` or if dense `logits`, and `gradient`."""
    router, winners = call.router, problem.Problem(call.dtype, call.n, call.router.k, softmax=True)
    kernel = target.manifest.only(
        "route_dense" if router.is_dense else "route_gradient", winners.bits
    )
    common: Arguments = {"dtype": winners.softmax_code(kernel), "scale": router.scale}
    if router.is_dense:
        buffers = {name: Buffer(name) for name in ("cotangent", "indices", "logits", "gradient")}
        arguments: Arguments = {**buffers, **common, "rows": ROWS, "n": call.n, "k": router.k}
        return Plan([Launch(kernel, arguments, kernel["rows_per_block"])])
    launch = backward.patches(
        kernel, winners, rows, backward.tuned(winners, target, rows).patch_bytes
    )
    rules: Arguments = {
        "chosen": Buffer("chosen"),
        "score": kernel["scores"][router.score],
        "normalize": router.normalize,
    }
    return Plan([replace(launch, arguments={**launch.arguments, **common, **rules})])
