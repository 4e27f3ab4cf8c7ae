"""Problems that reach each built kernel, at both sides of each of its size boundaries."""

import itertools
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from jax_topk import _plans
from jax_topk._plans import Problem
from jax_topk._plans.target import Target
from jax_topk._runtime import manifest
from kernels.toolchain.architectures import ARCHITECTURES

# Ragged, and across the planner's rules.
ROW_COUNTS = (1, 3, 9, 19, 67, 131, 261, 401, 531, 1061, 1601, 4099, 33001)
LONG_LENGTHS = (
    600,
    2000,
    4097,
    8200,
    32768,
    50257,
    67000,
    151936,
    300001,
    2**20 + 1,
    3 * 2**20 + 9,
)
LONG_KS = (1, 50, 100, 128, 129, 256, 257, 512, 513, 1024, 1025, 2048, 2049, 4096, 4097)
SEARCH_KINDS = "prepare", "products", "differences", "wgmma", "refine", "closest", "rescue"
TILED_KINDS = "short", "sieve", "sift", "sift_block"
_MOST_ELEMENTS = 4_500_000
_SMALL_GPU = 5  # Multiprocessors. On so few, a small call is planned as one of many rows is.


class Case(NamedTuple):
    dtype: str
    rows: int
    n: int
    k: int
    sorted: bool = True
    ranges: tuple = ()
    multiprocessors: int | None = None

    def plans(self, arch="sm_90"):
        """The forward's and the backward's."""
        softmax = self.sorted and self.k <= _plans.MOST_IN_BLOCK
        problem = Problem(self.dtype, self.n, self.k, softmax, False, self.sorted, self.ranges)
        gpu = replace(target(arch), own_multiprocessors=self.multiprocessors)
        return [it(problem, gpu, self.rows) for it in (_plans.select, _plans.scatter)]


def target(arch="sm_90"):
    return _target(manifest.installed(), arch)


@cache
def _target(built, arch):
    """Plans for an architecture need its limits, but not its cubins."""
    limits = {arch: ARCHITECTURES[arch]._asdict()}
    return Target(manifest.Manifest(limits, built.kernels), arch)


def _spread(items, count):
    return (
        items
        if len(items) <= count
        else [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]
    )


def _lengths(kernel):
    """Its capacity, other alignments, and an odd length with room for a skew."""
    n = kernel["n"]
    return {n, n * 7 // 8 - 1, *((n - 2, n - 8) if n > 8 else ())}


def _serving(bits, sizes, **options):
    """For each kernel, its cases among these (n, k, sorted), at every row count."""
    dtypes, found = itertools.cycle(d for d, size in _plans.FLOATS.items() if size == bits), {}
    for (n, k, ordered), rows in itertools.product(sizes, ROW_COUNTS):
        if k <= n and rows * n <= _MOST_ELEMENTS:
            case = Case(next(dtypes), rows, n, k, ordered, **options)
            for kernel in {it.kernel for plan in case.plans() for it in plan.launches}:
                found.setdefault(kernel.name, []).append(case)
    return found


@cache
def _by_kernel(bits):
    short = [it for it in kernels("short", "sieve") if it["bits"] == bits]
    ns, ks = ({1} | {it[size] + step for it in short for step in (0, 1)} for size in "nk")
    ns = ns.union(*map(_lengths, short))
    sifted = set().union(*map(_lengths, kernels("sift", "sift_block")))
    long = list(itertools.product(LONG_LENGTHS, LONG_KS, (True, False)))
    sizes = [*itertools.product(sorted(ns), sorted(ks), [True]), *long]
    sizes += [(n, n // 2 + 1, False) for n in sorted(sifted)]
    sizes += [(n, 20000, False) for n in (600001, 2**20 + 1)]  # No block has room for the list.
    sizes += [(n, k, True) for n in (6200, 12296) for k in (4, 100)]
    extreme = [it for it in sizes if not 1024 < it[0] <= 6144 or it[0] == 2560]
    return _serving(bits, extreme, multiprocessors=_SMALL_GPU) | _serving(bits, sizes)


def reached(bits):
    """The names of the kernels that `problems` has some for."""
    return set(_by_kernel(bits))


def problems(kernel):
    """For a short-row kernel, its extreme sizes; for the others, a spread of what they serve."""
    served = sorted(_by_kernel(kernel["bits"])[kernel.name], key=lambda it: (it.n, it.k, it.rows))
    if kernel["kind"] not in TILED_KINDS:
        return _spread(served, 13)
    # More rows than a block takes, if the kernel serves that many.
    enough = max(kernel["rows_per_block"], 16)
    served.sort(key=lambda p: (p.rows <= enough, abs(p.rows - enough)))
    by_size = {(p.n, p.k): p for p in reversed(served)}
    sizes = sorted(by_size)
    aligned = {
        n: (n, k) for n, k in sizes if kernel["n"] - n in (2, 8, kernel["n"] // 8 + 1)
    }.values()
    return [by_size[size] for size in dict.fromkeys([sizes[-1], sizes[0], *aligned])]


def kernels(*kinds):
    return [kernel for kernel in manifest.installed().kernels if kernel["kind"] in kinds]
