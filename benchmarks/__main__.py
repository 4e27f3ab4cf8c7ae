"""Checks and times jax_topk beside its peers, writes JSON, and prints the tables."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks import grid, report
from benchmarks.peers import cake, flashinfer, native, quack, unsorted
from jax_topk._plans import forcing

SECTIONS = (
    "jobs",
    "grid",
    "shapes",
    "off-grid",
    "data",
    "scaling",
    "indexers",
    "lengths",
    "giant",
    "masks",
    "orders",
    "routers",
    "steps",
    "models",
    "layer",
    "samplers",
    "logprobs",
    "replay",
    "search",
    "plain",
    "export",
    "cliffs",
)
_HUNTED = 100


def build_peers() -> None:
    shapes = [*grid.SHAPES, *grid.random_shapes()]
    quack.build((shape, dtype) for shape in shapes for dtype in grid.DTYPES)
    flashinfer.build()
    ks = grid.CAPPED.values()
    cake.build(grid.Shape(rows, grid.VOCABULARY, k) for rows in grid.SAMPLED_ROWS for k in ks)
    native.build("sglang_route", "sglang_route.cu", native.sglang_flags)
    unsorted.build(shape for shapes in grid.INDEXERS.values() for shape in shapes)


def measure(sections: Sequence[str], path: Path, seed: int = 0, calls: int = _HUNTED) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    import jax

    if jax.default_backend() != "gpu":
        sys.exit("The benchmark needs an NVIDIA GPU, and JAX finds none.")
    from benchmarks import (
        indexers,
        layer,
        masks,
        orders,
        paths,
        points,
        robustness,
        rollouts,
        routers,
        samplers,
        search,
        whole_jobs,
    )
    from benchmarks.cliffs import hunt

    runs = {
        "jobs": whole_jobs.measure(),
        "grid": points.measure(grid.FAMILIES, backward=True),
        "shapes": points.measure({"random": sorted(grid.random_shapes(), reverse=True)}, False),
        "off-grid": robustness.by_shape(grid.OFF_GRID),
        "data": robustness.by_data([*grid.SHAPES, *grid.LARGE_K]),
        "scaling": robustness.by_size(grid.SCALING),
        "indexers": indexers.measure(),
        "lengths": indexers.with_lengths(),
        "giant": masks.giant_rows(),
        "masks": masks.masks(),
        "orders": orders.measure(),
        "routers": routers.against_sglang(),
        "steps": routers.steps(),
        "models": routers.models(),
        "layer": layer.measure(),
        "samplers": samplers.measure(),
        "logprobs": rollouts.log_probabilities(),
        "replay": rollouts.replay(),
        "search": search.measure(),
        "plain": paths.plain(),
        "export": paths.export(),
        "cliffs": hunt.run(seed, calls),
    }
    results: dict[str, Any] = {
        "card": jax.devices()[0].device_kind,
        "versions": {name: metadata.version(name) for name in ("jax", "torch")},
        "copy_bandwidth": points.copy_bandwidth(),
        "seed": seed,
        "no_clusters": forcing.forced().skips_clusters,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    for section in sections:
        print(f"measuring {section}", file=sys.stderr, flush=True)
        results[section] = list(runs[section])
        path.write_text(json.dumps(results))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--seed", type=int, default=0, help="of the calls that `cliffs` draws")
    parser.add_argument("--calls", type=int, default=_HUNTED, help="how many it draws")
    parser.add_argument("--json", type=Path, default=Path("build/benchmark.json"))
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument(
        "--no-clusters",
        action="store_true",
        help="plan our calls as for Ampere and Ada, which have none; the peers keep theirs",
    )
    purpose.add_argument(
        "--docs", action="store_true", help="also rewrite docs/results.md and the plot"
    )
    parser.add_argument(
        "--only",
        choices=("build", "report"),
        help="without a GPU: compile the peers, or report from the JSON of an earlier run",
    )
    options = parser.parse_args()
    if options.only != "report":
        build_peers()
    if options.only is None:
        with forcing.force(skips_clusters=options.no_clusters):
            measure(options.sections, options.json, options.seed, options.calls)
    if options.only != "build":
        results = json.loads(options.json.read_text())
        print(report.markdown(results))
        if options.docs:
            from benchmarks import plot

            docs = Path(__file__).parents[1] / "docs"
            (docs / "results.md").write_text(report.markdown(results, for_docs=True))
            plot.draw(results, docs / "leads.svg")


if __name__ == "__main__":
    main()
