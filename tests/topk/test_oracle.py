"""The oracle's own tolerance."""

import numpy as np
import pytest

from jax_topk._reference import oracle


def test_one_rounding_is_close_and_so_is_the_same_infinity_or_nan():
    exact = np.array([1 + 2**-12, 0, np.inf, -np.inf, np.nan])
    oracle.check_close(exact.astype(np.float16), exact)


@pytest.mark.parametrize(
    ("actual", "exact"),
    [(1.002, 1), (0, np.inf), (-np.inf, np.inf), (6e4, -np.inf), (np.inf, 1), (np.nan, 1)],
)
def test_a_wrong_value_is_not_close(actual, exact):
    with pytest.raises(AssertionError):
        oracle.check_close(np.float16([actual]), np.float64([exact]))
