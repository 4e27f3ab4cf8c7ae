"""What happens when the kernels cannot serve a call: an error, or a warning at the user's line."""

import inspect
import warnings
from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

from jax import Array

from jax_topk._runtime.manifest import NoKernel


class Site(NamedTuple):
    """Where a call was made. Lowering comes later, when that line has left the stack."""

    module: str
    file: str
    line: int


# By subject. A site is no part of a `Dispatch`, or equal calls on two lines would compile twice.
_LATEST: dict[str, Site] = {}
_SHOWN: dict[str, dict[Any, Any]] = defaultdict(dict)  # Python's record of warnings, by module.


class Dispatch(NamedTuple):
    implementation: str | None
    subject: str | None = None  # Such as "float64[8, 256]". With none, falling back is silent.

    @classmethod
    def here(cls, implementation: str | None, x: Array) -> "Dispatch":
        """For a call on `x` from the nearest frame outside this package and JAX."""
        if implementation is not None:
            return cls(implementation)
        frame: Any = inspect.currentframe()
        while frame.f_back and _module(frame).partition(".")[0] in ("jax", "jax_topk"):
            frame = frame.f_back
        subject = f"{_name(x.dtype)}{list(x.shape)}"
        _LATEST[subject] = Site(_module(frame), frame.f_code.co_filename, frame.f_lineno)
        return cls(implementation, subject)

    def quiet(self) -> "Dispatch":
        """For the later steps of a call whose first step would have warned already."""
        return self._replace(subject=None)

    def fall_back(self, reason: NoKernel) -> None:
        if self.implementation == "cuda":
            message = f"implementation='cuda' has no kernel for this call: {reason}."
            raise ValueError(message) from reason
        if self.subject:
            module, file, line = _LATEST[self.subject]
            message = (
                f"jax_topk uses plain JAX for {self.subject}, which is slower, because {reason}. "
                "implementation='xla' silences this warning."
            )
            warnings.warn_explicit(message, UserWarning, file, line, module, _SHOWN[module])


def _module(frame: Any) -> str:
    return str(frame.f_globals.get("__name__"))


@cache
def _name(dtype: Any) -> str:
    """NumPy takes microseconds over it, on each eager call."""
    return dtype.name
