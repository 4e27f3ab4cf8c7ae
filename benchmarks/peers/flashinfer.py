"""FlashInfer's `TopKDispatch`: unsorted (its default), or sorted with ties to the lowest index."""

import ctypes
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.grid import Shape
from benchmarks.peers import DIRECTORY

_LIBRARY = DIRECTORY / "flashinfer.so"
_STATE_BYTES = 1 << 20


def build() -> None:
    if _LIBRARY.exists():
        return
    try:
        data = metadata.distribution("flashinfer-python").locate_file("flashinfer/data")
    except metadata.PackageNotFoundError:
        sys.exit("FlashInfer's headers are missing: pip install --no-deps flashinfer-python==0.7.8")
    folders = ("include", "cccl/cub", "cccl/libcudacxx/include", "cccl/thrust")
    flags = [
        "-O3",
        "-std=c++17",
        "-arch=sm_90",
        "-shared",
        "-Xcompiler",
        "-fPIC",
        "--expt-relaxed-constexpr",
    ]
    source = Path(__file__).with_suffix(".cu")
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    includes = [f"-I{data}/{folder}" for folder in folders]
    subprocess.run(["nvcc", *flags, *includes, source, "-o", _LIBRARY], check=True)


@cache
def _entry() -> Any:
    return ctypes.CDLL(str(_LIBRARY)).TopK


def bind(shape: Shape, tensors: Sequence[Any], ordered: bool) -> Callable[[], None]:
    """`tensors` are (x, values, indices)."""
    x = tensors[0]
    state = x.new_zeros(_STATE_BYTES // x.element_size())

    def call() -> None:
        pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (*tensors, state)]
        if status := _entry()(*pointers, *shape, int(ordered), x.element_size()):
            raise RuntimeError(f"FlashInfer failed on {shape} with CUDA error {status}")

    return call
