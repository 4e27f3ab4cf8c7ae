"""Conversions between elements and float32, and the softmax over a row's winners."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

from cutlass import Float32, Int32

from kernels.device.collective import Combine
from kernels.device.scalar import asm, instruction
from kernels.encoding import Format


def to_float(element: Int32, fmt: Format) -> Float32:
    if fmt.dtype == "float16":
        text = "{.reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, high;}"
        return asm(text, [Float32], [element])[0]
    return (element & (-1 << fmt.spare_bits)).bitcast(Float32)


def from_floats(values: Sequence[Float32], fmt: Format) -> list[Int32]:
    """Rounds each value to the nearest element."""
    if fmt.size == 4:
        return [value.bitcast(Int32) for value in values]
    name = "cvt.rn.f16x2.f32" if fmt.dtype == "float16" else "cvt.rn.bf16x2.f32"
    return [instruction(name, Int32, value, Float32(0)) for value in values]


def _larger(a: Float32, b: Float32) -> Float32:
    return instruction("max.f32", Float32, a, b)


def exp(value: Float32) -> Float32:
    """Within a few units in the last place. Results below 2**-126 become zero."""
    return instruction("ex2.approx.ftz.f32", Float32, value * math.log2(math.e))


def reciprocal(value: Float32) -> Float32:
    return instruction("rcp.approx.ftz.f32", Float32, value)


def softmax(
    values: Sequence[Float32], across_row: Callable[[Float32, Combine], Float32]
) -> list[Float32]:
    """The softmax of a row, of which this thread holds `values`. Unused slots hold -inf.

    A NaN, a +inf or a row of -inf makes the sum NaN, and with it every weight.
    """
    peak = across_row(reduce(_larger, values), _larger)
    powers = [exp(value - peak) for value in values]
    scale = reciprocal(across_row(reduce(operator.add, powers), operator.add))
    return [power * scale for power in powers]
