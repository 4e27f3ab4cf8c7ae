"""Times every candidate plan for the given shapes, and prints the best as lines of TOML.

Short-row winners go in kernels/topk/short/catalog.toml, and the others in jax_topk/_plans/tuning.
"""

import argparse
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_topk
from benchmarks import timing, workloads
from jax_topk import _plans
from jax_topk._ops.fallback import Dispatch
from jax_topk._ops.operation import Operation
from jax_topk._plans import Problem, backward, long, radix, short, sift, sort
from jax_topk._plans.target import Target
from jax_topk._runtime import gpus, manifest
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.program import Plan
from kernels.spec import Spec
from kernels.toolchain import cache, catalog
from kernels.topk.backward import BackwardSpec
from kernels.topk.long import LongSpec, MaximaSpec
from kernels.topk.radix import RadixSpec
from kernels.topk.short import ShortSpec, configurations

DIRECTORY = cache.CACHE.parent / "tuning"
_THREADS = (64, 128, 256, 512, 1024)
_AS_SHIPPED = "sort", "sift", "sift_block", "radix_striped", "giant"  # Kinds with no candidates.

Plans = Iterator[tuple[dict[str, Any], Plan]]  # Each with the settings that gave it.


class Given(NamedTuple):
    """The options of `planned`, which runs a given plan, past the planner."""

    plan: Callable[..., Plan]
    columns: tuple[Column, ...]
    dispatch: Dispatch = Dispatch("cuda")


planned = Operation(
    "planned",
    results=lambda given, **_: given.columns,
    plain=lambda *_, **__: [],
    kernels=lambda given, launch, **operands: launch(given.plan, given.columns, **operands),
)


def short_candidates(problem: Problem, breadth: int) -> list[ShortSpec]:
    """The most promising configurations, the best for each kind and lane count, and variations."""
    ranked = configurations.ranked(problem.bits, problem.n, problem.k)
    by_lanes = {(spec.kind, spec.lanes): spec for spec in reversed(ranked)}
    by_lanes_ranked = sorted(by_lanes.values(), key=configurations.estimate)
    specs = [*ranked[:breadth], *by_lanes_ranked[: breadth + 1]]
    for spec in by_lanes_ranked[: breadth - 1]:
        specs += [replace(spec, offload=share) for share in (0, 80, 100)]
        specs += [replace(spec, warps=1), replace(spec, batches=max(spec.batches // 2, 1))]
    return list(dict.fromkeys(specs))


def candidate_specs(problem: Problem, breadth: int) -> list[Spec]:
    bits = problem.bits
    return [
        *short_candidates(problem, breadth),
        *(LongSpec(bits, threads) for threads in (32, *_THREADS)),
        MaximaSpec(bits, 256, 4),
        *(it for it in catalog.declared() if it.kind in _AS_SHIPPED and it.bits == bits),
        *(RadixSpec(bits, threads) for threads in _THREADS),
        *(BackwardSpec(bits, *size) for size in itertools.product(_THREADS[1:4], (1, 2, 4, 8, 16))),
    ]


def build(specs: Sequence[Spec], arch: str) -> None:
    """Publishes the candidates that compile. One that spills is no candidate."""
    outcomes = cache.compile_missing((spec, arch) for spec in specs)
    kept = [spec for spec in dict.fromkeys(specs) if not outcomes.get((spec, arch))]
    print(f"{len(kept)} candidates built, {len(set(specs)) - len(kept)} rejected")
    cache.publish(kept, [arch], DIRECTORY)


def forward_plans(target: Target, problem: Problem, rows: int) -> Plans:
    fields = ("kind", "n", "k", "lanes", "groups", "offload", "batches", "warps")
    found = (target.manifest.find(kind, problem.bits) for kind in ("short", "sieve"))
    for kernel in itertools.chain(*found):
        widest = max(2 * problem.k - 1, kernel["lanes"])
        is_near = kernel["n"] < 2 * problem.n + 8 and problem.k <= kernel["k"] <= widest
        if is_near and short.holds(kernel, problem.n):
            yield {field: kernel[field] for field in fields}, short.with_kernel(problem, kernel)
    if problem.n <= 512:  # The planner gives these to no other family.
        return
    others = {"radix": sort.after(radix.plan), "sift": sort.after(sift.plan), "sort": sort.plan}
    for name, planner in others.items():
        if plan := planner(problem, target, rows):
            yield {"try": [name]}, plan
    splits = (False, True) if rows <= 2048 and problem.n > 8192 else (False,)
    clusters = (1, 2, 4, 8, 16) if rows <= target.multiprocessors else (1,)
    for kernel in target.manifest.find("long", problem.bits):
        for rest in itertools.product((0.5, 2.0, 8.0, 32.0), splits, clusters, (1.4, 2.0)):
            settings = long.Settings(kernel["threads"], *rest)
            yield asdict(settings), long.with_settings(problem, target, settings)


def unsorted_plans(target: Target, problem: Problem, rows: int) -> Plans:
    if plan := sift.plan(problem, target, rows):
        yield {"try": ["sift"]}, plan
    for fields in itertools.product(_THREADS, (1, 2, 4, 8, 16), (2048, 4096, 8192, 32768)):
        settings = radix.Settings(*fields)
        yield asdict(settings), radix.with_settings(problem, target, settings)


def backward_plans(target: Target, problem: Problem, rows: int) -> Plans:
    for kernel in target.manifest.find("backward", problem.bits):
        threads, items = kernel["threads"], kernel["items"]
        if items <= problem.k <= threads * items:
            for patch_bytes in (2048, 8192, 16384, 32768, 65536):
                settings = backward.Settings(threads, items, patch_bytes)
                yield asdict(settings), backward.with_settings(problem, target, rows, settings)


def sweep(target: Target, problem: Problem, rows: int, gradient: bool) -> list[tuple[float, Any]]:
    """Each distinct plan's time and settings, best first. A wrong result is an error."""
    n, k, dtype = problem.n, problem.k, problem.dtype
    operands = {"x": workloads.normal(rows, n, dtype)}
    expected: Sequence[Any] = jax_topk.topk(operands["x"], k, True, implementation="cuda")
    if not problem.sorted:
        indices = jax.numpy.sort(expected[1])
        expected = jax.numpy.take_along_axis(operands["x"], indices, -1), indices
    columns: tuple[Column, ...] = Column("values", k), Column("indices", k, "int32")
    if gradient:
        cotangent = workloads.normal(rows, k, dtype)
        operands = {"cotangent": cotangent, "indices": expected[1], "weights": expected[0]}
        expected = [workloads.backward(**operands, n=n, implementation="cuda")]
        columns = (Column("gradient", n),)
    forward = forward_plans if problem.sorted else unsorted_plans
    plans = (backward_plans if gradient else forward)(target, problem, rows)
    distinct = list({repr(plan): (settings, plan) for settings, plan in plans}.values())

    def run(plan: Plan, arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
        return planned(Given(lambda *_: plan, columns), **dict(zip(operands, arrays, strict=True)))

    arrays = list(operands.values())
    jobs = {i: (partial(run, plan), arrays) for i, (_, plan) in enumerate(distinct)}
    results = []
    for i, compiled in workloads.compile_all(jobs).items():
        if not np.asarray(_agree(compiled(arrays), expected)):
            raise RuntimeError(f"{distinct[i][0]} gives another result for {problem}")
        results.append((timing.measure(partial(compiled, arrays), 9).summed, distinct[i][0]))
    return sorted(results, key=lambda result: result[0])


@jax.jit
def _agree(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    """Indices must be equal, and floats within bfloat16's rounding."""
    errors = [
        abs(a - b) - abs(b) / 64 * (a.dtype != "int32")
        for a, b in zip(actual, expected, strict=True)
    ]
    return jax.numpy.stack([(error <= 1e-5).all() for error in errors]).all()


def _problem(text: str) -> tuple[Problem, int]:
    dtype, *sizes = text.split(":")
    rows, n, k = map(int, sizes)
    if dtype not in _plans.FLOATS or rows < 1 or not 1 <= k <= min(n, _plans.MOST_IN_BLOCK):
        raise argparse.ArgumentTypeError(f"{text} needs a kernel dtype, and 1 <= k <= min(N, 4096)")
    return Problem(dtype, n, k, softmax=True), rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", type=_problem, metavar="DTYPE:ROWS:N:K")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--backward", action="store_true", help="tune the backward instead")
    instead.add_argument("--unsorted", action="store_true", help="tune unsorted selection instead")
    parser.add_argument("--breadth", type=int, default=3, help="more builds more short-row kernels")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument(
        "--only", choices=("build", "run"), help="to build on one machine and run on another"
    )
    parser.add_argument("--json", type=Path, help="also write every candidate's time here")
    options = parser.parse_args()
    if options.only != "run":
        specs = [
            s for problem, _ in options.problems for s in candidate_specs(problem, options.breadth)
        ]
        build(specs, options.arch)
    if options.only == "build":
        return
    built = manifest.load(DIRECTORY)
    report = []
    target = Target.of(built, gpus.visible())[0]
    for problem, rows in options.problems:
        results = sweep(
            target, replace(problem, sorted=not options.unsorted), rows, options.backward
        )
        report.append({**asdict(problem), "rows": rows, "results": results})
        print(f"# {rows} rows of {problem}: the best of {len(results)}")
        for time, settings in results[:3]:
            fields = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
            print(f"{{ {fields} }},  # {time} µs", flush=True)
    if options.json:
        options.json.write_text(json.dumps(report))


if __name__ == "__main__":
    main()
