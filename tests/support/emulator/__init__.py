"""Runs `implementation="cuda"` on the CPU: the real lowering and bridge, and each kernel's PTX.

It checks bounds, alignment, barriers, and races between warps in shared memory. It needs the PTX
in the build cache of a checkout.
"""

import ctypes
import os
import platform
from functools import cache, partial
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_topk._ops import operation
from jax_topk._runtime import bridge, manifest
from kernels.toolchain.bridge import LIBRARY, compiled
from kernels.toolchain.cache import CACHE

ARCHS = [arch for arch in manifest.installed().architectures if (CACHE / arch).exists()]
# A warp's lanes become vectors. The compiler must fuse no product with a sum.
_VECTORS = ["-march=x86-64-v3"] if platform.machine() == "x86_64" else []
_FLAGS = (*LIBRARY, "-O3", "-ffp-contract=off", *_VECTORS)


def _lower(op, ctx, *operands, names, options):
    backend = "cuda" if options.dispatch.implementation == "cuda" else "cpu"
    return op.lower(backend, ctx, *operands, names=names, options=options)


@cache
def install():
    source = Path(__file__).with_name("handlers.cc")
    library = ctypes.CDLL(str(compiled(source, "emulator.so", _FLAGS)))
    archs = list(manifest.installed().architectures)
    os.environ.setdefault("FAKE_CAPABILITY", "90" if "sm_90" in archs else archs[0][3:])
    os.environ["FAKE_PTX"] = str(CACHE)
    for version, target in bridge.TARGETS.items():
        handler = jax.ffi.pycapsule(library[f"ExecuteV{version}"])
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    for op in operation.ALL:
        mlir.register_lowering(op.primitive, partial(_lower, op), platform="cpu")
