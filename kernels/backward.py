"""The dense gradient, written once: zero a shared tile, scatter into it, store it whole.

A tile is a band of whole rows or one stretch of a long row, so it is contiguous in the output.
It sits in shared memory at the same offset from a 16-byte boundary, which keeps the stores wide
for any row length. An index outside the tile is skipped, whatever its value.
"""

import operator
from collections.abc import Sequence

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.base import Kernel, Pointer
from kernels.device import floats
from kernels.device.collective import WARP, reduce_threads, sync_block
from kernels.device.flow import Vars, loop, when
from kernels.device.memory import (
    LINE_BYTES,
    load,
    offset,
    prefetch,
    shared_base,
    store,
    store_elements,
)
from kernels.device.scalar import below, block_index, divide, minimum, thread_index
from kernels.encoding import CHUNK_BYTES, Format
from kernels.specs import BackwardSpec

_PARTIALS_BYTES = 4 * WARP
_BURST = 16  # Bands that one block prefetches: more shortens the burst and delays that block.


class Backward(Kernel):
    """Shared memory: partial sums, then the tile, which the launch sizes."""

    def __init__(self, spec: BackwardSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads
        self.shared_bytes = _PARTIALS_BYTES + 2 * CHUNK_BYTES  # Either end may straddle a chunk.
        if spec.items > 4:  # With no register cap, the DSL's sm_120 assembler crashes on these.
            self.resident_blocks = 1024 // spec.threads

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        cotangent: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        weights: Pointer,  # (rows, k): the forward's softmax, or else the cotangent again
        gradient: Pointer,  # (rows, n)
        rows: Int64,
        n: Int64,
        k: Int32,
        softmax: Int32,
        row_shift: Int32,  # 2**row_shift threads share a row's winners.
        rows_per_block: Int32,
        blocks_per_row: Int32,
        span: Int32,  # Columns a block.
        period: Int32,  # Bands between bursts of prefetches, a power of two; or 0.
    ) -> None:
        size = self.fmt.size
        band, part = divide(block_index(), blocks_per_row)
        first_row, first_column = Int64(band) * Int64(rows_per_block), part * span
        tile_rows = Int32(minimum(rows - first_row, rows_per_block))

        row, winners = self.my_winners(first_row, tile_rows, k, row_shift)
        # Nothing touches these before the barrier, or the zeroing would wait for the loads.
        columns = [load(indices + at * 4, 4, ok)[0] for at, ok in winners]
        incoming = [load(cotangent + at * size, size, ok, 0)[0] for at, ok in winners]
        shares = [load(weights + at * size, size, ok & (softmax != 0), 0)[0] for at, ok in winners]
        with when((period != 0) & (part == 0)):
            arrays = (indices, 4), (cotangent, size), (weights, size)
            self.prefetch_next_period(arrays, band, period, rows, rows_per_block, k)

        width = Int32(minimum(n - Int64(first_column), span))
        output = gradient + (first_row * n + Int64(first_column)) * size
        skew, tile = Int32(output) & (CHUNK_BYTES - 1), shared_base() + _PARTIALS_BYTES
        stop = skew + tile_rows * width * size
        for at in loop(thread_index() * CHUNK_BYTES, stop, self.threads * CHUNK_BYTES):
            store(tile + at, [Int32(0)] * 4)
        sync_block()

        elements = Vars([word << self.fmt.spare_bits for word in incoming])
        with when(softmax != 0):
            shares = [word << self.fmt.spare_bits for word in shares]
            elements.values = self.through_softmax(elements.values, shares, row_shift)
        for index, element, (_, ok) in zip(columns, elements.values, winners, strict=True):
            column = index - first_column
            address = tile + skew + (row * width + column) * size
            store_elements(address, [element], size, ok & below(column, width))
        sync_block()
        self.write(output & -CHUNK_BYTES, tile, skew, stop)

    def my_winners(
        self, first_row: Int64, tile_rows: Int32, k: Int32, row_shift: Int32
    ) -> tuple[Int32, list[tuple[Int64, Boolean]]]:
        """This thread's row in the tile; its winners' places in the inputs, and which exist."""
        row, first = thread_index() >> row_shift, thread_index() & ((Int32(1) << row_shift) - 1)
        ranks = [first + (Int32(i) << row_shift) for i in range(self.spec.items)]
        start = first_row * Int64(k)
        return row, [
            (start + Int64(row * k + rank), (row < tile_rows) & (rank < k)) for rank in ranks
        ]

    def prefetch_next_period(
        self,
        arrays: Sequence[tuple[Int64, int]],
        band: Int32,
        period: Int32,
        rows: Int64,
        band_rows: Int32,
        k: Int32,
    ) -> None:
        """The first blocks of each period bring the next period's winners into L2.

        Memory is slow to turn from writing to reading, so bursts of reads beat a trickle.
        """
        phase = band & (period - 1)
        with when(phase * _BURST < period):
            start = (Int64(band - phase) + Int64(period + phase * _BURST)) * Int64(band_rows)
            count = Int32(minimum(rows - start, _BURST * band_rows)) * k
            for array, size in arrays:
                first = LINE_BYTES * thread_index()
                for at in loop(first, count * size, LINE_BYTES * self.threads):
                    prefetch(offset(array + start * Int64(k * size), at, 1))

    def through_softmax(
        self, cotangents: list[Int32], weights: list[Int32], row_shift: Int32
    ) -> list[Int32]:
        """p * (g - sum(g * p)), in float32."""
        pairs = [
            (floats.to_float(g, self.fmt), floats.to_float(p, self.fmt))
            for g, p in zip(cotangents, weights, strict=True)
        ]
        mine = sum((g * p for g, p in pairs), Float32(0))
        mean = reduce_threads(mine, operator.add, row_shift, shared_base())
        return floats.from_floats([p * (g - mean) for g, p in pairs], self.fmt)

    def write(self, output: Int64, tile: Int32, start: Int32, stop: Int32) -> None:
        """Copies bytes `start` to `stop`: whole chunks, then the elements at either end."""
        thread, size = thread_index(), self.fmt.size
        first, last = (start + CHUNK_BYTES - 1) & -CHUNK_BYTES, stop & -CHUNK_BYTES
        for at in loop(first + thread * CHUNK_BYTES, last, self.threads * CHUNK_BYTES):
            store(offset(output, at, 1), load(tile + at, CHUNK_BYTES))
        with when((((start | stop) & (CHUNK_BYTES - 1)) != 0) & (thread < self.fmt.per_chunk)):
            head, tail = start + thread * size, last + thread * size
            for at, outside in ((head, head < first), (tail, last >= first)):
                real = outside & (at < stop)
                store(offset(output, at, 1), load(tile + at, size, real), real, size)
