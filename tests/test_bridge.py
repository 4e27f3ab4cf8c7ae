"""The C++ bridge against a fake driver, and against calls that are wrong."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk import _bridge, _manifest, _plan, _program
from tests import heap, native, processes

X = np.ones((1000, 8), np.float32)
topk = partial(jax_topk.topk, k=2, implementation="cuda")
DRIVER_CALLS = [
    "cuCtxGetCurrent",
    "cuCtxGetId",
    "cuCtxGetDevice",
    "cuDeviceGetAttribute",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuFuncGetAttribute",
    "cuFuncSetAttribute",
    "cuLaunchKernel",
]


def plan():
    return _plan.forward(_manifest.installed(), _plan.Problem("float32", *X.shape, 2))


def fails(message, function, *arguments, **keywords):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(function(*arguments, **keywords))


def with_fake_driver(function, libraries, **environment):
    capability = _manifest.installed().architectures[0].removeprefix("sm_")
    settings = {"JAX_PLATFORMS": "cpu", "FAKE_CAPABILITY": capability}
    return processes.call(function, libraries, **settings, **environment).splitlines()


def install_fake_driver(libraries):
    native.install(libraries, "launch")
    ctypes.CDLL(f"{libraries}/libcuda.so.1")  # Later opens by that name find this one.


def launch_in_threads(libraries):
    install_fake_driver(libraries)
    for context in "12":
        os.environ["FAKE_CONTEXT"] = context
        with ThreadPoolExecutor(8) as pool:
            jax.block_until_ready(list(pool.map(topk, [X] * 16)))
    jax.block_until_ready(topk(X[:1], softmax=True))


def test_a_cubin_loads_once_a_context_and_the_grid_follows_the_rows(native_libraries):
    lines, (launch,) = with_fake_driver(launch_in_threads, native_libraries), plan().launches
    blocks, threads = -(-len(X) // launch.rows_per_block), launch.kernel["threads"]
    each_context = ["load ELF", *[f"launch {blocks} x {threads}"] * 16]
    assert lines == [*each_context, *each_context, f"launch 1 x {threads}"]


def launch_ten_thousand_times(libraries):
    install_fake_driver(libraries)
    run, x, usage = jax.jit(topk), jax.device_put(X), []
    for calls in (2000, 10_000):
        for _ in range(calls):
            jax.block_until_ready(run(x))
        usage.append(heap.bytes_in_use())
    print(usage[1] - usage[0])


def test_launches_leave_nothing_on_the_heap(native_libraries):
    lines = with_fake_driver(launch_ten_thousand_times, native_libraries, PYTHONMALLOC="malloc")
    assert len(lines) > 12_000 and int(lines[-1]) < 10_000


def fail_each_driver_call(libraries):
    install_fake_driver(libraries)
    name = plan().launches[0].kernel.name
    for call in DRIVER_CALLS:
        os.environ["FAKE_FAILURE"] = call
        fails(f"{call} failed for kernel {name} with CUDA_ERROR_OUT_OF_MEMORY", topk, X)
    os.environ.update(FAKE_FAILURE="", FAKE_CONTEXT="2", FAKE_CAPABILITY="75")
    fails("this GPU is sm_75, but .* only for sm_.*JAX_TOPK_ARCHS", topk, X)
    os.environ["FAKE_CONTEXT"] = "1"
    jax.block_until_ready(topk(X))
    print("recovered")


def test_driver_errors_name_the_call_and_the_kernel(native_libraries):
    assert with_fake_driver(fail_each_driver_call, native_libraries)[-1] == "recovered"


def run_without_a_driver(libraries):
    native.install(libraries, "launch")
    fails("cannot open the NVIDIA driver .*Install it", topk, X)
    print("reported")


def test_no_driver(native_libraries, tmp_path):
    (tmp_path / "libcuda.so.1").write_text("not a library")  # Hides a real driver, if any.
    environment = {"JAX_PLATFORMS": "cpu", "LD_LIBRARY_PATH": str(tmp_path)}
    assert "reported" in processes.call(run_without_a_driver, native_libraries, **environment)


def make_wrong_calls():
    """Ends with a right call, and returns its indices."""

    def encoded(row_bytes=(32, 8, 8), **changes):
        launches = [replace(plan().launches[0], **changes)]
        return _program.encode(
            _program.Plan(launches), row_bytes, _manifest.installed().architectures
        )

    def call(x=X, shapes=((1000, 2), (1000, 2)), **attributes):
        results = [jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes]
        return jax.ffi.ffi_call(_bridge.TARGET, results)(x, **attributes)

    good = encoded()
    fails("must have one attribute, the bytes `program`.*jax_topk.topk", call)
    fails("must have one attribute", call, program=3)
    fails("must have one attribute", call, program=good, k=3)
    fails("attribute is truncated", call, program=good[:20])
    fails("attribute is damaged", call, program=good[:-100])
    fails("attribute is damaged", call, program=good[:999] + bytes([good[999] ^ 1]) + good[1000:])
    fails("holds 0 where 1 to", call, program=encoded(rows_per_block=0))
    fails("holds 2 where 0 to 1", call, program=encoded(row_bytes=(32, 8)))
    fails("has 2 buffers, but its program takes 3", call, shapes=[(1000, 2)], program=good)
    fails("buffer 0 has 1000 rows of 28 bytes.*rows of 32", call, X[:, :7], program=good)
    fails("buffer 2 has 999 rows", call, shapes=[(1000, 2), (999, 2)], program=good)
    fails("more blocks .* than a grid holds", call, program=encoded(blocks_per_row=2**31 - 1))
    return call(program=good)[1].tolist()


def make_wrong_calls_on_the_cpu(libraries):
    install_fake_driver(libraries)
    make_wrong_calls()


def test_wrong_calls_launch_nothing(native_libraries):
    lines = with_fake_driver(make_wrong_calls_on_the_cpu, native_libraries)
    assert [line.split()[0] for line in lines] == ["load", "launch"]  # The last, right call.


@pytest.mark.gpu
def test_wrong_calls_on_the_gpu():
    assert make_wrong_calls() == [[0, 1]] * 1000
