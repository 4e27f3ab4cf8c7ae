"""Devices for the tests, and what happens to GPU tests when there is no GPU."""

import os
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.

import jax
import pytest

import jax_topk
from tests import native

jax.config.update("jax_num_cpu_devices", 8)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    parser.addoption("--fuzz-cases", type=int, default=64, help="how many cases the fuzzer draws")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("JAX finds no NVIDIA GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    """Makes each platform's first device the default in turn."""
    with jax.default_device(jax.devices(request.param)[0]):
        yield jax.devices(request.param)[0]


@pytest.fixture
def topk(device):
    """`jax_topk.topk`, on the CPU and then with the kernels forced."""
    return partial(jax_topk.topk, implementation="cuda" if device.platform == "gpu" else None)


@pytest.fixture(scope="session")
def native_libraries(tmp_path_factory):
    directory = tmp_path_factory.mktemp("native")
    native.build(directory)
    return directory
