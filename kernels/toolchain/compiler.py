"""Compiles one configuration for one architecture, and checks the result."""

import pkgutil
import tempfile
import warnings
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from kernels.encoding import Format
from kernels.primitives.dsl.kernel import Kernel
from kernels.spec import Spec
from kernels.toolchain.architectures import ARCHITECTURES
from kernels.toolchain.assembler import ASSEMBLERS
from kernels.toolchain.cubin import resources

_compile = cute.compile[cute.DisableCuteExtCompile]  # No kernel needs those passes.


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
        result = _compile(kernel, Int32(1), *kernel.examples().values(), options=options)
        (symbol,) = result.kernel_info
        cubin, ptx = result.__cubin__, result.__ptx__
    if arch in ASSEMBLERS:
        cubin = ASSEMBLERS[arch].assemble(ptx, arch)
    return cubin, ptx, symbol


def compile_kernel(spec: Spec, arch: str) -> Compiled:
    limits = ARCHITECTURES[arch]
    kernel: Kernel = pkgutil.resolve_name(spec.source)(spec, Format(spec.bits, limits.paired))
    kernel.has_clusters = limits.clusters
    name = f"jax_topk_{spec.name}"  # The DSL appends "_0".
    kernel.kernel.set_name_prefix(name, remove_cutlass_symbol=True, keep_mangled_name=False)
    target = f"{arch}a" if spec.only_for else arch
    cubin, ptx, symbol = _assemble(kernel, target)
    if resources(cubin).stack_bytes and kernel.resident_blocks != 1:
        kernel.resident_blocks = 1  # The assembler spilled to fit more blocks on an SM.
        cubin, ptx, symbol = _assemble(kernel, target)
    sizes = {name: kind.width // 8 for name, kind in kernel.parameters().items()}
    description = {**spec.fields(), **kernel.facts(), "parameters": list(sizes.items())}
    check(cubin, sizes, description["shared_bytes"], limits.shared_bytes)
    return Compiled(cubin, ptx, symbol, resources(cubin).registers, description)


def check(cubin: bytes, parameter_sizes: dict[str, int], shared_bytes: Any, limit: int) -> None:
    """Where `shared_bytes` is a formula, the planner keeps it within the limit."""
    used = resources(cubin)
    if used.stack_bytes:
        raise KernelRejected(f"it spills {used.stack_bytes} bytes of registers to the stack")
    if used.parameter_sizes != list(parameter_sizes.values()):
        raise KernelRejected(
            f"it takes parameters of {used.parameter_sizes} bytes, but the manifest would "
            f"say {parameter_sizes}. The DSL drops a parameter that the kernel never reads."
        )
    if isinstance(shared_bytes, int) and shared_bytes > limit:
        raise KernelRejected(
            f"it needs {shared_bytes} bytes of shared memory; the limit is {limit}"
        )
