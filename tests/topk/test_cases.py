"""Inputs that have broken other top-k kernels, each named after the public report."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_topk._reference import oracle
from tests.support import inputs

every_dtype = pytest.mark.parametrize("dtype", inputs.DTYPES)
every_family = pytest.mark.parametrize("n", [64, 1024, 4096, 4097, 70001])


def padded(row, n, dtype):
    return np.array([*row, *[-np.inf] * (n - len(row))]).astype(jnp.dtype(dtype))


def test_negative_nans_rank_last_xla_48119(topk):
    x = np.arange(1024, dtype=np.float32)
    x[63::64] = -np.float32(np.nan)
    assert topk(x, 4)[1].tolist() == [1022, 1021, 1020, 1019]


@every_dtype
@pytest.mark.parametrize("n", [512, 4097, 70001])
def test_a_row_of_nans_leaves_the_others_alone_vllm_39391(topk, dtype, n):
    x = inputs.normal((4, n), dtype)
    x[2] = np.nan
    result = topk(x, 10, softmax=True)
    assert result[1][2].tolist() == list(range(10))
    oracle.check_forward(x, 10, result, with_softmax=True)


@every_dtype
@pytest.mark.parametrize("n", [4, 4096, 4097, 70001])
def test_fewer_than_k_finite_raft_2801(topk, dtype, n):
    weights, indices = topk(padded([-np.inf, -np.inf, 7], n, dtype), 3, softmax=True)
    assert (weights.tolist(), indices.tolist()) == ([1, 0, 0], [2, 0, 1])


@every_dtype
@pytest.mark.parametrize("n", [4, 4096, 4097, 70001])
def test_signed_zeros_cccl_9470(topk, dtype, n):
    values, indices = topk(padded([-0.0, 0.0, -0.0, 0.0], n, dtype), 3)
    assert indices.tolist() == [1, 3, 0]
    assert jnp.signbit(values).tolist() == [False, False, True]


@pytest.mark.parametrize("softmax", [False, True])
def test_k_of_zero_pytorch_49205(topk, softmax):
    x = jnp.ones((3, 11))
    assert [a.shape for a in topk(x, 0, softmax)] == [(3, 0), (3, 0)]
    np.testing.assert_array_equal(jax.grad(lambda x: topk(x, 0, softmax)[0].sum())(x), 0 * x)


def test_k_that_is_no_power_of_two_or_too_large_triton_11071(topk):
    assert topk(jnp.arange(8.0), 3)[1].tolist() == [7, 6, 5]
    with pytest.raises(ValueError, match="k must be from 0 to the axis's length, 8, but is 9"):
        topk(jnp.arange(8.0), 9)


def test_one_very_long_row_xla_25487(topk, implementation):
    x = jnp.arange(2**24, dtype=jnp.float32)
    compiled = jax.jit(lambda x: topk(x, 100)).lower(x).compile()
    assert compiled(x)[1].tolist() == list(range(2**24 - 1, 2**24 - 101, -1))
    if implementation:
        assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 10


def test_candidate_overflow_sglang_36807(topk):
    x = inputs.normal((64, 262144))
    oracle.check_forward(x, 2048, topk(x, 2048))


@every_dtype
def test_four_distinct_values_flashinfer_2584(topk, dtype):
    x = jnp.tile(jnp.arange(32768) % 4, (8, 1)).astype(dtype)
    for _ in range(3):
        np.testing.assert_array_equal(topk(x, 2048)[1], np.tile(np.arange(3, 8192, 4), (8, 1)))


@every_family
def test_a_winner_in_the_last_bit(topk, n):
    x = np.zeros(n, np.float32)
    x[:2] = 1, 1 + 2**-23
    assert [a.tolist() for a in topk(x, 1)] == [[1 + 2**-23], [1]]


@every_dtype
def test_winners_of_both_signs(topk, dtype):
    x = (np.arange(256) - 251.5).astype(jnp.dtype(dtype))
    assert topk(x, 8)[1].tolist() == list(range(255, 247, -1))


@every_dtype
@pytest.mark.parametrize("n", [1024, 4097, 70001])
def test_denormals_are_not_flushed(topk, dtype, n):
    bits = np.zeros(n, f"uint{8 * jnp.dtype(dtype).itemsize}")
    bits[:1024] = np.arange(1024)
    values, indices = topk(bits.view(jnp.dtype(dtype)), 3)
    assert indices.tolist() == oracle.bits(np.asarray(values)).tolist() == [1023, 1022, 1021]


def test_an_empty_batch(topk):
    x = jnp.ones((0, 256))
    assert [a.shape for a in topk(x, 8, softmax=True)] == [(0, 8), (0, 8)]
    assert jax.grad(lambda x: topk(x, 8, softmax=True)[0].sum())(x).shape == (0, 256)


@every_dtype
@pytest.mark.parametrize("n", [4, 4097])
def test_ties_do_not_share_the_gradient(topk, dtype, n):
    gradient = jax.grad(lambda x: topk(x, 2)[0].sum())(jnp.ones(n, dtype))
    assert gradient.tolist() == [1, 1] + [0] * (n - 2)
