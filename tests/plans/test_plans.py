"""The catalog covers every shape, and every plan keeps to its limits."""

import itertools
import random
from dataclasses import replace

import pytest

from benchmarks.grid import MODELS
from jax_topk import _plans
from jax_topk._plans import Problem, route, sample
from jax_topk._plans.target import by_row_count
from jax_topk._runtime import manifest
from jax_topk._runtime.program import ANY_ROWS
from kernels import spec
from kernels.toolchain import cache, catalog
from kernels.toolchain.architectures import ARCHITECTURES
from tests.support import coverage, inputs, routers
from tests.support.coverage import Case


def test_every_declared_kernel_is_built_for_every_architecture():
    built = {kernel.name: kernel for kernel in manifest.installed().kernels}
    for declared in catalog.declared():
        for arch in declared.among(manifest.installed().architectures):
            assert built[declared.name].cubin(arch).startswith(b"\x7fELF")


def plans_of_masks_and_samplers(target):
    lengths = {it["n"] for it in coverage.kernels("sift", "sift_block", "sample_short")}
    lengths |= {*coverage.LONG_LENGTHS, 2**26}
    for dtype, n, rows in itertools.product(inputs.DTYPES, lengths, (*coverage.ROW_COUNTS, 10**6)):
        for k in (1, min(n // 4, 20000), n // 4):
            yield _plans.mask_thresholds(
                Problem(dtype, n, max(k, 1), sorted=False, mask=True), target, rows
            )
        yield sample.plan(dtype, n, ["top_k", "bits"], target, rows)


def plans_of_routers(target):
    shapes = {(it["n"], min(it["k"], it["n"])) for it in coverage.kernels("route_tile")}
    models = [(n, {"k": k}) for n, k in shapes]
    models += [(n, {"k": 8, "groups": 8, "kept_groups": 4}) for n in (32, 64)]
    models += [(1020, {"k": 8, "groups": 17, "kept_groups": 4}), *MODELS.values()]
    for (n, options), dtype, rows in itertools.product(models, inputs.DTYPES, (1, 10**6)):
        router = routers.rules(n, **{name: it for name, it in options.items() if name != "bias"})
        problem = route.Problem(router, dtype, n, "bias" in options)
        yield route.forward(problem, target, rows)
        yield route.gradient(problem, target, rows)


def test_every_kernel_is_used():
    """By a default plan. The search's kernels have their own test."""
    target = coverage.target()
    plans = itertools.chain(plans_of_masks_and_samplers(target), plans_of_routers(target))
    used = {launch.kernel.name for plan in plans for launch in plan.launches}
    used |= coverage.reached(16) | coverage.reached(32)
    used |= {it.name for it in coverage.kernels(*coverage.SEARCH_KINDS)}
    assert [it.name for it in catalog.declared() if it.name not in used] == []


def test_build_time_and_run_time_agree():
    assert (cache.MANIFEST_FORMAT, spec.FLOATS) == (manifest.FORMAT, _plans.FLOATS)


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_short_rows_take_one_launch_and_no_scratch(dtype):
    """A kernel that serves a k serves every smaller one."""
    for n in (*range(1, 4090), 4096):  # Others leave no room for a skew.
        plan = Case(dtype, 9999, n, min(n, 512)).plans()[0]
        (launch,) = plan.launches
        assert launch.kernel["n"] >= n and launch.kernel["k"] >= min(n, 512)
        assert not plan.scratch_bytes


def test_a_row_with_no_room_for_its_skew_gets_a_longer_kernel():
    plans = {n: Case("bfloat16", 9999, n, 8).plans()[0] for n in (249, 252, 253, 256)}
    capacities = {n: plan.launches[0].kernel["n"] for n, plan in plans.items()}
    assert capacities[249] == capacities[252] == capacities[256] == 256 < capacities[253]


@pytest.mark.parametrize(("n", "k"), [(13, 3), (16, 8), (22, 3)])
def test_only_very_many_tiny_rows_take_turns_in_a_lane(n, k):
    few, many = (Case("bfloat16", rows, n, k).plans()[0].launches[0] for rows in (688, 10**6))
    assert few.kernel["batches"] == 1 < many.kernel["batches"]


def random_problems():
    rng = random.Random(0)
    extremes = itertools.product((1, 10**6), (4097, 2**31 - 1, 2**31), (1, 4096))
    yield from (Case(dtype, *shape) for shape in extremes for dtype in inputs.DTYPES)
    for _ in range(1000):
        rows, n, k = (round(2 ** rng.uniform(0, bits)) for bits in (14, 31, 14))
        yield Case(rng.choice(inputs.DTYPES), rows, n, min(n, k), rng.random() < 0.5)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_any_shape_has_plans_within_the_limits(arch):
    for case in random_problems():
        forward, backward = case.plans(arch)
        assert forward.scratch_bytes <= case.n * _plans.FLOATS[case.dtype] / 8 / 10
        for launch in (*forward.launches, *backward.launches):
            assert launch.shared_bytes <= ARCHITECTURES[arch].shared_bytes
            for name, size in launch.kernel["parameters"]:
                value, limit = launch.arguments[name], 2 ** (8 * size - 1)
                assert not isinstance(value, int) or -limit <= value < limit


def test_long_plans_cover_the_row_and_fit_their_labels():
    for problem in random_problems():
        launch = problem.plans()[0].launches[-1]
        arguments, per_chunk = launch.arguments, launch.kernel["per_chunk"]
        if "groups" in arguments:
            group = per_chunk << arguments["group_shift"]
            covered = arguments["groups"] * group ** max(arguments["depth"], 1)
            assert problem.n + (problem.n % per_chunk > 0) * (per_chunk - 1) <= covered < 2**32
            assert problem.k < arguments["room"] <= arguments["capacity"]


def test_few_long_rows_spread_over_the_gpu_and_many_do_not():
    few, many = (Case("float32", rows, 2**20, 50).plans()[0] for rows in (1, 999))
    assert few.launches[0].blocks_per_row >= 132 and len(many.launches) == 1


@pytest.mark.parametrize("planner", [_plans.select, _plans.scatter])
@pytest.mark.parametrize(("n", "k"), [(256, 8), (8192, 32), (151936, 50), (2**20, 2048)])
def test_a_range_of_row_counts_gets_each_counts_own_plan(planner, n, k):
    def plan(target, rows):
        return planner(Problem("float32", n, k), target, rows)

    plans = by_row_count(plan, coverage.target(), 1, 2**32)
    assert list(plans)[-1] == ANY_ROWS
    for rows in [*range(1, 1200, 7), *(3**i for i in range(20))]:
        found = plans[min(most for most in plans if most >= rows)]
        launches = [replace(it, dependent=False) for it in found.launches]
        assert launches == list(plan(coverage.target(), rows).launches)


@pytest.mark.parametrize(("arch", "overlaps"), [("sm_80", False), ("sm_90", True)])
def test_a_launch_overlaps_only_the_one_before_it_in_its_own_plan(arch, overlaps):
    def plan(target, rows):
        return _plans.select(Problem("float32", 2**20, 20000), target, rows)

    (found,) = by_row_count(plan, coverage.target(arch), 300, 300).values()
    first, *others = found.launches
    assert not first.dependent and {it.dependent for it in others} == {overlaps}


def test_each_architecture_plans_from_its_own_limits():
    case = Case("float32", 120, 2**20, 4096)
    small, large = (case.plans(arch)[0].launches[0] for arch in ("sm_80", "sm_90"))
    assert small.shared_bytes <= 99 * 1024 < large.shared_bytes


@pytest.mark.parametrize(("rows", "n", "k"), [(16, 2**20, 32768), (999, 32768, 8192)])
def test_large_unsorted_selections_take_one_launch_with_a_list_and_no_scratch(rows, n, k):
    plan = Case("float32", rows, n, k, sorted=False).plans()[0]
    (launch,) = plan.launches
    assert launch.arguments["capacity"] * launch.cluster > k and not plan.scratch_bytes


@pytest.mark.parametrize("rows", [8, 12, 16, 24, 64])
def test_a_list_that_grows_takes_a_cluster_and_then_the_gpu(rows):
    plans = (Case("float32", rows, 2**22, k, False).plans()[0] for k in (8192, 2**19))
    assert [it.launches[0].kernel["kind"] for it in plans] == ["radix_striped", "giant"]


@pytest.mark.parametrize(("rows", "k"), [(8, 32768), (12, 16384)])
def test_long_rows_take_the_gpu_if_a_block_has_no_room_for_k_ties(rows, k):
    assert Case("float32", rows, 2**22, k, False).plans()[0].launches[0].kernel["kind"] == "giant"


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize(("rows", "n"), [(1, 2**26), (2, 2**25 + 1), (1, 2**31 - 1)])
def test_a_few_giant_rows_use_every_multiprocessor(arch, dtype, rows, n):
    target, problem = coverage.target(arch), Problem(dtype, n, 1, sorted=False)
    plans = [
        *(_plans.select(replace(problem, k=k), target, rows) for k in (1, 4096, 4097, n // 2)),
        _plans.select(replace(problem, k=4096, sorted=True, ranges=("lengths",)), target, rows),
        _plans.mask_thresholds(replace(problem, mask=True, has_ks=True), target, rows),
        *(sample.plan(dtype, n, it, target, rows) for it in (["top_k"], ["bits"], ["top_p"])),
    ]
    for plan in plans:
        assert rows * max(it.blocks_per_row for it in plan.launches) >= target.multiprocessors
        assert plan.scratch_bytes <= problem.row_bytes / 10


@pytest.mark.parametrize("rows", [1, 999])
@pytest.mark.parametrize("given", [["bits"], ["top_p"], ["top_k", "bits"], ["top_k", "min_p"]])
def test_only_masses_of_rows_past_2_to_the_23_get_a_finer_unit(rows, given):
    """Another unit gives a key another token, so shorter rows must keep theirs."""

    def refines(n):
        plan = sample.plan("float32", n, given, coverage.target(), rows)
        return any(it.arguments.get("refines") for it in plan.launches)

    assert (refines(2**23), refines(2**23 + 1)) == (False, "min_p" not in given)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_router_within_the_limits_has_a_plan(arch):
    for groups in range(1, 33):
        for size, rows in itertools.product((1, 4, 1024 // groups), (1, 10**6)):
            router = routers.rules(groups * size, 1, "sigmoid", groups, max(groups // 2, 1))
            problem = route.Problem(router, "float32", groups * size)
            (launch,) = route.forward(problem, coverage.target(arch), rows).launches
            assert launch.shared_bytes <= ARCHITECTURES[arch].shared_bytes
