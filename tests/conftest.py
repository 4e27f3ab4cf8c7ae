"""Where the tests run: in plain JAX on the CPU, on the emulator, and on a GPU if there is one."""

import gc
import os
from contextlib import ExitStack, nullcontext
from functools import partial

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.

import jax
import pytest

import jax_topk
from tests.support import emulator, planning

jax.config.update("jax_num_cpu_devices", 8)
# The strict modes only add errors, so what passes with them passes without.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
gc.set_threshold(50_000)  # Tracing makes millions of objects, and Python's default is 700.
PLAIN = pytest.param("cpu", marks=pytest.mark.plain)
GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that would skip")
    parser.addoption("--fuzz-cases", type=int, default=64, help="how many cases the fuzzer draws")
    parser.addoption("--fuzz-cases-per-call", type=int, default=1, help="that share one compile")
    parser.addoption("--fuzz-only", default="", help="a part of the names of the checks to run")
    parser.addoption("--fuzz-programs", type=int, default=32, help="how many whole programs")
    parser.addoption("--fuzz-inputs", type=int, default=20_000, help="for the bridge's parser")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop("JAX finds no NVIDIA GPU")


def pytest_sessionfinish():
    gc.freeze()  # Or else each worker spends seconds collecting a heap that is about to go.


def _run_on(place):
    if place == "emulator":
        if not emulator.ARCHS:
            pytest.skip("the emulator needs the PTX that build_kernels.py leaves in its cache")
        emulator.install()
    return jax.default_device(jax.devices("gpu" if place == "gpu" else "cpu")[0])


@pytest.fixture(params=[PLAIN, GPU])
def device(request):
    """Makes each platform's first device the default in turn."""
    with _run_on(request.param):
        yield jax.config.jax_default_device


@pytest.fixture(params=["emulator", GPU])
def kernels(request):
    """Makes `implementation="cuda"` work, on the emulator and then on a GPU."""
    with _run_on(request.param):
        yield request.param


@pytest.fixture(params=[PLAIN, "emulator", GPU])
def implementation(request):
    """Plain JAX on the CPU, and then the kernels, forced."""
    with _run_on(request.param):
        yield None if request.param == "cpu" else "cuda"


@pytest.fixture
def force():
    """`planning.forced`, from the call until the end of the test."""
    with ExitStack() as stack:
        yield lambda **choices: stack.enter_context(planning.forced(**choices))


@pytest.fixture
def topk(implementation):
    return partial(jax_topk.topk, implementation=implementation)


@pytest.fixture(params=["mesh set", "no mesh set"])
def under(request):
    """`with under(mesh)` sets the ambient mesh, and then leaves the mesh to the arrays' types."""
    return jax.set_mesh if request.param == "mesh set" else nullcontext


@pytest.fixture
def default_promotion():
    """For code that is written as a user would write it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
