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
from jax import Array, lax

import jax_topk
from jax_topk import _bits, _plans, _self_check
from jax_topk._plans.target import Target
from jax_topk._runtime import bridge, gpus, manifest
from jax_topk._runtime.manifest import LeftOut, NoKernel

_MOST_TIMED_CALLS = 32  # More spread a program's fixed cost thinner, but hold more results.
_QUEUED_RUNS = 10  # More hide the host's delays behind the GPU's work, but take longer.


def describe_installation() -> None:
    """Prints versions, devices and built architectures, or raises `NoKernel`."""
    print(f"jax_topk {jax_topk.__version__}, Python {platform.python_version()}")
    print(f"jax {jax.__version__}, jaxlib {metadata.version('jaxlib')}")
    for device in jax.local_devices():
        capability = getattr(device, "compute_capability", None)
        print(
            f"device {device.id}: {device.device_kind}"
            + (f", capability {capability}" if capability else "")
        )
    built = manifest.installed()
    print(f"built: {len(built.kernels)} kernels for {', '.join(built.architectures)}")
    for kernel in built.kernels:
        for arch in kernel["cubins"]:
            kernel.cubin(arch)
    bridge.check_loaded()
    gpus.architectures(built, gpus.visible())


def explain(x: jax.ShapeDtypeStruct, k: int) -> None:
    """Prints the plans for this GPU, or with none, for the first built architecture."""
    rows, n = x.shape
    problem = _plans.Problem(x.dtype.name, n, k)
    for way, planner in (("forward", _plans.select), ("backward", _plans.scatter)):
        if way == "backward" and not _bits.is_floating(x.dtype):
            continue
        if way == "forward" and n == 1:
            print("forward: a copy, because there is nothing to rank")
            continue
        try:
            target = Target.of(manifest.installed(), gpus.visible())[0]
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
    faults = []
    runs = False
    try:
        describe_installation()
        runs = bool(gpus.visible())
    except LeftOut as reason:
        print(f"built: nothing, because {reason}")
    except NoKernel as reason:
        faults = [str(reason)]
    if runs:
        faults = _self_check.run()
    elif not gpus.visible():
        print(
            "check: not run. JAX finds no NVIDIA GPU, so topk uses plain JAX here. A GPU needs "
            "its driver, and jax[cuda12] or jax[cuda13]."
        )
    if problem:
        explain(*problem)
        if runs and not faults:
            compare(*problem)
    for fault in faults:
        print(f"problem: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
