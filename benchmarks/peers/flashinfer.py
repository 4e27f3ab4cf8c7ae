"""FlashInfer's `TopKDispatch`: unsorted (its default), or sorted with ties to the lowest index."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest import mock

from benchmarks.grid import Shape
from benchmarks.peers import native

_STATE_BYTES = 1 << 20


def build() -> None:
    native.build("flashinfer", "flashinfer.cu", native.flashinfer_flags)
    native.build("flashinfer_sample", "flashinfer_sample.cu", _sampler_flags)


def _sampler_flags() -> list[str]:
    """The headers beside cuRAND's must not hide nvcc's own."""
    headers = native.installed("nvidia-curand", "nvidia/cu13/include")
    return [*native.flashinfer_flags(), f"-Xcompiler=-idirafter,{headers}"]


def imported(name: str, *unused: str) -> Any:
    """One of its modules, with stand-ins for torch and for its `unused` imports.

    The package's `__init__` files do not run, since they need all of its dependencies.
    """
    root = native.installed("flashinfer-python", "flashinfer")
    modules: dict[str, Any] = {f"flashinfer.{it}": mock.MagicMock() for it in unused}
    parts = name.split(".")
    for depth in range(len(parts)):
        package = ModuleType(".".join(["flashinfer", *parts[:depth]]))
        package.__path__ = [str(root.joinpath(*parts[:depth]))]
        modules[package.__name__] = package
    with mock.patch.dict(sys.modules, modules, torch=mock.MagicMock()):
        return import_module(f"flashinfer.{name}")


def bind(shape: Shape, tensors: Sequence[Any], ordered: bool) -> Callable[[], None]:
    """`tensors` are (x, values, indices)."""
    size = tensors[0].element_size()
    state = tensors[0].new_zeros(_STATE_BYTES // size)
    return native.bind("flashinfer", "TopK", *tensors, state, *shape, int(ordered), size)
