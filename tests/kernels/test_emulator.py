"""The emulator's own checks, on a kernel whose PTX is spoiled on purpose."""

import os
import re

import jax
import pytest

import jax_topk
from kernels.toolchain.cache import CACHE
from tests.support import coverage, inputs

FAULTS = {  # The message, and a pattern with its replacement.
    "two warps race": (r"(st\.shared\S*) \[.*\]", r"\1 [__dynamic_shmem__0]"),
    "global access out of bounds": (r"(st\.global\S* \[%rd\d+)\]", r"\1+1073741824]"),
    "misaligned global access": (r"(st\.global\S* \[%rd\d+)\]", r"\1+1]"),
    "shared access out of bounds": (r"(st\.shared\S* \[%r\d+)\]", r"\1+1048576]"),
    "misaligned shared access": (r"(st\.shared\S* \[%r\d+)\]", r"\1+1]"),
}


@pytest.mark.parametrize("kernels", ["emulator"], indirect=True)
@pytest.mark.parametrize("fault", FAULTS)
def test_it_reports(kernels, fault, tmp_path, monkeypatch):
    case, arch = coverage.Case("float32", 3, 9000, 50), f"sm_{os.environ['FAKE_CAPABILITY'][:-1]}0"
    (tmp_path / arch).mkdir()
    for launch in case.plans(arch)[0].launches:
        path = f"{arch}/{launch.kernel.name}.ptx"
        (tmp_path / path).write_text(re.sub(*FAULTS[fault], (CACHE / path).read_text()))
    monkeypatch.setenv("FAKE_PTX", str(tmp_path))
    # The bridge loads a kernel once for each context.
    monkeypatch.setenv("FAKE_CONTEXT", str(100 + list(FAULTS).index(fault)))
    x = inputs.normal((case.rows, case.n))
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=fault):
        jax.block_until_ready(jax_topk.topk(x, case.k, True, implementation="cuda"))
