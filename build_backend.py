"""setuptools' build back end, which asks for the CuTe DSL only when it will compile kernels."""

import os
import platform
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import *  # noqa: F403

from kernels.toolchain import architectures, assembler

_KERNEL_REQUIREMENTS = [
    "nvidia-cutlass-dsl==4.9.0",
    "cuda-python",
    "jaxlib==0.9.2",  # For its FFI headers: old ones load in new jaxlibs, never the reverse.
]
_MACHINES, _NEWEST_PYTHON, _OLDEST_GLIBC = ("x86_64", "aarch64"), (3, 14), (2, 28)  # The DSL's.


def builds_kernels() -> bool:
    """It exits, with the remedies, if kernels are wanted but cannot be compiled here."""
    asked = os.environ.get("JAX_TOPK_ARCHS", "").strip()
    has_dsl = platform.system() == "Linux" and platform.machine() in _MACHINES
    if asked == "none" or not (asked or has_dsl):
        return False
    if obstacle := _obstacle() if has_dsl else f"{platform.system()} on {platform.machine()}":
        sys.exit(
            f"jax_topk compiles its kernels with the CuTe DSL, which does not support {obstacle}. "
            "Set JAX_TOPK_ARCHS=none to install the plain JAX package without them, or on Linux "
            "install a wheel, which `./run wheels` builds and which serves every Python."
        )
    return True


def _obstacle() -> str | None:
    version, glibc = sys.version_info[:2], platform.libc_ver()[1] or "0"
    free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED") and version < _NEWEST_PYTHON
    if version > _NEWEST_PYTHON or free_threaded:
        return f"Python {version[0]}.{version[1]}{'t' if free_threaded else ''}"
    too_old = tuple(map(int, glibc.split(".")[:2])) < _OLDEST_GLIBC
    return "a system without glibc 2.28" if too_old else None


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    if not builds_kernels():
        return []
    asked = os.environ.get("JAX_TOPK_ARCHS")
    try:
        archs = architectures.parse(asked) if asked else architectures.default()
    except ValueError as error:
        sys.exit(str(error))
    return [*_KERNEL_REQUIREMENTS, *(it.requirement for it in assembler.needed(archs))]


get_requires_for_build_editable = get_requires_for_build_wheel
