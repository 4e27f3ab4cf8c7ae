"""What a planner is asked for."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import Arguments, Buffer

FLOATS = {"float32": 32, "bfloat16": 16, "float16": 16}  # The kernels' dtypes, and their bits.
RANGES = "starts", "lengths"
# What kernels/primitives/dsl/keys.py calls an `Order`.
_MASKS = {
    "float": (0, 2**31 - 1),
    "magnitude": (0, -(2**31)),
    "int32": (0, 0),
    "uint32": (-(2**31), -(2**31)),
}
MOST_IN_BLOCK = 4096  # The most winners that one block sorts, or reads for its patch.


@dataclass(frozen=True)
class Problem:
    dtype: str
    n: int
    k: int
    softmax: bool = False
    smallest: bool = False
    sorted: bool = True
    ranges: tuple[str, ...] = ()  # Which of the buffers `starts` and `lengths` there are.
    missing: int = 0  # The bits of a missing winner's value, at the top of a signed word.
    wants_values: bool = True
    mask: bool = False  # Whether the only result is `thresholds`, from which a mask follows.
    has_ks: bool = False  # Whether the buffer `ks` has each row's k. Then `k` is a guess.
    order: str = "float"  # How the bits rank: as a "float", a "magnitude", "int32" or "uint32".

    @property
    def bits(self) -> int:
        return FLOATS[self.dtype]

    @property
    def element_bytes(self) -> int:
        return self.bits // 8

    @property
    def row_bytes(self) -> int:
        return self.n * self.element_bytes

    @property
    def masks(self) -> tuple[int, int]:
        """What an element is XORed with to give its key, if its sign is clear and if it is set."""
        masks = [~it if self.smallest else it for it in _MASKS[self.order]]
        clear, set_ = (it if self.bits == 32 else it & -(2**16) | it >> 16 & 0xFFFF for it in masks)
        return clear, set_

    @property
    def last(self) -> int:
        """The bits that rank last of all, at the top of a signed word."""
        clear, set_ = self.masks
        return -(2**31) ^ (clear if clear < 0 else set_)

    def softmax_code(self, kernel: Kernel) -> int:
        return kernel["softmax_codes"][self.dtype] if self.softmax else 0

    def value_arguments(self, kernel: Kernel) -> Arguments:
        """What a kernel that sorts takes, because it makes the values from their keys."""
        rereads = self.order == "magnitude" and self.wants_values
        return {"softmax": self.softmax_code(kernel), "rereads": rereads}

    def order_arguments(self) -> Arguments:
        return dict(zip(("if_clear", "if_set"), self.masks, strict=True))

    def row_arguments(self) -> Arguments:
        """What every kernel that reads x takes."""
        ranges = {name: Buffer(name) if name in self.ranges else 0 for name in RANGES}
        return {**ranges, **self.order_arguments()}

    def selection_arguments(self) -> Arguments:
        """What every kernel that writes winners takes."""
        buffers = {name: Buffer(name) for name in ("x", "values", "indices")}
        return {
            **buffers,
            **self.row_arguments(),
            "n": self.n,
            "k": self.k,
            "missing": self.missing,
        }

    def radix_arguments(self) -> Arguments:
        """For a kernel that writes either winners or mask thresholds."""
        return {
            **self.selection_arguments(),
            "values": Buffer("values") if self.wants_values and not self.mask else 0,
            "indices": 0 if self.mask else Buffer("indices"),
            "ks": Buffer("ks") if self.has_ks else 0,
            "thresholds": Buffer("thresholds") if self.mask else 0,
        }


def last_nan(smallest: bool) -> int:
    """The bits that rank last of all, at any width."""
    return 2**31 - 1 if smallest else -1


def last_infinity(dtype: str, smallest: bool) -> int:
    """The one that ranks last, as the kernels hold an element."""
    infinity = np.array(np.inf, jnp.dtype(dtype)).view(f"int{FLOATS[dtype]}")
    size = int(infinity) << (32 - FLOATS[dtype])
    return size if smallest else size - 2**31


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
