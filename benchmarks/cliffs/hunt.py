"""Times each call beside its rivals and its neighbours."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks import timing, workloads
from benchmarks.cliffs import programs
from benchmarks.cliffs.calls import KNOWN, Call, drawn
from benchmarks.grid import ELEMENTS
from benchmarks.summary import OURS

_LEAST_ROUTED = 2**25  # Logits, from which a router is held to a bare `topk`.
_OBVIOUS = "plain JAX"  # It alone may fail: XLA refuses `lax.top_k` on a few shapes.
_USUAL_K = 50  # For kinds of data that depend on k, in a call that has none.


def _neighbours(call: Call) -> dict[str, Call]:
    plain = {name: it for name, it in call.options.items() if name not in ("starts", "lengths")}
    rows, n, k = (math.ceil(it / 1.01) for it in (call.rows, call.n, call.k))
    near = {
        "no ranges": call._replace(options=plain),
        "normal rows": call._replace(data="normal"),
        "1% fewer rows": call._replace(rows=rows),
        "1% less N": call._replace(n=n) if n >= call.k and "groups" not in plain else call,
        "1% less k": call._replace(k=k),
    }
    if call.function == "route" and call.rows * call.n >= _LEAST_ROUTED:
        near["bare topk"] = call._replace(function="topk", options={})
    return {name: it for name, it in near.items() if it != call}


def _contenders(call: Call) -> dict[str, tuple[Call, Any]]:
    near = {OURS: call, **_neighbours(call)}
    return {
        **{name: (it, partial(programs.ours, it, "cuda")) for name, it in near.items()},
        _OBVIOUS: (call, partial(programs.obvious, call)),
        "our plain path": (call, partial(programs.ours, call, "xla")),
    }


def _inputs(call: Call, pool: Array) -> dict[str, Array]:
    """A neighbour has the same data, cut to its shape."""
    normal = jnp.resize(pool, call.shape)
    kinds = {
        "normal": normal,
        call.data: workloads.DATA_KINDS[call.data](normal, call.k or _USUAL_K),
    }
    return {
        name: workloads.cast(kinds[it.data][: it.shape[0], : it.shape[1]], it.dtype)
        for name, (it, _) in _contenders(call).items()
    }


def compiled(calls: Sequence[Call]) -> dict[tuple[int, str], Any]:
    jobs: dict[tuple[int, str], tuple[Any, ...]] = {}
    for i, call in enumerate(calls):
        jobs[i, "inputs"] = partial(_inputs, call), jax.ShapeDtypeStruct((ELEMENTS,), "float32")
        for name, (it, function) in _contenders(call).items():
            x = jax.ShapeDtypeStruct(it.shape, it.dtype)
            jobs[i, name] = function, x, programs.arrays_of(it)
    return workloads.compile_all(jobs, optional={(i, _OBVIOUS) for i in range(len(calls))})


def measure(calls: Sequence[Call], runs: dict[tuple[int, str], Any]) -> Iterator[dict[str, Any]]:
    pool = workloads.normal(1, ELEMENTS, "float32").ravel()
    for i, call in enumerate(calls):
        inputs = runs[i, "inputs"](pool)
        times = {}
        for name, (it, _) in _contenders(call).items():
            if (i, name) not in runs:
                continue
            arrays = jax.block_until_ready((inputs[name], jax.device_put(programs.arrays_of(it))))
            try:
                times[name] = timing.measure(partial(runs[i, name], *arrays), 5).summed
            except jax.errors.JaxRuntimeError:
                if name != _OBVIOUS:
                    raise
        yield {"case": str(call), "times": times}


def run(seed: int, count: int) -> Iterator[dict[str, Any]]:
    calls = [*KNOWN, *drawn(seed, count)]
    yield from measure(calls, compiled(calls))
