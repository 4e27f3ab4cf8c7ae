"""Branches and variables, written straight in MLIR. Only this and ptx.py use the DSL's internals.

The DSL has no `if` that can be a `with` block, and its register tensors are slow to trace. Tracing
is nearly half of a build's time.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from cutlass import Boolean, Int8, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, llvm, scf
from cutlass._mlir_helpers.arith import ArithValue

# Each operation makes several of these. Their wrapper only adds to the texts of errors.
ArithValue.__init__ = ArithValue.__init__.__wrapped__


def traced(value: Any) -> Any:
    """`ir_value()`, without a new copy of a value that is already traced."""
    return value.value if isinstance(value.value, ir.Value) else value.ir_value()


def when(condition: Boolean) -> AbstractContextManager[None]:
    """Runs the body in the threads where `condition` holds."""
    return _inside(scf.IfOp(traced(Boolean(condition))).then_block)


def otherwise() -> AbstractContextManager[None]:
    """Runs the body in the threads that skipped the `when` just before it."""
    operations = ir.InsertionPoint.current.block.operations
    last = operations[len(operations) - 1]
    assert isinstance(last, scf.IfOp), "`otherwise` must follow a `when`"
    return when(~Boolean(last.condition))


def branches(condition: Boolean) -> list[AbstractContextManager[None]]:
    """The two bodies of a single if/else, for where the assembler must see one branch."""
    branch = scf.IfOp(traced(Boolean(condition)), [], has_else=True)
    return [_inside(branch.then_block), _inside(branch.else_block)]


@contextmanager
def _inside(block: Any) -> Iterator[None]:
    with ir.InsertionPoint(block):
        yield
        scf.YieldOp([])


def _enclosing() -> list[Any]:
    """The blocks around the code that is being traced, from the innermost to the kernel's body."""
    blocks = [ir.InsertionPoint.current.block]
    while blocks[-1].owner.operation.name.startswith("scf."):
        blocks.append(blocks[-1].owner.operation.block)
    return blocks


def in_loop() -> bool:
    return any(it.owner.operation.name in ("scf.for", "scf.while") for it in _enclosing())


class Var:
    """A mutable scalar, or a list or a named tuple of them. `value` has the initial one's form."""

    def __init__(self, initial: Any) -> None:
        self._kind = type(initial)
        self._fields = list(map(Var, initial)) if isinstance(initial, list | tuple) else None
        if self._fields is None:
            self._stored = Int8 if self._kind is Boolean else self._kind
            # LLVM keeps only the slots of the first block in registers.
            with ir.InsertionPoint.at_block_begin(_enclosing()[-1]):
                one = arith.constant(Int32.mlir_type, 1)
                self._slot = llvm.alloca(llvm.PointerType.get(), one, self._stored.mlir_type)
            self.value = initial

    @property
    def value(self) -> Any:
        if self._fields is None:
            return self._kind(self._stored(llvm.load(self._stored.mlir_type, self._slot)))
        return getattr(self._kind, "_make", list)(field.value for field in self._fields)

    @value.setter
    def value(self, value: Any) -> None:
        if self._fields is None:
            llvm.store(traced(self._stored(self._kind(value))), self._slot)
        else:
            for field, item in zip(self._fields, value, strict=True):
                field.value = item
