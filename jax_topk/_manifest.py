"""The built kernels. The manifest is the only contract between build time and run time."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

BUILT = Path(__file__).parent / "_built"
FORMAT = 1


class NoKernel(Exception):
    """The kernels cannot serve a call. The message says why, and what to do."""


def broken(problem: str) -> NoKernel:
    return NoKernel(f"{problem}. Reinstall jax_topk, or in a checkout run build_kernels.py")


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    entry: Mapping[str, Any]
    directory: Path

    def __getitem__(self, field: str) -> Any:
        if field not in self.entry:
            raise broken(f"the manifest is stale: {self.name} has no {field!r}")
        return self.entry[field]

    def cubin(self, arch: str) -> bytes:
        path = self.directory / arch / f"{self.name}.cubin"
        try:
            data = path.read_bytes()
        except OSError as error:
            raise broken(f"the cubin {path} is missing or unreadable") from error
        if hashlib.sha256(data).hexdigest() != self["cubins"][arch]["sha256"]:
            raise broken(f"the cubin {path} is truncated or stale: it differs from the manifest")
        return data


@dataclass(frozen=True, eq=False)
class Manifest:
    architectures: tuple[str, ...]
    kernels: tuple[Kernel, ...]

    def find(self, family: str, dtype: str, **fields: int) -> list[Kernel]:
        wanted = {"family": family, "dtype": dtype, **fields}.items()
        return [kernel for kernel in self.kernels if all(kernel[f] == v for f, v in wanted)]

    def only(self, family: str, dtype: str, **fields: int) -> Kernel:
        if found := self.find(family, dtype, **fields):
            return found[0]
        raise broken(f"the manifest is stale: it has no {family} kernel for {dtype} with {fields}")


@cache
def load(directory: Path) -> Manifest:
    path = directory / "manifest.json"
    try:
        content = json.loads(path.read_text())
        if content["format"] != FORMAT:
            raise broken(f"the manifest {path} is stale: format {content['format']}, not {FORMAT}")
        kernels = tuple(
            Kernel(name, entry, directory) for name, entry in content["kernels"].items()
        )
        return Manifest(tuple(content["architectures"]), kernels)
    except OSError as error:
        raise broken(f"the manifest {path} is missing or unreadable") from error
    except (ValueError, KeyError, TypeError) as error:
        raise broken(f"the manifest {path} is truncated or damaged") from error


def installed() -> Manifest:
    return load(BUILT)
