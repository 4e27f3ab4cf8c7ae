"""Plans follow the multiprocessors of the visible GPUs, and can be made to do without clusters."""

import sys
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import jax
import pytest

import jax_topk
from benchmarks import __main__ as benchmark
from jax_topk._plans.target import Target
from jax_topk._reference import oracle
from jax_topk._runtime import gpus, manifest, program
from tests.support import coverage, inputs, planning, points, reference

pytestmark = pytest.mark.skipif(
    "sm_90" not in manifest.installed().architectures, reason="these plans are Hopper's"
)
ROWS = jax.ShapeDtypeStruct((8, 131072), "float32")
CALLS = {
    "topk": partial(jax_topk.topk, k=2048, sorted=False),
    "topk_mask": partial(jax_topk.topk_mask, k=2048),
    "threshold": partial(jax_topk.threshold, top_k=50),
}


def card(count, capability="9.0"):
    return SimpleNamespace(compute_capability=capability, device_kind="A card", core_count=count)


def launches(lower, *cards):
    """Those of Hopper's first choices, while these cards are visible."""
    found, encode = [], program.encode

    def record(buffers, variants):
        found.extend(it for plan in variants["sm_90"].values() for it in plan.launches)
        return encode(buffers, variants)

    with planning.changed(program, encode=record), planning.changed(gpus, visible=lambda: cards):
        lower()
    return found


def widest_cluster(call, *cards):
    return max(it.cluster for it in launches(partial(reference.cuda_text, call, ROWS), *cards))


@pytest.mark.parametrize("name", CALLS)
def test_each_card_in_turn_gets_its_own_plan(name):
    widest = [widest_cluster(CALLS[name], card(count)) for count in (132, 16, 132)]
    assert widest[0] == widest[2] == widest_cluster(CALLS[name]) > widest[1]


def test_the_smallest_card_of_each_architecture_counts():
    built = manifest.Manifest({"sm_80": {"cuda": 12}, "sm_90": {"cuda": 12}}, ())
    cards = [card(10, "6.1"), card(128, "8.9"), card(82, "8.6"), card(114)]
    assert [it.multiprocessors for it in Target.of(built, cards)] == [82, 114]
    assert [it.multiprocessors for it in Target.of(built, [])] == [108, 132]


def test_an_export_ignores_the_visible_card():
    call = jax.jit(CALLS["topk"])
    export = jax.export.export(call, platforms=["cuda"], disabled_checks=jax_topk.EXPORT_CHECKS)
    assert launches(partial(export, ROWS), card(16)) == launches(partial(export, ROWS)) != []


def test_the_fixed_grids_of_a_search_follow_the_card():
    arrays = [jax.ShapeDtypeStruct((count, 128), "bfloat16") for count in (1024, 65536)]
    lower = partial(reference.cuda_text, partial(jax_topk.nearest, k=8), *arrays)
    for count in (114, 16):
        grids = {it.kernel["kind"]: it.blocks_per_row for it in launches(lower, card(count))}
        assert (grids["wgmma"], grids["rescue"]) == (count, 3 * count)


@pytest.mark.parametrize("count", [1, 7, 170])
def test_results_are_right_for_any_count(kernels, count):
    x = inputs.rows(3, 300001, "float32")
    with planning.changed(gpus, multiprocessors=lambda *_: count), points.by_kernels():
        oracle.check_forward(x, 300, jax_topk.topk(x, 300, implementation="cuda"))
        oracle.check_mask(x, 9000, jax_topk.topk_mask(x, 9000, implementation="cuda"))
        points.check(*points.make("copies", 40, 2000, 16), 5, "l2", "cuda")


@pytest.mark.gpu
def test_a_real_gpu_tells_its_count():
    (target,) = Target.of(manifest.installed(), jax.devices()[:1])
    assert target.own_multiprocessors == jax.devices()[0].core_count > 0


@pytest.mark.parametrize("name", CALLS)
def test_clusters_can_be_forced_off(name):
    assert widest_cluster(CALLS[name]) > 1
    with planning.forced(skips_clusters=True):
        assert widest_cluster(CALLS[name]) == 1


@pytest.mark.parametrize(("flags", "has_clusters"), [([], True), (["--no-clusters"], False)])
def test_the_benchmark_can_measure_without_clusters(flags, has_clusters, monkeypatch):
    seen = []

    def measure(*_):
        seen.append(coverage.target().has_clusters)
        sys.exit()

    monkeypatch.setattr(sys, "argv", ["benchmarks", *flags])
    monkeypatch.setattr(benchmark, "build_peers", lambda: None)
    monkeypatch.setattr(benchmark, "measure", measure)
    with suppress(SystemExit):
        benchmark.main()
    assert seen == [has_clusters]
