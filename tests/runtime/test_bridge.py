"""The C++ bridge against a fake driver, and against calls that are wrong."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk import _plans
from jax_topk._plans.problem import last_infinity
from jax_topk._runtime import bridge, manifest, program
from tests.support import coverage, emulator, heap, processes

X = np.ones((1000, 8), np.float32)
topk = partial(jax_topk.topk, k=2, implementation="cuda")
CAPABILITIES = ("80", "90", "100", "120")
DRIVER_CALLS = [
    "cuCtxGetCurrent",
    "cuCtxGetId",
    "cuCtxGetDevice",
    "cuDeviceGetAttribute",
    "cuModuleLoadData",
    "cuModuleGetFunction",
    "cuFuncGetAttribute",
    "cuFuncSetAttribute",
    "cuLaunchKernelEx",
]


def plan():
    return _plans.select(_plans.Problem("float32", 8, 2), coverage.target(), len(X))


def fails(message, function, *arguments, **keywords):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        jax.block_until_ready(function(*arguments, **keywords))


def with_fake_driver(function, **environment):
    """What the function and the driver print, in a process of their own."""
    emulator.install()  # Compiles it once.
    return processes.call(function, JAX_PLATFORMS="cpu", FAKE_LOG="1", **environment).splitlines()


def log_on_each_architecture(run):
    """For `launches_by_architecture` to read."""
    emulator.install()
    for capability in CAPABILITIES:
        os.environ["FAKE_CAPABILITY"] = capability
        print("architecture", flush=True)
        run()


def launches_by_architecture(function):
    _, *logs = "\n".join(with_fake_driver(function)).split("architecture\n")
    launches = ([line for line in log.splitlines() if line != "load"] for log in logs)
    return dict(zip(CAPABILITIES, launches, strict=True))


def launch_in_threads():
    emulator.install()
    for context in "12":
        os.environ["FAKE_CONTEXT"] = context
        with ThreadPoolExecutor(8) as pool:
            jax.block_until_ready(list(pool.map(topk, [X] * 16)))
    jax.block_until_ready(topk(X[:1], softmax=True))


def test_a_cubin_loads_once_per_context_and_the_grid_follows_the_rows():
    lines, (launch,) = with_fake_driver(launch_in_threads), plan().launches
    blocks, kernel = -(-len(X) // launch.rows_per_block), launch.kernel
    line = f"launch {kernel.name} {{}}x{kernel['threads']} {launch.shared_bytes}B @0 0 0 @1 @2 {{}}"
    missing = last_infinity("float32", smallest=False)
    order = f"0 {2**31 - 1} 0"  # The masks that make keys of floats, and no rereading.
    each_context = ["load", *[line.format(blocks, f"1000 8 2 0 {order} {missing}")] * 16]
    assert lines == [*each_context, *each_context, line.format(1, f"1 8 2 1 {order} 0")]


def launch_clusters():
    emulator.install()
    x = np.ones((1, 500_000), np.float16)  # Too short to spread over the whole GPU.
    jax.block_until_ready(topk(x, k=2048, sorted=False))
    jax.block_until_ready(jax_topk.threshold(x, top_p=0.5, implementation="cuda"))


@pytest.mark.parametrize(("most", "sizes"), [(16, [16, 8]), (7, [4, 4]), (1, [])])
def test_a_gpu_gets_the_largest_clusters_that_it_holds(most, sizes):
    if "sm_90" not in manifest.installed().architectures:
        pytest.skip("sm_90 is not built")
    lines = with_fake_driver(launch_clusters, FAKE_CAPABILITY="90", FAKE_MOST_CLUSTER=str(most))
    assert sum(line.startswith("launch") for line in lines) == 2
    assert re.findall(r"attribute4=(\d+)", " ".join(lines)) == list(map(str, sizes))


def launch_ten_thousand_times():
    emulator.install()
    run, x, usage = jax.jit(topk), jax.device_put(X), []
    for calls in (2000, 10_000):
        for _ in range(calls):
            jax.block_until_ready(run(x))
        usage.append(heap.bytes_in_use())
    print(usage[1] - usage[0])


def test_launches_leave_nothing_on_the_heap():
    lines = with_fake_driver(launch_ten_thousand_times, PYTHONMALLOC="malloc")
    assert len(lines) > 12_000 and int(lines[-1]) < 10_000


def fail_each_driver_call():
    emulator.install()
    name, capability = plan().launches[0].kernel.name, os.environ["FAKE_CAPABILITY"]
    os.environ["FAKE_FAILURE"] = "dlopen"
    fails("cannot open the NVIDIA driver .*Install it", topk, X)
    for call in DRIVER_CALLS:
        os.environ["FAKE_FAILURE"] = call
        fails(f"{call} failed for kernel {name} with CUDA_ERROR_OUT_OF_MEMORY", topk, X)
    os.environ.update(FAKE_FAILURE="", FAKE_CONTEXT="2", FAKE_CAPABILITY="75")
    fails("this GPU is sm_75, but .* only for sm_.*JAX_TOPK_ARCHS", topk, X)
    os.environ["FAKE_CAPABILITY"] = capability
    jax.block_until_ready(topk(X))
    print("recovered")


def test_driver_errors_name_the_call_and_the_kernel():
    assert with_fake_driver(fail_each_driver_call)[-1] == "recovered"


def launch_a_cubin_of_cuda_13():
    emulator.install()
    cubin = manifest.Kernel.cubin
    note = b"ptxas\0Cuda compilation tools, release 13.3, V13.3.73\0"
    with mock.patch.object(manifest.Kernel, "cubin", lambda *it: cubin(*it) + note):
        os.environ["FAKE_DRIVER"] = "12080"
        fails(r"needs an NVIDIA driver for CUDA 13, but this one is for CUDA 12\.8.*R580", topk, X)
        os.environ["FAKE_DRIVER"] = "13000"
        jax.block_until_ready(topk(X))


def test_a_driver_that_is_too_old_for_a_cubin_loads_nothing():
    lines = with_fake_driver(launch_a_cubin_of_cuda_13)
    assert [line.split()[0] for line in lines] == ["load", "launch"]


def make_wrong_calls():
    """Ends with a right call, and returns its indices."""

    def encoded(row_bytes=(32, 8, 8), **changes):
        plans = {program.ANY_ROWS: program.Plan([replace(plan().launches[0], **changes)])}
        buffers = dict(zip(("x", "values", "indices"), map(program.Layout, row_bytes), strict=True))
        return program.encode(buffers, dict.fromkeys(manifest.installed().architectures, plans))

    def call(x=X, shapes=((1000, 2), (1000, 2)), **attributes):
        results = [jax.ShapeDtypeStruct(shape, np.int32) for shape in shapes]
        return jax.ffi.ffi_call(bridge.TARGET, results)(x, **attributes)

    good = encoded()
    fails("must have one attribute, the bytes `program`.*through jax_topk", call)
    fails("must have one attribute", call, program=3)
    fails("must have one attribute", call, program=good, k=3)
    fails("attribute is truncated", call, program=good[:20])
    fails("attribute is damaged", call, program=good[:-100])
    fails("attribute is damaged", call, program=good[:999] + bytes([good[999] ^ 1]) + good[1000:])
    fails("holds 0 where 1 to", call, program=encoded(rows_per_block=0))
    fails("holds 0 where 1 to", call, program=encoded(row_bytes=(32, 8, 0)))
    fails("has a cluster that spans rows", call, program=encoded(cluster=2))
    fails("starts with a dependent launch", call, program=encoded(dependent=True))
    fails("has 2 buffers, but its program takes 3", call, shapes=[(1000, 2)], program=good)
    fails("buffer 0 has 1000 rows of 28 bytes.*rows of 32", call, X[:, :7], program=good)
    fails("buffer 2 has 999 rows", call, shapes=[(1000, 2), (999, 2)], program=good)
    fails("more blocks .* than a grid holds", call, program=encoded(blocks_per_row=2**31 - 1))
    square, aliased = np.ones((1000, 8), np.int32), encoded((32, 32, 8))
    results = [jax.ShapeDtypeStruct(shape, np.int32) for shape in ((1000, 8), (1000, 2))]
    in_place = jax.ffi.ffi_call(bridge.TARGET, results, input_output_aliases={0: 0})
    fails("buffer 1, a result, overlaps buffer 0", in_place, square, program=aliased)
    return call(program=good)[1].tolist()


def make_wrong_calls_on_the_cpu():
    emulator.install()
    make_wrong_calls()


def test_wrong_calls_launch_nothing():
    lines = with_fake_driver(make_wrong_calls_on_the_cpu)
    assert [line.split()[0] for line in lines] == ["load", "launch"]  # The last, right call.


@pytest.mark.gpu
def test_wrong_calls_on_the_gpu():
    assert make_wrong_calls() == [[0, 1]] * 1000
