"""Run-time control flow as plain Python, so that helpers can be closures and methods.

A Python `if` or `for` runs while tracing and is unrolled. `when`, `loop` and `repeat` emit
branches. A value that changes under a branch lives in a `Var`, which ends up in a register.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf


class Var:
    """A mutable scalar."""

    def __init__(self, initial: Any) -> None:
        self._slot = cute.make_rmem_tensor(1, type(initial))
        self.value = initial

    @property
    def value(self) -> Any:
        return self._slot[0]

    @value.setter
    def value(self, value: Any) -> None:
        self._slot[0] = value


class Vars:
    """A mutable list of scalars."""

    def __init__(self, initial: Sequence[Any]) -> None:
        self._vars = [Var(value) for value in initial]

    @property
    def values(self) -> list[Any]:
        return [var.value for var in self._vars]

    @values.setter
    def values(self, values: Sequence[Any]) -> None:
        for var, value in zip(self._vars, values, strict=True):
            var.value = value


@contextmanager
def when(condition: Boolean) -> Iterator[None]:
    """Runs the body in the threads where `condition` holds."""
    with ir.InsertionPoint(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield
        scf.YieldOp([])


@contextmanager
def repeat(condition: Callable[[], Boolean]) -> Iterator[None]:
    """Runs the body for as long as `condition()` holds."""
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(op.after.blocks.append()):
        yield
        scf.YieldOp([])


def loop(start: Int32 | int, stop: Int32 | int, step: Int32 | int = 1) -> Iterator[Int32]:
    """A run-time `range` that is never unrolled."""
    bounds = Int32(start), Int32(stop), Int32(step)
    for index in cutlass.for_generate(*bounds, unroll=cutlass.LoopUnroll(count=1)):
        yield index
        cutlass.yield_out()


def select(condition: Boolean, a: Any, b: Any) -> Any:
    """`a if condition else b`, in the type of `a`."""
    kind = type(a)
    return kind(cutlass.select_(condition, a, kind(b)))
