"""Makes the planners choose what they otherwise would not, so that small tests reach every path.

JAX caches what it has lowered, so clear its caches on entering `force` and on leaving it.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

from jax_topk._runtime.manifest import Kernel


@dataclass(frozen=True)
class Forced:
    """A field that keeps its default leaves that choice to the planner."""

    rules: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # Over a table's fields.
    least_partition: int | None = None  # Elements per block, where several have one row.
    most_spread_rows: int | None = None  # Calls of up to so many rows, and no others, are spread.
    list_capacity: int | None = None  # Of each partition of a spread row.
    list_room: int | None = None  # The longest list that fits in a block of radix select.
    probe_bits: int | None = None  # Of a spread row.
    most_groups: int | None = None  # First maxima of a long row's block.
    most_merged: int | None = None  # Winners of a lone row, past which XLA sorts them.
    period_written_bytes: int | None = None  # Between the backward's bursts of prefetches.
    router_tile: Kernel | None = None
    skips_clusters: bool = False  # As on Ampere and Ada, which have none.
    skips_short_sampler: bool = False
    skips_sampler_list: bool = False
    refines_masses: bool = False
    filters: Sequence[str] | None = None  # Of a search, which takes the first that can serve.
    group: int | None = None  # Vectors, for a filter that has groups.
    part_and_chunk: tuple[int, int] | None = None  # Queries and vectors.
    prefers_closest: bool | None = None


_forced: ContextVar[Forced | None] = ContextVar("forced", default=None)


def forced() -> Forced:
    return _forced.get() or Forced()


@contextmanager
def force(**choices: Any) -> Iterator[None]:
    """The keywords are fields of `Forced`. They add to those of an enclosing call."""
    token = _forced.set(replace(forced(), **choices))
    try:
        yield
    finally:
        _forced.reset(token)
