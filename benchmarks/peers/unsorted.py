"""The libraries that select indices in any order: SGLang, DeepSelect, GVR, CUB and FlashInfer."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.grid import Shape
from benchmarks.peers import gvr, native, sampled

_SGLANG = ["-DSGL_TOPK_MODE=1", "-DSGL_TOPK_V2_MAX_C16_OCC1=6"]  # Exact mode, and an H200's limit.
# The bytes per element and the largest k of each variant in deepselect.cu.
_DEEPSELECT = [(2, 512)] * 3 + [(2, 4096)] + [(2, 1024)] * 3 + [(4, 512), (4, 4096)]


def _deepselect_flags() -> list[str]:
    vendor = native.installed("sglang", "sglang/kernels/jit/csrc/deep_select/vendor")
    cutlass = native.installed("flashinfer-python", "flashinfer/data/cutlass/include")
    tuning = ["--use_fast_math", "--ftz=false", "-Xptxas=--register-usage-level=10"]
    folders = vendor, vendor / "3rdparty/kerutils/include", cutlass
    return ["-std=c++20", *tuning, *(f"-I{folder}" for folder in folders)]


def build(shapes: Iterable[Shape]) -> None:
    native.build("sglang_4", "sglang_topk.cu", lambda: [*native.sglang_flags(), *_SGLANG])
    half = [*_SGLANG, "-DSGL_TOPK_SCORE_BF16"]
    native.build("sglang_2", "sglang_topk.cu", lambda: [*native.sglang_flags(), *half])
    native.build("sglang_short", "sglang_short.cu", lambda: [*native.sglang_flags(), *_SGLANG])
    native.build("deepselect", "deepselect.cu", _deepselect_flags)
    native.build("cub", "cub.cu", native.flashinfer_flags)
    gvr.build(shapes)
    sampled.build()


def variants(shape: Shape, x: Any, indices: Any) -> Iterator[tuple[str, Callable[[], None]]]:
    """Each peer's ways to fill `indices`. DeepSelect pads each row to a multiple of 16."""
    rows, n, k = shape
    size = x.element_size()
    zeros = indices.new_zeros(rows)
    lengths = zeros + n
    scratch = indices.new_zeros(1 << 24)
    values = x.new_empty(rows, k)
    yield (
        "CUB",
        native.bind("cub", "Select", x, indices, values, scratch, scratch.nbytes, *shape, size),
    )
    if k <= 2048:
        yield "SGLang", native.bind(f"sglang_{size}", "Prefill", x, indices, lengths, zeros, *shape)
    if k <= 2048 and size == 4:
        plan = indices.new_zeros(rows + 1, 2)
        native.bind("sglang_4", "PlanDecode", lengths, plan, rows)()
        yield "SGLang", native.bind("sglang_4", "Decode", x, indices, lengths, plan, *shape)
    if k <= 2048 and size == 2 and n <= 16384:
        yield "SGLang", native.bind("sglang_short", "Select", x, indices, lengths, zeros, *shape)
    if call := gvr.bind(shape, x, indices, lengths):
        yield "GVR", call
    if call := sampled.bind(shape, x, indices, lengths, zeros):
        yield "FlashInfer sampled", call
    for variant, (element_bytes, most_k) in enumerate(_DEEPSELECT):
        if size == element_bytes and k <= most_k:
            yield (
                "DeepSelect",
                native.bind("deepselect", "Select", variant, x, indices, -(-k // 16) * 16, *shape),
            )
