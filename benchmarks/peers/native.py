"""Compiles a peer's C entry point against the headers in its PyPI package, and calls it."""

import ctypes
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.peers import DIRECTORY

_FLAGS = (
    "-O3 -w -DNDEBUG -gencode=arch=compute_90a,code=sm_90a --expt-relaxed-constexpr "
    "--expt-extended-lambda -shared -Xcompiler -fPIC -Xlinker -s -Xfatbin -compress-all"
)


class Refused(RuntimeError):
    """A peer does not take this call."""


def installed(package: str, path: str) -> Path:
    try:
        return Path(str(metadata.distribution(package).locate_file(path)))
    except metadata.PackageNotFoundError:
        sys.exit(f"The peers need {package}. docs/performance.md says how to install it.")


def flashinfer_flags() -> list[str]:
    data = installed("flashinfer-python", "flashinfer/data")
    folders = ("include", "cccl/cub", "cccl/libcudacxx/include", "cccl/thrust")
    return ["-std=c++17", *(f"-I{data / folder}" for folder in folders)]


def tvm_flags() -> list[str]:
    """Also puts the library beside the peers, so that they run where it is not installed."""
    package = installed("apache-tvm-ffi", "tvm_ffi")
    shutil.copy(package / "lib" / "libtvm_ffi.so", DIRECTORY)
    return [f"-I{package}/include", f"-L{DIRECTORY}", "-ltvm_ffi", "-Xlinker", "-rpath=$ORIGIN"]


def dsl_flags(objects: Sequence[Path]) -> list[Any]:
    """Links in kernels that the CuTe DSL has exported, so that they run without the DSL."""
    runtime = "nvidia_cutlass_dsl/cu12/lib/libcuda_dialect_runtime_static.a"
    return ["-std=c++17", *objects, installed("nvidia-cutlass-dsl", runtime), *tvm_flags()]


def sglang_flags() -> list[str]:
    jit = installed("sglang", "sglang/kernels/jit")
    return ["-std=c++20", "-DSGL_CUDA_ARCH=900", f"-I{jit}/include", f"-I{jit}/csrc", *tvm_flags()]


def build(name: str, source: str, flags: Callable[[], Sequence[Any]]) -> None:
    output = DIRECTORY / f"{name}.so"
    if not output.exists():
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        command: list[Any] = ["nvcc", *_FLAGS.split(), Path(__file__).with_name(source), *flags()]
        subprocess.run([*command, "-o", output], check=True)


@cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(DIRECTORY / f"{name}.so"))


def bind(name: str, symbol: str, *arguments: Any) -> Callable[[], None]:
    """A call that waits for the GPU. Tensors are passed as their addresses."""

    def call() -> None:
        raw = (
            ctypes.c_void_p(it.data_ptr()) if hasattr(it, "data_ptr") else it for it in arguments
        )
        if status := library(name)[symbol](*raw):
            raise Refused(f"{symbol} of {name} failed with status {status}")

    return call
