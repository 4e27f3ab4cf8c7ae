"""Makes the planners choose what they otherwise would not."""

from contextlib import contextmanager
from unittest import mock

import jax

from jax_topk._plans import giant
from jax_topk._runtime import program


@contextmanager
def changed(module, **changes):
    """No program that was planned with the changes is used without them, or the reverse."""
    jax.clear_caches()
    try:
        with mock.patch.multiple(module, **changes):
            yield
    finally:
        jax.clear_caches()


@contextmanager
def spread(capacity, pays=lambda *_: True, **changes):
    """Spreads rows that are far from giant over the whole GPU, with lists of this capacity."""
    with (
        changed(giant, pays=pays, **changes),
        mock.patch.object(giant.Spread, "capacity", capacity),
    ):
        yield


@contextmanager
def recorded():
    """A list that gets, for each custom call that is lowered, the kinds of its kernels."""
    calls, encode = [], program.encode

    def record(buffers, variants):
        plans = [plan for by_rows in variants.values() for plan in by_rows.values()]
        calls.append({launch.kernel["kind"] for plan in plans for launch in plan.launches})
        return encode(buffers, variants)

    with changed(program, encode=record):
        yield calls
