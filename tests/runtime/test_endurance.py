"""What a long training job asks of the kernels: size, threads, graph replays, steady memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_topk
from jax_topk._reference import oracle
from tests.support import heap, inputs, processes
from tests.support.programs import GRAPHS

pytestmark = pytest.mark.gpu
topk = partial(jax_topk.topk, implementation="cuda")


@partial(jax.jit, static_argnames="k")
def both_ways(x, k):
    """The cotangent is the values, so the gradient is the input with its losers zeroed."""
    values, pull_back, indices = jax.vjp(partial(topk, k=k), x, has_aux=True)
    return values, indices, *pull_back(values)


def check(x, k, results):
    oracle.check_forward(x, k, results[:2])
    oracle.check_backward(results[2], np.asarray(results[0]), results[1])


def select_among_more_than_2_to_the_32():
    """Each row is zeros and a 1 at column `row % n`, as in flashinfer-ai/flashinfer#2937."""
    for rows, n in ((2**24 + 3, 256), (32769, 131072), (3, 2**31 - 1), (3, 2**31)):
        winner = jnp.arange(rows) % n if rows > 3 else jnp.array([n - 1, 2**30, 0])

        @jax.jit
        def make(winner, shape=(rows, n)):
            return (
                lax.broadcasted_iota(jnp.uint32, shape, 1) == winner[:, None].astype("uint32")
            ).astype("float16")

        x = make(winner)
        values, indices, gradient = both_ways(x, 1)
        np.testing.assert_array_equal(indices[:, 0], winner)
        assert (values == 1).all() and jax.jit(jnp.array_equal)(gradient, x)
        if n > 256:
            unsorted = jax.jit(partial(topk, k=200, sorted=False))(x)[1]
            assert (unsorted == winner[:, None]).any(axis=1).all()
            assert (unsorted < 200).sum() >= 199 * rows
        del x, gradient
    print("exact")


def select_the_most_winners():
    """From a short range, a whole row and a search. The checks fuse, and take no memory."""
    most = 2**31 - 1

    @partial(jax.jit, static_argnums=1)
    def counts_up_to(indices, stop):
        places = jnp.arange(len(indices), dtype=jnp.int32)
        return jnp.all(indices == jnp.where(places < stop, places, -1))

    @partial(jax.jit, static_argnums=1)
    def unsorted(x, k, lengths=None):
        values, pull_back, indices = jax.vjp(
            partial(topk, k=k, sorted=False, lengths=lengths), x, has_aux=True
        )
        return indices, *pull_back(values)

    indices, gradient = unsorted(jnp.ones(8, "float16"), most, 5)
    assert counts_up_to(indices, 5) and gradient.tolist() == [1] * 5 + [0] * 3
    for n in (most, most + 1):
        del indices, gradient
        indices, gradient = unsorted(jnp.ones(n, "bfloat16"), most)
        assert counts_up_to(indices, most)
        for k in (most, jnp.uint32(2**31)):
            mask = partial(jax_topk.topk_mask, k=k, implementation="cuda")
            assert jax.jit(lambda x, f=mask: f(x).sum(dtype="uint32"))(gradient) == np.uint32(
                min(int(k), n)
            )
        assert jax.jit(lambda it: jnp.all(it[:most] == 1) & jnp.all(it[most:] == 0))(gradient)
    print("exact")


def sample_from_the_longest_row():
    n = 2**31 - 1
    x = jax.jit(lambda: jnp.where(jnp.arange(n) >= n - 2, 40, 0).astype("bfloat16"))()
    for settings in ({}, {"top_k": 2}, {"top_p": 0.9}, {"top_k": n - 1, "min_p": 0.5}):
        assert jax_topk.sample(jax.random.key(0), x, **settings, implementation="cuda") >= n - 2
        assert jax_topk.threshold(x, **settings, implementation="cuda") == 40 * bool(settings)
    assert topk(x, 3, starts=n - 3, lengths=n)[1].tolist() == [n - 2, n - 1, n - 3]
    print("exact")


def select_among_more_than_2_to_the_31_rows():
    rows = 2**31 + 5
    odd = jax.jit(lambda: (lax.iota("uint32", rows) % 2).astype("int8"))()
    x = jax.jit(lambda odd: jax.nn.one_hot(odd, 2, dtype="float16"))(odd)
    for select in (partial(topk, k=1), partial(topk, k=1, lengths=2)):
        assert jax.jit(lambda x, odd, f=select: jnp.all(f(x)[1][:, 0] == odd))(x, odd)
    print("exact")


def test_the_limits_of_the_length_of_k_and_of_the_rows():
    """Each takes up to 35 GB, so they run in turn, in processes that give the memory back."""
    for function in (
        select_among_more_than_2_to_the_32,
        select_the_most_winners,
        sample_from_the_longest_row,
        select_among_more_than_2_to_the_31_rows,
    ):
        assert "exact" in processes.call(function, XLA_PYTHON_CLIENT_ALLOCATOR="platform")


def test_eight_threads_at_once():
    def work(seed):
        rows, n, k = [(301, 256, 8), (3, 70001, 50), (140, 9001, 600), (33, 1000, 100)][seed % 4]
        for turn in range(20):
            x = inputs.normal((rows, n), inputs.DTYPES[seed % 3], 100 * seed + turn)
            check(x, k, both_ways(x, k))
        return seed

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


@pytest.mark.parametrize(("rows", "n", "k"), [(4, 131072, 2048), (301, 256, 8)])
def test_a_thousand_graph_replays_on_fresh_data_vllm_41665(rows, n, k, tmp_path):
    """A graph replays no host code, so any state left from an earlier run would show."""
    ranks = np.argsort(np.argsort(inputs.normal((rows, n))))
    base = ranks.astype(np.float32)  # Distinct, so a shift moves the winners.
    expected = oracle.indices(base, k)

    def step(base, shift):
        x = jnp.roll(base, shift, axis=-1) + shift
        values, indices, gradient = both_ways(x, k)
        return values, indices, jnp.all(gradient == jnp.where(x >= n - k + shift, x, 0))

    options = {**GRAPHS, "xla_dump_to": str(tmp_path)}
    compiled, on_gpu = jax.jit(step).lower(base, 0).compile(options), jax.device_put(base)
    (thunks,) = tmp_path.glob("*thunk_sequence_after*")
    assert "kCommandBuffer" in thunks.read_text()
    assert not any(
        "kCustomCall" in line for line in thunks.read_text().splitlines() if line[:1].isdigit()
    )
    for shift in range(1000):
        values, indices, gradient_is_right = map(np.asarray, compiled(on_gpu, shift))
        np.testing.assert_array_equal(indices, (expected + shift) % n)
        assert (values == np.arange(n - 1, n - k - 1, -1) + shift).all() and gradient_is_right


def print_memory_growth():
    """The runtime's own heap climbs by up to 1.3 MB and drops back every few seconds, with or
    without our kernels. So this compares the lowest use in two windows of 20,000 calls.
    """
    arrays = [jnp.asarray(inputs.normal(shape)) for shape in ((301, 256), (3, 70001))]

    def usage_after(calls):
        for i in range(calls):
            jax.block_until_ready(both_ways(arrays[i % 2], 8))
        host = heap.bytes_in_use()
        return jax.devices()[0].memory_stats()["bytes_in_use"], host

    usage_after(2000)
    first, second = (np.min([usage_after(100) for _ in range(200)], axis=0) for _ in range(2))
    print(*(second - first))


def test_twenty_thousand_calls_do_not_grow_memory():
    """The host's bound is 5 bytes per call; test_bridge holds the bridge itself to one."""
    device, host = map(int, processes.call(print_memory_growth, PYTHONMALLOC="malloc").split())
    print(f"growth in bytes: {device=} {host=}")
    assert device <= 0 and host < 100_000


def test_one_graph_serves_any_lengths():
    x = inputs.rows(16, 70001, "float32")
    select = jax.jit(
        lambda x, starts, lengths: topk(x, 2048, sorted=False, starts=starts, lengths=lengths)
    )
    compiled = select.lower(x, *inputs.ranges(16, 70001, 2048)).compile(GRAPHS)
    for seed in range(8):
        ranges = inputs.ranges(16, 70001, 2048, seed)
        oracle.check_ranges(x, 2048, oracle.in_order(x, compiled(x, *ranges)), *ranges)


@pytest.mark.parametrize("sorted", [True, False])
@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (1, 2**25, 131072),
        (1, 2**25, 335544),
        (70, 2**19, 32768),
        (256, 32768, 8192),
        (64, 65536, 65536),
    ],
)
def test_a_large_k_keeps_to_its_scratch(rows, n, k, sorted):
    x = jax.random.normal(jax.random.key(0), (rows, n))
    compiled = jax.jit(partial(topk, k=k, sorted=sorted)).lower(x).compile()
    (values, indices), (best, places) = compiled(x), lax.top_k(x, k)
    assert compiled.memory_analysis().temp_size_in_bytes <= x.nbytes / 10 + 2 * 8 * rows * k + 2**22
    order = (lambda it: it) if sorted else jnp.sort
    assert jnp.array_equal(order(indices), order(places))
    assert jnp.array_equal(order(values), order(best))
