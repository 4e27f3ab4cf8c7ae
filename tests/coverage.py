"""Problems that reach each built kernel, at both sides of each of its size boundaries."""

import itertools
from functools import cache

from jax_topk import _manifest, _plan
from jax_topk._plan import Problem

# Ragged, and across the planner's rules.
ROW_COUNTS = (1, 3, 19, 67, 131, 261, 531, 1061, 4099, 33001)
LONG_LENGTHS = (600, 4097, 8200, 32768, 50257, 151936, 2**20 + 1, 3 * 2**20)
LONG_KS = (1, 50, 128, 129, 256, 257, 512, 513, 1024, 1025, 2048, 2049, 4096)
_MOST_ELEMENTS = 4_500_000


def _planned(planner, problems):
    """The problems by the name of each kernel that they launch."""
    found = {}
    for problem in problems:
        if problem.k <= problem.n and problem.rows * problem.n <= _MOST_ELEMENTS:
            for launch in planner(_manifest.installed(), problem).launches:
                found.setdefault(launch.kernel.name, {})[problem] = None
    return {name: list(problems) for name, problems in found.items()}


def _spread(items, count):
    return (
        items
        if len(items) <= count
        else [items[i * (len(items) - 1) // (count - 1)] for i in range(count)]
    )


@cache
def _by_kernel(dtype):
    short = _manifest.installed().find("short", dtype)
    ns, ks = ({1} | {it[size] + step for it in short for step in (0, 1)} for size in "nk")
    ns |= {it["n"] - less for it in short for less in (2, 8) if it["n"] > 8}  # Other alignments.
    sizes = [*itertools.product(sorted(ns), sorted(ks)), *itertools.product(LONG_LENGTHS, LONG_KS)]
    problems = [Problem(dtype, rows, n, k) for n, k in sizes for rows in ROW_COUNTS]
    return _planned(_plan.forward, problems) | _planned(_plan.backward, problems)


def problems(kernel):
    """For a short-row kernel, its extreme sizes; for the others, a spread of what they serve."""
    served = list(_by_kernel(kernel["dtype"])[kernel.name])
    if kernel["family"] != "short":
        return _spread(served, 13)
    # More rows than a block takes, if the kernel serves that many.
    enough = max(kernel["rows_per_block"], 16)
    served.sort(key=lambda p: (p.rows <= enough, abs(p.rows - enough)))
    by_size = {(p.n, p.k): p for p in reversed(served)}
    sizes = sorted(by_size)
    aligned = {n: (n, k) for n, k in sizes if kernel["n"] - n in (2, 8)}.values()
    return [by_size[size] for size in dict.fromkeys([sizes[-1], sizes[0], *aligned])]


def kernels(*families):
    return [kernel for kernel in _manifest.installed().kernels if kernel["family"] in families]
