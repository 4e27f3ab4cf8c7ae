"""The build: its choices, its checks, and what it trusts from an earlier run."""

import json
import os
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import build_kernels
import jax_topk
from jax_topk import _plans
from jax_topk._plans.target import Target
from jax_topk._reference import oracle
from jax_topk._runtime import manifest
from kernels.toolchain import architectures, assembler, bridge, cache, cubin
from kernels.topk.long import MaximaSpec
from kernels.topk.short import ShortSpec
from kernels.topk.short.configurations import fit
from tests import sanitize
from tests.support import inputs

needs_dsl = pytest.mark.skipif(not find_spec("cutlass"), reason="needs the `kernels` extra")
SMALL = MaximaSpec(32, 64, 1)


@pytest.mark.parametrize(
    ("reported", "expected"),
    [("8.9\n9.0\n9.0", ["sm_80", "sm_90"]), ("12.0", ["sm_120"]), ("7.5", None), (None, None)],
)
def test_the_default_is_the_visible_gpus_or_else_all(reported, expected, tmp_path, monkeypatch):
    if reported:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{reported}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert architectures.default() == (expected or ["sm_80", "sm_90", "sm_100", "sm_120"])


def test_the_environment_chooses_architectures_and_fits(monkeypatch):
    calls = []
    monkeypatch.setattr(build_kernels, "build", lambda *arguments: calls.append(arguments[:2]))
    monkeypatch.setenv("JAX_TOPK_ARCHS", "sm_120, sm_80")
    monkeypatch.setenv("JAX_TOPK_FITS", "float16:96:3")
    build_kernels.main(["--fit", "float32:48:2"])
    assert calls == [(["sm_80", "sm_120"], ["float16:96:3", "float32:48:2"])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--archs sm_75", "give 'all' or some of sm_80"),
        ("--fit int8:64:2", "a fit is dtype:N:k"),
        ("--fit float32:64", "a fit is dtype:N:k"),
        ("--fit float32:8192:2", "a fit needs"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(SystemExit, match=message):
        build_kernels.main(arguments.split())


def test_no_cpp_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler named 'no-such-compiler'"):
        bridge.compile_source(tmp_path / "a.cc", tmp_path / "a.so")


def test_the_bridge_is_rebuilt_for_another_compiler_or_platform(monkeypatch):
    source = bridge.SOURCES / "bridge.cc"
    keys = {bridge.cache_key(source, ())}
    monkeypatch.setenv("CXX", "c++ -DOTHER")
    keys.add(bridge.cache_key(source, ()))
    monkeypatch.setattr(bridge.platform, "machine", lambda: "other")
    assert len(keys | {bridge.cache_key(source, ())}) == 3


def test_cubins_are_rebuilt_for_another_cuda_flavour_of_the_dsl(monkeypatch):
    def fingerprint(*names):
        installed = [SimpleNamespace(name=name, version="4.9.0") for name in names]
        monkeypatch.setattr(cache.metadata, "distributions", lambda: installed)
        return cache._fingerprint.__wrapped__(SMALL.source)

    usual = "nvidia-cutlass-dsl", "nvidia_cutlass_dsl_libs_cu12"
    assert fingerprint(*usual) == fingerprint("numpy", *usual)
    assert fingerprint(*usual) != fingerprint(*usual, "nvidia-cutlass-dsl-libs-cu13")


def test_a_kernel_depends_on_all_that_it_imports():
    files = {str(it.relative_to(cache.ROOT)) for it in cache.sources("kernels.topk.long.maxima")}
    direct, indirect = "kernels/topk/long/rows.py", "kernels/primitives/dsl/ptx.py"
    assert {direct, indirect, "kernels/encoding.py"} <= files


def test_a_profile_shows_the_kernels_own_name():
    """The sanitizers select kernels by its prefix, and report no errors for one that they skip."""
    for kernel in manifest.installed().kernels:
        symbols = {it["symbol"] for it in kernel["cubins"].values()}
        assert symbols == {f"{sanitize.PREFIX}{kernel.name}_0"}


def check_assembler(arch, image):
    """ptxas 12.8 to 13.2 can emit wrong code. Only sm_90's machine code is tested on a GPU."""
    release = cubin.assembler_release(image)
    assert release >= (12, 0) and (arch == "sm_90" or not (12, 8) <= release < (13, 3))
    assert arch != "sm_80" or release[0] == 12  # It keeps to driver R525.
    return release


def test_the_assembler_of_every_installed_cubin():
    built = manifest.installed()
    for arch, limits in built.architectures.items():
        images = [kernel.cubin(arch) for kernel in built.kernels if arch in kernel["cubins"]]
        releases = {check_assembler(arch, image) for image in images}
        assert [release[0] for release in releases] == [limits["cuda"]]


@needs_dsl
@pytest.mark.parametrize("arch", assembler.ASSEMBLERS)
def test_the_assembler_of_each_architecture(arch):
    pinned = assembler.ASSEMBLERS[arch]
    if not any(metadata.distributions(name=pinned.package)):
        pytest.skip(f"needs {pinned.requirement}")
    assert not any(cache.compile_missing([(SMALL, arch)]).values())
    release = check_assembler(arch, (cache.CACHE / arch / f"{SMALL.name}.cubin").read_bytes())
    assert pinned.version.startswith("{}.{}.".format(*release))


def test_an_assembler_of_another_version_is_refused(monkeypatch, tmp_path):
    other = assembler.Assembler("nvidia-cuda-nvcc-cu12", "12.0.0")
    monkeypatch.setitem(assembler.ASSEMBLERS, "sm_80", other)
    with pytest.raises(SystemExit, match=r"pip install nvidia-cuda-nvcc-cu12==12\.0\.0"):
        build_kernels.main(["--archs", "sm_80", "--output", str(tmp_path)])


@pytest.mark.parametrize("dtype", inputs.DTYPES[:2])
def test_every_fit_has_a_configuration_that_holds_it(dtype):
    for n in (1, 5, 24, 96, 100, 192, 640, 1000, 1536, 3000, 4096):
        for k in {min(n, k) for k in (1, 6, 22, 128, 512)}:
            spec = fit(f"{dtype}:{n}:{k}")
            assert spec.flaw() is None and spec.n >= n and spec.k >= k


@needs_dsl
@pytest.mark.parametrize("kernels", ["emulator"], indirect=True)
def test_fits_are_built_chosen_and_right(kernels, tmp_path, monkeypatch):
    sizes = [(2, 1), (24, 22), (192, 6), (438, 304), (640, 128), (3000, 1), (3000, 512)]
    fits = {(d, n, k): fit(f"{d}:{n}:{k}") for d in inputs.DTYPES[:2] for n, k in sizes}
    specs = [*fits.values(), ShortSpec(16, 256, 8, 4)]
    arch = f"sm_{os.environ['FAKE_CAPABILITY']}"
    assert not any(cache.compile_missing((it, arch) for it in specs).values())
    cache.publish(specs, [arch], tmp_path)
    monkeypatch.setattr(manifest, "BUILT", tmp_path)
    for (dtype, n, k), spec in fits.items():
        plan = _plans.select(_plans.Problem(dtype, n, k), Target(manifest.installed(), arch), 999)
        assert plan.launches[0].kernel.name == spec.name
        x = inputs.rows(999 if k > 64 else 33, n, dtype)
        oracle.check_forward(x, k, jax_topk.topk(x, k, implementation="cuda"))


@needs_dsl
def test_only_what_changed_or_was_cut_short_is_redone(tmp_path):
    jobs = [(MaximaSpec(32, 64, loads), "sm_90") for loads in (1, 2, 3, 4)]
    assert cache.compile_missing(jobs, tmp_path) == dict.fromkeys(jobs)
    assert cache.compile_missing(jobs, tmp_path) == {}

    cut, unrecorded, outdated = (tmp_path / "sm_90" / spec.name for spec, _ in jobs[:3])
    cut.with_suffix(".cubin").write_bytes(cut.with_suffix(".cubin").read_bytes()[:99])
    unrecorded.with_suffix(".json").write_text('{"finger')
    record = json.loads(outdated.with_suffix(".json").read_text())
    outdated.with_suffix(".json").write_text(json.dumps({**record, "fingerprint": "old sources"}))
    assert cache.compile_missing(jobs, tmp_path) == dict.fromkeys(jobs[:3])


@needs_dsl
def test_an_interrupted_publish_leaves_no_manifest(tmp_path):
    cache.compile_missing([(SMALL, "sm_90")])
    cache.publish([SMALL], ["sm_90"], tmp_path)
    with pytest.raises(RuntimeError, match="run it again"):
        cache.publish([SMALL, MaximaSpec(32, 32, 7)], ["sm_90"], tmp_path)
    with pytest.raises(manifest.NoKernel, match="is missing"):
        manifest.load(tmp_path)


@needs_dsl
def test_a_kernel_that_spills_is_rejected(tmp_path):
    greedy = (MaximaSpec(32, 1024, 96), "sm_90")
    assert "spills" in str(cache.compile_missing([greedy], tmp_path)[greedy])


@needs_dsl
def test_parameters_that_differ_from_the_manifest_are_rejected():
    from kernels.toolchain import compiler

    kernel = manifest.installed().only("maxima", 32)
    image, sizes = kernel.cubin(next(iter(kernel["cubins"]))), dict(kernel["parameters"])
    compiler.check(image, sizes, 0, 1)
    with pytest.raises(compiler.KernelRejected, match="but the manifest would say"):
        compiler.check(image, {**sizes, "n": 4}, 0, 1)
    with pytest.raises(compiler.KernelRejected, match="bytes of shared memory"):
        compiler.check(image, sizes, 2, 1)
