"""A kernel in which each warp takes a tile of short rows, and a few lanes take each row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cutlass import Int32, Int64

from kernels.encoding import Format
from kernels.primitives.dsl.flow import choose, loop, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import divide, minimum
from kernels.primitives.dsl.threads import WARP, block_index, lane_index, warp_index
from kernels.primitives.dsl.views import BYTE, LINE_BYTES, WORD, Item, View, element
from kernels.primitives.warp.swizzle import Swizzled
from kernels.primitives.warp.tile import Tile
from kernels.primitives.warp.tile_output import Output, staging_bytes, store_winners
from kernels.primitives.warp.tiled_spec import TiledSpec

_REGISTERS = 65536  # Per SM.


class WarpSpace(NamedTuple):
    staging: View  # Winners leave through here. It runs on over the first batch's rows.
    rows: View


class Window(NamedTuple):
    """Where a warp's tile lies among the rows."""

    first_row: Int64
    rows: Int32
    staging: View

    def prefetch(self, ranges: Ranges, capacity: int) -> None:
        """So that the ranges arrive while the tile does."""
        row = minimum(lane_index() * -(-capacity // WARP), self.rows - 1)
        ranges.prefetch(self.first_row + Int64(row))

    def extent(self, ranges: Ranges, row: Int32) -> tuple[Int32, Int32]:
        """The range of one of the tile's rows. Past the last row, it is empty."""
        first, length = ranges.of(self.first_row + Int64(minimum(row, self.rows - 1)))
        return first, choose(row < self.rows, Int32(length), 0)


class TiledKernel(Kernel):
    pads = True  # See `Tile`.

    def __init__(self, spec: TiledSpec, fmt: Format) -> None:
        self.spec, self.fmt = spec, fmt
        self.threads = WARP * spec.warps
        self.resident_blocks = spec.registers and _REGISTERS // (spec.registers * self.threads)
        self.segment = spec.n // spec.lanes  # Elements per lane.
        self.slots = spec.k // spec.lanes  # Winners per lane.
        self.batch_rows = WARP // spec.lanes  # Rows that a warp selects at once.
        self.batch_bytes = WARP * self.segment * fmt.size
        self.tile_rows = self.batch_rows * spec.batches

    def facts(self) -> dict[str, Any]:
        rows_per_block = self.spec.warps * self.tile_rows
        return {**super().facts(), "rows_per_block": rows_per_block, "skews": self.spec.skews}

    def layout(self, arena: Arena) -> Callable[[Int32], WarpSpace]:
        """Each warp has its own space."""
        head = -(-self.head_bytes() // LINE_BYTES) * LINE_BYTES
        spaces = arena.take(Item(head + self.spec.batches * self.batch_bytes), self.spec.warps)
        return lambda warp: WarpSpace(spaces.at(warp), spaces.at(warp).of(BYTE).at(head))

    def head_bytes(self) -> int:
        """What a warp needs before its rows."""
        return max(staging_bytes(self.slots) - self.batch_bytes, 0)

    @contextmanager
    def my_tile(self, rows: Int64, *sizes: Int32) -> Iterator[tuple[Tile, Window]]:
        """Runs the body in the warps that have rows. The `sizes` are for `layout`."""
        spec, fmt = self.spec, self.fmt
        warp = warp_index() if spec.warps > 1 else Int32(0)
        first_row = (Int64(block_index()) * spec.warps + Int64(warp)) * self.tile_rows
        space = self.layout(Arena.of_block(), *sizes)(warp)
        layout = Swizzled(space.rows, self.segment * fmt.size)
        tile = Tile(fmt, layout, self.tile_rows, spec.n, spec.skews, self.pads)
        with when(first_row < rows):
            count = Int32(minimum(rows - first_row, self.tile_rows))
            yield tile, Window(first_row, count, space.staging)

    def batches(self, window: Window) -> Iterable[Int32]:
        """The first row of each batch, counted within the tile."""
        return loop(0, window.rows, self.batch_rows) if self.spec.batches > 1 else [Int32(0)]

    def store(
        self,
        window: Window,
        row: Int32,
        k: Int32,
        results: tuple[Pointer, Pointer],
        *mine: list[Int32],
    ) -> None:
        """Writes one batch's values and indices."""
        start = window.first_row + Int64(row)
        items = element(self.fmt), WORD
        outputs = [
            Output(View(at, item).row(start, k), it)
            for at, item, it in zip(results, items, mine, strict=True)
        ]
        rows = minimum(window.rows - row, self.batch_rows)
        store_winners(outputs, self.spec.k, rows, k, window.staging)

    def first_of(self, items: list[Any], count: Int32, filler: Any) -> list[Any]:
        """This lane's items, with `filler` instead of those after its row's first `count`."""
        left = count - self.lane_in_row() * self.slots
        return [choose(left > i, item, filler) for i, item in enumerate(items)]

    def row_in_tile(self, first_row: Int32) -> Int32:
        """This lane's row, in the batch that starts there."""
        return first_row + divide(lane_index(), self.spec.lanes)[0]

    def lane_in_row(self) -> Int32:
        return lane_index() & (self.spec.lanes - 1)
