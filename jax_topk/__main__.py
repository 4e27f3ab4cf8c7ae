"""Reports the installation, checks the kernels on this GPU, and explains and times a shape."""

import argparse
import math
import platform
import sys
import timeit
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jax_topk
from jax_topk import _bits, _plans
from jax_topk._plans.target import Target
from jax_topk._reference import oracle, router_oracle
from jax_topk._reference.router import Router
from jax_topk._runtime import bridge, gpus, manifest
from jax_topk._runtime.manifest import NoKernel

# (rows, N, k): between them they reach every kernel family.
_CHECKS = ((301, 256, 8), (37, 1001, 100), (140, 9001, 600), (2, 151936, 50), (3, 70001, 5000))
_ROUTED_TOKENS = 16, 4099
_FAILURES = AssertionError, ValueError, jax.errors.JaxRuntimeError
_MOST_TIMED_CALLS = 32  # More spread a program's fixed cost thinner, but hold more results.
_QUEUED_RUNS = 10  # More hide the host's delays behind the GPU's work, but take longer.


def describe_installation() -> list[str]:
    """Prints versions, devices and built architectures. Returns what is wrong."""
    print(f"jax_topk {jax_topk.__version__}, Python {platform.python_version()}")
    print(f"jax {jax.__version__}, jaxlib {metadata.version('jaxlib')}")
    for device in jax.local_devices():
        capability = getattr(device, "compute_capability", None)
        print(
            f"device {device.id}: {device.device_kind}"
            + (f", capability {capability}" if capability else "")
        )
    try:
        built = manifest.installed()
        print(f"built: {len(built.kernels)} kernels for {', '.join(built.architectures)}")
        for kernel in built.kernels:
            for arch in kernel["cubins"]:
                kernel.cubin(arch)
        bridge.check_loaded()
        gpus.architectures(built, gpus.visible())
    except NoKernel as problem:
        return [str(problem)]
    return []


def _tied_rows(shape: Sequence[int], dtype: str) -> Any:
    rows = np.random.default_rng(0).standard_normal(shape, np.float32)
    rows[::2] = (4 * rows[::2]).round()
    return rows.astype(jnp.dtype(dtype))


def _check_router(tokens: int, dtype: str) -> None:
    router = Router(8, "sigmoid", groups=8, kept_groups=4, group_top=2, normalize=True, scale=2.5)
    logits, bias = _tied_rows((tokens, 256), dtype), _tied_rows((2, 256), "float32")[1] / 8
    route = partial(jax_topk.route, bias=bias, implementation="cuda", **router._asdict())
    weights, pull_back, experts = jax.vjp(route, logits, has_aux=True)
    cotangent = _tied_rows((tokens, router.k), "float32")
    router_oracle.check(router, logits, bias, (weights, experts, *pull_back(cotangent)), cotangent)


def check_kernels() -> list[str]:
    """Compares the kernels with the NumPy reference, forward and backward."""
    problems = []
    for dtype in _plans.FLOATS:
        for rows, n, k in _CHECKS:
            x, cotangent = _tied_rows((rows, n), dtype), _tied_rows((rows, k), dtype)
            select = partial(jax_topk.topk, k=k, softmax=True, implementation="cuda")
            try:
                weights, pull_back, indices = jax.vjp(select, x, has_aux=True)
                oracle.check_forward(x, k, (weights, indices), with_softmax=True)
                oracle.check_backward(pull_back(cotangent)[0], cotangent, indices, weights)
            except _FAILURES as error:
                problems.append(f"{dtype} {rows} x {n} with k = {k} failed: {error}")
        for tokens in _ROUTED_TOKENS:
            try:
                _check_router(tokens, dtype)
            except _FAILURES as error:
                problems.append(f"routing {tokens} tokens in {dtype} failed: {error}")
    total = len(_plans.FLOATS) * (len(_CHECKS) + len(_ROUTED_TOKENS))
    print(f"check: {total - len(problems)} of {total} cases match the reference")
    return problems


def explain(x: jax.ShapeDtypeStruct, k: int) -> None:
    """Prints the plans for this GPU, or with none, for the first built architecture."""
    rows, n = x.shape
    problem = _plans.Problem(x.dtype.name, n, k)
    for way, planner in (("forward", _plans.select), ("backward", _plans.scatter)):
        if way == "backward" and not _bits.is_floating(x.dtype):
            continue
        try:
            built = manifest.installed()
            target = Target(built, gpus.architectures(built, gpus.visible())[0])
            dtype = _plans.ranking_dtype(problem.dtype, max(x.dtype.itemsize, 2))
            plan = planner(replace(problem, dtype=dtype), target, rows)
        except NoKernel as reason:
            print(f"{way}: plain JAX, because {reason}")
            continue
        scratch = rows * plan.scratch_bytes
        names = ", then ".join(launch.kernel.name for launch in plan.launches)
        print(f"{way}: {names}" + (f", with {scratch} bytes of scratch" if scratch else ""))


def _microseconds(select: Callable[[Array], Any], x: Array, calls: int) -> float:
    """The wall-clock time of one call, among queued runs of a program that makes `calls`."""
    run = jax.jit(lambda *arrays: [select(array) for array in arrays])
    copies = [x] * calls  # As separate arguments, XLA cannot merge them.

    def queue_and_wait() -> None:
        for _ in range(_QUEUED_RUNS - 1):
            run(*copies)
        jax.block_until_ready(run(*copies))

    return min(timeit.repeat(queue_and_wait, number=1, repeat=4)) / (_QUEUED_RUNS * calls) * 1e6


def compare(like: jax.ShapeDtypeStruct, k: int) -> None:
    x = (8 * jax.random.normal(jax.random.key(0), like.shape)).astype(like.dtype)
    calls = min(max(2**30 // x.nbytes, 2), _MOST_TIMED_CALLS)
    selects = (partial(f, k=k) for f in (jax_topk.topk, lax.top_k))
    ours, theirs = (_microseconds(select, x, calls) for select in selects)
    print(f"time: jax_topk {ours:.1f} us, lax.top_k {theirs:.1f} us")


def _parse(arguments: Sequence[str] | None) -> tuple[jax.ShapeDtypeStruct, int] | None:
    parser = argparse.ArgumentParser(prog="python -m jax_topk", description=__doc__)
    parser.add_argument("--shape", type=int, nargs="+", metavar="SIZE", help="such as 16384 256")
    parser.add_argument("-k", type=int, help="how many to select along the last axis")
    parser.add_argument("--dtype", default="bfloat16", help="default: bfloat16")
    options = parser.parse_args(arguments)
    if options.shape is None and options.k is None:
        return None
    if options.shape is None or options.k is None:
        parser.error("--shape and -k go together")
    if min(options.shape) < 1 or not 1 <= options.k <= options.shape[-1]:
        parser.error(f"sizes must be positive, and k from 1 to the last size, {options.shape[-1]}")
    try:
        dtype = jnp.dtype(options.dtype).name
    except TypeError:
        parser.error(f"{options.dtype!r} is not a dtype; try float32, bfloat16 or float16")
    shape = math.prod(options.shape[:-1]), options.shape[-1]
    return jax.ShapeDtypeStruct(shape, dtype), options.k


def main(arguments: Sequence[str] | None = None) -> int:
    problem = _parse(arguments)
    faults, on_gpu = describe_installation(), bool(gpus.visible())
    if not on_gpu:
        print(
            "check: not run. JAX finds no NVIDIA GPU, so topk uses plain JAX here. A GPU needs "
            "its driver, and jax[cuda12] or jax[cuda13]."
        )
    elif not faults:
        faults = check_kernels()
    if problem:
        explain(*problem)
        if on_gpu and not faults:
            compare(*problem)
    for fault in faults:
        print(f"problem: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
