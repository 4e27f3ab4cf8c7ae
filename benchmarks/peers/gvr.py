"""FlashInfer's port of TensorRT-LLM's GVR. It ships for Blackwell, and keeps that card's tuning."""

import ctypes
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.grid import Shape
from benchmarks.peers import DIRECTORY, native

_CALLS = DIRECTORY / "gvr.json"  # By shape: the kernel, and what gvr.cu passes to it.


def _export(shapes: Iterable[Shape], folder: Path) -> list[Path]:
    """Lets GVR's own planner choose, with its GPU queries answered for Hopper. Returns objects."""
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    sys.path.append(str(native.installed("flashinfer-python", "flashinfer/topk_varlen/kernels")))
    device, host = (import_module(f"gvr2_topk_{part}") for part in ("decode", "host"))

    def save(name: str, compile_kernel: Callable[[], Any]) -> str:
        name = re.sub(r"\W", "_", f"gvr_{name}")
        if not (folder / f"{name}.o").exists():
            compile_kernel().export_to_c(str(folder / f"{name}.o"), function_name=name)
        return name

    options = "--enable-tvm-ffi --gpu-arch sm_90a"
    vars(host).update(_sm_count=lambda: 132, _DECODE_PDL=False, _gate_first_call=lambda name: name)
    for module in (device, device.C):
        vars(module).update(_persist=save, _base_compile_opts=lambda *_, **__: options)
    calls = {}
    for rows, n, k in shapes:
        family, name, *groups = host._varlen_launcher(rows, n, k, n, 1, 1, hint_free=True)
        numbers = [list(map(int, it if isinstance(it, tuple) else [it])) for it in groups]
        tensors = ("xiiw", "l") if family == "main" else ("xili",)
        pattern = "".join(a + "#" * len(b) for a, b in zip(tensors, numbers, strict=True))
        constants = [number for group in numbers for number in group]
        calls[str(Shape(rows, n, k))] = name, pattern, constants, host.workspace_bytes() // 4
    _CALLS.write_text(json.dumps(calls))
    return sorted(folder.glob("*.o"))


def build(shapes: Iterable[Shape]) -> None:
    def flags(folder: str) -> list[Any]:
        served = (it for it in shapes if it.k in (512, 1024, 2048))
        return native.dsl_flags(_export(served, Path(folder)))

    with tempfile.TemporaryDirectory() as folder:
        native.build("gvr", "gvr.cu", partial(flags, folder))


def bind(shape: Shape, x: Any, indices: Any, lengths: Any) -> Callable[[], None] | None:
    """It takes float32 alone."""
    call = json.loads(_CALLS.read_text()).get(str(shape))
    if call is None or x.element_size() != 4:
        return None
    name, pattern, constants, words = call
    kernel = native.library("gvr")[f"__tvm_ffi_{name}"]
    numbers = (ctypes.c_int * len(constants))(*constants)
    tensors = x, indices, lengths, indices.new_zeros(words)
    return native.bind("gvr", "Select", kernel, pattern.encode(), numbers, *tensors, words, *shape)
