"""Plans for kernels/route: one launch forward, and one backward."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from jax_topk._plans import backward, problem
from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import ceil_div
from jax_topk._plans.target import Target
from jax_topk._reference.plain.router import Router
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
        has_lanes = max(self.router.k, self.router.groups) <= _WARP
        return has_lanes and self.n <= _MOST_EXPERTS and self.router.group_top <= 2

    @property
    def groups(self) -> int:
        """Groups that are all kept need no lanes of their own."""
        return self.router.groups if self.router.kept_groups < self.router.groups else 1

    @property
    def group_size(self) -> int:
        return self.n // self.groups

    def group_lanes(self, lanes: int) -> int:
        """Of a token's: a power of two, or 0 if there are too few."""
        return 1 << (lanes // self.groups).bit_length() >> 1


def forward(call: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `logits`, any `bias`, `weights`, `experts` and `chosen`."""
    if tile := forced().router_tile:
        return Plan([with_tiles(call, tile)])
    warps = with_warps(call, target)
    prefer = target.settings("route", rows, _QUAD * call.n, call.router.k)["prefer"]
    if prefer == "warps" or (prefer == "fits" and warps.kernel["constants"]):
        return Plan([warps])
    kernels = [it for it in target.manifest.find("route_tile", 32) if _tile_serves(it, call)]
    return Plan([_best((with_tiles(call, it) for it in kernels), _tile_cost) or warps])


def _tile_cost(kernel: Kernel) -> int:
    """About n log² k, as for a sorting network, and a little for each lane."""
    return kernel["n"] * (2 + kernel["k"].bit_length() ** 2) + 64 * kernel["lanes"]


def _best(launches: Iterable[Launch], cost: Callable[[Kernel], int]) -> Launch | None:
    """The cheapest, and of those a fit. A fit serves only calls with its own constants."""
    serving = [it for it in launches if it.kernel["constants"].items() <= it.arguments.items()]
    return min(serving, key=lambda it: (cost(it.kernel), not it.kernel["constants"]), default=None)


def _tile_serves(kernel: Kernel, call: Problem) -> bool:
    """Where it would be mostly padding, a warp does less."""
    slots = call.group_lanes(kernel["lanes"]) * kernel["n"] // kernel["lanes"]
    has_slots = call.n <= kernel["n"] if kernel["lane_holds_groups"] else call.group_size <= slots
    fits = has_slots and call.router.k <= kernel["k"]
    return fits and kernel["n"] <= max(4 * call.n, _WARP * _QUAD)


def with_tiles(call: Problem, kernel: Kernel) -> Launch:
    return Launch(kernel, _arguments(call, kernel, kernel["lanes"]), kernel["rows_per_block"])


def with_warps(call: Problem, target: Target) -> Launch:
    per_lane = ceil_div(call.group_size, call.group_lanes(_WARP) * _QUAD) * _QUAD
    launches = (
        Launch(it, {**_arguments(call, it, _WARP), "per_lane": per_lane}, it["rows_per_block"])
        for it in target.manifest.find("route_warp", 32)
        if it["per_lane"] >= per_lane
    )
    best = _best(launches, lambda kernel: kernel["per_lane"])
    if best is None:
        raise broken(f"the manifest is stale: it has no route_warp kernel for {call.n} experts")
    return best


def _arguments(call: Problem, kernel: Kernel, lanes: int) -> Arguments:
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
        "group_shift": max(call.group_lanes(lanes).bit_length() - 1, 0),
        "group_size": call.group_size,
    }


def gradient(call: Problem, target: Target, rows: int) -> Plan:
    """The buffers are `cotangent`, `indices`, `chosen` or if dense `logits`, and `gradient`."""
    router = call.router
    winners = problem.Problem(call.dtype, call.n, call.router.k, softmax=True)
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
