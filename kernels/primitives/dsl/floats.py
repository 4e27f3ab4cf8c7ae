"""Conversions between elements and float32.

Ranking needs only an element's width. So one kernel serves bfloat16 and float16, and its `softmax`
argument says which it has: 0 is no softmax, and otherwise it is the dtype's code.
"""

import math
from collections.abc import Iterator

from cutlass import Float32, Int32, cute

from kernels.encoding import Format
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import when
from kernels.spec import FLOATS


def codes(fmt: Format) -> dict[str, int]:
    dtypes = [dtype for dtype, bits in FLOATS.items() if bits == fmt.bits]
    return {dtype: code for code, dtype in enumerate(dtypes, 1)}


def if_softmax(softmax: Int32, fmt: Format) -> Iterator[str]:
    """Emits the loop's body once for each dtype, under the branch that selects it."""
    for dtype, code in codes(fmt).items():
        with when(softmax == code):
            yield dtype


def to_float(element: Int32, dtype: str) -> Float32:
    if dtype == "float16":
        return ptx.high_float16(element)
    return (element & (-1 << (32 - FLOATS[dtype]))).bitcast(Float32)


def from_float(value: Float32, dtype: str) -> Int32:
    """Rounds to the nearest element."""
    return value.bitcast(Int32) if dtype == "float32" else ptx.round_to_halves(value, 0.0, dtype)


def exp(value: Float32) -> Float32:
    return ptx.exp2(ptx.times(value, math.log2(math.e)))


def reciprocal(value: Float32) -> Float32:
    return cute.arch.rcp_approx(value)
