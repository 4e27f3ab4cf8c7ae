"""The sorting networks and the key encodings, which are plain Python."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jax_topk._reference import oracle
from kernels import encoding
from kernels.primitives.warp import networks
from tests.support import inputs


def exchange(a, b):
    return np.maximum(a, b), np.minimum(a, b)


def descends(network, keys):
    return np.array_equal(networks.apply(network, keys, exchange), -np.sort(-keys, axis=0))


@pytest.mark.parametrize("size", range(1, 17))
def test_sorters_on_every_input_of_zeros_and_ones(size):
    """A network that sorts these sorts everything."""
    assert descends(networks.sorter(size), np.arange(2**size) >> np.arange(size)[:, None] & 1)


@pytest.mark.parametrize("size", [20, 24, 32, 48, 64])
def test_larger_sorters(size):
    assert descends(networks.sorter(size), np.random.default_rng(0).integers(0, 99, (size, 5000)))


@pytest.mark.parametrize("size", [1, 2, 3, 6, 8, 24, 64])
def test_mergers_on_every_bitonic_input_of_zeros_and_ones(size):
    runs = itertools.product(range(size + 1), range(size))
    keys = np.array([np.roll(np.arange(size) < ones, shift) for ones, shift in runs], int).T
    assert descends(networks.bitonic_merger(size), keys)


class ArrayOps:
    """A key is an array of shape (lanes, trials)."""

    exchange = staticmethod(exchange)
    contest = staticmethod(np.maximum)

    def __init__(self, lanes, trials):
        self.lane, self.floor = np.arange(lanes), np.full((lanes, trials), -1)

    def lowest(self):
        return self.floor

    def shuffle(self, key, mask):
        return key[self.lane ^ mask]

    def keep(self, mine, theirs, bit):
        return np.where(self.lane[:, None] & bit, *exchange(mine, theirs)[::-1])


@pytest.mark.parametrize("lanes", [1, 2, 4, 8, 32])
@pytest.mark.parametrize("held", [1, 3, 8, 12, 32])
def test_top_k_across_lanes(lanes, held):
    keys = np.random.default_rng(0).integers(0, 999, (held, lanes, 200))
    best_first = -np.sort(-keys.reshape(-1, 200), axis=0)
    for k in (lanes * slots for slots in (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32) if slots <= held):
        top = networks.LaneTopK(ArrayOps(lanes, 200), lanes, k)
        ordered, unordered = (
            np.stack(top(list(keys), sort=flag), axis=1).reshape(k, 200) for flag in (True, False)
        )
        np.testing.assert_array_equal(ordered, best_first[:k])
        np.testing.assert_array_equal(-np.sort(-unordered, axis=0), best_first[:k])


def test_the_oracle_follows_the_total_order():
    descending = np.array(
        [np.nan, np.inf, 1, 1e-45, 0.0, -0.0, -1e-45, -np.inf, -np.nan], np.float32
    )
    assert oracle.indices(descending[::-1], 9).tolist() == list(range(8, -1, -1))
    assert oracle.indices(np.repeat(descending, 2), 3, smallest=True).tolist() == [16, 17, 14]


@pytest.mark.parametrize("dtype", inputs.DTYPES)
@pytest.mark.parametrize("smallest", [False, True])
def test_keys_rank_as_the_oracle_does(dtype, smallest):
    fmt = encoding.Format(8 * jnp.dtype(dtype).itemsize)
    x = inputs.rows(16, 4096, dtype).ravel()
    if fmt.size == 2:
        x = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    words = (oracle.bits(x).astype(np.uint32) << fmt.low_bits).view(np.int32)
    keys = encoding.ordered(words ^ np.int32(smallest * fmt.signs))
    np.testing.assert_array_equal(
        np.argsort(~keys, kind="stable"), oracle.indices(x, len(x), smallest)
    )
    np.testing.assert_array_equal(encoding.ordered(encoding.ordered(words)), words)


def test_a_tagged_16_bit_key_breaks_ties_and_gives_its_position_back():
    x = inputs.rows(16, 4096, "bfloat16")
    keys = encoding.ordered((oracle.bits(x).astype(np.uint32) << 16).view(np.int32))
    tagged = encoding.tag(keys, 0xFFFF - np.arange(4096, dtype=np.int32), 0xFFFF)
    positions = encoding.position_of(np.sort(tagged)[:, ::-1], 0xFFFF)
    np.testing.assert_array_equal(positions, oracle.indices(x, 4096))
