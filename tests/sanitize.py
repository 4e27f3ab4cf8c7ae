"""Runs every kernel family under each compute-sanitizer tool: `python -m tests.sanitize`."""

import faulthandler
import itertools
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax

import jax_topk
from jax_topk._reference import oracle
from jax_topk._reference.oracle import nearest as nearest_oracle
from tests.support import inputs, planning, points, routers, samplers

TOOLS = ("racecheck", "memcheck", "initcheck", "synccheck")  # The slowest first.
SHARES = 8  # Processes for each tool.
MOST_SECONDS = 300  # For one case.
PREFIX = "jax_topk_"  # Of our kernels' symbols.
PROBLEMS = [  # (rows, N, k): whole, aligned and unaligned tiles, and each kind of long plan.
    (300, 8, 2),
    (70, 256, 8),
    (37, 120, 32),
    (17, 1001, 100),
    (35, 150, 6),
    (17, 4096, 128),
    (16, 5003, 50),
    (4, 9000, 4096),
    (16, 40001, 700),
    (270, 4100, 20),
    (1, 2**21 + 3, 100),
    (2, 20001, 5000),
    (301, 5, 3),
    (67, 27, 21),
    (19, 333, 200),
    (16, 1500, 1500),
    (1700, 2100, 600),
    (67, 61, 12),
    (17, 4001, 300),
    (17, 4001, 60),
    (3, 50257, 50),
    (600, 10001, 700),
    (2200, 6803, 4),
]
RANGED = [
    (70, 5, 2),
    (70, 60, 8),
    (17, 1501, 1400),
    (17, 1001, 100),
    (16, 9001, 40),
    (3, 70001, 50),
]
UNSORTED = [(16, 40001, 700), (3, 140001, 2048), (140, 5003, 200), (1, 2**20 + 3, 40000)]
UNSORTED += [(531, 301, 100), (19, 2001, 700), (16, 9001, 3000)]
# Lanes, a warp, a block in registers and on the row, and clusters.
SAMPLERS = [(67, 13), (16, 301), (16, 3001), (48, 20011), (6, 140001)]
MASKS = [(301, 13), (67, 250), (19, 2048), (16, 9001), (3, 140001)]
MAGNITUDES = [(70, 251, 8), (17, 2001, 100), (16, 9001, 50), (3, 70001, 5000)]
ROUTERS = [  # (tokens, experts, arguments): warps and tiles, fits and not, and both gradients.
    (9, 256, {"score": "sigmoid", "groups": 8, "kept_groups": 4}),
    (9, 45, {"score": "sqrt_softplus", "groups": 3, "kept_groups": 2}),
    (2201, 256, {"score": "sigmoid", "groups": 8, "kept_groups": 4}),
    (601, 60, {"normalize": False}),
    (2201, 45, {"groups": 3, "kept_groups": 2}),
    (9001, 16, {"groups": 8, "kept_groups": 4}),
]
SEARCHES = [  # (filter, queries, d, k): every filter, and each width of block that refines.
    ("differences", 70, 3, 2),
    ("products", 3300, 13, 2),
    ("products", 20, 100, 600),
    ("xla", 200, 24, 150),
    ("raw", 40, 72, 9),
    ("raw", 200, 136, 9),
    ("prepared", 3300, 16, 3),
    ("copied", 140, 77, 9),
    ("copied", 4100, 128, 1),
    ("products", 4100, 128, 1),
]


def sorted_both_ways(i, rows, n, k, dtype):
    x, cotangent = inputs.rows(rows, n, dtype), inputs.normal((rows, k), dtype)
    softmax, mode = i % 3 != 2, inputs.MODES[i % 2]
    select = partial(jax_topk.topk, k=k, softmax=softmax, mode=mode, implementation="cuda")
    values, pull_back, indices = jax.vjp(select, x, has_aux=True)
    oracle.check_forward(x, k, (values, indices), softmax, mode == "smallest")
    oracle.check_backward(*pull_back(cotangent), cotangent, indices, values if softmax else None)


def in_ranges(ordered, whole, rows, n, k, dtype):
    x = inputs.rows(rows, n, dtype)
    starts, lengths = ([0] * rows, [n] * rows) if whole else inputs.ranges(rows, n, k)
    ranges = {} if whole else {"starts": starts, "lengths": lengths}
    result = jax_topk.topk(x, k, sorted=ordered, implementation="cuda", **ranges)
    oracle.check_ranges(x, k, result if ordered else oracle.in_order(x, result), starts, lengths)


def by_magnitude(rows, n, k, dtype):
    x = inputs.rows(rows, n, dtype)
    result = jax_topk.topk(x, k, magnitude=True, implementation="cuda")
    oracle.check_forward(x, k, result, magnitude=True)


def in_stripes(rows, n, k, dtype):
    """The rows include trends, which no one block has room to list."""
    x, radix = inputs.rows(rows, n, dtype), {"try": ["radix"]}
    rules = {"unsorted": radix, "mask": radix, "radix": {"threads": 512, "cluster": 4}}
    with planning.forced(rules=rules, list_room=2250, most_spread_rows=0):
        in_ranges(False, True, rows, n, k, dtype)
        oracle.check_mask(x, k, jax_topk.topk_mask(x, k, implementation="cuda"))


def sampler(rows, n, dtype):
    samplers.check(inputs.rows(rows, n, dtype), samplers.settings(rows, n), "cuda")


def mask(rows, n, dtype):
    x, ks = inputs.rows(rows, n, dtype), inputs.counts(rows, n)
    oracle.check_mask(x, ks, jax_topk.topk_mask(x, ks, implementation="cuda"))


def router(tokens, experts, options, dtype):
    logits, bias = inputs.normal((tokens, experts), dtype), inputs.normal(experts, seed=1)
    for given in (None, routers.any_experts(tokens, experts, 8)):
        routers.check(logits, bias, "cuda", given, k=8, **options)


def search(length, name, count, d, k, dtype):
    """With `where`. Three queries tie with so many vectors that they are hard."""
    queries, vectors = points.make("bad vectors", count, 2001, d, dtype)
    vectors[::3], queries[:3], where = 9, 8.5, points.where(2001, 2)
    with points.by(name, "copied"), points.small_tiles(count, length):
        result = jax_topk.nearest(queries, vectors, k, where=where, implementation="cuda")
    nearest_oracle.check(queries[:20], vectors, k, [it[:20] for it in result], "l2", where)


def searches(tool):
    """In two chunks, but for initcheck, which takes the counter of XLA's loop for unwritten."""
    return [(search, 2001 if tool == "initcheck" else 1008, *it) for it in SEARCHES]


def on_the_whole_gpu(case, *arguments):
    with planning.spread(2000):
        case(*arguments)


def giant_rows(rows, n):
    return [
        *((in_ranges, False, whole, rows, n, k) for whole in (False, True) for k in (5000, n // 4)),
        (sampler, rows, n),
        (mask, rows, n),
    ]


def cases(tool):
    """Each is a function and its arguments. Under racecheck, a truly giant row takes minutes."""
    calls = [
        *((sorted_both_ways, i, *it) for i, it in enumerate(PROBLEMS)),
        *((in_ranges, True, False, *it) for it in RANGED),
        *((in_ranges, False, whole, *it) for it in UNSORTED for whole in (False, True)),
        *((by_magnitude, *it) for it in MAGNITUDES),
        (in_stripes, 16, 70001, 3000),
        *((sampler, *it) for it in SAMPLERS),
        *((mask, *it) for it in MASKS),
        *((router, *it) for it in ROUTERS),
        *searches(tool),
        *((on_the_whole_gpu, *it) for it in giant_rows(4, 40003)),
        *(giant_rows(2, 2**22 + 3) if tool != "racecheck" else ()),
    ]
    return [(*call, dtype) for dtype in inputs.DTYPES[:2] for call in calls]


def exercise(tool="memcheck", share=None):
    """A case that crashes or stalls is the last one printed."""
    faulthandler.enable()
    mine = cases(tool) if share is None else cases(tool)[int(share) :: SHARES]
    for function, *arguments in mine:
        print(function.__name__, *arguments, file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
        function(*arguments)
    faulthandler.cancel_dump_traceback_later()


def is_clean(tool, share):
    """Prints the outcome as soon as it is known."""
    flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    flags += ["--target-processes", "application-only"]  # Following XLA's children can hang it.
    if tool != "initcheck":  # That one must see what XLA's own kernels write.
        flags += ["--kernel-name", f"kernel_substring={PREFIX}"]
    program = [sys.executable, "-m", "tests.sanitize", "--exercise", tool, str(share)]
    # One allocation a buffer: within XLA's pool, an overrun would hit valid memory.
    environment = {**os.environ, "XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    # XLA's autotuner reads memory that nothing has written, and can stall under the tools.
    environment["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_autotune_level=0"
    start = time.monotonic()
    result = subprocess.run(
        ["compute-sanitizer", *flags, *program], env=environment, capture_output=True, text=True
    )
    failure = f"FAILED\n{result.stdout[:4000]}{result.stderr[-12000:]}"
    outcome = failure if result.returncode else result.stdout.splitlines()[-1]
    print(f"{tool} {share}, {time.monotonic() - start:.0f} s: {outcome}", flush=True)
    return not result.returncode


def main():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(is_clean, *it) for it in itertools.product(TOOLS, range(SHARES))]
    sys.exit(not all(job.result() for job in jobs))


if __name__ == "__main__":
    exercise(*sys.argv[2:]) if sys.argv[1:2] == ["--exercise"] else main()
