"""The launches that spread a row over the whole GPU, forced on rows that are far from giant."""

from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk import _bits
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Operation
from jax_topk._plans import Problem, giant
from jax_topk._reference import oracle
from jax_topk._reference.plain.sampler import Settings
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.program import Plan
from tests.support import coverage, inputs, planning, samplers

pytestmark = pytest.mark.usefixtures("kernels")
every_width = pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
ROWS, N = len(inputs.KINDS), 40003
BRACKET_AT = 5 * 256 + 6 * 4  # Words: the workspace starts with five histograms and six states.


@contextmanager
def spread(capacity):
    """Turns the launches on, with lists of this capacity and a small sample, or with None off.

    It fails unless the calls inside it did as they were told.
    """
    is_on = capacity is not None
    changes = planning.spread(capacity, probe_bits=12) if is_on else planning.spread(None, 0)
    with changes, planning.recorded() as calls:
        yield
    assert {bool(kinds & {"giant", "sample_giant"}) for kinds in calls} == {is_on}


@every_width
@pytest.mark.parametrize(
    ("k", "capacity", "mode"),
    [
        (5000, 4000, "largest"),
        (20000, 2000, "smallest"),
        (N - 1, 8, "largest"),
        (600, 400, "smallest"),
    ],
)
def test_every_kind_of_row(dtype, k, capacity, mode):
    """Lists that hold every winner, that hold the bracket, and that overflow."""
    x, smallest = inputs.rows(ROWS, N, dtype), mode == "smallest"
    select = jax.jit(partial(jax_topk.topk, k=k, sorted=k == 600, mode=mode, implementation="cuda"))
    with spread(capacity):
        result = select(x)
    assert k == 600 or (np.diff(result[1]) > 0).all()
    result = result if k == 600 else oracle.in_order(x, result, smallest)
    oracle.check_forward(x, k, result, smallest=smallest)


@every_width
@pytest.mark.parametrize("capacity", [8, 2000])
def test_many_ties_around_the_k_th(dtype, capacity):
    """The k-th lies above the ties, first among them, among them, last, or under them."""
    rank = np.argsort(np.argsort(inputs.normal((6, N))))
    above, ends = np.array([[610, 599, 20, 0, 0, 0], [9000, 9000, 9000, 9000, 600, 599]])[..., None]
    x = np.select([rank < above, rank < ends], [3, 2], -1).astype(jax.numpy.dtype(dtype))
    with spread(capacity):
        result = jax_topk.topk(x, 600, sorted=False, implementation="cuda")
    oracle.check_forward(x, 600, oracle.in_order(x, result))


@every_width
def test_any_ranges(dtype):
    x, (starts, lengths) = inputs.rows(2 * ROWS, N, dtype), inputs.ranges(2 * ROWS, N, 4500)
    with spread(2000):
        result = jax_topk.topk(
            x, 4500, sorted=False, starts=starts, lengths=lengths, implementation="cuda"
        )
    oracle.check_ranges(x, 4500, oracle.in_order(x, result), starts, lengths)


@every_width
@pytest.mark.parametrize("capacity", [8, 2000])
def test_masks(dtype, capacity):
    x, ks = inputs.rows(2 * ROWS, N, dtype), inputs.counts(2 * ROWS, N)
    starts, lengths = inputs.ranges(2 * ROWS, N, 100)
    starts[:ROWS], lengths[:ROWS] = 0, N
    with spread(capacity):
        mask = jax_topk.topk_mask(x, ks, starts=starts, lengths=lengths, implementation="cuda")
    oracle.check_mask(x, ks, mask, starts, lengths)


class Bracketing(NamedTuple):
    k: int
    dispatch: Dispatch = Dispatch("cuda")


def _bracket_alone(options, launch, x):
    """The first launch of a selection, which leaves the bracket's two keys in its workspace."""
    problem = Problem(x.dtype.name, x.shape[-1], options.k, sorted=False)
    words = giant.Spread.of(problem, coverage.target(), len(x)).scratch_bytes // 4
    columns = [Column("values", options.k), Column("indices", options.k, np.int32)]

    def planner(target, rows):
        return Plan(giant.plan(problem, target, rows).launches[:1])

    scratch = launch(planner, [*columns, Column("scratch", words, np.int32)], x=x)[-1]
    return [scratch[:, BRACKET_AT : BRACKET_AT + 2]]


bracket = Operation("bracket", lambda *_, **__: [Column("ends", 2, np.int32)], None, _bracket_alone)


@every_width
def test_a_bracket_that_misses_on_either_side(dtype):
    x, burst = inputs.normal((2, 65536), dtype), 64 // np.dtype(jax.numpy.dtype(dtype)).itemsize
    stretches = np.arange(x.shape[1] // burst >> 4)
    places = (stretches << 4) + (stretches * 0x9E3779B9 % 2**32 >> 28)
    x.reshape(2, -1, burst)[:, places] += np.array([[[9]], [[-9]]], x.dtype)
    x = np.vstack([x, inputs.normal((1, 65536), dtype)])
    with spread(2000):
        result = jax_topk.topk(x, 30000, sorted=False, implementation="cuda")
        low, high = np.asarray(*bracket(Bracketing(30000), x=x)).T
    kth = np.sort(_bits.ordered(_bits.encode(x)))[:, -30000]
    places = np.select([kth < low, kth > high], ["under", "over"], "inside")
    assert places.tolist() == ["under", "over", "inside"]
    oracle.check_forward(x, 30000, oracle.in_order(x, result))


@pytest.mark.parametrize(
    ("dtype", "left_out"),
    [
        *((dtype, ()) for dtype in inputs.DTYPES),
        *((dtype, ("top_p", "min_p")) for dtype in inputs.DTYPES[::2]),
        ("bfloat16", ("top_k", "top_p")),
    ],
)
def test_the_sampler_gives_the_cuts_and_tokens_of_one_launch(dtype, left_out, kernels):
    rows = 8 * ROWS if kernels == "gpu" else ROWS + 4
    x = inputs.rows(rows, 20011, dtype, kinds=(*inputs.KINDS, *["normal"] * 4))
    given = samplers.settings(rows, 20011, len(dtype))._replace(**dict.fromkeys(left_out))
    with spread(1000):
        cuts, tokens = samplers.check(x, given, "cuda")
    with spread(None):
        expected = samplers.both(samplers.keys(rows), x, given, "cuda")
    assert (cuts == expected[0]).all() and (tokens == expected[1]).all()


def test_nans_do_not_count_toward_a_samplers_k():
    x = np.tile(np.arange(20011, dtype=np.float32), (3, 1))
    x[:, 5:-5:2] = np.nan
    with spread(1000):
        cuts, _ = samplers.check(x, Settings(top_k=np.int32([7, 10010, 10011])), "cuda")
    assert cuts.tolist() == [20002, 0, -np.inf]


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("n", [9001, 20011])  # One part, and two.
def test_masses_with_a_finer_unit_on_every_kind_of_row(dtype, n):
    x = inputs.rows(ROWS + 4, n, dtype, kinds=(*inputs.KINDS, *["normal"] * 4))
    with spread(1000), planning.forced(refines_masses=True):
        samplers.check(x, samplers.settings(len(x), n, len(dtype)), "cuda")


def test_a_min_p_of_one_keeps_only_the_maximum_with_no_top_k():
    x = np.zeros((2, 20011), np.float32)
    x[:, 7] = 1e-45, 1
    with spread(1000):
        cuts, tokens = samplers.check(x, Settings(min_p=np.float32([1, 2])), "cuda")
    assert tokens.tolist() == [7, 7] and cuts.tolist() == x[:, 7].tolist()
