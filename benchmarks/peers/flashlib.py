"""flashlib's exact nearest neighbours. Triton compiles its kernels on first use."""

from collections.abc import Callable
from typing import Any


def bind(queries: Any, vectors: Any, k: int) -> Callable[[], None]:
    """The arrays are JAX's, each with an axis of clouds."""
    import torch
    from flashlib import flash_knn

    tensors = [torch.from_dlpack(it) for it in (queries, vectors)]

    def call() -> None:
        flash_knn(*tensors, k, backend="triton")
        torch.cuda.synchronize()

    call()
    return call
