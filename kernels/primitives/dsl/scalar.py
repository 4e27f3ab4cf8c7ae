"""Integer operations that the DSL's operators lack."""

from collections.abc import Iterable
from functools import reduce

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from kernels.primitives.dsl.ptx import add_where

maximum, minimum = cutlass.max, cutlass.min


def divide(value: Int32, divisor: Int32 | int) -> tuple[Int32, Int32]:
    """`divmod` of non-negative integers."""
    return Int32(Uint32(value) // Uint32(divisor)), Int32(Uint32(value) % Uint32(divisor))


def below(value: Int32, limit: Int32 | int) -> Boolean:
    """`0 <= value < limit` in one comparison."""
    return Uint32(value) < Uint32(limit)


def unsigned_minimum(a: Int32, b: Int32 | int) -> Int32:
    return Int32(minimum(Uint32(a), Uint32(b)))


def shift_right(value: Int32, bits: Int32 | int) -> Int32:
    """A shift that brings in zeros."""
    return Int32(Uint32(value) >> Uint32(bits))


def bit_length(value: Int32 | Int64) -> Int32:
    return type(value).width - Int32(cute.arch.clz(value))


def floor_log2(value: Int32) -> Int32:
    return bit_length(value) - 1


def ceil_log2(value: Int32) -> Int32:
    return bit_length(value - 1)


def permute(a: Int32, b: Int32 | int, selector: Int32 | int) -> Int32:
    """Picks four of the eight bytes of b:a, one hex digit each; 8 and up copy a byte's sign."""
    return Int32(cute.arch.prmt(a, b, selector))


def blend(mask: Int32, a: Int32, b: Int32) -> Int32:
    """The bits of `a` where `mask` has ones, and of `b` elsewhere."""
    return Int32(cute.arch.lop3(mask, a, b, 0xCA))


def and_xor(a: Int32, b: Int32, c: Int32) -> Int32:
    """`(a & b) ^ c` in one instruction."""
    return Int32(cute.arch.lop3(a, b, c, 0x6A))


def count(conditions: Iterable[Boolean], start: Int32 | int = 0) -> Int32:
    return reduce(lambda total, condition: add_where(condition, total, 1), conditions, Int32(start))
