"""Every kernel in the catalog against the oracle, on the emulator and on a GPU."""

from contextlib import nullcontext
from functools import partial

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.topk.scatter import Dense, scatter
from jax_topk._reference import oracle
from jax_topk._runtime import gpus
from tests.support import coverage, inputs, planning

pytestmark = pytest.mark.usefixtures("kernels")
topk = partial(jax_topk.topk, implementation="cuda")


def dense_gradient(n, cotangent, indices, weights=None):
    return scatter(
        Dense(n, Dispatch("cuda")), cotangent=cotangent, indices=indices, weights=weights
    )[0]


def problems(kernel, place):
    """Of those that the planner gives to many rows, the emulator takes the two smallest."""
    found = sorted(coverage.problems(kernel), key=lambda it: it.rows * it.n)
    return [it for i, it in enumerate(found) if place == "gpu" or i < 2 or it.rows * it.n < 2**17]


def by_kernel(*families):
    """Without the shortest sifting kernels, which serve only masks."""
    found = [it for it in coverage.kernels(*families) if it["kind"] != "sift" or it["n"] > 64]
    return pytest.mark.parametrize("kernel", found, ids=lambda it: it.name)


def planned_for(multiprocessors):
    if not multiprocessors:
        return nullcontext()
    return planning.changed(gpus, multiprocessors=lambda *_: multiprocessors)


@by_kernel(*coverage.TILED_KINDS, "long", "maxima", "radix", "radix_striped", "sort", "merge")
def test_forward(kernel, kernels):
    for seed, problem in enumerate(problems(kernel, kernels)):
        x = inputs.rows(problem.rows, problem.n, problem.dtype, seed)
        starts, lengths = inputs.ranges(problem.rows, problem.n, problem.k, seed)
        modes = [(False, "largest", False), (True, "largest", False)]
        modes += [
            (seed % 2 == 0, "smallest", False),
            (seed % 2 == 1, inputs.MODES[seed // 2 % 2], True),
        ]
        modes = modes if kernels == "gpu" else [modes[(seed + len(kernel.name)) % 4]]
        whole = partial(topk, k=problem.k, sorted=problem.sorted)
        selects = {False: whole, True: partial(whole, starts=starts, lengths=lengths)}
        run = jax.jit(lambda x, f=selects, ms=modes: [f[r](x, softmax=s, mode=m) for s, m, r in ms])
        with planned_for(problem.multiprocessors):
            results = run(x)
        for (softmax, mode, ranged), result in zip(modes, results, strict=True):
            smallest = mode == "smallest"
            result = result if problem.sorted else oracle.in_order(x, result, smallest)
            if ranged:
                oracle.check_ranges(x, problem.k, result, starts, lengths, softmax, smallest)
            else:
                oracle.check_forward(x, problem.k, result, softmax, smallest)


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize("mode", inputs.MODES)
@pytest.mark.parametrize(
    ("n", "k", "merges"), [(9001, 4097, 1), (20000, 16384, 2), (40001, 16385, 3)]
)
def test_merges_keep_ties_in_order_and_missing_winners_last(dtype, mode, n, k, merges, kernels):
    rows = len(inputs.KINDS) if kernels == "gpu" else 4
    launches = coverage.Case(dtype, rows, n, k).plans()[0].launches
    assert [it.kernel["kind"] for it in launches].count("merge") == merges
    x, ranges = inputs.rows(rows, n, dtype, k), inputs.ranges(rows, n, k)
    oracle.check_forward(x, k, topk(x, k, mode=mode), smallest=mode == "smallest")
    result = topk(x, k, True, mode=mode, starts=ranges[0], lengths=ranges[1])
    oracle.check_ranges(x, k, result, *ranges, True, mode == "smallest")
    x[:, ::3] = np.nan if mode == "smallest" else -np.nan  # They rank under a missing value.
    result = topk(x, k, mode=mode, lengths=k - 100)
    oracle.check_ranges(x, k, result, [0] * rows, [k - 100] * rows, smallest=mode == "smallest")


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize("mode", inputs.MODES)
def test_xla_sorts_the_many_winners_of_a_lone_row(dtype, mode, force):
    force(most_merged=4096)
    for x in inputs.rows(len(inputs.KINDS), 5003, dtype)[:, None]:
        result = topk(x, 4999, mode=mode, lengths=4990)
        oracle.check_ranges(x, 4999, result, [0], [4990], smallest=mode == "smallest")


@by_kernel("backward", "spread")
def test_backward(kernel, kernels):
    for problem in problems(kernel, kernels):
        operands = inputs.backward_operands(problem.rows, problem.n, problem.k, problem.dtype)
        for used in (operands, operands[:2]):
            dense = dense_gradient(problem.n, *used)
            oracle.check_backward(dense, *used)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (16, 50257, 50),
        (16, 131072, 2048),
        (16, 70001, 4096),
        (300, 9001, 200),
        (1100, 4100, 7),
        (1, 2**22 + 3, 1000),
    ],
)
def test_no_kind_of_long_row_overflows_and_every_run_gives_the_same_bits(
    dtype, rows, n, k, kernels, monkeypatch
):
    """Survivors arrive through atomics, whose order must never show. The emulator reverses it."""
    for seed in range(0, len(inputs.KINDS), rows)[: None if kernels == "gpu" else 1]:
        x, runs = inputs.rows(rows, n, dtype, seed), []
        for reverse in ("", "yes", "")[: None if kernels == "gpu" else 2]:
            monkeypatch.setenv("FAKE_REVERSED", reverse)
            runs.append([np.asarray(it) for it in topk(x, k, softmax=True)])
        oracle.check_forward(x, k, runs[0], with_softmax=True)
        assert len({b"".join(it.tobytes() for it in run) for run in runs}) == 1


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize("k", [300, 1000, 4096])
def test_the_long_kernel_sorts_a_large_k_too(dtype, k, force):
    """It must where there are no clusters."""
    force(rules={"sorted": {"try": ["long"]}})
    x = inputs.rows(len(inputs.KINDS), 30011, dtype)
    oracle.check_forward(x, k, topk(x, k))


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize(
    ("n", "k"), [(69, 2), (83, 49), (169, 3), (309, 107), (879, 30), (2086, 39)]
)
@pytest.mark.parametrize("mode", ["largest", "smallest"])
def test_the_padding_before_a_skewed_row_loses_every_tie(dtype, n, k, mode):
    """These rows hold the padding's own bits, but for a few elements."""
    x = inputs.rows(131, n, dtype, kinds=("extreme",))
    x = np.where(inputs.normal(x.shape) > 2.3, x.dtype.type(1), x)
    oracle.check_forward(x, k, topk(x, k, mode=mode), smallest=mode == "smallest")


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize(("threads", "cluster"), [(32, 1), (256, 1), (256, 2), (512, 16)])
@pytest.mark.parametrize("k", [7, 300])
def test_every_kind_of_long_row_in_a_block_or_a_cluster(dtype, threads, cluster, k, force):
    """Normal rows spread 300 winners over the bins that rank them, and tied rows fill one bin."""
    settings = {"threads": threads, "cluster": cluster, "split": False}
    force(rules={"sorted": {"try": ["long"]}, "long": settings})
    x = inputs.rows(len(inputs.KINDS), 20011, dtype)
    oracle.check_forward(x, k, topk(x, k))


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
@pytest.mark.parametrize(("n", "k"), [(61, 12), (249, 50), (1000, 128), (4001, 300)])
def test_a_sieve_with_one_survivor_too_many_or_just_enough(dtype, n, k, force):
    """Ties at the k-th value nearly fill the sort's slots, fill them, and overflow them."""
    force(rules={"short": {"least_lanes": 1}})
    (launch,) = coverage.Case(dtype, 301, n, k).plans()[0].launches
    assert launch.kernel["kind"] == "sieve"
    rng, row = np.random.default_rng(0), np.arange(301)[:, None]
    rank = rng.permuted(np.tile(np.arange(n), (301, 1)), axis=1)
    ahead, survivors = rng.integers(0, k, (301, 1)), launch.kernel["k"] + row % 3 - 1
    x = (rank < ahead).astype(int) + (rank < survivors) - row % 4
    x = x.astype(jax.numpy.dtype(dtype))
    oracle.check_forward(x, k, topk(x, k))


@pytest.mark.parametrize(
    ("n", "k"), [(128, 32), (512, 512), (1500, 300), (2048, 1024), (4096, 4096)]
)
def test_rows_that_are_periodic_or_narrow(n, k):
    z, column = inputs.normal(n), np.arange(n, dtype=np.float32)
    two_clusters = np.sign(z) + 1e-5 * np.roll(z, 1)
    masked = [np.where(column % 8 == 0, it, z) for it in (-np.inf, np.float32(-1e30))]
    saturated = 1 / (1 + np.exp(-8 * z))
    x = np.float32([column % 16, 1e6 + column / 16, 1 + 1e-5 * z, saturated, two_clusters, *masked])
    oracle.check_forward(x, k, topk(x, k))


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(("n", "k"), [(8, 2), (255, 9), (4096, 128), (50257, 300), (9000, 4096)])
def test_softmax_gradient_matches_float64(dtype, n, k):
    x, cotangent = inputs.normal((19, n), dtype), inputs.normal((19, k), dtype, seed=1)
    _, pull_back = jax.vjp(lambda x: topk(x, k, softmax=True)[0], x)
    winners = oracle.indices(x, k)
    exact = oracle.gradient(
        cotangent, winners, n, oracle.softmax(np.take_along_axis(x, winners, -1))
    )
    error = np.asarray(pull_back(cotangent)[0]).astype(np.float64) - exact
    assert np.linalg.norm(error) / np.linalg.norm(exact) < 3 * float(jax.numpy.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(("n", "k"), [(7, 3), (256, 8), (50257, 2000), (9000, 4100)])
def test_backward_skips_indices_that_are_out_of_range(dtype, n, k):
    """A wild index must not land in a neighbouring row of the tile, or outside it."""
    cotangent, winners, _ = inputs.backward_operands(67, n, k, dtype)
    wild = np.resize(np.array([-1, n, n + 1, -n, 2**31 - 1, -(2**31), 2**30], np.int32), (67, 2))
    dense = dense_gradient(n, cotangent, np.hstack([winners[:, :-2], wild]))
    oracle.check_backward(dense, cotangent[:, :-2], winners[:, :-2])


@pytest.mark.parametrize(("n", "k"), [(8, 2), (257, 9), (4096, 128)])
def test_short_forward_needs_no_scratch(n, k):
    x = jax.ShapeDtypeStruct((4099, n), "bfloat16")
    compiled = jax.jit(partial(topk, k=k, softmax=True)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 16  # XLA's table of the two results.


def test_the_backward_prefetches_within_its_inputs(force):
    force(period_written_bytes=1)
    assert coverage.Case("float32", 301, 512, 9).plans()[1].launches[0].arguments["period"] == 16
    operands = inputs.backward_operands(301, 512, 9, "float32")
    oracle.check_backward(dense_gradient(512, *operands), *operands)


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
def test_every_kind_of_row_through_two_levels_of_scratch(dtype, force):
    force(most_groups=128)
    case = coverage.Case(dtype, len(inputs.KINDS), 70001, 41)
    assert len(case.plans()[0].launches) == 3
    x = inputs.rows(case.rows, case.n, dtype)
    oracle.check_forward(x, case.k, topk(x, case.k, True), with_softmax=True)


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
def test_more_than_48_kb_of_shared_memory_transformer_engine_2821(dtype):
    """A block gets that much only if the bridge asks for it."""
    case = coverage.Case(dtype, 3, 32768, 4096)
    assert all(max(it.shared_bytes for it in plan.launches) > 48 * 1024 for plan in case.plans())
    x = inputs.rows(case.rows, case.n, dtype)
    values, pull_back, indices = jax.vjp(partial(topk, k=case.k), x, has_aux=True)
    oracle.check_forward(x, case.k, (values, indices))
    cotangent = inputs.normal(values.shape, dtype)
    oracle.check_backward(*pull_back(cotangent), cotangent, indices)
