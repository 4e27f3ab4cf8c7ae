"""`python -m jax_topk`."""

import re

import jax
import pytest

from jax_topk import __main__ as command
from jax_topk import _self_check
from jax_topk._reference import oracle
from jax_topk._runtime import manifest, program
from tests.support import processes


def report(*arguments, **environment):
    return processes.finish_quietly(processes.start(["-m", "jax_topk", *arguments], **environment))


def test_without_a_gpu_it_says_so_and_still_explains():
    output = report("--shape", 2, 2, 2**20, "-k", 50, JAX_PLATFORMS="cpu")
    assert f"jax {jax.__version__}" in output and re.search(r"built: \d+ kernels for sm_", output)
    assert "check: not run. JAX finds no NVIDIA GPU" in output
    assert re.search(r"forward: maxima_b16\w+, then long_b16\w+, with \d+ bytes", output)


def test_it_says_why_no_kernel_would_run():
    output = report("--shape", 9000, "-k", 50, "--dtype", "float64", JAX_PLATFORMS="cpu")
    assert "forward: plain JAX, because the kernels take dtypes of up to 32 bits" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-k 3", "go together"),
        ("--shape 4 -k 5", "k from 1 to the last size, 4"),
        ("--shape 4 -k 1 --dtype nope", "not a dtype"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu_it_checks_and_times():
    output = report("--shape", 16384, 256, "-k", 8)
    assert "check: 78 of 78 cases match" in output and "forward: short_b16_256_8" in output
    assert re.search(r"time: jax_topk [\d.]+ us, lax.top_k [\d.]+ us", output)


def test_the_check_can_fail(kernels, monkeypatch):
    stable = oracle.indices
    monkeypatch.setattr(oracle, "indices", lambda *arguments: stable(*arguments)[..., ::-1])
    cases = {name: it for name, it in _self_check._CASES.items() if "giant" not in name}
    monkeypatch.setattr(_self_check, "_CASES", cases)
    failed = _self_check.run(["bfloat16"])
    assert len(failed) == 10 and all(it.startswith("topk") for it in failed)


def test_the_check_reaches_every_kind_of_kernel(kernels, monkeypatch):
    kinds, image = set(), program._image
    monkeypatch.setattr(
        program, "_image", lambda it, arch: kinds.add(it["kind"]) or image(it, arch)
    )
    jax.clear_caches()
    assert _self_check.run(["float32"]) == []
    built = {kernel["kind"] for kernel in manifest.installed().kernels}
    has_wgmma = kernels == "gpu" and jax.devices()[0].compute_capability == "9.0"
    assert kinds == built - (set() if has_wgmma else {"wgmma"})
