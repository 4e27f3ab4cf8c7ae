"""Float32 keys in fewer bits, spread over a row's own range so that few of them tie.

The map never reverses two finite values. It is linear but for eight octaves of extra detail towards
the row's lowest value, where the winners of a long row are densest.
"""

import math
from functools import reduce

from cutlass import Float32, Int32, cute

from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.dsl import floats, ptx

_FLOOR, _CEILING = 0.125, 31.999  # The low three bits of the exponents between are a signed number.
_LOWEST, _SPAN = 0.126, 31.8  # Where finite values go, clear of the infinities at both ends.
_UNUSED_BITS = 6  # The sign, and the exponent's other bits.


def coarse_keys(elements: list[Int32], reducer: BlockReduce) -> list[Int32]:
    """The keys' high bits carry the order."""
    values = [element.bitcast(Float32) for element in elements]
    finite = [ptx.fma(value, 0.0, value) for value in values]  # NaN if not, which is then ignored.
    highest = reduce(cute.arch.fmax, finite, Float32(-math.inf))
    lowest = reduce(cute.arch.fmin, finite, Float32(math.inf))
    highest, lowest = reducer.reduce(("max", highest), ("min", lowest))
    scale = _SPAN * floats.reciprocal(cute.arch.fmax(highest - lowest, math.ldexp(1, -120)))
    spread = (cute.arch.fmax(ptx.fma(value - lowest, scale, _LOWEST), _FLOOR) for value in values)
    return [cute.arch.fmin(it, _CEILING).bitcast(Int32) << _UNUSED_BITS for it in spread]
