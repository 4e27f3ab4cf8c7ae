"""FlashInfer's sampled-threshold top-k for Hopper. It takes float32 alone, and k = 512."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.grid import Shape
from benchmarks.peers import flashinfer, native

_K = 512


def _flags(folder: Path) -> list[Any]:
    """Compiles it as FlashInfer does, with every size and pitch left to run time."""
    import cutlass
    from cutlass import cute

    def tensor(dtype: Any, axes: int, alignment: int = 4) -> Any:
        shape = tuple(cute.sym_int() for _ in range(axes))
        strides = (*(cute.sym_int64() for _ in range(axes - 1)), 1)
        return cute.runtime.make_fake_tensor(dtype, shape, strides, assumed_align=alignment)

    module = flashinfer.imported("topk_varlen.kernels.sampled_topk_sm90", "jit.cute_dsl_core")
    dtypes = cutlass.Int32, cutlass.Float32
    kernel = cute.compile(
        module._topk_host,
        *(tensor(it, 2, 16) for it in dtypes),  # Two views of the scores.
        *(tensor(cutlass.Int32, 1) for _ in ("starts", "lengths", "offsets")),
        *(tensor(it, 2) for it in dtypes),  # The indices, and values that it does not write.
        cutlass.Int32(0),
        cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True),
        False,  # It need not be deterministic.
        options="--enable-tvm-ffi --gpu-arch sm_90a",
    )
    kernel.export_to_c(str(folder / "sampled.o"), function_name="sampled")
    return native.dsl_flags([folder / "sampled.o"])


def build() -> None:
    with tempfile.TemporaryDirectory() as folder:
        native.build("sampled", "sampled.cu", partial(_flags, Path(folder)))


def bind(shape: Shape, x: Any, indices: Any, lengths: Any, zeros: Any) -> Callable[[], None] | None:
    if shape.k != _K or x.element_size() != 4 or shape.n % 4:
        return None
    return native.bind("sampled", "Select", x, indices, lengths, zeros, *shape)
