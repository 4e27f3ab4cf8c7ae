"""The forward's cost off the grid, on other data, and with ten times the rows, length or k."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import torch
from jax import Array, lax

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import DTYPES, Shape
from benchmarks.points import expected_indices, ours, runs


def _remake(kind: Array, x: Array, k: int, dtype: str) -> Array:
    makers = [partial(it, k=k) for it in workloads.DATA_KINDS.values()]
    return lax.switch(kind, makers, x).astype(dtype)


def _selections(shape: Shape, dtype: str) -> dict[str, tuple[Any, ...]]:
    unsorted = partial(jax_topk.topk, sorted=False, implementation="cuda")
    selects: dict[str, Any] = {"jax_topk": ours, "unsorted": unsorted, "lax.top_k": lax.top_k}
    x = workloads.input_type(shape, dtype)
    return {name: (partial(select, k=shape.k), x) for name, select in selects.items()}


def _checked_times(compiled: dict[str, Any], x: Array, k: int) -> dict[str, Any]:
    calls = {name: partial(it, x) for name, it in compiled.items()}
    ordered, unsorted = (
        torch.from_dlpack(calls[name]()[1].block_until_ready()) for name in ("jax_topk", "unsorted")
    )
    is_same_set = torch.equal(ordered.sort().values, unsorted.sort().values)
    if not (is_same_set and torch.equal(ordered, expected_indices(x, k))):
        raise RuntimeError(f"wrong indices for {x.dtype} {x.shape}")
    return {name: timing.measure(call, 5)._asdict() for name, call in calls.items() if runs(call)}


def _compiled(shapes: Iterable[Shape]) -> Iterator[tuple[Shape, str, dict[str, Any]]]:
    jobs = {case: _selections(*case) for case in itertools.product(shapes, DTYPES)}
    flat = workloads.compile_all({(it, name): job for it in jobs for name, job in jobs[it].items()})
    for case, names in jobs.items():
        yield *case, {name: flat[case, name] for name in names}


def by_shape(families: Mapping[str, Sequence[Shape]]) -> Iterator[dict[str, Any]]:
    for family, shapes in families.items():
        for shape, dtype, compiled in _compiled(shapes):
            times = _checked_times(compiled, workloads.normal(shape.rows, shape.n, dtype), shape.k)
            yield {"family": family, "shape": shape, "dtype": dtype, "forward": times}


def by_data(shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    makers = workloads.compile_all(
        {
            (shape, dtype): (
                partial(_remake, k=shape.k, dtype=dtype),
                0,
                workloads.input_type(shape, "float32"),
            )
            for shape, dtype in itertools.product(shapes, DTYPES)
        }
    )
    for shape, dtype, compiled in _compiled(shapes):
        make = makers[shape, dtype]
        normal = workloads.normal(shape.rows, shape.n, "float32")
        kinds = {
            kind: _checked_times(compiled, make(i, normal), shape.k)
            for i, kind in enumerate(workloads.DATA_KINDS)
        }
        times = {
            name: {kind: it[name]["summed"] for kind, it in kinds.items() if name in it}
            for name in compiled
        }
        yield {"shape": shape, "dtype": dtype, "times": times.pop("jax_topk"), **times}


def by_size(shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    for (rows, n, k), ordered, dtype in itertools.product(shapes, (True, False), DTYPES):
        sizes = {
            "base": (rows, n, k),
            "rows": (10 * rows, n, k),
            "length": (rows, 10 * n, k),
            "k": (rows, n, 10 * k),
        }
        results = {}
        for name, size in sizes.items():
            x = workloads.normal(*size[:2], dtype)
            select = partial(jax_topk.topk, k=size[2], sorted=ordered, implementation="cuda")
            run: Any = jax.jit(select).lower(x).compile()
            results[name] = {
                "time": timing.measure(partial(run, x)).summed,
                "input_bytes": x.nbytes,
                "scratch_bytes": run.memory_analysis().temp_size_in_bytes,
            }
        yield {"shape": (rows, n, k), "sorted": ordered, "dtype": dtype, "runs": results}
