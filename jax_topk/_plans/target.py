"""What a planner plans for: an architecture's limits and tuning data, and a range of row counts."""

import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import ceil_div, power_of_two
from jax_topk._runtime import gpus
from jax_topk._runtime.manifest import Manifest
from jax_topk._runtime.program import ANY_ROWS, Plan, Plans

_SM_THREADS = 1024  # Resident, at the 64 registers that the kernels for long rows may use.
_LEAST_THREADS = 64
# Of the multiprocessors. A cluster keeps to one group, so some are left over.
_CLUSTER_FRACTION = 0.8


@cache
def _tuning(arch: str) -> dict[str, Any]:
    data = tomllib.loads((Path(__file__).with_name("tuning") / f"{arch}.toml").read_text())
    return {**_tuning(data["inherits"]), **data} if "inherits" in data else data


@dataclass(frozen=True)
class Target:
    manifest: Manifest
    arch: str
    most_cluster: int = 16  # If the architecture has clusters at all.
    own_multiprocessors: int | None = None  # Of the GPU at hand. By default, the tuning file's.

    @classmethod
    def of(cls, manifest: Manifest, devices: Sequence[Any]) -> list["Target"]:
        """One for each architecture that serves these GPUs; with no GPU, for each that is built."""
        return [
            cls(manifest, arch, own_multiprocessors=gpus.multiprocessors(arch, devices))
            for arch in gpus.architectures(manifest, devices)
        ]

    @property
    def shared_bytes(self) -> int:
        """The most that a block may use."""
        return self.manifest.architectures[self.arch]["shared_bytes"]

    @property
    def has_clusters(self) -> bool:
        return self.manifest.architectures[self.arch]["clusters"] and not forced().skips_clusters

    @property
    def multiprocessors(self) -> int:
        return self.own_multiprocessors or _tuning(self.arch)["multiprocessors"]

    @property
    def rates(self) -> dict[str, float]:
        return _tuning(self.arch)["rates"]

    def wave_threads(self, rows: int) -> int:
        """The widest block at which every row's is resident at once."""
        return max(
            _SM_THREADS // power_of_two(ceil_div(rows, self.multiprocessors)), _LEAST_THREADS
        )

    def wave_cluster(self, rows: int) -> int:
        """The largest cluster at which every block has a multiprocessor to itself."""
        if not self.has_clusters:
            return 1
        fitting = (it for it in (16, 8, 4) if rows * it <= _CLUSTER_FRACTION * self.multiprocessors)
        return next(fitting, 2 if 2 * rows <= self.multiprocessors else 1)

    def settings(
        self, family: str, rows: int, row_bytes: int, k: int, **more: int
    ) -> dict[str, Any]:
        """The first of the family's tuned rules whose `up_to` limits all hold."""
        cluster = self.wave_cluster(rows)
        shape = {
            "cluster": cluster,
            "partition_bytes": row_bytes // cluster,
            "rows_per_sm": rows / self.multiprocessors,
            "row_bytes": row_bytes,
            "bytes": rows * row_bytes,
            "k": k,
            **more,
        }
        rule = self.first_rule(family, shape)
        tuned = {name: value for name, value in rule.items() if name != "up_to"}
        return {**tuned, **forced().rules.get(family, {})}

    def rules(self, family: str) -> list[dict[str, Any]]:
        return _tuning(self.arch)[family]

    def first_rule(self, family: str, shape: dict[str, float]) -> dict[str, Any]:
        """The last rule has no limits, so there is one."""
        return next(
            rule
            for rule in self.rules(family)
            if all(shape[name] <= limit for name, limit in rule.get("up_to", {}).items())
        )


def by_row_count(
    planner: Callable[[Target, int], Plan], target: Target, least: int, most: int
) -> Plans:
    """The plans for `least` to `most` rows. It doubles the count, and bisects where they change."""
    plans: dict[int, Plan] = {}
    rows = least
    plan = planner(target, least)
    while rows < most:
        further = min(2 * rows, most)
        if planner(target, further) != plan:
            while further - rows > 1:
                middle = (rows + further) // 2
                same = planner(target, middle) == plan
                rows, further = (middle, further) if same else (rows, middle)
            plans[rows], plan = _for_any_gpu(planner, target, rows), planner(target, further)
        rows = further
    return {**plans, ANY_ROWS: _for_any_gpu(planner, target, rows)}


def _for_any_gpu(planner: Callable[[Target, int], Plan], target: Target, rows: int) -> Plan:
    """Only the driver knows how large a cluster fits, so the bridge gets a plan for each size."""
    plan = planner(target, rows)
    if target.has_clusters:  # Such a GPU also starts a launch while the one before is ending.
        first, *others = plan.launches
        following = [replace(it, dependent=it.kernel["waits"]) for it in others]
        plan = replace(plan, launches=[first, *following])
    cluster = max(launch.cluster for launch in plan.launches)
    if not 1 < cluster <= target.most_cluster:
        return plan
    smaller = replace(target, most_cluster=cluster // 2)
    return replace(plan, otherwise=_for_any_gpu(planner, smaller, rows))
