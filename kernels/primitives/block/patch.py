"""A dense gradient, written once: zero a patch in shared memory, scatter into it, store it whole.

    indices    5 1       cotangent  a b
    patch      0 0 0 0 0 0 0 0   ->   0 b 0 0 0 a 0 0   ->   16-byte stores

A patch is a band of whole rows or one stretch of a long row, so it is contiguous in the output. It
sits in shared memory at the same offset from a 16-byte boundary, which keeps the stores wide for
any row length. An index outside the patch is skipped, whatever its value.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from kernels.encoding import Format
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.dsl.flow import Var, loop, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import below, divide, minimum
from kernels.primitives.dsl.threads import block_index, sync_block, thread_index
from kernels.primitives.dsl.views import CHUNK, LINE_BYTES, View, element
from kernels.primitives.warp.ends import Ends

_BURST = 16  # Bands that one block prefetches: more shorten the burst and delay that block.
_SPAN_STEP = 64  # Stretches are multiples of this, so that in either width they are whole lines.


class Shared(NamedTuple):
    reducer: BlockReduce
    patch: View


class Geometry(NamedTuple):
    """The arguments that divide the gradient into patches. topk/backward explains them."""

    rows: Int64
    n: Int64
    k: Int32
    row_shift: Int32
    rows_per_block: Int32
    blocks_per_row: Int32
    span: Int32
    period: Int32


class Winners(NamedTuple):
    """One thread's."""

    loaded: list[list[Int32]]  # From each input.
    real: list[Boolean]
    elements: Var  # What the gradient gets at their indices.
    reducer: BlockReduce


class PatchKernel(Kernel):
    def __init__(self, spec: Any, fmt: Format) -> None:
        """The spec has the `threads`, and the `items` or winners of each."""
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads
        if spec.items > 4:  # With no register cap, the DSL's sm_120 assembler crashes on these.
            self.resident_blocks = 1024 // spec.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "burst": _BURST, "span_step": _SPAN_STEP}

    def layout(self, arena: Arena, rows_per_block: Int32, span: Int32) -> Shared:
        reducer = BlockReduce.take(arena, self.threads).unguarded  # Only one dtype's call runs.
        margins = 2 * self.fmt.per_chunk  # A chunk at each end.
        return Shared(reducer, arena.take(element(self.fmt), rows_per_block * span + margins))

    @contextmanager
    def patch(
        self,
        gradient: Pointer,
        inputs: Sequence[View],
        geometry: Geometry,
        reads_last: Boolean | bool = True,
    ) -> Iterator[Winners]:
        """Writes this block's patch. The body turns what was loaded into the winners' elements.

        The first of the `inputs` is the indices.
        """
        rows, n, k, row_shift, rows_per_block, blocks_per_row, span, period = geometry
        fmt = self.fmt
        shared = self.layout(Arena.of_block(), rows_per_block, span)
        band, block = divide(block_index(), blocks_per_row)
        first_row, first_column = Int64(band) * Int64(rows_per_block), block * span
        band_rows = Int32(minimum(rows - first_row, Int64(rows_per_block)))

        row, mine = self.my_winners(first_row, band_rows, k, row_shift)
        # Nothing touches these before the barrier, or the zeroing would wait for the loads.
        loaded = [
            [inputs[0].get(at, ok) for at, ok in mine],
            [inputs[1].get(at, ok, 0) for at, ok in mine],
            [inputs[2].get(at, ok & reads_last, 0) for at, ok in mine],
        ]
        with when((period != 0) & (block == 0)):
            self.prefetch_next_period(inputs, band, period, rows, rows_per_block, k)

        width = Int32(minimum(n - Int64(first_column), Int64(span)))
        output = View(gradient, element(fmt)).row(first_row, n).at(first_column)
        skew = output.misalignment()
        stop = skew + band_rows * width
        for at in loop(thread_index() * fmt.per_chunk, stop, self.threads * fmt.per_chunk):
            shared.patch.at(at).of(CHUNK)[0] = [Int32(0)] * 4
        sync_block()

        real = [ok for _, ok in mine]
        winners = Winners(loaded, real, Var([Int32(0)] * len(mine)), shared.reducer)
        yield winners
        for index, value, ok in zip(loaded[0], winners.elements.value, winners.real, strict=True):
            column = index - first_column
            shared.patch.set(skew + row * width + column, value, ok & below(column, width))
        sync_block()
        self.write(output.aligned(), shared.patch, skew, stop)

    def my_winners(
        self, first_row: Int64, band_rows: Int32, k: Int32, row_shift: Int32
    ) -> tuple[Int32, list[tuple[Int64, Boolean]]]:
        """This thread's row in the band; its winners' offsets in the inputs, and which exist."""
        row = thread_index() >> row_shift
        first = thread_index() & ((Int32(1) << row_shift) - 1)
        ranks = [first + (Int32(i) << row_shift) for i in range(self.spec.items)]
        start = first_row * Int64(k)
        return row, [
            (start + Int64(row * k + rank), (row < band_rows) & (rank < k)) for rank in ranks
        ]

    def prefetch_next_period(
        self,
        inputs: Sequence[View],
        band: Int32,
        period: Int32,
        rows: Int64,
        band_rows: Int32,
        k: Int32,
    ) -> None:
        """The first blocks of each period bring the next period's winners into L2.

        Memory is slow to switch from writing to reading, so bursts of reads beat a trickle.
        """
        phase = band & (period - 1)
        with when(phase * _BURST < period):
            start = (Int64(band - phase) + Int64(period + phase * _BURST)) * Int64(band_rows)
            count = Int32(minimum(rows - start, Int64(_BURST * band_rows))) * k
            for array in inputs:
                per_line = LINE_BYTES // array.item.size
                for at in loop(per_line * thread_index(), count, per_line * self.threads):
                    array.row(start, k).prefetch(at)

    def write(self, output: View, patch: View, start: Int32, stop: Int32) -> None:
        """Copies elements `start` to `stop`: whole chunks, then the elements at either end."""
        thread = thread_index()
        per_chunk = self.fmt.per_chunk
        ends = Ends.of(start, stop - start, per_chunk)
        first = start + ends.head
        for at in loop(first + thread * per_chunk, first + ends.whole, self.threads * per_chunk):
            output.at(at).of(CHUNK)[0] = patch.at(at).of(CHUNK)[0]
        offset, exists = ends.taken_by(thread)
        with when(exists):
            output[start + offset] = patch[start + offset]
