"""Compiles the emulator for this jaxlib, into the build cache. It needs no kernels."""

import platform
from pathlib import Path

from kernels.toolchain.bridge import LIBRARY, compiled

# A warp's lanes become vectors. The compiler must fuse no product with a sum.
_VECTORS = ["-march=x86-64-v3"] if platform.machine() == "x86_64" else []
_FLAGS = (*LIBRARY, "-O3", "-ffp-contract=off", *_VECTORS)


def built():
    return compiled(Path(__file__).parent / "emulator" / "handlers.cc", "emulator.so", _FLAGS)


if __name__ == "__main__":
    built()
