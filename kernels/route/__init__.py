"""A whole router in one launch per direction. scores.py has its arithmetic, warp.py its steps."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from kernels.primitives.warp.tiled_spec import TiledSpec
from kernels.spec import Spec

DTYPES = {"float32": 0, "bfloat16": 1, "float16": 2}
SCORES = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2}


class Fit(NamedTuple):
    """A router that a kernel is compiled for, by the arguments of `route`."""

    dtype: str
    experts: int
    k: int
    score: str = "softmax"
    bias: bool = False
    normalize: bool = True
    groups: int = 1
    kept_groups: int = 1
    group_top: int = 2

    def constants(self, lanes: int) -> dict[str, int]:
        """The kernel's arguments that it fixes, for a token of `lanes` lanes. rules.py has them."""
        # The logits also rank for a softmax with `group_top=1`, which keeps their order.
        by_best = self.score == "softmax" and self.group_top == 1
        return {
            "dtype": DTYPES[self.dtype],
            "n": self.experts,
            "k": self.k,
            "score": SCORES[self.score],
            "by_logits": int(not self.bias and (self.groups == 1 or by_best)),
            "normalize": int(self.normalize),
            "groups": self.groups,
            "kept_groups": self.kept_groups,
            "group_top": self.group_top,
            "group_shift": (lanes // self.groups).bit_length() - 1,
            "group_size": self.experts // self.groups,
        }


class _Fitted:
    @classmethod
    def listed(cls: Any, bits: int, fit: dict[str, Any] | None = None, **fields: Any) -> list[Spec]:
        """A fit is built for float32 and for bfloat16."""
        fits = [Fit(dtype, **fit) for dtype in ("float32", "bfloat16")] if fit else [()]
        return [cls(bits, **fields, fit=it) for it in fits]


@dataclass(frozen=True)
class WarpSpec(_Fitted, Spec):
    """Serves any dtype, k up to 32, and any groups that leave a lane at most `per_lane` experts."""

    kind, source = "route_warp", "kernels.route.warp:WarpRouter"
    per_lane: int  # A multiple of four.
    fit: Fit | tuple[()] = ()  # If set, it serves only this router.

    def constants(self) -> dict[str, int]:
        return {**self.fit.constants(32), "per_lane": self.per_lane} if self.fit else {}


@dataclass(frozen=True)
class TileSpec(_Fitted, TiledSpec):
    """Serves any dtype and score, and any groups that each fit their own lanes."""

    kind, source = "route_tile", "kernels.route.tile:TileRouter"
    offload: int = 60
    warps: int = 2
    fit: Fit | tuple[()] = ()

    def constants(self) -> dict[str, int]:
        return self.fit.constants(self.lanes) if self.fit else {}


@dataclass(frozen=True)
class GradientSpec(Spec):
    kind, source = "route_gradient", "kernels.route.gradient:SparseGradient"
    threads: int
    items: int  # Winners per thread.


@dataclass(frozen=True)
class DenseGradientSpec(Spec):
    kind, source = "route_dense", "kernels.route.gradient:DenseGradient"
    threads: int
