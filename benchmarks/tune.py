"""Times every candidate plan for the given shapes, and prints the best as lines of TOML.

Short-row winners go in kernels/catalog.toml, and the others in jax_topk/tuning.toml.
"""

import argparse
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_topk
from benchmarks import timing, workloads
from benchmarks.grid import Shape
from jax_topk import _bridge, _lowering, _manifest, _plan
from jax_topk._manifest import Manifest
from jax_topk._plan import Problem
from jax_topk._primitives import scatter_p
from jax_topk._program import Plan
from jax_topk._tuning import BackwardSettings, LongSettings
from kernels import cache, configurations
from kernels.specs import BackwardSpec, LongSpec, MaximaSpec, ShortSpec, Spec

DIRECTORY = cache.CACHE.parent / "tuning"
_THREADS = (64, 128, 256, 512, 1024)

# Runs a given plan, past the planner.
_planned_p = Primitive("planned")
_planned_p.multiple_results = True
_planned_p.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(
    _planned_p,
    lambda ctx, *operands, plan, archs, **_: _bridge.custom_call(ctx, operands, plan(), archs),
)


def short_candidates(problem: Problem, breadth: int) -> list[ShortSpec]:
    """The most promising configurations, the best for each lane count, and variations."""
    ranked = configurations.ranked(problem.dtype, problem.n, problem.k)
    by_lanes = {spec.lanes: spec for spec in reversed(ranked)}
    by_lanes_ranked = sorted(by_lanes.values(), key=configurations.estimate)
    specs = [*ranked[:breadth], *by_lanes_ranked[: breadth + 1]]
    for spec in by_lanes_ranked[: breadth - 1]:
        specs += [replace(spec, offload=share) for share in (0, 80, 100)]
        specs += [replace(spec, warps=1), replace(spec, turns=max(spec.turns // 2, 1))]
    return list(dict.fromkeys(specs))


def candidate_specs(problem: Problem, breadth: int) -> list[Spec]:
    dtype = problem.dtype
    return [
        *short_candidates(problem, breadth),
        *(LongSpec(dtype, threads) for threads in _THREADS),
        MaximaSpec(dtype, 256, 4),
        *(
            BackwardSpec(dtype, *size)
            for size in itertools.product(_THREADS[1:4], (1, 2, 4, 8, 16))
        ),
    ]


def build(specs: Sequence[Spec], arch: str) -> None:
    """Publishes the candidates that compile. One that spills is no candidate."""
    outcomes = cache.compile_missing((spec, arch) for spec in specs)
    kept = [spec for spec in dict.fromkeys(specs) if not outcomes.get((spec, arch))]
    print(f"{len(kept)} candidates built, {len(set(specs)) - len(kept)} rejected")
    cache.publish(kept, [arch], DIRECTORY)


def forward_plans(manifest: Manifest, problem: Problem) -> Iterator[tuple[dict[str, Any], Plan]]:
    fields = ("n", "k", "lanes", "groups", "offload", "turns", "warps")
    for kernel in manifest.find("short", problem.dtype):
        widest = max(2 * problem.k - 1, kernel["lanes"])
        if problem.n <= kernel["n"] < 2 * problem.n + 8 and problem.k <= kernel["k"] <= widest:
            yield {field: kernel[field] for field in fields}, _plan.short_rows(kernel, problem)
    if problem.n <= 4096 and problem.k <= 128:  # The planner never gives these to `long`.
        return
    splits = (False, True) if problem.rows <= 2048 and problem.n > 8192 else (False,)
    for kernel in manifest.find("long", problem.dtype):
        for rest in itertools.product(splits, (0.5, 2.0, 8.0, 32.0), (1.4, 2.0)):
            settings = LongSettings(kernel["threads"], *rest)
            yield asdict(settings), _plan.long_rows(manifest, problem, settings)


def backward_plans(manifest: Manifest, problem: Problem) -> Iterator[tuple[dict[str, Any], Plan]]:
    for kernel in manifest.find("backward", problem.dtype):
        threads, items = kernel["threads"], kernel["items"]
        if items <= problem.k <= threads * items:
            for tile_bytes in (2048, 8192, 16384, 32768, 65536):
                settings = BackwardSettings(threads, items, tile_bytes)
                yield asdict(settings), _plan.tiles(manifest, problem, settings)


def sweep(manifest: Manifest, problem: Problem, backward: bool) -> list[tuple[float, Any]]:
    """Each distinct plan's time and settings, best first. A wrong result is an error."""
    shape, dtype = Shape(problem.rows, problem.n, problem.k), problem.dtype
    operands: Sequence[Any] = [workloads.normal(shape.rows, shape.n, dtype)]
    expected: Sequence[Any] = jax_topk.topk(operands[0], shape.k, True, implementation="cuda")
    if backward:
        operands = [workloads.normal(shape.rows, shape.k, dtype), *expected[::-1]]
        expected = (scatter_p.bind(*operands, n=shape.n, implementation="cuda"),)
    plans = (backward_plans if backward else forward_plans)(manifest, problem)
    distinct = list({repr(plan): (settings, plan) for settings, plan in plans}.values())
    archs = tuple(_lowering.architectures(manifest, _lowering.visible_gpus()))
    run = partial(_planned_p.bind, results=tuple(map(jax.typeof, expected)), archs=archs)
    jobs = {
        i: (partial(run, plan=lambda plan=plan: plan), *operands)
        for i, (_, plan) in enumerate(distinct)
    }
    results = []
    for i, compiled in workloads.compile_all(jobs).items():
        if not np.asarray(_agree(compiled(*operands), expected)):
            raise RuntimeError(f"{distinct[i][0]} gives another result for {problem}")
        results.append((timing.measure(partial(compiled, *operands), 9).summed, distinct[i][0]))
    return sorted(results, key=lambda result: result[0])


@jax.jit
def _agree(actual: Sequence[jax.Array], expected: Sequence[jax.Array]) -> jax.Array:
    """Indices must be equal, and floats within bfloat16's rounding."""
    errors = [
        abs(a - b) - abs(b) / 64 * (a.dtype != "int32")
        for a, b in zip(actual, expected, strict=True)
    ]
    return jax.numpy.stack([(error <= 1e-5).all() for error in errors]).all()


def _problem(text: str) -> Problem:
    dtype, *sizes = text.split(":")
    rows, n, k = map(int, sizes)
    if dtype not in _plan.ELEMENT_BYTES or rows < 1 or not 1 <= k <= min(n, _plan.MOST_K):
        raise argparse.ArgumentTypeError(f"{text} needs a kernel dtype, and 1 <= k <= min(N, 4096)")
    return Problem(dtype, rows, n, k, softmax=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", type=_problem, metavar="DTYPE:ROWS:N:K")
    parser.add_argument("--backward", action="store_true", help="tune the backward instead")
    parser.add_argument("--breadth", type=int, default=3, help="more builds more short-row kernels")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument(
        "--only", choices=("build", "run"), help="to build on one machine and run on another"
    )
    parser.add_argument("--json", type=Path, help="also write every candidate's time here")
    options = parser.parse_args()
    if options.only != "run":
        specs = [
            s for problem in options.problems for s in candidate_specs(problem, options.breadth)
        ]
        build(specs, options.arch)
    if options.only == "build":
        return
    report = []
    for problem in options.problems:
        results = sweep(_manifest.load(DIRECTORY), problem, options.backward)
        report.append({**asdict(problem), "results": results})
        print(f"# {problem}: the best of {len(results)}")
        for time, settings in results[:3]:
            fields = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
            print(f"{{ {fields} }},  # {time} µs", flush=True)
    if options.json:
        options.json.write_text(json.dumps(report))


if __name__ == "__main__":
    main()
