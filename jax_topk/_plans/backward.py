"""Plans for kernels/topk/backward: the gradient in patches, or zeros and then the winners."""

from dataclasses import dataclass, replace

from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import MOST_IN_BLOCK, Problem, ceil_div, power_of_two
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import ROWS, Arguments, Buffer, Launch, Plan

_PERIOD_WRITTEN_BYTES = 16 << 20  # Between bursts of prefetches: more evicts them unused.
_PERIOD_READ_BYTES = 4 << 20  # In one burst: more makes it late for its first readers.


@dataclass(frozen=True)
class Settings:
    threads: int
    items: int
    patch_bytes: int  # A larger patch reads a long row's winners fewer times, in fewer blocks.


def plan(problem: Problem, target: Target, rows: int) -> Plan:
    if problem.k > MOST_IN_BLOCK:
        return _fill_and_spread(problem, target, rows)
    return with_settings(problem, target, rows, tuned(problem, target, rows))


def tuned(problem: Problem, target: Target, rows: int) -> Settings:
    return Settings(**target.settings("backward", rows, problem.row_bytes, problem.k))


def with_settings(problem: Problem, target: Target, rows: int, settings: Settings) -> Plan:
    kernel = target.manifest.only(
        "backward", problem.bits, threads=settings.threads, items=settings.items
    )
    launch = patches(kernel, problem, rows, settings.patch_bytes)
    weights = "weights" if problem.softmax else "cotangent"
    softmax: Arguments = {"softmax": problem.softmax_code(kernel), "weights": Buffer(weights)}
    return Plan([replace(launch, arguments={**launch.arguments, **softmax})])


def patches(kernel: Kernel, problem: Problem, rows: int, patch_bytes: int) -> Launch:
    """A launch with the arguments that every kernel that builds patches takes."""
    threads, items = kernel["threads"], kernel["items"]
    row_threads = power_of_two(ceil_div(problem.k, items))
    band_rows = max(min(patch_bytes // problem.row_bytes, threads // row_threads), 1)
    blocks = ceil_div(problem.row_bytes, patch_bytes)
    step = kernel["span_step"]
    span = problem.n if blocks == 1 else ceil_div(problem.n, blocks * step) * step
    blocks = ceil_div(problem.n, span)
    period_rows = min(
        (forced().period_written_bytes or _PERIOD_WRITTEN_BYTES) // problem.row_bytes,
        _PERIOD_READ_BYTES // (problem.k * (4 + 2 * problem.element_bytes)),
    )
    period = power_of_two(max(period_rows // band_rows, kernel["burst"]) + 1) // 2
    arguments: Arguments = {
        **{name: Buffer(name) for name in ("cotangent", "indices", "gradient")},
        "n": problem.n,
        "k": problem.k,
        "rows": ROWS,
        "row_shift": row_threads.bit_length() - 1,
        "rows_per_block": band_rows,
        "blocks_per_row": blocks,
        "span": span,
        "period": period if rows > period * band_rows else 0,
    }
    return Launch(kernel, arguments, band_rows, blocks)


def _fill_and_spread(problem: Problem, target: Target, rows: int) -> Plan:
    """It takes no softmax."""
    (launch,) = plan(replace(problem, k=1), target, rows).launches
    zeros = replace(launch, arguments={**launch.arguments, "k": 0, "period": 0})
    kernel = target.manifest.only("spread", problem.bits)
    blocks = ceil_div(problem.k, kernel["winners_per_block"])
    buffers = {name: Buffer(name) for name in ("cotangent", "indices", "gradient")}
    arguments: Arguments = {**buffers, "n": problem.n, "k": problem.k, "blocks_per_row": blocks}
    return Plan([zeros, Launch(kernel, arguments, blocks_per_row=blocks)])
