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


def _register() -> NoKernel | None:
    """Returns what went wrong, if anything. Plain JAX works without the bridge."""
    try:
        library = ctypes.CDLL(str(manifest.BUILT / "bridge.so"))
        probe = jax.ffi.pycapsule(library.JaxTopkProbe)
        handlers = {
            target: {
                stage: jax.ffi.pycapsule(library[f"JaxTopk{stage.title()}V{version}"])
                for stage in ("prepare", "execute")
            }
            for version, target in TARGETS.items()
        }
    except (OSError, AttributeError) as error:
        return manifest.broken(f"the bridge does not load ({error})")
    try:
        # The CPU checks a handler's FFI version at once. The CUDA plugin checks it as JAX starts,
        # where a refusal would break JAX itself.
        jax.ffi.register_ffi_target("jax_topk_probe", probe, platform="cpu")
    except RuntimeError as error:
        return NoKernel(
            f"jaxlib {metadata.version('jaxlib')} does not accept the FFI version that the bridge "
            f"was built with ({error}). Upgrade jax_topk, or install an older jax and jaxlib"
        )
    for target, stages in handlers.items():
        jax.ffi.register_ffi_target(target, stages, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(target)
    return None


# At import, because a deserialized export is never lowered again.
_FAILURE = _register()


def check_loaded() -> None:
    if _FAILURE:
        raise NoKernel(str(_FAILURE))
