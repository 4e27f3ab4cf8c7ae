"""The steps of a search on kernels/nearest: preparing, the filters, and refining."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_topk._ops.nearest.plain import Bounds, reach_terms
from jax_topk._ops.nearest.scores import Chunk, Search
from jax_topk._ops.operation import Arrays, Launch
from jax_topk._plans.nearest import launches
from jax_topk._plans.nearest.method import Method
from jax_topk._plans.problem import FLOATS, ceil_div, power_of_two
from jax_topk._reference import plain
from jax_topk._runtime import manifest
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.program import ROWS

# With one cloud, every query reads these.
SHARED = "vectors", "start", "allowed", "centre", "terms"


class Kernels(NamedTuple):
    """For a part of the queries and a chunk. The queries are float32 or in the vectors' dtype."""

    launch: Launch
    options: Search
    method: Method
    queries: Array
    chunk: Chunk

    @property
    def _clouds(self) -> tuple[int, ...]:
        return self.chunk.vectors.shape[:-2]

    @property
    def _call(self) -> launches.Call:
        *rows, d = self.queries.shape[len(self._clouds) :]
        count = math.prod(rows) if self._clouds else None
        dtype = self.chunk.vectors.dtype.name
        return launches.Call(self.options.is_l2, dtype, count, self.chunk.length, d)

    @property
    def _in_place(self) -> dict[str, Any]:
        """The operands by which a kernel finds the chunk among all the vectors."""
        start, allowed = self.chunk.start, self.chunk.allowed
        return {
            "start": None if start is None else start[None],
            "allowed": None if allowed is None else allowed.astype(jnp.uint8),
        }

    def _run(
        self, planner: Callable[..., Any], results: Sequence[Column], **operands: Any
    ) -> Arrays:
        """Makes each cloud's share of an operand one row. Without clouds, queries stay rows."""
        clouds, (first, *_) = self._clouds, operands.values()
        rows = first.shape[len(clouds) : -1]

        def flat(name: str, array: Array) -> Array:
            if name == "start" or not (clouds or name in SHARED):
                return array
            return array.reshape(*clouds, math.prod(array.shape[len(clouds) :]))

        arrays = {name: flat(name, it) for name, it in operands.items() if it is not None}
        count = math.prod(rows) if clouds else 1
        columns = [it._replace(width=count * it.width) for it in results]
        buffers = [*arrays, *(it.name for it in results)]
        found = self.launch(partial(planner, buffers), columns, **arrays)
        return [x.reshape(*clouds, *rows, it.width) for x, it in zip(found, results, strict=True)]

    def _prepare(
        self, rows: Array, copy: Column | None, terms: int, numbers: Any, **operands: Any
    ) -> Arrays:
        """The terms, and then any copy."""
        dtype = rows.dtype.name
        rounded = copy.dtype if copy else dtype
        kernel = manifest.installed().only("prepare", FLOATS[dtype], dtype=dtype, rounded=rounded)
        results = [Column("terms", terms, jnp.float32), *([copy] if copy else [])]
        planner = partial(launches.prepare, self._call, kernel, numbers)
        return self._run(planner, results, rows=rows, **operands)

    def bounds(self, centre: Array | None) -> Bounds:
        return (
            self._differences() if self.method.filter == "differences" else self._products(centre)
        )

    def _minima(self, kernel: manifest.Kernel, **operands: Array) -> Array:
        groups = self._padded(kernel["band"] * self.method.group) // self.method.group
        planner = partial(launches.minima, self._call, kernel, self.method.group)
        return self._run(planner, [Column("least", groups, jnp.float32)], **operands)[0]

    def _padded(self, unit: int) -> int:
        return ceil_div(self.chunk.length, unit) * unit

    def _differences(self) -> Bounds:
        chunk, d = self.chunk, self._call.d
        kernel = next(it for it in manifest.installed().find("differences", 32) if it["depth"] >= d)
        queries, vectors = (
            plain.pad(it.astype(jnp.float32), kernel["row_bytes"] // 4 - d, 0)
            for it in (self.queries, chunk.sliced())
        )
        if chunk.allowed is not None:
            vectors = jnp.where(chunk.allowed[..., None], vectors, jnp.nan)
        padding = self._padded(kernel["band"] * self.method.group) - chunk.length
        widths = [(0, 0)] * len(self._clouds) + [(0, padding), (0, 0)]
        vectors = jnp.pad(vectors, widths, constant_values=jnp.nan)
        return Bounds(self._minima(kernel, queries=queries, vectors=vectors), None, None)

    def _products(self, centre: Array | None) -> Bounds:
        (name, group, *_), call, built = self.method, self._call, manifest.installed()
        copies, vectors = name in ("products", "copied"), self.chunk.vectors
        dtype, width = ("float16", ceil_div(call.d, 8) * 8) if copies else (call.dtype, call.d)
        if name == "products":
            width = power_of_two(max(call.d, 16))
            kernel = built.only("products", 16, depth=width)
            padded = self._padded(kernel["band"] * group)
        else:
            kernel = built.only("wgmma", FLOATS[dtype], dtype=dtype, vectors=name, group=group)
            padded = self._padded(kernel["tile"])
        # The tensor cores truncate their sums, and they read float32 as TF32 by truncating it too.
        error = (call.d + 384) * 2.0**-23 + (dtype == "float32") * 2.0**-10
        rounds = call.is_l2 or dtype == "float32" or self.queries.dtype.name != dtype
        numbers = {**reach_terms(error, rounds), "width": width}

        count = call.per_cloud or ROWS
        sizes = {"pitch": count, "n": count, "padded": count, "for_queries": True}
        lines, queries = self._prepare(
            self.queries,
            Column("copy", width, dtype),
            4,
            {**numbers, **sizes, "by_centre": 0.0 if copies else error},
            centre=None if centre is None else centre.astype(self.queries.dtype),
        )
        operands: dict[str, Any] = {"centre": centre, **self._in_place}
        pitch = vectors.shape[-2]
        if name != "raw":
            terms, *copy = self._prepare(
                vectors.reshape(*self._clouds, pitch * call.d),
                Column("copy", padded * width, dtype) if copies else None,
                2 * padded,
                {**numbers, "pitch": pitch, "n": call.n, "padded": padded},
                **operands,
            )
            operands = {"terms": terms} if copies else {"terms": terms, "start": operands["start"]}
            vectors, pitch = (copy[0], padded) if copies else (vectors, pitch)
        operands = {"queries": queries, "lines": lines, "vectors": vectors, **operands}
        if name == "products":
            return Bounds(self._minima(kernel, **operands), None, lines)
        numbers = {**numbers, "pitch": pitch, "row_bytes": width * FLOATS[dtype] // 8}
        results = [Column(it, padded // group, jnp.float32) for it in ("least", "second")]
        least, second = self._run(
            partial(launches.wgmma, call, kernel, numbers), results, **operands
        )
        return Bounds(least, second, lines)

    def refine(self, found: Bounds) -> Arrays:
        options, queries, vectors = self.options, self.queries, self.chunk.vectors
        groups = found.least.shape[-1]
        total = math.prod(queries.shape[:-1])
        total = self.method.rows if jax.export.is_symbolic_dim(total) else total
        most_k = manifest.installed().only("closest", 32)["most_k"]
        needs_list = options.k > most_k or queries.dtype != vectors.dtype
        listed, bounds, numbers = 0, None, None
        if needs_list or not self._call.suits_closest(total, groups):
            listed = min(self.method.listed, groups)
            bounds, numbers = options.least(found.least, listed, False)
        sizes = launches.Refinement(
            k=options.k,
            listed=listed,
            groups=groups,
            group=self.method.group,
            pitch=vectors.shape[-2],
            wide_queries=queries.dtype == jnp.float32,
            queries=total,
        )
        return self._run(
            partial(launches.refine, self._call, sizes),
            options.results(),
            queries=queries,
            vectors=vectors,
            **self._in_place,
            **found._asdict(),
            to_beat=self.chunk.to_beat,
            listed_bounds=bounds,
            listed_groups=numbers,
        )
