"""Chooses the launches for a call. A plan is fastest at its row count, and right at any."""

import itertools
import math
from dataclasses import dataclass

from jax_topk import _tuning
from jax_topk._manifest import Kernel, Manifest, NoKernel
from jax_topk._program import ROWS, Arguments, Launch, Plan, buffer
from jax_topk._tuning import BackwardSettings, LongSettings

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MOST_K = 4096
MOST_SHARED_BYTES = 99 * 1024  # The smallest limit of any supported GPU, so one plan fits all.
_CHUNK_BYTES = 16
_MOST_GROUP_SHIFT = 5  # A group is at most a warp's 32 chunks.
_MOST_GROUPS = 8192  # First maxima a block: more cost shared memory, fewer cost another level.
_LEAST_SLACK = 24  # Candidates kept beyond k, to save histogram passes. At least a row's ends.
_PERIOD_WRITTEN_BYTES = 16 << 20  # Between the backward's prefetches: more evicts them unused.
_PERIOD_READ_BYTES = 4 << 20  # In one of those bursts: more makes it late for its first readers.
_LEAST_PERIOD = 16  # Bands: what one block prefetches.
_LEAST_SCRATCH_GROUP = 16  # Keeps all levels of scratch under a tenth of the input.


@dataclass(frozen=True)
class Problem:
    dtype: str
    rows: int
    n: int
    k: int
    softmax: bool = False
    smallest: bool = False

    @property
    def row_bytes(self) -> int:
        return self.n * ELEMENT_BYTES[self.dtype]

    @property
    def per_chunk(self) -> int:
        return _CHUNK_BYTES // ELEMENT_BYTES[self.dtype]

    @property
    def options(self) -> dict[str, int]:
        return {"n": self.n, "k": self.k, "softmax": self.softmax, "smallest": self.smallest}


def check_supported(dtype: str, k: int) -> None:
    if dtype not in ELEMENT_BYTES:
        raise NoKernel(f"the kernels rank {', '.join(ELEMENT_BYTES)}, but the dtype is {dtype}")
    if k > MOST_K:
        raise NoKernel(f"the kernels take k up to {MOST_K}, but k is {k}")


def forward(manifest: Manifest, problem: Problem) -> Plan:
    """The buffers are x, values, indices, and the scratch if there is one."""
    check_supported(problem.dtype, problem.k)
    fitting = [
        kernel
        for kernel in manifest.find("short", problem.dtype)
        if problem.n <= kernel["n"] and problem.k <= kernel["k"]
    ]
    if fitting:
        cheapest = min(fitting, key=lambda it: it["n"] * (1 + it["k"].bit_length()))  # n log k
        return short_rows(cheapest, problem)
    settings = _tuning.long_settings(problem.rows, problem.row_bytes, problem.k)
    return long_rows(manifest, problem, settings)


def backward(manifest: Manifest, problem: Problem) -> Plan:
    """The buffers are the cotangent, indices, the weights if there was a softmax, and dx."""
    check_supported(problem.dtype, problem.k)
    settings = _tuning.backward_settings(problem.rows, problem.row_bytes, problem.k)
    return tiles(manifest, problem, settings)


def short_rows(kernel: Kernel, problem: Problem) -> Plan:
    buffers = {"x": buffer(0), "values": buffer(1), "indices": buffer(2), "rows": ROWS}
    arguments: Arguments = {**buffers, **problem.options}
    return Plan([Launch(kernel, arguments, rows_per_block=kernel["rows_per_block"])])


def long_rows(manifest: Manifest, problem: Problem, settings: LongSettings) -> Plan:
    kernel = manifest.only("long", problem.dtype, threads=settings.threads)
    k = problem.k
    depth, shift, groups = _tournament(problem, settings)
    lengths = [groups * (problem.per_chunk << shift) ** level for level in range(depth)]
    most = (MOST_SHARED_BYTES - kernel["shared_bytes"]) // kernel["bytes_per_candidate"]
    capacity = min(int(k * settings.headroom) + 2 * _LEAST_SLACK, most) // 4 * 4
    maxima_bytes = 4 * (groups + (kernel["batch"] >> shift))  # They lie after the first list.
    shared_bytes = max(kernel["bytes_per_candidate"] * capacity, 8 * capacity + maxima_bytes)
    select = Launch(
        kernel,
        {
            **problem.options,
            "x": buffer(0),
            "values": buffer(1),
            "indices": buffer(2),
            "scratch": buffer(3 if depth else 0),
            "scratch_pitch": sum(lengths),
            "depth": depth,
            "groups": groups,
            "group_shift": shift,
            "room": k + k // 16 + _LEAST_SLACK,
            "capacity": capacity,
        },
        extra_shared_bytes=shared_bytes,
    )
    maxima = [_maxima(manifest, problem, shift, lengths, level) for level in range(depth)]
    return Plan([*reversed(maxima), select], scratch=sum(lengths))


def _tournament(problem: Problem, settings: LongSettings) -> tuple[int, int, int]:
    """The levels of scratch, log2 of a group's chunks, and the groups of the coarsest level."""
    per_chunk = problem.per_chunk
    positions = problem.n + (per_chunk - 1 if problem.n % per_chunk else 0)  # With any skew.
    for depth in itertools.count(int(settings.split)):
        rounds = max(depth, 1)
        size = (settings.balance * problem.n / problem.k) ** (1 / (rounds + 1))
        size = max(size, _LEAST_SCRATCH_GROUP if depth else per_chunk)
        least_shift = min(round(math.log2(size / per_chunk)), _MOST_GROUP_SHIFT)
        for shift in range(least_shift, _MOST_GROUP_SHIFT + 1):
            groups = _ceil_div(positions, (per_chunk << shift) ** rounds * per_chunk) * per_chunk
            if groups <= _MOST_GROUPS:
                return depth, shift, groups
    raise AssertionError("unreachable: each level divides the groups")


def _maxima(
    manifest: Manifest, problem: Problem, shift: int, lengths: list[int], level: int
) -> Launch:
    """Fills one level of the scratch from the next finer one, or the last from x."""
    kernel = manifest.only("maxima", problem.dtype)
    from_x = level == len(lengths) - 1
    blocks = _ceil_div(lengths[level] << shift, kernel["threads"] * kernel["loads"])
    arguments: Arguments = {
        "source": buffer(0 if from_x else 3),
        "scratch": buffer(3),
        "n": problem.n if from_x else lengths[level + 1],
        "source_pitch": problem.n if from_x else sum(lengths),
        "source_start": 0 if from_x else sum(lengths[: level + 1]),
        "scratch_pitch": sum(lengths),
        "scratch_start": sum(lengths[:level]),
        "groups": lengths[level],
        "group_shift": shift,
        "blocks_per_row": blocks,
        "smallest": problem.smallest,
    }
    return Launch(kernel, arguments, blocks_per_row=blocks)


def tiles(manifest: Manifest, problem: Problem, settings: BackwardSettings) -> Plan:
    kernel = manifest.only(
        "backward", problem.dtype, threads=settings.threads, items=settings.items
    )
    size = ELEMENT_BYTES[problem.dtype]
    row_threads = _power_of_two(_ceil_div(problem.k, settings.items))
    rows = max(min(settings.tile_bytes // problem.row_bytes, settings.threads // row_threads), 1)
    blocks = _ceil_div(problem.row_bytes, settings.tile_bytes)
    span = problem.n if blocks == 1 else _ceil_div(problem.n, blocks * 64) * 64  # Whole lines.
    blocks = _ceil_div(problem.n, span)
    period_rows = min(
        _PERIOD_WRITTEN_BYTES // problem.row_bytes,
        _PERIOD_READ_BYTES // (problem.k * (4 + 2 * size)),
    )
    period = _power_of_two(max(period_rows // rows, _LEAST_PERIOD) + 1) // 2
    arguments: Arguments = {
        "cotangent": buffer(0),
        "indices": buffer(1),
        "weights": buffer(2 if problem.softmax else 0),
        "gradient": buffer(3 if problem.softmax else 2),
        "rows": ROWS,
        "n": problem.n,
        "k": problem.k,
        "softmax": problem.softmax,
        "row_shift": row_threads.bit_length() - 1,
        "rows_per_block": rows,
        "blocks_per_row": blocks,
        "span": span,
        "period": period if problem.rows > period * rows else 0,
    }
    return Plan([Launch(kernel, arguments, rows * span * size, rows, blocks)])


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
