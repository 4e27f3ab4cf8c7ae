"""Single instructions, by name."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute
from cutlass._mlir.dialects import arith, llvm

_CONSTRAINTS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}


def asm(
    text: str,
    results: Sequence[type],
    operands: Sequence[Any],
    *,
    initial: Sequence[Any] = (),
    pure: bool = True,
) -> list[Any]:
    """Inline PTX. `$0` onward are the results, then the operands; results start as `initial`."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    constraints += [str(i) for i in range(len(initial))]
    types = [kind.mlir_type for kind in results]  # type: ignore[attr-defined]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    values = [value.ir_value() for value in (*operands, *initial)]
    result = llvm.inline_asm(packed, values, text, ",".join(constraints), has_side_effects=not pure)
    if len(results) > 1:
        return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(results)]
    return [kind(result) for kind in results]


def instruction(name: str, result: type, *operands: Any) -> Any:
    """A pure PTX instruction with one result. Python integers become 32-bit operands."""
    values = [Int32(value) if isinstance(value, int) else value for value in operands]
    registers = ", ".join(f"${i}" for i in range(len(values) + 1))
    return asm(f"{name} {registers};", [result], values)[0]


def maximum(*values: Any) -> Any:
    """The largest of signed integers, in the type of the first."""
    kind = type(values[0])
    return reduce(lambda a, b: kind(arith.maxsi(a.ir_value(), kind(b).ir_value())), values)


def minimum(*values: Any) -> Any:
    """The smallest of signed integers, in the type of the first."""
    kind = type(values[0])
    return reduce(lambda a, b: kind(arith.minsi(a.ir_value(), kind(b).ir_value())), values)


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """`divmod` of non-negative integers."""
    return Int32(Uint32(value) // Uint32(divisor)), Int32(Uint32(value) % Uint32(divisor))


def below(value: Int32, limit: Int32 | int) -> Boolean:
    """`0 <= value < limit` in one comparison."""
    return Uint32(value) < Uint32(limit)


def shift_right(value: Int32, bits: Int32 | int) -> Int32:
    """A shift that brings in zeros."""
    return Int32(Uint32(value) >> Uint32(bits))


def floor_log2(value: Int32) -> Int32:
    return 31 - instruction("clz.b32", Int32, value)


def permute(a: Int32, b: Int32 | int, selector: int) -> Int32:
    """Picks four of the eight bytes of b:a, one hex digit each; 8 and up copy a byte's sign."""
    return instruction("prmt.b32", Int32, a, b, selector)


def blend(mask: Int32, a: Int32, b: Int32) -> Int32:
    """The bits of `a` where `mask` has ones, and of `b` elsewhere."""
    return asm("lop3.b32 $0, $1, $2, $3, 0xCA;", [Int32], [mask, a, b])[0]


def add_where(condition: Boolean, value: Int32, amount: int) -> Int32:
    """One predicated add, where the compiler would select and then add."""
    return asm(f"@$1 add.s32 $0, $0, {amount};", [Int32], [condition], initial=[value])[0]


def count(conditions: Iterable[Boolean], start: Int32 | int = 0) -> Int32:
    return reduce(lambda total, condition: add_where(condition, total, 1), conditions, Int32(start))


def join(high: Int32, low: Int32 | int) -> Int64:
    return asm("mov.b64 $0, {$2, $1};", [Int64], [high, Int32(low)])[0]


def split(value: Int64) -> list[Int32]:
    """The high word, then the low word."""
    return asm("mov.b64 {$1, $0}, $2;", [Int32, Int32], [value])


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def block_index() -> Int32:
    return cute.arch.block_idx()[0]
