"""Random programs around one top-k call. XLA may rewrite all that surrounds the call.

They only move numbers, apart from a softmax in float32, so results can be compared closely.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

import jax_topk
from tests.support import inputs, reference

# Compiler options that run a program as a CUDA graph.
GRAPHS = {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}

# Each takes the array and a traced offset from 1 to 3. None leaves fewer than n columns.
_BEFORE = {
    "rows": lambda x, at: x[1:],
    "inner rows": lambda x, at: x[1:-1],
    "dynamic rows": lambda x, at: lax.dynamic_slice_in_dim(x, at, len(x) - 3),
    "flat slice": lambda x, at: x.ravel()[1 : 1 + x.size - x.shape[1]].reshape(-1, x.shape[1]),
    "columns": lambda x, at: jnp.pad(x, ((0, 0), (0, 1)))[:, 1:],
    "transpose": lambda x, at: x.reshape(x.shape[::-1]).T,
    "update": lambda x, at: lax.dynamic_update_slice_in_dim(x, x[:1, ::-1] * 0, at, 0),
    "negate": lambda x, at: 1 - x,
}


def _write_into(buffer, result, row):
    """Writes the result over the buffer's own memory, from the start of one of its rows."""
    flat = result.astype(buffer.dtype).ravel()[: buffer.size]
    updated = lax.dynamic_update_slice_in_dim(buffer.ravel(), flat, row * buffer.shape[1], 0)
    return updated.reshape(buffer.shape)


def _into_rows(result, row):
    larger = jnp.ones((len(result) + 3, *result.shape[1:]), result.dtype)
    return lax.dynamic_update_slice_in_dim(larger, result, row, 0)


# Each takes the program's input, the offset and the call's results.
_AFTER = {
    "as they are": lambda x, at, results: results,
    "into rows": lambda x, at, results: [_into_rows(it, 1) for it in results],
    "into dynamic rows": lambda x, at, results: [_into_rows(it, at) for it in results],
    "first over the input": lambda x, at, results: _write_into(x, results[0], 2),
    "last over the input": lambda x, at, results: _write_into(x, results[-1], at),
    "sliced": lambda x, at, results: [it[1:, ::2].T for it in results],
}


def _in_pairs(x):
    return x[: len(x) // 2 * 2].reshape(2, -1, x.shape[1])


def _joined(results):
    return tuple(it.reshape(-1, it.shape[-1]) for it in results)


# Each turns a top-k function into another.
_AROUND = {
    "alone": lambda f: f,
    "scan": lambda f: lambda x: _joined(lax.map(f, _in_pairs(x))),
    "scan by row": lambda f: lambda x: lax.map(f, x[:5]),
    "vmap": lambda f: lambda x: _joined(jax.vmap(f, 1)(_in_pairs(x))),
    "cond": lambda f: lambda x: lax.cond(x[0, 0] > 0, f, lambda x: f(x[::-1]), x),
    "checkpoint": jax.checkpoint,
}


_topk = partial(jax_topk.topk, implementation="cuda")


def _in_index_order(topk, x, **options):
    values, indices = topk(x, **options)
    order = jnp.argsort(indices)
    return jnp.take_along_axis(values, order, -1), jnp.take_along_axis(indices, order, -1)


def _with_lengths(topk, x, **options):
    """The lengths are a slice too, of an array that depends on the data."""
    lengths = (jnp.abs(lax.stop_gradient(x)).astype(jnp.int32) * (x.shape[-1] // 6))[..., 1]
    values, indices = topk(x, starts=1, lengths=lengths, **options)
    return jnp.where(indices < 0, 0, values), indices


def _route(x, k, softmax, forward_mode):
    return jax_topk.route(x, k, forward_mode=forward_mode, implementation="cuda")


def _by_mask(x, k, **options):
    """The winners in index order, from a mask whose k depends on the data."""
    mask = jax_topk.topk_mask(x, jnp.where(x[..., 0] > 99, 0, k), implementation="cuda")
    return reference.topk(x, k, select_by=mask.astype(x.dtype), **options)


def _by_search(x, k, **options):
    """Column j of x is the inner product with the j-th unit vector."""
    units = jnp.eye(x.shape[-1], dtype=x.dtype)
    scores, indices = jax_topk.nearest(x, units, k, metric="dot", implementation="cuda")
    return (jax.nn.softmax(scores) if options["softmax"] else scores.astype(x.dtype)), indices


def _with_equal_zeros(x, k, **options):
    """An inner product is a sum, which does not keep the sign of a zero."""
    return reference.topk(x, k, select_by=jnp.where(x == 0, 0, x), **options)


_FORMS = {  # In plain JAX, and on the kernels.
    "topk": (reference.topk, _topk),
    "unsorted": tuple(
        partial(_in_index_order, it) for it in (reference.topk, partial(_topk, sorted=False))
    ),
    "lengths": tuple(partial(_with_lengths, it) for it in (reference.topk_in_ranges, _topk)),
    "mask": (partial(_in_index_order, reference.topk), _by_mask),
    "nearest": (_with_equal_zeros, _by_search),
    "route": (lambda x, k, **_: reference.topk(x, k, True), _route),
}


@dataclass
class Program:
    description: str
    x: object
    donated: bool
    build: Callable  # From whether to use the kernels, to a function of the input and the offset.


def draw(seed):
    rng = random.Random(seed)
    n = rng.choice([7, 60, 64, 256, 1001, 4097, 9000, 50257])
    rows = rng.choice([r for r in (13, 14, 65, 1025, 6000) if r * n < 2**20])
    k = min(rng.choice([1, 6, 8, 64, 300]), n)
    before, around = rng.sample(list(_BEFORE), rng.randint(0, 2)), rng.choice(list(_AROUND))
    after, dtype = rng.choice(list(_AFTER)), rng.choice(inputs.DTYPES)
    gradient, carried, donated, forward_mode, softmax = (rng.random() < 0.4 for _ in range(5))
    softmax = softmax and dtype == "float32" and not carried
    options = {"k": k, "softmax": softmax, "forward_mode": forward_mode}
    form = rng.choice(["topk", "topk", "unsorted", "lengths", "route", "mask", "nearest"])
    if form == "route" and (n > 1024 or dtype != "float32" or carried or k > 32):
        form = "topk"
    if form == "mask" and n <= 8:  # XLA alone serves it.
        form = "topk"
    if form == "nearest" and (n > 256 or k > 8):  # The emulator would take long.
        form = "topk"

    def build(on_kernels):
        select = _AROUND[around](partial(_FORMS[form][on_kernels], **options))

        def prepared(x, at):
            for name in before:
                x = _BEFORE[name](x, at)
            return select(x)

        def results(x, at):
            if not gradient:
                return prepared(x, at)
            values, pull_back, indices = jax.vjp(partial(prepared, at=at), x, has_aux=True)
            return values, indices, *pull_back(values)

        def run(x, at):
            if carried:
                x = lax.fori_loop(1, 3, lambda i, x: _write_into(x, results(x, i)[-gradient], i), x)
            return _AFTER[after](x, at, results(x, at))

        return run

    drawn = [f"{dtype}[{rows}, {n}]", form, options, before, around, after]
    description = f"{seed=} {drawn} {gradient=} {carried=} {donated=}"
    # Halves have no zero, whose sign XLA does not keep, and every dtype holds them exactly.
    return Program(
        description, (inputs.tied((rows, n), seed) + 0.5).astype(jnp.dtype(dtype)), donated, build
    )
