"""The plain JAX that the benchmark compares with does the same job."""

import jax
import numpy as np
import pytest

import jax_topk
from benchmarks import rivals, whole_jobs
from benchmarks.cliffs import calls, programs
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
    for library in rivals.WAYS.values():
        assert_trees_close(results(job, library), ours, atol=1e-5)


@pytest.mark.parametrize("top_k", [0, 3])
def test_every_way_samples_the_tokens_that_we_keep(top_k):
    logits = np.tile(2 * inputs.normal(64), (4000, 1))
    settings = {"temperature": 0.8, "top_k": top_k, "top_p": 0.9}
    kept = np.flatnonzero(logits[0] >= jax_topk.threshold(logits[0], **settings))
    for library in rivals.WAYS.values():
        tokens = library.sample(jax.random.key(0), logits, **settings)
        np.testing.assert_array_equal(np.unique(tokens), kept)


@pytest.mark.parametrize("options", [{"width": 3}, {"width": 20}, {"width": 20, "metric": "dot"}])
def test_the_hunts_obvious_search(options):
    call = calls.Call("nearest", 9, 70, 4, options)
    arrays = inputs.normal(call.shape, seed=1), programs.arrays_of(call)
    with jax.default_matmul_precision("highest"):
        found = tuple(programs.obvious(call, *arrays))
    assert_trees_close(found, programs.ours(call, "xla", *arrays), atol=1e-5)
