"""The kernels that ship: the tuned table in `catalog.toml`, plus the user's own exact fits."""

import tomllib
from pathlib import Path

from kernels import configurations
from kernels.specs import DTYPES, BackwardSpec, LongSpec, MaximaSpec, ShortSpec, Spec

TABLE = Path(__file__).with_name("catalog.toml")
WIDTHS = {"float32": "bits32", "bfloat16": "bits16", "float16": "bits16"}


def declared() -> list[Spec]:
    table = tomllib.loads(TABLE.read_text())
    specs: list[Spec] = []
    for dtype in DTYPES:
        for row in table["short"][WIDTHS[dtype]]:
            specs.append(ShortSpec(dtype, **{**row, "groups": tuple(row["groups"])}))
        for kind in (LongSpec, MaximaSpec, BackwardSpec):
            specs += [kind(dtype, **row) for row in table[kind.family]]
    return specs


def fit(text: str) -> ShortSpec:
    """The kernel for a shape written as `dtype:N:k`."""
    dtype, *sizes = text.split(":")
    if dtype not in DTYPES or len(sizes) != 2 or not all(size.isdecimal() for size in sizes):
        raise ValueError(f"a fit is dtype:N:k with a dtype among {DTYPES}, but got {text!r}")
    n, k = map(int, sizes)
    if not 1 <= k <= n <= 4096 or k > 512:
        raise ValueError(f"a fit needs 1 <= k <= N <= 4096 and k <= 512, but got {text!r}")
    return min(configurations.ranked(dtype, n, k), key=lambda spec: spec.n)
