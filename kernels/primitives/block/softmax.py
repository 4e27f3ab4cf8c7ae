"""The softmax over a row's winners, if the kernel's `softmax` argument asks for it.

A NaN, a +inf or a row of -inf makes the sum NaN, and with it every weight.
"""

import operator
from collections.abc import Callable, Iterator
from functools import reduce

from cutlass import Float32, Int32, cute

from kernels.encoding import Format
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.dsl import floats
from kernels.primitives.dsl.flow import Var, loop, when
from kernels.primitives.dsl.threads import WARP, thread_index
from kernels.primitives.dsl.views import View

Across = Callable[[str, Float32], Float32]  # The "max" or the "add" over a row's threads.


def in_registers(
    elements: list[Int32],
    softmax: Int32,
    fmt: Format,
    masked: Callable[[list[Float32]], list[Float32]],
    across: Across,
) -> list[Int32]:
    """From this thread's winners. `masked` puts -inf in the slots that hold none."""
    result = Var(elements)
    for dtype in floats.if_softmax(softmax, fmt):
        logits = masked([floats.to_float(it, dtype) for it in elements])
        peak = across("max", reduce(cute.arch.fmax, logits))
        powers = [floats.exp(logit - peak) for logit in logits]
        scale = floats.reciprocal(across("add", reduce(operator.add, powers)))
        result.value = [floats.from_float(power * scale, dtype) for power in powers]
    return result.value


def into_row(
    output: View,
    winner: Callable[[Int32], Int32],
    count: Int32,
    largest: Int32,
    softmax: Int32,
    fmt: Format,
    reducer: BlockReduce,
) -> None:
    """A second form, for a block whose threads have more winners each than registers could hold."""

    def ranks() -> Iterator[Int32]:
        return loop(thread_index(), count, reducer.warps * WARP)

    with when(softmax == 0):
        for rank in ranks():
            output[rank] = winner(rank)
    for dtype in floats.if_softmax(softmax, fmt):
        peak = floats.to_float(winner(largest), dtype)
        mine = Var(Float32(0))
        for rank in ranks():
            mine.value += floats.exp(floats.to_float(winner(rank), dtype) - peak)
        scale = floats.reciprocal(*reducer.reduce(("add", mine.value)))
        for rank in ranks():
            power = floats.exp(floats.to_float(winner(rank), dtype) - peak)
            output[rank] = floats.from_float(power * scale, dtype)
