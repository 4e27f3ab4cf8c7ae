"""How the forward's cost changes with the data, and with ten times the rows, the length or k."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import DTYPES, Shape
from benchmarks.points import fetch_rows, ours, sample_rows
from jax_topk._reference import oracle


def _remake(kind: Array, x: Array, shape: Shape, dtype: str) -> tuple[Array, Array]:
    """Data of one kind, and the rows of it that the oracle checks."""
    data = lax.switch(kind, list(workloads.DATA_KINDS.values()), x).astype(dtype)
    return data, data[sample_rows(shape)]


def by_data(shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    jobs: dict[Any, tuple[Any, ...]] = {}
    for shape in shapes:
        for dtype in DTYPES:
            source = workloads.input_type(shape, "float32")
            jobs[shape, dtype, "make"] = partial(_remake, shape=shape, dtype=dtype), 0, source
            jobs[shape, dtype, "run"] = partial(ours, k=shape.k), workloads.input_type(shape, dtype)
    compiled = workloads.compile_all(jobs)
    for shape in shapes:
        normal, rows = workloads.normal(shape.rows, shape.n, "float32"), sample_rows(shape)
        for dtype in DTYPES:
            times, run = {}, compiled[shape, dtype, "run"]
            for index, kind in enumerate(workloads.DATA_KINDS):
                x, sample = compiled[shape, dtype, "make"](index, normal)
                values, indices = (fetch_rows(array, rows) for array in run(x))
                oracle.check_forward(np.asarray(sample), shape.k, (values, indices), True)
                times[kind] = timing.measure(partial(run, x), 9).summed
            yield {"shape": shape, "dtype": dtype, "times": times}


def by_size(shapes: Sequence[Shape]) -> Iterator[dict[str, Any]]:
    for (rows, n, k), ordered, dtype in itertools.product(shapes, (True, False), DTYPES):
        sizes = {
            "base": (rows, n, k),
            "rows": (10 * rows, n, k),
            "length": (rows, 10 * n, k),
            "k": (rows, n, 10 * k),
        }
        runs = {}
        for name, size in sizes.items():
            x = workloads.normal(*size[:2], dtype)
            select = partial(jax_topk.topk, k=size[2], sorted=ordered, implementation="cuda")
            run: Any = jax.jit(select).lower(x).compile()
            runs[name] = {
                "time": timing.measure(partial(run, x)).summed,
                "input_bytes": x.nbytes,
                "scratch_bytes": run.memory_analysis().temp_size_in_bytes,
            }
        yield {"shape": (rows, n, k), "sorted": ordered, "dtype": dtype, "runs": runs}
