"""Checks and times one shape at a time, forward and backward, beside every peer."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import torch
from jax import Array, lax

import jax_topk
from benchmarks import rivals, timing, workloads
from benchmarks.grid import DTYPES, Shape
from benchmarks.peers import flashinfer, quack
from jax_topk._reference import oracle

_CHECKED_ELEMENTS = 2**18  # The oracle sorts on the CPU, so it sees a sample of the rows.


def ours(x: Array, k: int) -> tuple[Array, Array]:
    return jax_topk.topk(x, k, softmax=True, implementation="cuda")


def sample_rows(shape: Shape) -> Any:
    count = min(max(_CHECKED_ELEMENTS // shape.n, 2), shape.rows)
    return np.linspace(0, shape.rows - 1, count).astype(int)


def fetch_rows(array: Array, rows: Any) -> Any:
    """Copies only these rows to the host."""
    picked = torch.from_dlpack(array.block_until_ready())[torch.from_numpy(rows)]
    return picked.view(torch.uint8).cpu().numpy().view(array.dtype)


def expected_indices(x: Array, k: int) -> Any:
    """By torch's stable sort, of integers that are in the floats' total order."""
    integer = {2: torch.int16, 4: torch.int32}[x.itemsize]
    bits = torch.from_dlpack(x.block_until_ready()).view(integer)
    keys = torch.where(bits < 0, bits ^ torch.iinfo(integer).max, bits)
    return keys.sort(descending=True, stable=True).indices[:, :k].int()


def _jax_jobs(shape: Shape, dtype: str, backward: bool) -> dict[str, tuple[Any, ...]]:
    x = workloads.input_type(shape, dtype)
    k = shape.k
    jobs: dict[str, tuple[Any, ...]] = {
        "jax_topk": (partial(ours, k=k), x),
        "lax.top_k": (partial(lax.top_k, k=k), x),
    }
    if rivals.HAS_UNSTABLE:
        jobs["lax unstable"] = (partial(lax.top_k, k=k, is_stable=False), x)
    for name, implementation in (("jax_topk", "cuda"), ("XLA", "xla")) if backward else ():
        function = partial(workloads.backward, n=shape.n, implementation=implementation)
        jobs[f"backward {name}"] = (function, *workloads.backward_types(shape, dtype))
    return jobs


def _torch_topk(x: Any, k: int) -> None:
    torch.topk(x, k)
    torch.cuda.synchronize()


def runs(call: Callable[[], Any]) -> bool:
    """XLA's fast top-k, the default from jax 0.12, exhausts its fixed scratch on very many rows."""
    try:
        jax.block_until_ready(call())
    except jax.errors.JaxRuntimeError as error:
        if "select_k failed" not in str(error):
            raise
        return False
    return True


def _measure_all(calls: Mapping[str, Callable[[], Any] | None]) -> dict[str, Any]:
    return {name: timing.measure(call)._asdict() for name, call in calls.items() if call}


def _check_peer(name: str, call: Callable[[], Any] | None, indices: Any, expected: Array) -> None:
    """Guards the harness: a peer that was launched wrongly must not be timed.

    Ties and QuACK's rounding move some indices, so only half of the best ones must agree.
    """
    if call:
        indices.fill_(-1)
        call()
        if (indices == torch.from_dlpack(expected)[:, :1]).any(dim=1).float().mean() < 0.5:
            raise RuntimeError(f"{name} did not select the top-k")


def _forward(shape: Shape, dtype: str, compiled: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    x = workloads.normal(shape.rows, shape.n, dtype)
    rows = sample_rows(shape)
    result = compiled["jax_topk"](x)
    host = workloads.host_normal(shape.rows, shape.n, dtype)[rows]
    values, indices = (fetch_rows(array, rows) for array in result)
    oracle.check_forward(host, shape.k, (values, indices), with_softmax=True)
    if not torch.equal(torch.from_dlpack(result[1]), expected_indices(x, shape.k)):
        raise RuntimeError(f"wrong indices for {dtype} {shape}")

    tensors = [torch.from_dlpack(x), *(torch.empty_like(torch.from_dlpack(a)) for a in result)]
    peers = {
        "QuACK": quack.bind(shape, dtype, tensors),
        "FlashInfer": flashinfer.bind(shape, tensors, ordered=True),
        "FlashInfer unsorted": flashinfer.bind(shape, tensors, ordered=False),
    }
    for name, call in peers.items():
        _check_peer(name, call, tensors[2], result[1])
    calls = {name: partial(run, x) for name, run in compiled.items() if "backward" not in name}
    calls = {name: call for name, call in calls.items() if runs(call)}
    return result, _measure_all(
        {**calls, "torch": partial(_torch_topk, tensors[0], shape.k), **peers}
    )


def _backward(shape: Shape, dtype: str, compiled: Mapping[str, Any], result: Any) -> dict[str, Any]:
    weights, indices = result
    rows = sample_rows(shape)
    operands = workloads.normal(shape.rows, shape.k, dtype), indices, weights
    dense = compiled["backward jax_topk"](*operands)
    oracle.check_backward(*(fetch_rows(array, rows) for array in (dense, *operands)))

    tensors = [torch.from_dlpack(array) for array in (operands[0], weights, indices)]
    gradient = torch.full_like(torch.from_dlpack(dense), torch.nan)
    peer = quack.bind(shape, dtype, [*tensors, gradient])
    calls = {name: partial(compiled[f"backward {name}"], *operands) for name in ("jax_topk", "XLA")}
    times = _measure_all({**calls, "QuACK": peer})
    if peer:
        torch.testing.assert_close(gradient, torch.from_dlpack(dense), atol=0.02, rtol=0.02)
    return times


def measure(families: Mapping[str, Sequence[Shape]], backward: bool) -> Iterator[dict[str, Any]]:
    cases = [
        (f, shape, dtype) for f, shapes in families.items() for shape in shapes for dtype in DTYPES
    ]
    jobs = {case: _jax_jobs(*case[1:], backward) for case in cases}
    flat = workloads.compile_all({(c, name): job for c in cases for name, job in jobs[c].items()})
    for case in cases:
        family, shape, dtype = case
        compiled = {name: flat.pop((case, name)) for name in jobs[case]}
        result, times = _forward(shape, dtype, compiled)
        yield {
            "family": family,
            "shape": shape,
            "dtype": dtype,
            "scratch_bytes": compiled["jax_topk"].memory_analysis().temp_size_in_bytes,
            "forward": times,
            "backward": _backward(shape, dtype, compiled, result) if backward else {},
        }


def copy_bandwidth() -> float:
    """Bytes read and written per second, by the faster of a copy and an elementwise kernel."""
    x = jax.numpy.tile(workloads.normal(1, 2**26, "float32"), (16, 1))
    times = [timing.measure(partial(jax.jit(f), x)) for f in (jax.numpy.copy, jax.numpy.negative)]
    return 2 * x.nbytes / min(time.summed for time in times) * 1e6
