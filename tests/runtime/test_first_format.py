"""Programs that were stored as `jax_topk_launch_v1`. Every later build must run them.

The exports have the CPU and CUDA platforms, and were serialized by jax 0.9.2. JAX may one day
refuse them for their age, so each `program` attribute is also kept bare.
"""

import lzma
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk._reference import oracle
from tests.runtime.test_bridge import (
    CAPABILITIES,
    launches_by_architecture,
    log_on_each_architecture,
)
from tests.support import inputs

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


def stored(name):
    return lzma.decompress((FIXTURES / f"{name}.xz").read_bytes())


def call(name, columns, *operands):
    results = [jax.ShapeDtypeStruct((len(operands[0]), width), dtype) for width, dtype in columns]
    run = jax.ffi.ffi_call("jax_topk_launch_v1", results)
    return jax.block_until_ready(run(*operands, program=stored(f"{name}.program")))


def run_bare_programs():
    """Returns a check of the results."""
    short, long = inputs.rows(19, 256, "bfloat16"), inputs.rows(3, 70001, "float32")
    operands = inputs.backward_operands(19, 256, 8, "bfloat16")
    routed = call("short", [(8, "bfloat16"), (8, "int32")], short)
    sampled = call("long", [(50, "float32"), (50, "int32"), (548, "float32")], long)
    (gradient,) = call("backward", [(256, "bfloat16")], *operands)

    def check():
        oracle.check_forward(short, 8, routed, with_softmax=True)
        oracle.check_forward(long, 50, sampled[:2])
        oracle.check_backward(gradient, *operands)

    return check


@pytest.mark.gpu
def test_bare_programs():
    run_bare_programs()()


def log_bare_programs():
    log_on_each_architecture(run_bare_programs)


def test_bare_programs_make_the_launches_that_they_always_did():
    expected = (FIXTURES / "launches.txt").read_text().splitlines()
    assert launches_by_architecture(log_bare_programs) == dict.fromkeys(CAPABILITIES, expected)


@pytest.mark.versions
def test_an_export_with_a_symbolic_batch_and_its_gradient(device):
    exported = jax.export.deserialize(bytearray(stored("short.export")))
    assert "@jax_topk_launch_v1" in exported.mlir_module()
    for rows in (1, 301):
        x, cotangent = inputs.normal((rows, 256), "bfloat16"), inputs.normal((rows, 8), "bfloat16")
        weights, pull_back, indices = jax.vjp(exported.call, x, has_aux=True)
        oracle.check_forward(x, 8, (weights, indices), with_softmax=True)
        oracle.check_backward(*pull_back(cotangent), cotangent, indices, weights)


@pytest.mark.versions
def test_an_export_with_scratch_and_its_export_in_turn(device):
    exported = jax.export.deserialize(bytearray(stored("long.export")))
    x = inputs.rows(3, 70001, "float32")
    again = jax.export.export(jax.jit(exported.call), disabled_checks=jax_topk.EXPORT_CHECKS)(x)
    for program in (exported, again):
        oracle.check_forward(x, 50, program.call(x))


@pytest.mark.gpu
def test_a_view_is_refused_or_right():
    """These programs have no barriers, so XLA may pass them a misaligned slice."""
    exported = jax.export.deserialize(bytearray(stored("long.export")))
    x = inputs.normal((4, 70001))
    try:
        result = jax.tree.map(np.asarray, jax.jit(lambda x: exported.call(x[1:]))(x))
    except jax.errors.JaxRuntimeError as error:
        assert "not aligned" in str(error) and "optimization_barrier" in str(error)
    else:
        oracle.check_forward(x[1:], 50, result)
