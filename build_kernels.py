"""Compiles the kernel catalog and the bridge into jax_topk/_built. It needs no GPU."""

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernels.toolchain import architectures, assembler, bridge, cache, catalog
from kernels.topk.short.configurations import fit

OUTPUT = Path(__file__).parent / "jax_topk" / "_built"


def build(archs: Sequence[str], fits: Sequence[str], output: Path) -> None:
    specs = list(dict.fromkeys([*catalog.declared(), *map(fit, fits)]))
    for spec in specs:
        if flaw := spec.flaw():
            raise ValueError(f"cannot build {spec.name}: {flaw}")
    if not archs:
        (output / "bridge.so").unlink(missing_ok=True)
        cache.publish([], [], output)
        print(f"no kernels in {output}, as asked")
        return
    bridge.compiler()  # A missing tool is reported before the kernels, and not after.
    for needed in assembler.needed(archs):
        needed.program()
    with ThreadPoolExecutor() as pool:
        bridged = pool.submit(bridge.build, output)
        outcomes = cache.compile_missing(
            (spec, arch) for spec in specs for arch in spec.among(archs)
        )
        bridged.result()
    failures = [f"{job[0].name} for {job[1]}: {error}" for job, error in outcomes.items() if error]
    if failures:
        raise RuntimeError("\n".join(["some kernels did not build:", *failures]))
    cache.publish(specs, archs, output)
    print(f"{len(specs)} kernels for {', '.join(archs)} in {output} ({len(outcomes)} compiled)")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--archs",
        default=os.environ.get("JAX_TOPK_ARCHS"),
        help="'all', 'none', or a list such as sm_80,sm_90 (default: $JAX_TOPK_ARCHS, else the "
        "visible GPUs', else all)",
    )
    parser.add_argument(
        "--fit",
        action="append",
        default=os.environ.get("JAX_TOPK_FITS", "").replace(",", " ").split(),
        metavar="DTYPE:N:K",
        help="also build an exact fit for this shape; repeatable, and added to $JAX_TOPK_FITS",
    )
    parser.add_argument("--output", type=Path, default=OUTPUT, help="default: jax_topk/_built")
    options = parser.parse_args(arguments)
    try:
        archs = architectures.parse(options.archs) if options.archs else architectures.default()
        build(archs, options.fit, options.output)
    except (ValueError, RuntimeError) as error:
        sys.exit(f"build_kernels.py: {error}")


if __name__ == "__main__":
    main()
