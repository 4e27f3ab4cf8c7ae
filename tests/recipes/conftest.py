"""The recipes are written as a user would write them, and are compared at full precision."""

import jax
import pytest


@pytest.fixture(autouse=True)
def full_precision(default_promotion):
    with jax.default_matmul_precision("highest"):
        yield
