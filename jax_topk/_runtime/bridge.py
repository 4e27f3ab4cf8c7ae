"""Registers the C++ bridge with XLA."""

import ctypes
from importlib import metadata

import jax

from jax_topk._runtime import manifest
from jax_topk._runtime.manifest import NoKernel

# Exports store these names, so each stays for good. A new encoding needs a new one.
TARGETS = {1: "jax_topk_launch_v1", 2: "jax_topk_launch_v2"}
TARGET = TARGETS[2]

EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, TARGETS.values()))
"""Pass as `jax.export.export(f, disabled_checks=jax_topk.EXPORT_CHECKS)`."""


def _register() -> ctypes.CDLL | NoKernel:
    """Returns the library, or what went wrong. Plain JAX works without the bridge."""
    try:
        library = ctypes.CDLL(str(manifest.BUILT / "bridge.so"))
        handlers = {
            target: {
                stage: jax.ffi.pycapsule(library[f"JaxTopk{stage.title()}V{version}"])
                for stage in ("prepare", "execute")
            }
            for version, target in TARGETS.items()
        }
    except (OSError, AttributeError) as error:
        return manifest.broken(f"the bridge does not load ({error})")
    for target, stages in handlers.items():
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return library


# At import, because a deserialized export is never lowered again.
_LIBRARY = _register()


def check_loaded() -> None:
    """XLA judges the bridge when the CUDA back end starts; csrc/version.h notes the verdict."""
    if isinstance(_LIBRARY, NoKernel):
        raise NoKernel(str(_LIBRARY))
    if _LIBRARY.JaxTopkVersionRefused():
        raise NoKernel(
            f"jaxlib {metadata.version('jaxlib')} does not accept the FFI version that the bridge "
            "was built with. Upgrade jax_topk, or install an older jax and jaxlib"
        )
