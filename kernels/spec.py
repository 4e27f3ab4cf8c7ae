"""A kernel's compile-time configuration. It is plain data, and needs no DSL."""

from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from typing import Any, ClassVar

from kernels.toolchain.architectures import ARCHITECTURES

FLOATS = {"float32": 32, "bfloat16": 16, "float16": 16}  # Floats of one width share kernels.


@dataclass(frozen=True)
class Spec:
    """Each family's `__init__.py` subclasses it once for each kind of kernel that it has."""

    kind: ClassVar[str]  # Names its table in the family's catalog.toml.
    source: ClassVar[str]  # Its `Kernel`, as "module:class".
    # If set, only this architecture has the kernel, which may then use all of its instructions.
    only_for: ClassVar[str | None] = None
    needs_clusters: ClassVar[bool] = False
    bits: int

    @classmethod
    def listed(cls, bits: int, **fields: Any) -> list["Spec"]:
        """The configurations that one line of a catalog stands for."""
        return [cls(bits, **fields)]

    @property
    def name(self) -> str:
        """Names the cubin and, in profiles and errors, the kernel."""
        fields = (
            "x".join(map(str, value)) or "0" if isinstance(value, tuple) else str(value)
            for value in astuple(self)
        )
        return f"{self.kind}_b{'_'.join(fields)}"

    def fields(self) -> dict[str, Any]:
        return {"kind": self.kind, **asdict(self)}

    def among(self, archs: Iterable[str]) -> list[str]:
        """The architectures that have this kernel."""
        able = (it for it in archs if ARCHITECTURES[it].clusters or not self.needs_clusters)
        return [arch for arch in able if self.only_for in (None, arch)]

    def flaw(self) -> str | None:
        """Why this configuration cannot be built, if it cannot."""
        return None
