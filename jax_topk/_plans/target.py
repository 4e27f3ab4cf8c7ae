"""What a planner plans for: an architecture's limits and tuning data, and a range of row counts."""

import math
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jax_topk._runtime.manifest import Manifest
from jax_topk._runtime.program import ANY_ROWS, Plan, Plans


@cache
def _tuning(arch: str) -> dict[str, Any]:
    data = tomllib.loads((Path(__file__).with_name("tuning") / f"{arch}.toml").read_text())
    return {**_tuning(data["inherits"]), **data} if "inherits" in data else data


@dataclass(frozen=True)
class Target:
    manifest: Manifest
    arch: str
    most_cluster: int = 8  # If the architecture has clusters at all.

    @property
    def shared_bytes(self) -> int:
        """The most that a block may use."""
        return self.manifest.architectures[self.arch]["shared_bytes"]

    @property
    def has_clusters(self) -> bool:
        return self.manifest.architectures[self.arch]["clusters"]

    @property
    def multiprocessors(self) -> int:
        return _tuning(self.arch)["multiprocessors"]

    def settings(
        self, family: str, rows: int, row_bytes: int, k: int, **more: int
    ) -> dict[str, Any]:
        """The first of the family's tuned rules whose `up_to` limits all hold."""
        shape = {
            "rows_per_sm": rows / self.multiprocessors,
            "row_bytes": row_bytes,
            "bytes": rows * row_bytes,
            "k": k,
            **more,
        }
        return next(
            {name: value for name, value in rule.items() if name != "up_to"}
            for rule in _tuning(self.arch)[family]
            if all(
                size <= rule.get("up_to", {}).get(name, math.inf) for name, size in shape.items()
            )
        )


def by_row_count(
    planner: Callable[[Target, int], Plan], target: Target, least: int, most: int
) -> Plans:
    """The plans for `least` to `most` rows. It doubles the count, and bisects where they change."""
    plans: dict[int, Plan] = {}
    rows, plan = least, planner(target, least)
    while rows < most:
        further = min(2 * rows, most)
        if planner(target, further) != plan:
            while further - rows > 1:
                middle = (rows + further) // 2
                same = planner(target, middle) == plan
                rows, further = (middle, further) if same else (rows, middle)
            plans[rows], plan = plan, planner(target, further)
        rows = further
    return {**plans, ANY_ROWS: plan}
