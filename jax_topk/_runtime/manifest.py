"""The built kernels. The manifest is the only contract between build time and run time."""

import hashlib
import json
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

BUILT = Path(__file__).parents[1] / "_built"
FORMAT = 3
_OPERATORS: dict[str, Any] = {
    "+": operator.add,
    "*": operator.mul,
    ">>": operator.rshift,
    "max": max,
}


class NoKernel(Exception):
    """The kernels cannot serve a call. The message says why, and what to do."""


class LeftOut(NoKernel):
    """The package was installed without kernels."""


def broken(problem: str) -> NoKernel:
    return NoKernel(f"{problem}. Reinstall jax_topk, or in a checkout run build_kernels.py")


def _evaluate(formula: Any, arguments: Mapping[str, Any]) -> int:
    """A formula is an integer, a parameter's name, or [operator, formula, formula]."""
    if isinstance(formula, list):
        name, *operands = formula
        return _OPERATORS[name](*(_evaluate(operand, arguments) for operand in operands))
    return arguments[formula] if isinstance(formula, str) else formula


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    entry: Mapping[str, Any]
    directory: Path

    def __getitem__(self, name: str) -> Any:
        if name not in self.entry:
            raise broken(f"the manifest is stale: {self.name} has no {name!r}")
        return self.entry[name]

    def shared_bytes(self, arguments: Mapping[str, Any]) -> int:
        """The size of the kernel's own layout of shared memory, for these arguments."""
        return _evaluate(self["shared_bytes"], arguments)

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
    architectures: Mapping[str, Mapping[str, Any]]  # Each with its limits.
    kernels: tuple[Kernel, ...]
    _found: dict[Any, list[Kernel]] = field(default_factory=dict, repr=False)

    def find(self, kind: str, bits: int, **fields: int | str) -> list[Kernel]:
        wanted = ("kind", kind), ("bits", bits), *fields.items()
        if wanted not in self._found:
            self._found[wanted] = [it for it in self.kernels if all(it[f] == v for f, v in wanted)]
        return self._found[wanted]

    def only(self, kind: str, bits: int, **fields: int | str) -> Kernel:
        if found := self.find(kind, bits, **fields):
            return found[0]
        raise broken(
            f"the manifest is stale: it has no {kind} kernel for {bits} bits with {fields}"
        )


@cache
def load(directory: Path) -> Manifest:
    path = directory / "manifest.json"
    try:
        content = json.loads(path.read_text())
        if content["format"] != FORMAT:
            raise broken(f"the manifest {path} is stale: format {content['format']}, not {FORMAT}")
        if not content["architectures"]:
            raise LeftOut(
                "the kernels were left out of this installation on purpose, by JAX_TOPK_ARCHS=none "
                "or because this platform cannot compile them. To get them, reinstall jax_topk on "
                "Linux without that setting"
            )
        kernels = tuple(
            Kernel(name, entry, directory) for name, entry in content["kernels"].items()
        )
        return Manifest(content["architectures"], kernels)
    except OSError as error:
        raise broken(f"the manifest {path} is missing or unreadable") from error
    except (ValueError, KeyError, TypeError) as error:
        raise broken(f"the manifest {path} is truncated or damaged") from error


def installed() -> Manifest:
    return load(BUILT)
