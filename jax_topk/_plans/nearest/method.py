"""A search's sizes, and a way to carry it out. jax_topk/_ops/nearest/ways.py has the ways."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jax_topk._plans.problem import FLOATS
from jax_topk._reference.distances import MOST_DIFFERENCED
from jax_topk._runtime.manifest import Kernel

TILE_STEP = 8  # XLA may copy the operands and results of a 16-bit product to multiples of this.


@dataclass(frozen=True)
class Problem:
    metric: str
    dtype: str  # What a product would be taken in.
    room: int  # Bytes of temporaries that each vector allows, on top of a fixed share.
    clouds: int
    queries: int  # Of each cloud.
    n: int
    d: int
    k: int
    is_aligned: bool = False  # Whether the product of any part is in multiples of `TILE_STEP`.
    adjacent: int = 1  # Queries in a row that no sharding can part.

    @property
    def needs_differences(self) -> bool:
        return self.metric == "l2" and self.d <= MOST_DIFFERENCED

    @property
    def has_origin(self) -> bool:
        """Whether a product would be measured from the vectors' mean."""
        return self.metric == "l2" and not self.needs_differences and self.bits == 32

    @property
    def bits(self) -> int:
        return FLOATS[self.dtype]

    @property
    def pairs(self) -> int:
        return self.clouds * self.queries * self.n

    @property
    def vector_bytes(self) -> int:
        return self.clouds * self.n * self.d * self.bits // 8

    @property
    def input_bytes(self) -> float:
        return self.vector_bytes * (1 + self.queries / self.n)


class Method(NamedTuple):
    """How groups of vectors are ranked. Without a kernel, a group is one vector."""

    way: Literal["direct", "product", "groups"]
    dtype: str
    kernel: Kernel | None = None
    group: int = 1
    together: bool = False  # Whether adjacent queries are scored directly in one sum.
    splits: bool = False  # Whether a float32 is multiplied as two bfloat16.
    negates_vectors: bool = False  # Or else the queries.
    mends_costs: bool = False  # Whether a pass over the product puts infinite vectors right.
    scored_padding: int = 0  # Zeros that make the candidates quicker to score.
    step: int = 1  # The groups of a chunk are a multiple of this.
    rows: int = 0  # The most queries at once.
    width: int = 0  # Groups at once.

    @classmethod
    def product(cls, problem: Problem, splits: bool) -> "Method":
        """Negating, and the care for infinite vectors, each take a pass over the smaller array."""
        is_l2 = problem.metric == "l2"
        is_half = problem.bits == 16
        return cls(
            "product",
            problem.dtype,
            splits=splits,
            negates_vectors=not is_l2 and problem.n < problem.queries,
            mends_costs=is_l2 and is_half and 4 * problem.queries < problem.d,
            step=TILE_STEP if splits or is_half else 1,
        )

    @classmethod
    def groups(cls, problem: Problem, kernel: Kernel, size: int) -> "Method":
        splits = kernel["kind"] == "products" and problem.bits == 32
        return cls("groups", problem.dtype, kernel, size, splits=splits, step=kernel["band"])

    def scores_again(self, metric: str) -> bool:
        """Whether the keys are too far from the scores to stand for them."""
        return self.way != "direct" and (metric == "l2" or self.splits or self.group > 1)

    def copies_keys(self, problem: Problem) -> bool:
        is_padded = self.way == "product" and self.step > 1 and not problem.is_aligned
        return is_padded or self.together
