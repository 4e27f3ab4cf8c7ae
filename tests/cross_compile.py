"""Compiles one kernel of each kind for every architecture: `python -m tests.cross_compile`."""

import sys

from kernels.toolchain import cache, catalog
from kernels.toolchain.architectures import ARCHITECTURES


def main():
    """The first of each kind is 16-bit where there is one, which architectures differ most on."""
    specs = {spec.kind: spec for spec in reversed(catalog.declared())}.values()
    outcomes = cache.compile_missing((it, arch) for it in specs for arch in it.among(ARCHITECTURES))
    failures = [f"{job[0].name} for {job[1]}: {error}" for job, error in outcomes.items() if error]
    print(f"{len(specs)} kinds of kernel, {len(outcomes)} compiled, {len(failures)} rejected")
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
