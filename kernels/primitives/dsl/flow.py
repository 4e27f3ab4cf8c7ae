"""Run-time control flow as plain Python, so that helpers can be closures and methods.

A Python `if` or `for` runs while tracing and is unrolled. `when`, `otherwise`, `loop` and `repeat`
emit branches. A value that changes under a branch lives in a `Var`, which ends up in registers.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Uint32

from kernels.primitives.dsl.tracing import Var as Var
from kernels.primitives.dsl.tracing import branches as branches
from kernels.primitives.dsl.tracing import otherwise as otherwise
from kernels.primitives.dsl.tracing import when as when


@contextmanager
def repeat(condition: Callable[[], Boolean]) -> Iterator[None]:
    """Runs the body for as long as `condition()` holds."""
    with cutlass.while_generate([], condition):
        yield
        cutlass.yield_out()


def loop(start: Int32 | int, stop: Int32 | int, step: Int32 | int = 1) -> Iterator[Int32]:
    """A run-time `range` that is never unrolled. `stop + step` must be under 2**31."""
    bounds = Int32(start), Int32(stop), Int32(step)
    for index in cutlass.for_generate(*bounds, unroll=cutlass.LoopUnroll(count=1)):
        yield index
        cutlass.yield_out()


def long_loop(start: Int32, stop: Int32, step: Int32 | int) -> Iterator[Int32]:
    """A `loop` over unsigned numbers, for a `stop` of up to 2**31."""
    index = Var(start)
    with repeat(lambda: Uint32(index.value) < Uint32(stop)):
        yield index.value
        index.value = index.value + step


def steps(stop: Int32, step: int = 1) -> Iterable[Int32]:
    """From 0: a `loop`, or if `stop` is a constant, its unrolled form."""
    constant = isinstance(stop.value, int)
    return map(Int32, range(0, stop.value, step)) if constant else loop(0, stop, step)


def choose(condition: Boolean, a: Any, b: Any) -> Any:
    """`a if condition else b`, in the type of `a`. Tuples are chosen field by field."""
    if isinstance(a, tuple):
        fields = (choose(condition, *it) for it in zip(a, b, strict=True))
        return getattr(a, "_make", tuple)(fields)
    kind = type(a)
    return kind(cutlass.select_(condition, a, kind(b)))
