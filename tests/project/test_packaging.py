"""What an installation asks for, on each kind of machine. `.ci/run` does the real installs."""

import os
import platform
import shutil
import subprocess
import sys
import tomllib
from itertools import chain

import pytest

import build_backend
from benchmarks.pages import ROOT
from kernels.toolchain.assembler import ASSEMBLERS


@pytest.fixture
def requirements(monkeypatch):
    def on(system="Linux", machine="x86_64", python=(3, 12), glibc="2.28", archs=""):
        monkeypatch.setenv("JAX_TOPK_ARCHS", archs)
        with monkeypatch.context() as patch:
            patch.setattr(platform, "system", lambda: system)
            patch.setattr(platform, "machine", lambda: machine)
            patch.setattr(platform, "libc_ver", lambda: ("glibc", glibc))
            patch.setattr(sys, "version_info", python)
            return " ".join(build_backend.get_requires_for_build_wheel())

    return on


@pytest.mark.parametrize("host", [{}, {"machine": "aarch64", "python": (3, 14), "archs": "all"}])
def test_linux_compiles_the_kernels(requirements, host):
    assert "nvidia-cutlass-dsl" in requirements(**host)


@pytest.mark.parametrize(
    ("archs", "assemblers"),
    [
        ("sm_90", []),
        ("sm_80,sm_90", ["nvidia-cuda-nvcc-cu12"]),
        ("sm_120", ["nvidia-cuda-nvcc"]),
        ("all", ["nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"]),
    ],
)
def test_a_build_fetches_only_the_assemblers_of_its_architectures(requirements, archs, assemblers):
    names = [it.partition("==")[0] for it in requirements(archs=archs).split()]
    assert [it for it in names if "nvcc" in it] == assemblers


def test_an_unknown_architecture_stops_the_installation(requirements):
    with pytest.raises(SystemExit, match="JAX_TOPK_ARCHS or --archs is 'sm_75'"):
        requirements(archs="sm_75")


def test_the_extras_have_the_assemblers_that_the_build_asks_for():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert ASSEMBLERS["sm_80"].requirement in extras["kernels"]
    assert {ASSEMBLERS[it].requirement for it in ("sm_100", "sm_120")} == set(extras["blackwell"])


@pytest.mark.parametrize(
    "host",
    [
        {"archs": "none"},
        {"archs": "none", "python": (3, 15)},
        {"system": "Darwin", "machine": "arm64", "python": (3, 15)},
        {"system": "Windows", "machine": "AMD64"},
        {"machine": "ppc64le"},
    ],
    ids=str,
)
def test_the_plain_package_needs_nothing(requirements, host):
    assert requirements(**host) == ""


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        ({"python": (3, 15)}, "Python 3.15"),
        ({"glibc": "2.27"}, "without glibc 2.28"),
        ({"system": "Darwin", "machine": "arm64", "archs": "sm_90"}, "Darwin on arm64"),
    ],
)
def test_an_obstacle_is_named_with_both_remedies(requirements, host, cause):
    with pytest.raises(SystemExit, match=f"{cause}.*JAX_TOPK_ARCHS=none.*install a wheel"):
        requirements(**host)


def test_every_requirement_of_jax_has_the_same_lower_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *chain(*project["optional-dependencies"].values())]
    assert [it.partition(">=")[2] for it in wanted if it.startswith("jax")] == ["0.9.2"] * 3


@pytest.mark.parametrize(
    ("gpus", "extra", "archs"),
    [
        ("7.0, 580.65.06", "[cuda12]", "none"),  # A V100.
        ("7.5, 580.65.06", "[cuda13]", "none"),
        ("9.0, 570.86.15", "[cuda12]", "default"),
        ("12.0, 580.65.06\n6.1, 580.65.06", "[cuda12]", "default"),
        ("10.0, 590.44\n10.0, 590.44", "[cuda13]", "default"),
        (None, "", "none"),
    ],
)
def test_the_example_installs_the_plugin_that_the_gpus_can_run(gpus, extra, archs, tmp_path):
    tools = tmp_path / ".venv" / "bin"
    tools.mkdir(parents=True)
    report = 'echo "$* ${JAX_TOPK_ARCHS:-default}"'
    scripts = {"pip": "", "python": report, "nvidia-smi": f"echo '{gpus}'" if gpus else "false"}
    for name, line in scripts.items():
        (tools / name).write_text(f"#!/bin/sh\n{line}\n")
        (tools / name).chmod(0o755)
    command, path = [shutil.copy(ROOT / "run", tmp_path), "example"], f"{tools}:{os.defpath}"
    printed = subprocess.check_output(command, env={"PATH": path}, text=True)
    assert printed.splitlines()[0].endswith(f"--editable {tmp_path}{extra} {archs}")
