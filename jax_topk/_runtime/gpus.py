"""Which GPUs a program may run on, and which of the built architectures they need."""

import ctypes
from collections.abc import Sequence
from typing import Any

import jax

from jax_topk._runtime.manifest import Manifest, NoKernel

# A cubin runs on the later GPUs of its major version, but NVIDIA's programming guide excepts
# Tegra chips ("Binary Compatibility").
_TEGRA = ("8.7", "8.8", "10.1")


def visible() -> list[Any]:
    try:
        return list(jax.local_devices(backend="cuda"))
    except RuntimeError:
        return []


def candidates(mesh: Any) -> list[Any]:
    """The visible GPUs, or those that a mesh or `jax.default_device` singles out.

    JAX tells lowering nothing more about the device.
    """
    gpus = visible()
    default = jax.config.jax_default_device
    if mesh.abstract_device:
        return [gpu for gpu in gpus if gpu.device_kind == mesh.abstract_device.device_kind] or gpus
    return [default] if default in gpus else gpus


def driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, such as (12, 8). With no driver, None."""
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return None if failed else (version.value // 1000, version.value % 1000 // 10)


def _check_driver(manifest: Manifest, archs: Sequence[str]) -> None:
    """Raises `NoKernel` if the driver is too old for the cubins of all these architectures."""
    driver = driver_cuda()
    needs = {arch: manifest.architectures[arch]["cuda"] for arch in archs}
    if driver and min(needs.values()) > driver[0]:
        raise NoKernel(
            f"the cubins for {archs[0]} need an NVIDIA driver for CUDA {needs[archs[0]]}, but this "
            f"one is for CUDA {driver[0]}.{driver[1]}. Upgrade the driver (CUDA 13 needs R580 or "
            "later)"
        )


def _architecture(gpu: Any) -> str | None:
    capability = str(gpu.compute_capability)
    return None if capability in _TEGRA else f"sm_{capability.partition('.')[0]}0"


def multiprocessors(arch: str, gpus: Sequence[Any]) -> int | None:
    """The fewest on any of these GPUs of that architecture. With no such GPU, None.

    A plan is right on any GPU, but one that is too wide for it takes a second wave.
    """
    return min((gpu.core_count for gpu in gpus if _architecture(gpu) == arch), default=None)


def architectures(manifest: Manifest, gpus: Sequence[Any]) -> list[str]:
    """The built architectures that serve any of these GPUs; with no GPU to ask, all of them."""
    needed = {_architecture(gpu) for gpu in gpus}
    served = [arch for arch in manifest.architectures if arch in needed or not gpus]
    if served:
        if gpus:
            _check_driver(manifest, served)
        return served
    gpu = gpus[0]
    arch = _architecture(gpus[0])
    subject = f"{gpu.device_kind} is sm_{str(gpu.compute_capability).replace('.', '')}"
    if arch is None:
        raise NoKernel(f"{subject}, a Tegra chip, which cannot load the cubins of other GPUs")
    raise NoKernel(
        f"{subject}, but the cubins are for {', '.join(manifest.architectures)}. If the GPU is "
        f"sm_8x, sm_90, sm_10x or sm_12x, reinstall jax_topk with JAX_TOPK_ARCHS={arch}"
    )
