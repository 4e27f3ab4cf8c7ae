"""The plain JAX that the benchmark compares with does the same job."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest

import jax_topk
from benchmarks import rivals, timing, whole_jobs
from benchmarks.cliffs import calls, programs
from benchmarks.summary import OURS, PLAIN
from tests.support import inputs
from tests.support.reference import assert_trees_close

pytestmark = pytest.mark.usefixtures("default_promotion")
SMALL = {  # By a word of its name, a job's k and shapes.
    "training": (2, [(16, 8), (8, 32), (32, 8, 8)]),
    "causal": (5, [(64, 64)]),
    "Pruning": (0, [(20, 30)]),
    "autoencoder": (3, [(8, 6), (6, 64), (64, 6)]),
    "Retrieving": (4, [(8, 12), (128, 12)]),
    "graphs": (3, [(2, 64, 3)]),
}


def results(job, library):
    with jax.default_matmul_precision("highest"):
        return jax.jit(lambda *arrays: job.run(library, *arrays))(*job.arrays("float32"))


@pytest.mark.parametrize("name", [it for it in whole_jobs.JOBS if "ampling" not in it])
def test_every_way_gives_our_results(name):
    ((k, shapes),) = (it for word, it in SMALL.items() if word in name)
    job = whole_jobs.JOBS[name]._replace(k=k, shapes=shapes)
    ours = results(job, jax_topk)
    for library in job.ways.values():
        assert_trees_close(results(job, library), ours, atol=1e-5)


@pytest.mark.parametrize("top_k", [0, 3])
def test_every_way_samples_the_tokens_that_we_keep(top_k):
    logits = np.tile(2 * inputs.normal(64), (4000, 1))
    settings = {"temperature": 0.8, "top_k": top_k, "top_p": 0.9}
    kept = np.flatnonzero(logits[0] >= jax_topk.threshold(logits[0], **settings))
    for library in rivals.WAYS_TO_A_THRESHOLD.values():
        tokens = library.sample(jax.random.key(0), logits, **settings)
        np.testing.assert_array_equal(np.unique(tokens), kept)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_binary_search_finds_the_kth_largest_of_either_sign(dtype):
    x = inputs.normal((3, 50), dtype)
    for k in (1, 20, 40, 50):
        found = rivals.WAYS_TO_A_THRESHOLD["a binary search"].topk_mask(x, k)
        np.testing.assert_array_equal(found, x >= np.sort(np.float32(x))[:, -k, None])


def test_a_whole_job_counts_the_gaps_between_its_kernels(monkeypatch):
    """The way with the least summed time has the longest gaps."""
    clock = iter([timing.Time(1, 9, []), timing.Time(4, 5, []), timing.Time(2, 3, [])])
    monkeypatch.setattr(timing, "measure", lambda _: next(clock))
    monkeypatch.setattr(timing, "paused", nullcontext)
    ways = {name: rivals.WAYS[name] for name in ("`lax.top_k`", "a sort")}
    job = whole_jobs.Job(lambda library, k, x: library.topk(x, k), 2, [(4, 8)], "Ties.", ways)
    monkeypatch.setattr(whole_jobs, "JOBS", {"A job": job})
    point = next(whole_jobs.measure())
    assert point["spans"] == {PLAIN: 5, OURS: 3}
    assert (point["way"], point["inexact"]) == ("a sort", "Ties.")


@pytest.mark.parametrize("options", [{"width": 3}, {"width": 20}, {"width": 20, "metric": "dot"}])
def test_the_hunts_obvious_search(options):
    call = calls.Call("nearest", 9, 70, 4, options)
    arrays = inputs.normal(call.shape, seed=1), programs.arrays_of(call)
    with jax.default_matmul_precision("highest"):
        found = tuple(programs.obvious(call, *arrays))
    assert_trees_close(found, programs.ours(call, "xla", *arrays), atol=1e-5)
