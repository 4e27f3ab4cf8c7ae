"""A damaged installation names the cause and the remedy, and never gives a wrong answer."""

import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jax_topk
from jax_topk import __main__ as command
from jax_topk import _lowering, _manifest, _oracle
from tests import inputs, processes
from tests.reference import launches

X = inputs.normal((4, 256))


@pytest.fixture
def built(tmp_path, monkeypatch):
    """A copy of the built files, which the library then reads."""
    shutil.copytree(_manifest.BUILT, tmp_path / "built")
    monkeypatch.setattr(_manifest, "BUILT", tmp_path / "built")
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
    "old manifest": (rewrite('"format": 1', '"format": 0'), "is stale: format 0"),
    "other parameters": (rewrite('"smallest"', '"largest"'), "stale: .* takes other parameters"),
    "other fields": (
        rewrite('"rows_per_block": ', '"rows": '),
        "stale: .* has no 'rows_per_block'",
    ),
    "other kernels": (rewrite('"dtype": "float32"', '"dtype": "x"'), "stale: it has no .* kernel"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damaged_files(built, name):
    damage, cause = DAMAGE[name]
    damage(built)
    with pytest.raises(ValueError, match=f"{cause}.*Reinstall jax_topk"):
        launches(partial(jax_topk.topk, k=8, implementation="cuda"), X)
    with pytest.warns(UserWarning, match=f"{cause}.*Reinstall jax_topk"):
        assert launches(partial(jax_topk.topk, k=8), X) == 0


@pytest.mark.gpu
def test_the_fallback_is_right_on_the_gpu(built):
    DAMAGE["truncated cubin"][0](built)
    with pytest.warns(UserWarning, match="truncated"):
        _oracle.check_forward(X, 8, jax_topk.topk(X, 8))


def test_a_gpu_with_no_cubin(built, monkeypatch):
    turing = SimpleNamespace(compute_capability="7.5", device_kind="Tesla T4")
    monkeypatch.setattr(_lowering, "visible_gpus", lambda: [turing])
    with pytest.warns(
        UserWarning, match="Tesla T4 is sm_75, but the cubins are for sm_.*JAX_TOPK_ARCHS"
    ):
        assert launches(partial(jax_topk.topk, k=8), X) == 0


@pytest.mark.parametrize(
    ("capability", "arch"),
    [("8.9", "sm_80"), ("9.0", "sm_90"), ("10.3", "sm_100"), ("12.0", "sm_120")],
)
def test_a_gpu_gets_its_own_architecture_alone(capability, arch):
    manifest = _manifest.Manifest(("sm_80", "sm_90", "sm_100", "sm_120"), ())
    gpu = SimpleNamespace(compute_capability=capability)
    assert _lowering.architectures(manifest, [gpu]) == [arch]


def test_a_missing_bridge(tmp_path):
    skipped = shutil.ignore_patterns("bridge.so")
    shutil.copytree(Path(jax_topk.__file__).parent, tmp_path / "jax_topk", ignore=skipped)
    output = processes.finish(processes.start(["-m", "jax_topk"], PYTHONPATH=str(tmp_path)), 1)
    assert "the bridge does not load" in output and "Reinstall jax_topk" in output


def test_a_jax_that_is_too_old():
    script = (
        "import jax; jax.__version_info__, jax.__version__ = (0, 9, 1), '0.9.1'; import jax_topk"
    )
    output = processes.finish(processes.start(["-c", script]), 1)
    assert "needs jax 0.9.2 or later, but found 0.9.1. Upgrade it" in output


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
