"""The maximum of each contiguous group of a row, by as many blocks as the row needs.

    x        | block 0 .......... | block 1 .......... | block 2 ...... |
    scratch  | m m m m            | m m m m            | m m m          |

kernel.py selects from these maxima, so a few long rows still use the whole GPU. They are stored as
elements, which lets this kernel run again on its own output for longer rows.
"""

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import divide
from kernels.primitives.dsl.threads import WARP, block_index, warp_index
from kernels.primitives.dsl.views import View, element
from kernels.topk.long import MaximaSpec
from kernels.topk.long.rows import Row


class Maxima(Kernel):
    def __init__(self, spec: MaximaSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "chunks_per_block": self.threads * self.spec.loads}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        source: Pointer,  # (rows, source_pitch), read from column source_start
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        scratch: Pointer,  # (rows, scratch_pitch), written from column scratch_start
        n: Int64,
        source_pitch: Int64,
        source_start: Int64,
        scratch_pitch: Int64,
        scratch_start: Int64,
        groups: Int32,  # Groups past the row's end get the lowest value.
        group_shift: Int32,  # A group is 2**group_shift chunks.
        blocks_per_row: Int32,
        order: Order,
    ) -> None:
        self.take_turn()
        fmt, loads = self.fmt, self.spec.loads
        row_index, block = divide(block_index(), blocks_per_row)
        elements = View(source, element(fmt)).row(row_index, source_pitch).at(source_start)
        first, length = Ranges(starts, lengths, n).of(row_index)
        row = Row.at(fmt, elements.at(first), length, order)
        output = View(scratch, element(fmt)).row(row_index, scratch_pitch).at(scratch_start)

        def emit(group: Int32, key: Int32, leads: Boolean) -> None:
            output.set(group, order.element(key), leads & (group < groups))

        start = (block * self.threads + warp_index() * WARP) * loads
        row.group_maxima(start, loads, group_shift, emit)
