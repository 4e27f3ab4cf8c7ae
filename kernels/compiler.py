"""Compiles one configuration for one architecture, and checks the result."""

import tempfile
import warnings
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from kernels.backward import Backward
from kernels.base import Kernel
from kernels.cubin import resources
from kernels.encoding import Format
from kernels.long_rows import LongRows
from kernels.maxima import Maxima
from kernels.short_rows import ShortRows
from kernels.specs import MOST_SHARED_BYTES, Spec

_CLASSES: dict[str, Any] = {
    "short": ShortRows,
    "long": LongRows,
    "maxima": Maxima,
    "backward": Backward,
}


class KernelRejected(Exception):
    """The kernel compiled to something that must not ship."""


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    symbol: str
    registers: int
    description: dict[str, Any]  # The manifest's entry, the same for every architecture.


def _assemble(kernel: Kernel, arch: str) -> tuple[bytes, str, str]:
    """The cubin, the PTX and the kernel's symbol."""
    with tempfile.TemporaryDirectory() as dump, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skip auto `preferred_smem_carveout`")  # Host code only.
        options = f"--gpu-arch {arch} --keep-cubin --keep-ptx --dump-dir {dump}"
        arguments = [kind(1) for kind in kernel.parameters().values()]
        result = cute.compile(kernel, Int32(1), *arguments, options=options)
        (symbol,) = result.kernel_info
        return result.__cubin__, result.__ptx__, symbol


def compile_kernel(spec: Spec, arch: str) -> Compiled:
    kernel: Kernel = _CLASSES[spec.family](spec, Format(spec.dtype, paired=arch != "sm_80"))
    kernel.kernel.set_name_prefix(f"jax_topk_{spec.name}")
    cubin, ptx, symbol = _assemble(kernel, arch)
    if resources(cubin).stack_bytes and kernel.resident_blocks != 1:
        kernel.resident_blocks = 1  # The assembler spilled to fit more blocks on an SM.
        cubin, ptx, symbol = _assemble(kernel, arch)
    sizes = {name: kind.width // 8 for name, kind in kernel.parameters().items()}
    check(cubin, sizes, kernel.shared_bytes)
    description = {**spec.fields(), **kernel.facts(), "parameters": list(sizes.items())}
    return Compiled(cubin, ptx, symbol, resources(cubin).registers, description)


def check(cubin: bytes, parameter_sizes: dict[str, int], shared_bytes: int) -> None:
    used = resources(cubin)
    if used.stack_bytes:
        raise KernelRejected(f"it spills {used.stack_bytes} bytes of registers to the stack")
    if used.parameter_sizes != list(parameter_sizes.values()):
        raise KernelRejected(
            f"it takes parameters of {used.parameter_sizes} bytes, but the manifest would "
            f"say {parameter_sizes}. The DSL drops a parameter that the kernel never reads."
        )
    if shared_bytes > MOST_SHARED_BYTES:
        raise KernelRejected(
            f"it needs {shared_bytes} bytes of shared memory; the limit is {MOST_SHARED_BYTES}"
        )
