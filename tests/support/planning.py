"""Makes the planners choose what they otherwise would not."""

from contextlib import contextmanager
from unittest import mock

import jax
import pytest

from jax_topk._plans import forcing
from jax_topk._plans.target import Target
from jax_topk._runtime import gpus, manifest, program


@contextmanager
def _apart(context):
    """No program that was planned inside the context is used outside it, or the reverse."""
    jax.clear_caches()
    try:
        with context:
            yield
    finally:
        jax.clear_caches()


def forced(**choices):
    """The way to force a plan. `forcing.Forced` lists the choices."""
    return _apart(forcing.force(**choices))


def spread(capacity, most_rows=2**31, **choices):
    """Spreads rows that are far from giant over the whole GPU, with lists of this capacity."""
    rules = {table: {"try": ["radix"]} for table in ("sorted", "unsorted", "mask")}
    return forced(rules=rules, list_capacity=capacity, most_spread_rows=most_rows, **choices)


def changed(module, **changes):
    """Replaces names in a module, to watch it or to break it."""
    return _apart(mock.patch.multiple(module, **changes))


def _running():
    """With no GPU, a call has plans for every built architecture, and the emulator runs one."""
    targets = Target.of(manifest.installed(), gpus.visible())
    return next((it for it in targets if it.arch == "sm_90"), targets[0])


def skip_without_clusters():
    if not _running().has_clusters:
        pytest.skip("needs an architecture with clusters")


@contextmanager
def recorded():
    """A list that gets, for each custom call that is lowered, the kinds of kernel that it runs."""
    calls, encode = [], program.encode

    def record(buffers, variants):
        plans = variants[_running().arch].values()
        calls.append({launch.kernel["kind"] for plan in plans for launch in plan.launches})
        return encode(buffers, variants)

    with changed(program, encode=record):
        yield calls
