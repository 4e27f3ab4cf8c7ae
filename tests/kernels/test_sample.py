"""The sampler's paths: every size of cluster, with a list and without, must agree to the bit."""

import jax
import numpy as np
import pytest

from jax_topk._ops import sample as sampling
from jax_topk._ops.fallback import Dispatch
from jax_topk._plans import sample
from jax_topk._reference.oracle import sampler as sampler_oracle
from jax_topk._reference.plain.sampler import Settings
from tests.support import coverage, inputs, planning, samplers

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def use(force):
    """Sets the size of the cluster, and whether a small k takes a list."""
    return lambda cluster, lists: force(
        rules={"sample": {"cluster": cluster}}, least_partition=1, skips_sampler_list=not lists
    )


@pytest.mark.parametrize("dtype", inputs.DTYPES)
def test_every_path_gives_the_same_tokens(use, dtype, kernels):
    rows, n = (256, 151936) if kernels == "gpu" else (16, 20003)
    x = inputs.rows(rows, n, dtype, kinds=(*inputs.KINDS, *["normal"] * 3 * (kernels == "gpu")))
    given = samplers.settings(rows, n, seed=len(dtype))
    use(1, lists=False)
    expected = samplers.check(x, given, "cuda")
    for cluster, lists in ((1, True), (2, False), (4, True), (8, False), (16, True)):
        use(cluster, lists)
        cuts, tokens = samplers.both(samplers.keys(rows), x, given, "cuda")
        assert (cuts == expected[0]).all() and (tokens == expected[1]).all()


@pytest.mark.parametrize("kernel", coverage.kernels("sample_short"), ids=lambda it: it.name)
def test_short_rows_get_the_tokens_of_long_ones(kernel, kernels):
    rows, turn = 131 if kernels == "gpu" else 21, kernel["n"].bit_length()
    sizes = [kernel["n"], kernel["n"] // 2 + 1, kernel["n"] - 1] + [1, 2] * (kernel["n"] == 4)
    calls = []
    for i, n in enumerate(sizes):
        x = inputs.rows(rows, n, inputs.DTYPES[(turn + i) % 3], i, (*inputs.KINDS, *["normal"] * 7))
        assert sample.plan("float32", n, [], coverage.target(), rows).launches[0].kernel == kernel
        calls.append((x, samplers.settings(rows, n, i), "cuda"))
    found = [samplers.check(*call) for call in calls]
    with planning.forced(skips_short_sampler=True):
        expected = [samplers.both(samplers.keys(rows), *call) for call in calls]
    for short, long in zip(found, expected, strict=True):
        assert (short[0] == long[0]).all() and (short[1] == long[1]).all()


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("cluster", [1, 4])
def test_a_mask_that_leaves_fewer_than_k_tokens(use, dtype, cluster):
    live, n = np.resize([0, 1, 5, 49, 50, 51], (30, 1)), 20011
    rank = np.random.default_rng(0).permuted(np.tile(np.arange(n), (30, 1)), axis=1)
    x = np.where(rank < live, inputs.normal((30, n)), -np.inf)
    x[24:, 7] = np.nan
    x, kind = x.astype(jax.numpy.dtype(dtype)), np.arange(30) // 6
    shares = (
        np.where(kind == it, on, off).astype(np.float32)
        for it, on, off in [(1, 0, 1), (2, 0.9, 1), (3, 0.1, 0)]
    )
    temperature, top_p, min_p = shares
    given = Settings(temperature, np.full(30, 50, np.int32), top_p, min_p)
    use(cluster, lists=True)
    found = samplers.check(x, given, "cuda")
    use(cluster, lists=False)
    expected = samplers.check(x, given, "cuda")
    assert (found[0] == expected[0]).all() and (found[1] == expected[1]).all()


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("cluster", [1, 4])
def test_many_ties_at_or_below_the_k_th(use, dtype, cluster):
    """Zeros of both signs, under fewer than k positive logits, about k, or more."""
    noise, positive = inputs.normal((24, 20011)), np.resize([0, 25, 49, 50, 51, 400], (24, 1))
    rank = np.argsort(np.argsort(-noise))
    x = np.where(rank < positive, noise, 0 * np.roll(noise, 1))
    x[12:, ::3], x[18:, ::7] = -2, np.nan
    x, top_p = x.astype(jax.numpy.dtype(dtype)), np.resize(np.float32([1, 0.9, 0.01, 0.5, 1]), 24)
    given = Settings(top_k=np.full(24, 50, np.int32), top_p=top_p)
    use(cluster, lists=True)
    found = samplers.check(x, given, "cuda")
    use(cluster, lists=False)
    np.testing.assert_array_equal(found[1], samplers.check(x, given, "cuda")[1])


@pytest.mark.parametrize(("cluster", "k"), [(1, 0), (4, 0), (4, 60)])
def test_the_random_bits_walk_the_kept_mass_in_index_order(use, cluster, k):
    """Each fraction lies in the middle of one token's share, some far smaller than 2**-32."""
    x, settings = 3 * inputs.normal(50257), Settings(top_k=k, top_p=0.95 if k else 1)
    x[0] = -15
    shares = sampler_oracle.probabilities(x, settings)
    tokens = np.r_[np.flatnonzero(shares)[0], np.sort(np.argsort(shares)[-15:])]
    assert k or shares[tokens[0]] < 2**-38
    fractions = ((np.cumsum(shares) - shares / 2)[tokens] * 2.0**64).astype(np.uint64)
    use(cluster, lists=True)
    (found,) = sampling.operation(
        sampling.Sampling(Dispatch("cuda")),
        x=np.tile(x, (16, 1)),
        top_k=np.full((16, 1), k, np.int32),
        top_p=np.full((16, 1), settings.top_p, np.float32),
        bits=fractions.view(np.uint32).reshape(16, 2),
    )
    np.testing.assert_array_equal(found[:, 0], tokens)


@pytest.mark.parametrize(
    "n", [8192, 20011, 2**19]
)  # The short kernel, a cluster and the whole GPU.
def test_the_log_probability_of_a_token_whose_mass_has_few_digits(n):
    """The last token's mass is 2.4 units, and the highest random bits draw it."""
    x = np.full((1, n), -np.inf, np.float32)
    x[0, 0], x[0, -1] = 0, np.log(2.4 * 2.0 ** ((n - 1).bit_length() - 62))
    options = sampling.Sampling(Dispatch("cuda"), logprobs=True)
    token, logprob = sampling.operation(options, x=x, bits=np.full((1, 2), 2**32 - 1, np.uint32))
    assert token.item() == n - 1 and abs(logprob.item() - x[0, -1]) < 1e-4


def test_two_blocks_fit_on_a_hopper_multiprocessor():
    """Where the assembler would spill to allow that, the build quietly settles for one."""
    cubins = [(it["threads"], it["cubins"].get("sm_90")) for it in coverage.kernels("sample")]
    if not cubins[0][1]:
        pytest.skip("sm_90 is not built")
    assert all(2 * threads * cubin["registers"] <= 65536 for threads, cubin in cubins)


def test_a_very_long_row():
    n = 2**21 + 5
    given = Settings(top_k=np.int32([0, 50]), top_p=np.float32([0.9, 0.9]))
    samplers.check(3 * inputs.normal((2, n)), given, "cuda")
