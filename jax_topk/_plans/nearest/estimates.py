"""Every method that can serve a search, and the time that it would take.

Times are in µs, fitted to an H200. Only their ratios matter.
"""

from collections.abc import Iterator

from jax_topk._plans.nearest.method import Method, Problem
from jax_topk._plans.problem import ceil_div, power_of_two
from jax_topk._reference.distances import MOST_DIFFERENCED, folds
from jax_topk._runtime.manifest import Kernel, Manifest

_GROUPS = 4, 8, 16, 32, 64, 128
_MOST_PADDED_BYTES = 2**25  # Of the inputs, if they are copied only to be scored.
_CACHE_BYTES = 30e6
_MOST_TOGETHER = 12  # Queries in one sum. More take as long as a product and its mean.
_LEAST_BLOCKS = 190  # Of a kernel. Fewer take as long.

_LAUNCH = 1.1
_BYTE = 0.25e-6  # Read or written.
_WRITTEN, _RANKED = 4 * _BYTE, 5 * _BYTE  # A key.
_FOLDED_TERM, _TERM = 0.42e-6, 0.65e-6  # Of a direct score.
_WARP_SUM, _LEAST_WARP_SUM = 60e-6, 32  # From that d on, XLA gives an unfolded score a warp.
_PRODUCT_TERM = {16: 0.003e-6, 32: 0.043e-6}  # In XLA's product, by the bits of its operands.
_LEAST_TERMS = 1024  # Of each row on the longer side of that product, which pads to whole tiles.
_KERNEL_PAIR = 0.09e-6
_KERNEL_TERM = {"products": 0.0042e-6, "differences": 0.1e-6}


def of_methods(problem: Problem, built: Manifest) -> Iterator[tuple[float, Method]]:
    yield _direct_time(problem), Method("direct", problem.dtype)
    if problem.has_origin and 1 < problem.adjacent <= _MOST_TOGETHER:
        yield _together_time(problem), Method("direct", problem.dtype, together=True)
    if not problem.needs_differences and min(problem.d, problem.queries) > 1:
        for splits in (False, True) if problem.bits == 32 else (False,):
            method = _with_padding(problem, Method.product(problem, splits))
            yield _product_time(problem, method) + _time_around(problem, method), method
    if kernel := _kernel(problem, built):
        for size in _GROUPS:
            if size <= problem.n and problem.k <= ceil_div(problem.n, size):
                method = _with_padding(problem, Method.groups(problem, kernel, size))
                yield _kernel_time(problem, method, kernel) + _time_around(problem, method), method


def _kernel(problem: Problem, built: Manifest) -> Kernel | None:
    if problem.needs_differences:
        kernels = built.find("differences", 32)
    else:
        parts = "bfloat16" if problem.dtype == "float32" else problem.dtype
        kernels = built.find("products", problem.bits, dtype=parts)
    deep_enough = (it for it in kernels if it["depth"] >= problem.d)
    return min(deep_enough, key=lambda it: it["depth"], default=None)


def _with_padding(problem: Problem, method: Method) -> Method:
    """A 16-bit kernel has a padded copy anyway. Another must be small, and worth its pass."""
    if problem.d <= MOST_DIFFERENCED or not method.scores_again(problem.metric):
        return method
    depth = power_of_two(problem.d)
    is_free = method.kernel and problem.bits == 16
    gain = _candidates(problem, method) * (_score_time(problem.d) - _score_time(depth))
    pays = gain > 3 * _pass_time(problem) + 2 * _LAUNCH
    if is_free or (pays and problem.input_bytes <= _MOST_PADDED_BYTES):
        return method._replace(scored_padding=depth - problem.d)
    return method


def _candidates(problem: Problem, method: Method) -> int:
    return problem.clouds * problem.queries * problem.k * method.group


def _pass_time(problem: Problem) -> float:
    """Of reading or writing all the queries and vectors."""
    return problem.input_bytes * _BYTE


def _reading_time(problem: Problem) -> float:
    """Of the vectors, which cost nothing if they stay in the cache."""
    return problem.vector_bytes * _BYTE * (problem.vector_bytes > _CACHE_BYTES)


def _score_time(d: int) -> float:
    return d * _FOLDED_TERM if folds(d) else d * _TERM + _WARP_SUM * (d >= _LEAST_WARP_SUM)


def _direct_time(problem: Problem) -> float:
    """Each query reads the vectors again. XLA writes an odd number of keys one by one."""
    reading = problem.queries * _reading_time(problem)
    pair = max(_score_time(problem.d), _WRITTEN * (4 if problem.pairs % 2 else 1))
    return max(problem.pairs * pair, reading) + problem.pairs * _RANKED


def _together_time(problem: Problem) -> float:
    """Adjacent queries share a reading of the vectors. Two passes join their scores into keys."""
    reading = problem.queries / problem.adjacent * _reading_time(problem)
    takes_warp = problem.d >= _LEAST_WARP_SUM or folds(problem.d)
    pair = max(problem.d * _FOLDED_TERM, _WARP_SUM * takes_warp)
    joining = 2 * (_LAUNCH + 2 * problem.pairs * _WRITTEN)
    return max(problem.pairs * pair, reading) + joining + problem.pairs * _RANKED


def _product_time(problem: Problem, method: Method) -> float:
    term = 3 * _PRODUCT_TERM[16] if method.splits else _PRODUCT_TERM[problem.bits]
    reading = _pass_time(problem) * (1.5 if method.splits else problem.bits // 16)
    key = _WRITTEN * (2 if method.copies_keys(problem) else 1) + _RANKED
    shorter, longer = sorted((problem.queries, problem.n))
    terms = problem.clouds * longer * max(shorter * problem.d, _LEAST_TERMS)
    return max(terms * term, reading) + problem.pairs * key


def _kernel_time(problem: Problem, method: Method, kernel: Kernel) -> float:
    tile = kernel["queries_per_block"]
    band = kernel["band"] * method.group
    blocks = problem.clouds * ceil_div(problem.queries, tile) * ceil_div(problem.n, band)
    terms = kernel["depth"] * (3 if method.splits else 1)
    pair = _KERNEL_PAIR + terms * _KERNEL_TERM[kernel["kind"]]
    minima = (_WRITTEN + _RANKED) * problem.pairs / method.group
    rows = problem.clouds * (problem.queries + problem.n)
    padding = 2 * rows * kernel["row_bytes"] * _BYTE if kernel["depth"] > problem.d else 0
    return max(blocks, _LEAST_BLOCKS) * tile * band * pair + minima + padding


def _time_around(problem: Problem, method: Method) -> float:
    """Of what a method that ranks costs does before and after them."""
    has_biases = problem.metric == "l2" and not problem.needs_differences
    splitting = 1 if problem.has_origin else 2.5
    passes = has_biases + 3 * problem.has_origin + splitting * method.splits
    time = passes * _pass_time(problem) + (2 + passes + 2 * bool(method.kernel)) * _LAUNCH
    if method.scores_again(problem.metric):
        each = _score_time(problem.d + method.scored_padding) + _WRITTEN + _RANKED
        time += _candidates(problem, method) * each + 7 * _LAUNCH
    return time
