"""Compiles the C++ bridge. It needs a C++17 compiler and jaxlib's headers, but no CUDA."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from kernels.toolchain.cache import CACHE, ROOT, digest, write_whole

SOURCES = ROOT / "jax_topk" / "_runtime" / "csrc"
_FLAGS = ["-std=c++17", "-O2", "-Wall", "-Wextra"]
LIBRARY = ("-shared", "-fPIC", "-fvisibility=hidden")


def ffi_headers() -> Path:
    spec = find_spec("jaxlib")
    if spec is None or spec.origin is None:
        raise RuntimeError("the bridge needs jaxlib's headers: pip install jaxlib==0.9.2")
    return Path(spec.origin).parent / "include"


def compiler() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if shutil.which(compiler[0]) is None:
        raise RuntimeError(f"no C++ compiler named {compiler[0]!r}: install g++, or set CXX")
    return compiler


def compile_source(source: Path, output: Path, flags: Sequence[str] = LIBRARY) -> None:
    includes = ["-isystem", str(ffi_headers()), "-I", str(SOURCES)]
    files = [str(source), "-o", str(output), f"-Wl,-soname,{output.name}", "-ldl", "-pthread"]
    command = [*compiler(), *_FLAGS, *includes, *flags, *files]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{shlex.join(command)} failed:\n{result.stderr}")


def cache_key(source: Path, flags: Sequence[str]) -> str:
    """Changes with the sources, XLA's headers, the compiler and the platform."""
    version = subprocess.run([*compiler(), "--version"], capture_output=True).stdout
    setting = [*compiler(), *flags, platform.system(), platform.machine(), *platform.libc_ver()]
    folders = dict.fromkeys([SOURCES, source.parent, ffi_headers() / "xla" / "ffi" / "api"])
    headers = [path for folder in folders for path in sorted(folder.glob("*.h"))]
    files = map(Path.read_bytes, [source, Path(__file__), *headers])
    return digest(version, shlex.join(setting).encode(), *files)[:16]


def compiled(source: Path, name: str, flags: Sequence[str] = LIBRARY) -> Path:
    """The cached result of compiling `source`, in a file called `name`."""
    cached = CACHE / "native" / cache_key(source, flags) / name
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            compile_source(source, Path(scratch) / name, flags)
            (Path(scratch) / name).replace(cached)
    return cached


def build(output: Path) -> None:
    write_whole(output / "bridge.so", compiled(SOURCES / "bridge.cc", "bridge.so").read_bytes())
