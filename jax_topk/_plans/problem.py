"""What a planner is asked for."""

from dataclasses import dataclass

from jax_topk._runtime.manifest import Kernel

FLOATS = {"float32": 32, "bfloat16": 16, "float16": 16}  # The kernels' dtypes, and their bits.


@dataclass(frozen=True)
class Problem:
    dtype: str
    n: int
    k: int
    softmax: bool = False
    smallest: bool = False

    @property
    def bits(self) -> int:
        return FLOATS[self.dtype]

    @property
    def element_bytes(self) -> int:
        return self.bits // 8

    @property
    def row_bytes(self) -> int:
        return self.n * self.element_bytes

    def arguments(self, kernel: Kernel) -> dict[str, int]:
        """What every kernel with a softmax takes."""
        softmax = kernel["softmax_codes"][self.dtype] if self.softmax else 0
        return {"n": self.n, "k": self.k, "softmax": softmax}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
