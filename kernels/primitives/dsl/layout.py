"""Lays out shared memory by name, once, for the kernel and for the planner.

A kernel's `layout` method takes regions from an `Arena`. In the kernel it runs on the real
arguments, and gives views. For the manifest it runs on `Formula`s, and gives the total size as an
expression in those arguments, which the planner evaluates.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from cutlass import Int32, cute

from kernels.encoding import CHUNK_BYTES
from kernels.primitives.dsl.views import LINE_BYTES, Item, View


@dataclass(frozen=True)
class Formula:
    tree: Any  # A parameter's name, or [operator, tree or integer, tree or integer].

    def __add__(self, other: Any) -> "Formula":
        return _apply("+", self, other)

    def __mul__(self, other: Any) -> "Formula":
        return _apply("*", self, other)

    def __rrshift__(self, other: int) -> "Formula":
        return _apply(">>", other, self)

    __radd__, __rmul__ = __add__, __mul__


def _tree(value: Formula | int) -> Any:
    return value.tree if isinstance(value, Formula) else value


def _apply(operator: str, a: Formula | int, b: Formula | int) -> Formula:
    return Formula([operator, _tree(a), _tree(b)])


class Arena:
    def __init__(self, start: Any) -> None:
        self._next = start
        self._ends: list[Any] = []

    @classmethod
    def of_block(cls, held: bool = False) -> "Arena":
        """If `held`, the start stays in a register, where the assembler would derive it anew."""
        start = Int32(cute.arch.get_dyn_smem(Int32, alignment=LINE_BYTES).toint())
        return cls(cute.arch.shuffle_sync(start, 0) if held else start)

    def take(self, item: Item, count: Any = 1, whole_chunks: bool = False) -> View:
        """The next `count` items. The regions before must keep them aligned, as whole chunks do."""
        view = View(self._next, item)
        self._next = view.at(count).address
        if whole_chunks:
            self._next += -count * item.size % CHUNK_BYTES
        return view

    def reuse(self, view: View) -> None:
        """Makes the next regions lie over `view` and whatever follows it."""
        self._ends.append(self._next)
        self._next = view.address

    def size(self) -> Any:
        """For an arena that starts at 0: its bytes, as an integer or a formula's tree."""
        return _tree(reduce(lambda a, b: _apply("max", a, b), self._ends, self._next))
