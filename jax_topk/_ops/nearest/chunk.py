"""The best groups of one chunk of vectors: by a kernel, by XLA's product or by its differences."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_topk._ops.nearest.options import Search
from jax_topk._ops.operation import Arrays, Launch
from jax_topk._plans import nearest as plans
from jax_topk._reference import distances, plain
from jax_topk._reference.distances import Terms
from jax_topk._runtime.custom_call import Column
from jax_topk._runtime.manifest import Kernel

SHARED = "vectors", "biases", "ceilings"


def best_groups(
    options: Search, method: plans.Method, terms: Terms, launch: Launch | None
) -> Arrays:
    """Their costs and their places in the chunk. They are sorted only if the costs are scores."""
    if method.kernel and launch:
        return options.least(_minima(terms, method, method.kernel, launch), sorted=False)
    if method.by_differences:
        return options.least(terms.costs(terms.differences()))
    if method.run > 1 and not jax.export.is_symbolic_dim(terms.vectors.shape[-2]):
        return _by_runs(options, terms, method.run)
    return options.least(terms.costs(terms.products()), sorted=False)


def members(groups: Array, size: int) -> Array:
    """The indices that groups of this size hold."""
    firsts = jnp.repeat(groups * size, size, axis=-1)
    return firsts + plain.places_in_row(firsts) % size


def _by_runs(options: Search, terms: Terms, size: int) -> Arrays:
    """XLA would write the products again as costs, but it fuses that step into a reduction.

    So this takes the least of each run of costs, and then makes only those of the best k runs.
    """
    products, n = terms.products(), terms.vectors.shape[-2]
    costs = plain.pad(terms.costs(products), -n % size, jnp.nan)
    minima = distances.least(costs.reshape(*costs.shape[:-1], costs.shape[-1] // size, size))
    places = members(options.in_order(options.least(minima, sorted=False)[1]), size)
    inside = jnp.minimum(places, n - 1)
    candidates = terms.costs(jnp.take_along_axis(products, inside, -1, mode="clip"), inside)
    costs, best = options.least(jnp.where(places < n, candidates, jnp.nan), sorted=False)
    return [costs, plain.gather(places, best)]


def _minima(terms: Terms, method: plans.Method, kernel: Kernel, launch: Launch) -> Array:
    """For each query, the least cost of each group. Those past the last vector are NaN."""
    *clouds, n, _ = terms.vectors.shape
    queries, vectors = (_rows(it, kernel) for it in (terms.queries, terms.vectors))
    missing = method.width * method.group - n
    biases, ceilings = (plain.pad(it, missing, jnp.nan) for it in (terms.biases, terms.ceilings))
    count = math.prod(queries.shape[len(clouds) : -1]) if clouds else None
    (minima,) = launch(
        partial(plans.plan, method, n, count),
        [Column("minima", (count or 1) * method.width, jnp.float32)],
        queries=queries.reshape(*clouds, count * queries.shape[-1]) if count else queries,
        vectors=vectors.reshape(*clouds, n * vectors.shape[-1]),
        biases=biases,
        ceilings=distances.least(ceilings.reshape(*clouds, method.width, method.group)),
    )
    return minima.reshape(*queries.shape[:-1], method.width)


def _rows(x: Array, kernel: Kernel) -> Array:
    """Vectors or queries, as the kernel reads them."""
    if kernel["kind"] == "differences":
        return plain.pad(x.astype(jnp.float32), kernel["row_bytes"] // 4 - x.shape[-1], 0)
    x = plain.pad(x, kernel["depth"] - x.shape[-1], 0)
    if kernel["bits"] == 16:
        return x
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA would drop a cast.
    # An infinity goes in the low part, which meets only the other side's high part.
    high = jnp.where(jnp.isfinite(high), high, 0)
    return jnp.concatenate([high, x - high], axis=-1).astype(jnp.bfloat16)
