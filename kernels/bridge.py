"""Compiles the C++ bridge. It needs a C++17 compiler and jaxlib's headers, but no CUDA."""

import os
import shlex
import shutil
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

from kernels.cache import CACHE, digest, write_whole

SOURCES = Path(__file__).parents[1] / "jax_topk" / "csrc"
_FLAGS = ["-std=c++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]


def _ffi_headers() -> Path:
    spec = find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise RuntimeError("the bridge needs jaxlib's headers: pip install jaxlib==0.9.2")
    return Path(spec.origin).parent / "include"


def compile_library(source: Path, output: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(f"no C++ compiler named {compiler[0]!r}: install g++, or set CXX")
    includes = ["-isystem", str(_ffi_headers()), "-I", str(SOURCES)]
    linking = [f"-Wl,-soname,{output.name}", "-ldl", "-pthread"]
    command = [*compiler, *_FLAGS, *includes, str(source), "-o", str(output), *linking]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")


def build(output: Path) -> None:
    inputs = [*sorted(SOURCES.iterdir()), Path(__file__), _ffi_headers() / "xla/ffi/api/c_api.h"]
    cached = CACHE / f"bridge-{digest(*(path.read_bytes() for path in inputs))[:16]}.so"
    if not cached.exists():
        with tempfile.TemporaryDirectory() as scratch:
            compile_library(SOURCES / "bridge.cc", Path(scratch) / "bridge.so")
            write_whole(cached, (Path(scratch) / "bridge.so").read_bytes())
    write_whole(output / "bridge.so", cached.read_bytes())
