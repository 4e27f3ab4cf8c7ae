"""The filters' bounds against exact costs. In `nearest`, the spares could hide a wrong one."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_topk
from jax_topk._ops.nearest.kernels import Kernels
from jax_topk._plans.nearest.method import WGMMA
from jax_topk._reference import oracle
from jax_topk._reference.oracle import nearest as nearest_oracle
from tests.support import points

PORTABLE = [  # (filter, group, d, dtype)
    ("differences", 4, 3, "float32"),
    ("differences", 32, 7, "bfloat16"),
    ("products", 8, 16, "float32"),
    ("products", 4, 21, "bfloat16"),
    ("products", 32, 50, "float16"),
    ("products", 4, 101, "float32"),
    ("products", 8, 256, "float32"),
    ("xla", 1, 12, "float32"),
    ("xla", 1, 16, "bfloat16"),
    ("xla", 1, 100, "float16"),
]
ON_HOPPER = [
    *((name, group, 200, "bfloat16") for name in WGMMA for group in (16, 32, 64)),
    *((name, group, 72, "float16") for name in WGMMA[:2] for group in (16, 32, 64)),
    *(("raw", group, 36, "float32") for group in (16, 32, 64)),
    *((name, 32, 4096, "float32") for name in ("raw", "copied", "xla")),
    *((name, 32, 4096, dtype) for name in WGMMA[:2] for dtype in ("bfloat16", "float16")),
]
ON_A_GPU = [pytest.param("gpu", *it, marks=pytest.mark.gpu) for it in (*PORTABLE, *ON_HOPPER)]


def as_results(kernels, found):
    """Packs the bounds into the results of a search for k = N."""
    lines = jnp.zeros((*found.least.shape[:-1], 4)).at[..., 1].set(1)
    lines = lines if found.lines is None else found.lines
    others = jnp.concatenate([lines, found.least if found.second is None else found.second], -1)
    k = kernels.options.k
    widths = [(0, 0)] * (lines.ndim - 1) + [(0, k)]
    return [jnp.pad(found.least, widths)[..., :k], jnp.pad(others, widths)[..., :k].view("int32")]


def by_vector(name, group, least, others):
    """The bound that stands for each vector."""
    index = np.arange(least.shape[-1])
    if name not in WGMMA:
        return least[:, index // group]
    member = index // 256 * 256 + index % 8 * 32 + index % 256 // 8
    first, second = least[:, member // group], others[:, member // group]
    return np.where(first.view("int32") % group == member % group, first, second)


def slack(name, group, queries, vectors, metric, results):
    """How far each pair's bound lies under what its cost allows, as a share of the pair's size."""
    least, others = np.asarray(results[0]), np.asarray(results[1]).view("float32")
    bounds = by_vector(name, group, least, others[:, 4:]).astype("float64")
    costs = nearest_oracle.scores(queries, vectors, metric) * (1 if metric == "l2" else -1)
    slope, offset = others[:, 1:2].astype("float64"), others[:, 2:3]
    ours, theirs = (np.square(oracle.wide(it)).sum(axis=-1) for it in (queries, vectors))
    sizes = ours[:, None] + theirs if metric == "l2" else np.sqrt(np.outer(ours, theirs))
    if name == "differences":  # Its bounds are the float32 costs.
        costs *= 1 + 1e-6
    return (slope * costs + offset - bounds) / slope / sizes


def straining(rng, count, n, d):
    """Rows whose roundings all err one way, where random ones would cancel."""

    def rows(values):
        return np.broadcast_to(values, (count + n, d)) * 2.0 ** rng.integers(-3, 4, (count + n, 1))

    signs = rng.choice((-1, 1), (count + n, 1))  # They keep the centre at zero.
    for lost in (2.0**-8, 2.0**-10, 2.0**-11):  # By bfloat16, by truncating to TF32, by float16.
        yield signs * rows(1 + lost * rng.choice((0.999, 1.001), (count + n, 1)))
    # After one large term, the tensor cores drop all or most of each small one.
    for small in (2.0**-11, 2.0**-12, 2.0**-13):
        yield signs * rows(
            np.where(np.arange(d) == 0, 1, small * rng.uniform(1, 2, (count + n, 1)))
        )
    yield 300 + rng.normal(size=(count + n, d))


@pytest.mark.parametrize("metric", points.METRICS)
@pytest.mark.parametrize(
    ("kernels", "name", "group", "d", "dtype"),
    [*(("emulator", *it) for it in PORTABLE), *ON_A_GPU],
    indirect=["kernels"],
)
def test_no_bound_exceeds_its_cost(kernels, name, group, d, dtype, metric, monkeypatch):
    """On a GPU there are several tiles of queries. Both sides have ragged ends."""
    monkeypatch.setattr(Kernels, "refine", as_results)
    name, group = ("products", 4) if (name, metric) == ("differences", "dot") else (name, group)
    group = 1 if name == "xla" else group
    count, n, rng = 270 if kernels == "gpu" and d < 999 else 19, 531, np.random.default_rng(0)
    search = partial(jax_topk.nearest, k=n, metric=metric, implementation="cuda")

    def slack_of(rows):
        queries, vectors = np.split(rows.astype(jnp.dtype(dtype)), [count])
        least, others = search(queries, vectors)
        return slack(name, group, queries, vectors, metric, (least, np.pad(others, (0, 4))[:-4]))

    with points.by(name, group=group) as taken:
        for rows in straining(rng, count, n, d):
            assert slack_of(rows).min() >= 0
        normal = slack_of(rng.normal(size=(count + n, d)))
    assert taken == {name}
    assert normal.min() >= 0 and np.sort(normal)[:, :3].max() < 0.01  # They are of use, too.


@pytest.mark.parametrize(
    ("kernels", "name", "d"),
    [
        ("emulator", "products", 40),
        ("emulator", "differences", 5),
        *(pytest.param("gpu", it, 40, marks=pytest.mark.gpu) for it in ("products", *WGMMA)),
    ],
    indirect=["kernels"],
)
def test_each_cloud_has_its_own_bounds(kernels, name, d, monkeypatch):
    monkeypatch.setattr(Kernels, "refine", as_results)
    clouds = [points.make("clusters", 270, 1003, d, "bfloat16", seed) for seed in range(3)]
    search = jax.vmap(partial(jax_topk.nearest, k=1003, implementation="cuda"))
    with points.by(name, group=16) as taken:
        found = search(*map(np.stack, zip(*clouds, strict=True)))
    assert taken == {name}
    for arrays, *results in zip(clouds, *found, strict=True):
        gaps = slack(name, 16, *arrays, "l2", results)
        assert gaps.min() >= 0 and np.median(gaps.min(axis=-1)) < 0.01
