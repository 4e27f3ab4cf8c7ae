"""A damaged installation names the cause and the remedy, and never gives a wrong answer."""

import ctypes
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import build_kernels
import jax_topk
from jax_topk import __main__ as command
from jax_topk._reference import oracle
from jax_topk._runtime import gpus, manifest
from kernels.toolchain import bridge
from kernels.toolchain.architectures import ARCHITECTURES
from tests.support import inputs, processes
from tests.support.reference import launches

X = inputs.normal((4, 256))


@pytest.fixture
def built(tmp_path, monkeypatch):
    """A copy of the built files, which the library then reads."""
    shutil.copytree(manifest.BUILT, tmp_path / "built")
    monkeypatch.setattr(manifest, "BUILT", tmp_path / "built")
    jax.clear_caches()
    yield tmp_path / "built"
    jax.clear_caches()


def each(pattern, damage):
    return lambda built: [damage(path) for path in built.glob(pattern)]


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


def rewrite(old, new):
    return each("manifest.json", lambda path: path.write_text(path.read_text().replace(old, new)))


def swap_for_another_kernel(path):
    shutil.copy(next(path.parent.glob("maxima_*")), path)


DAMAGE = {
    "missing cubin": (each("*/short_*", Path.unlink), "cubin .* is missing"),
    "truncated cubin": (each("*/short_*", truncate), "cubin .* is truncated or stale"),
    "stale cubin": (each("*/short_*", swap_for_another_kernel), "cubin .* is truncated or stale"),
    "missing manifest": (each("manifest.json", Path.unlink), "manifest .* is missing"),
    "truncated manifest": (each("manifest.json", truncate), "manifest .* is truncated"),
    "old manifest": (rewrite(f'"format": {manifest.FORMAT}', '"format": 0'), "is stale: format 0"),
    "other parameters": (rewrite('"if_clear"', '"if_unset"'), "stale: .* takes other parameters"),
    "other fields": (
        rewrite('"rows_per_block": ', '"rows": '),
        "stale: .* has no 'rows_per_block'",
    ),
    "other kernels": (rewrite('"bits": 32', '"bits": 0'), "stale: it has no .* kernel"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_files(built, name):
    damage, cause = DAMAGE[name]
    damage(built)
    with pytest.raises(ValueError, match=f"{cause}.*Reinstall jax_topk"):
        launches(partial(jax_topk.topk, k=8, implementation="cuda"), X)
    with pytest.warns(UserWarning, match=f"{cause}.*Reinstall jax_topk"):
        assert launches(partial(jax_topk.topk, k=8), X) == 0


def test_kernels_that_were_left_out_are_no_fault(built, capsys):
    build_kernels.main(["--archs", "none", "--output", str(built)])
    assert [path.name for path in built.iterdir()] == ["manifest.json"]
    with pytest.warns(UserWarning, match="left out of this installation on purpose"):
        assert launches(partial(jax_topk.topk, k=8), X) == 0
    assert command.main([]) == 0 and "on purpose" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_fallback_is_right_on_the_gpu(built):
    DAMAGE["truncated cubin"][0](built)
    with pytest.warns(UserWarning, match="truncated"):
        oracle.check_forward(X, 8, jax_topk.topk(X, 8))


def card(capability, kind="A card"):
    return SimpleNamespace(compute_capability=capability, device_kind=kind, core_count=100)


@pytest.mark.parametrize(
    ("gpu", "message"),
    [
        (card("7.5", "Tesla T4"), "Tesla T4 is sm_75, but the cubins are for sm_.*JAX_TOPK_ARCHS"),
        (card("8.7", "Orin"), "Orin is sm_87, a Tegra chip"),
        (card("10.1", "Thor"), "Thor is sm_101, a Tegra chip"),
    ],
)
def test_a_gpu_with_no_cubin(built, gpu, message, monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda: [gpu])
    with pytest.warns(UserWarning, match=message):
        assert launches(partial(jax_topk.topk, k=8), X) == 0


def test_a_display_card_does_not_turn_off_the_kernels(built, monkeypatch):
    arch = next(iter(manifest.installed().architectures))
    monkeypatch.setattr(gpus, "visible", lambda: [card("6.1"), card(f"{arch[3:-1]}.0")])
    assert launches(partial(jax_topk.topk, k=8), X) == 1


@pytest.mark.parametrize(
    ("capability", "arch"),
    [("8.9", "sm_80"), ("9.0", "sm_90"), ("10.3", "sm_100"), ("12.0", "sm_120")],
)
def test_a_gpu_gets_its_own_architecture_alone(capability, arch):
    every = manifest.Manifest({name: {"cuda": 12} for name in ARCHITECTURES}, ())
    assert gpus.architectures(every, [card(capability)]) == [arch]


def test_a_driver_that_is_too_old_for_the_cubins(built, monkeypatch):
    rewrite('"cuda": 12', '"cuda": 13')(built)
    arch = next(iter(manifest.installed().architectures))
    monkeypatch.setattr(gpus, "visible", lambda: [card(f"{arch[3:-1]}.0")])
    monkeypatch.setattr(gpus, "driver_cuda", lambda: (12, 8))
    message = f"cubins for {arch} need an NVIDIA driver for CUDA 13, .* CUDA 12.8. .*R580"
    with pytest.warns(UserWarning, match=message):
        assert launches(partial(jax_topk.topk, k=8), X) == 0
    with pytest.raises(ValueError, match=message):
        launches(partial(jax_topk.topk, k=8, implementation="cuda"), X)
    monkeypatch.setattr(gpus, "driver_cuda", lambda: (13, 0))
    assert launches(partial(jax_topk.topk, k=8, implementation="cuda"), X) == 1


@pytest.mark.gpu
def test_the_driver_tells_its_version():
    major, minor = gpus.driver_cuda()
    assert f" {major}.{minor} " in subprocess.check_output(["nvidia-smi"], text=True)


def test_a_missing_bridge(tmp_path):
    skipped = shutil.ignore_patterns("bridge.so")
    shutil.copytree(Path(jax_topk.__file__).parent, tmp_path / "jax_topk", ignore=skipped)
    output = processes.finish(processes.start(["-m", "jax_topk"], PYTHONPATH=str(tmp_path)), 1)
    assert "the bridge does not load" in output and "Reinstall jax_topk" in output


def lower_with_a_rejected_bridge():
    if os.environ.get("JAX_PLATFORMS") == "cpu":  # The CPU judges a handler as the GPU would.
        handler = ctypes.CDLL(str(manifest.BUILT / "bridge.so")).JaxTopkExecuteV2
        jax.ffi.register_ffi_target("stand_in", jax.ffi.pycapsule(handler), platform="cpu")
    assert jax_topk.topk(jax.device_put(X, jax.devices("cpu")[0]), 8)[1].shape == (4, 8)
    assert jax.numpy.ones(3).sum() == 3  # Every back end has started.
    with pytest.warns(UserWarning, match="does not accept the FFI version.*Upgrade jax_topk"):
        print(launches(partial(jax_topk.topk, k=8), X), "launches")


def test_a_jaxlib_that_rejects_our_ffi_version(device, tmp_path):
    shutil.copytree(Path(jax_topk.__file__).parent, tmp_path / "jax_topk")
    headers = shutil.copytree(bridge.ffi_headers() / "xla" / "ffi", tmp_path / "xla" / "ffi")
    api = headers / "api" / "c_api.h"
    api.write_text(re.sub(r"(define XLA_FFI_API_MINOR) \d+", r"\1 0", api.read_text()))
    output, flags = tmp_path / "jax_topk" / "_built" / "bridge.so", ["-O0", f"-I{tmp_path}"]
    bridge.compile_source(bridge.SOURCES / "bridge.cc", output, [*bridge.LIBRARY, *flags])
    path = f"{tmp_path}:{Path(__file__).parents[2]}"
    environment = {"PYTHONPATH": path, **processes.on(device)}
    assert "0 launches" in processes.call(lower_with_a_rejected_bridge, **environment)


def test_a_jax_that_is_too_old():
    script = (
        "import jax; jax.__version_info__, jax.__version__ = (0, 9, 1), '0.9.1'; import jax_topk"
    )
    output = processes.finish(processes.start(["-c", script]), 1)
    assert "needs jax 0.9.2 or later, but found 0.9.1. Upgrade it" in output


@pytest.mark.parametrize(
    "removal",
    ["del pe.dce_rules", "del jax.interpreters.partial_eval; sys.modules[pe.__name__] = None"],
)
def test_a_jax_without_rules_for_dead_code(removal):
    script = (
        f"import sys, jax; from jax.interpreters import partial_eval as pe; {removal}; "
        "import jax_topk; print(jax.jit(lambda x: jax_topk.topk(x, 2)[1])(jax.numpy.arange(5.0)))"
    )
    assert processes.finish(processes.start(["-c", script], JAX_PLATFORMS="cpu")) == "[4 3]\n"


def test_importing_starts_nothing():
    """Setting the device count fails once a back end has started."""
    script = (
        "import sys, jax, jax_topk; jax.config.update('jax_num_cpu_devices', 3); "
        "print('cutlass' in sys.modules, 'libcuda.so' in open('/proc/self/maps').read())"
    )
    assert processes.finish(processes.start(["-c", script])).split() == ["False", "False"]


def test_the_command_reports_damage(built, capsys):
    DAMAGE["missing cubin"][0](built)
    assert command.main([]) == 1
    assert "is missing or unreadable" in capsys.readouterr().err
