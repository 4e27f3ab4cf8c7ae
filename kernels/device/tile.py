"""A warp's short rows, staged in shared memory."""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from kernels.device.collective import WARP, lane_index, sync_warp
from kernels.device.flow import loop, select, when
from kernels.device.memory import load, offset, start_copy, store, wait_for_copies
from kernels.device.scalar import divide, permute
from kernels.device.swizzle import Swizzled
from kernels.encoding import CHUNK_BYTES, LOWEST_BITS, Format

_LOADS_IN_FLIGHT = 16  # For unaligned rows: more hides latency and costs registers.
_MOST_LOADED_BYTES = 8192  # Word copies issue slower than loads, but hide a large tile's latency.


@dataclass(frozen=True)
class Tile:
    """`rows` rows of `capacity` slots.

    Slots past a row's end hold the lowest value. They also have the highest positions, so they
    lose every tie, and the selection needs no bounds checks.
    """

    fmt: Format
    layout: Swizzled
    rows: int
    capacity: int

    @property
    def size(self) -> int:
        return self.rows * self.capacity * self.fmt.size

    def read(self, slot: Int32, count: int) -> list[Int32]:
        """The words that hold `count` elements from `slot` on."""
        size = count * self.fmt.size
        addresses = self.layout.run(slot * self.fmt.size, size)
        return [word for address in addresses for word in load(address, min(size, CHUNK_BYTES))]

    def fill(self, source: Int64, rows: Int32, n: Int32, flip: Int32) -> None:
        """Loads `rows` rows of `n` elements, and XORs each word with `flip`."""
        whole, row_bytes = (n == self.capacity) & (rows == self.rows), n * self.fmt.size
        with when(whole):
            mine = offset(source, lane_index(), CHUNK_BYTES)
            for first, address in self.layout.across_lanes(self.size):
                start_copy(address, mine + first * CHUNK_BYTES, CHUNK_BYTES)
        with when(~whole):
            alignment, padding = row_bytes & -row_bytes, flip ^ LOWEST_BITS
            with when(alignment >= CHUNK_BYTES):
                self._fill_by_chunk(source, rows, row_bytes >> 4, padding)
            with when(alignment < CHUNK_BYTES):
                self._fill_by_word(source, rows, row_bytes, padding)
        wait_for_copies()
        sync_warp()
        with when(flip != 0):
            for at in range(0, self.size, WARP * CHUNK_BYTES):
                address = self.layout.base + lane_index() * CHUNK_BYTES + at
                store(address, [word ^ flip for word in load(address, CHUNK_BYTES)])
            sync_warp()

    def _fill_by_chunk(self, source: Int64, rows: Int32, row_chunks: Int32, padding: Int32) -> None:
        for first, address in self.layout.across_lanes(self.size):
            row, column = divide(first + lane_index(), self.capacity // self.fmt.per_chunk)
            real = (row < rows) & (column < row_chunks)
            chunk = offset(source, row * row_chunks + column, CHUNK_BYTES)
            start_copy(address, chunk, CHUNK_BYTES, real)
            store(address, [padding] * 4, ~real)

    def _fill_by_word(self, source: Int64, rows: Int32, row_bytes: Int32, padding: Int32) -> None:
        """For rows that are not aligned to chunks; an odd 16-bit row is not to words either."""
        size = self.fmt.size
        most = _LOADS_IN_FLIGHT * size // 4
        batch = max(b for b in range(1, most + 1) if self.size % (4 * WARP * b) == 0)
        by_copy = (row_bytes & 2) == 0 if size == 2 else Boolean(self.size > _MOST_LOADED_BYTES)
        for first in loop(0, self.size, 4 * WARP * batch):
            words = []  # For each: its place, its source, and the bytes of its row from there on.
            for at in (first + 4 * (i * WARP + lane_index()) for i in range(batch)):
                row, column = divide(at, self.capacity * size)
                left = select(row < rows, row_bytes - column, 0)
                address = offset(source, row * row_bytes + column, 1)
                words.append((self.layout.address(at), address, left))
            with when(by_copy):
                for place, address, left in words:
                    store(place, [padding], left <= 0)
                    start_copy(place, address, 4, left > 0)
            with when(~by_copy):
                loaded = [
                    [load(address + at, size, left > at, padding)[0] for at in range(0, 4, size)]
                    for _, address, left in words
                ]
                for (place, _, _), parts in zip(words, loaded, strict=True):
                    store(place, parts if size == 4 else [permute(parts[0], parts[1], 0x5410)])
