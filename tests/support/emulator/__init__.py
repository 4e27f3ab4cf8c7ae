"""Runs `implementation="cuda"` on the CPU: the real lowering and bridge, and each kernel's PTX.

It checks bounds, alignment, barriers, and races between warps in shared memory. It needs the PTX
in the build cache of a checkout.
"""

import ctypes
import os
from functools import cache, partial
from unittest import mock

import jax
from jax.interpreters import mlir

from jax_topk._ops import operation
from jax_topk._runtime import bridge, manifest
from kernels.toolchain.cache import CACHE
from tests.support import emulator_library

ARCHS = [arch for arch in manifest.installed().architectures if (CACHE / arch).exists()]


def _lower(op, ctx, *operands, names, options):
    backend = "cuda" if op.kernels and options.dispatch.implementation == "cuda" else "cpu"
    with mock.patch.object(operation.Launch, "runs_only_on", lambda *_: False):  # It has no wgmma.
        return op.lower(backend, ctx, *operands, names=names, options=options)


@cache
def install():
    library = ctypes.CDLL(str(emulator_library.built()))
    archs = list(manifest.installed().architectures)
    os.environ.setdefault("FAKE_CAPABILITY", "90" if "sm_90" in archs else archs[0][3:])
    os.environ["FAKE_PTX"] = str(CACHE)
    for version, target in bridge.TARGETS.items():
        handler = jax.ffi.pycapsule(library[f"ExecuteV{version}"])
        jax.ffi.register_ffi_target(target, handler, platform="cpu")
    for op in operation.ALL:
        mlir.register_lowering(op.primitive, partial(_lower, op), platform="cpu")
