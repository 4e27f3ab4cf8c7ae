"""The cliff hunt's plain JAX ranks magnitudes and integers as we do."""

import jax.numpy as jnp
import pytest

from benchmarks import workloads
from benchmarks.cliffs import calls, programs
from tests.support import inputs
from tests.support.reference import assert_trees_close


@pytest.mark.parametrize("options", [{}, {"mode": "smallest", "lengths": "random"}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "int32", "uint32"])
def test_the_obvious_call_gives_our_results(default_promotion, dtype, options):
    options = {**options, "magnitude": True} if dtype == "float32" else options
    x = workloads.cast(jnp.asarray(inputs.normal((6, 40))), dtype)
    for function, more in (("topk", {}), ("topk_mask", {}), ("topk_mask", {"traced": True})):
        call = calls.Call(function, 6, 40, 5, {**options, **more}, dtype=dtype)
        arrays = x, programs.arrays_of(call)
        assert_trees_close(programs.obvious(call, *arrays), programs.ours(call, "xla", *arrays))
