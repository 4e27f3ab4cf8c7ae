"""The maximum of each contiguous group of a row, by as many blocks as the row needs.

`kernels.long_rows` selects from these maxima, so a few long rows still use the whole GPU. They
are stored as elements, which lets this kernel run again on its own output for longer rows.
"""

from cutlass import Boolean, Int32, Int64, cute

from kernels.base import Kernel, Pointer
from kernels.device.collective import WARP, warp_index
from kernels.device.memory import offset, store_elements
from kernels.device.rows import Row
from kernels.device.scalar import block_index, divide
from kernels.encoding import Format, ordered
from kernels.specs import MaximaSpec


class Maxima(Kernel):
    def __init__(self, spec: MaximaSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        source: Pointer,  # (rows, source_pitch), read from column source_start
        scratch: Pointer,  # (rows, scratch_pitch), written from column scratch_start
        n: Int64,
        source_pitch: Int64,
        source_start: Int64,
        scratch_pitch: Int64,
        scratch_start: Int64,
        groups: Int32,  # Groups past the row's end get the lowest value.
        group_shift: Int32,  # A group is 2**group_shift chunks.
        blocks_per_row: Int32,
        smallest: Int32,
    ) -> None:
        fmt, loads = self.fmt, self.spec.loads
        row_index, part = divide(block_index(), blocks_per_row)
        address = source + (Int64(row_index) * source_pitch + source_start) * fmt.size
        row = Row.at(fmt, address, n, smallest * fmt.signs)
        output = scratch + (Int64(row_index) * scratch_pitch + scratch_start) * fmt.size

        def emit(group: Int32, key: Int32, leads: Boolean) -> None:
            address, element = offset(output, group, fmt.size), ordered(key) ^ row.flip
            store_elements(address, [element], fmt.size, leads & (group < groups))

        start = (part * self.threads + warp_index() * WARP) * loads
        row.group_maxima(start, loads, group_shift, emit)
