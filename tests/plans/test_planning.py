"""The tests' own way to change a planner."""

import jax
import pytest

import jax_topk
from tests.support import planning, reference

X = jax.ShapeDtypeStruct((2, 40003), "float32")


def select(x):
    return jax_topk.topk(x, 5000, sorted=False, implementation="cuda")


def test_a_failed_test_leaves_no_changed_plan_behind():
    with pytest.raises(ZeroDivisionError), planning.spread(2000):
        assert "giant_b" in reference.cuda_text(select, X)
        raise ZeroDivisionError
    assert "giant_b" not in reference.cuda_text(select, X)
