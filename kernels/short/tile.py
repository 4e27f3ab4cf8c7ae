"""A warp's short rows, staged in shared memory."""

from dataclasses import dataclass

from cutlass import Boolean, Int32

from kernels.device.collective import WARP, lane_index, sync_warp
from kernels.device.flow import choose, loop, when
from kernels.device.ptx import wait_for_copies
from kernels.device.scalar import divide, permute
from kernels.device.swizzle import Swizzled
from kernels.device.views import CHUNK, WORD, View, raw, words
from kernels.encoding import LOWEST_BITS, Format

_LOADS_IN_FLIGHT = 16  # For unaligned rows: more hide latency and cost registers.
_MOST_LOADED_CHUNKS = 512  # Word copies issue slower than loads, but hide a large tile's latency.


def batch_size(total: int, most: int) -> int:
    """The most items per lane that divide a warp's `total` evenly."""
    return max(size for size in range(1, most + 1) if total % (WARP * size) == 0)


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
    def _chunks(self) -> int:
        return self.rows * self.capacity // self.fmt.per_chunk

    def read(self, slot: Int32, count: int) -> list[Int32]:
        """The words that hold `count` elements from `slot` on."""
        part = words(min(count, self.fmt.per_chunk) * self.fmt.size // WORD.size)
        places = self.layout.run(slot, raw(self.fmt.size), count)
        return [word for place in places for word in place.of(part).get()]

    def fill(self, source: View, rows: Int32, n: Int32, flip: Int32) -> None:
        """Loads `rows` rows of `n` elements, and XORs each word with `flip`."""
        whole = (n == self.capacity) & (rows == self.rows)
        with when(whole):
            mine = source.of(CHUNK).at(lane_index())
            for first, place in self.layout.across_lanes(self._chunks):
                place.start_copy(mine.at(first))
        with when(~whole):
            aligned, padding = (n & (self.fmt.per_chunk - 1)) == 0, flip ^ LOWEST_BITS
            with when(aligned):
                self._fill_by_chunk(source.of(CHUNK), rows, n >> self.fmt.chunk_shift, padding)
            with when(~aligned):
                self._fill_by_word(source.of(raw(self.fmt.size)), rows, n, padding)
        wait_for_copies()
        self.finish(flip)

    def finish(self, flip: Int32) -> None:
        """Call once every slot is written."""
        sync_warp()
        with when(flip != 0):
            mine = self.layout.memory.of(CHUNK).at(lane_index())
            for first in range(0, self._chunks, WARP):
                mine[first] = [word ^ flip for word in mine[first]]
            sync_warp()

    def _fill_by_chunk(self, source: View, rows: Int32, row_chunks: Int32, padding: Int32) -> None:
        for first, place in self.layout.across_lanes(self._chunks):
            row, column = divide(first + lane_index(), self.capacity // self.fmt.per_chunk)
            real = (row < rows) & (column < row_chunks)
            place.start_copy(source.at(row * row_chunks + column), real)
            place.set(0, [padding] * 4, ~real)

    def _fill_by_word(self, source: View, rows: Int32, n: Int32, padding: Int32) -> None:
        """For rows that are not aligned to chunks; an odd 16-bit row is not to words either."""
        per_word, total = WORD.size // self.fmt.size, 4 * self._chunks
        batch = batch_size(total, _LOADS_IN_FLIGHT // per_word)
        by_copy = (n & 1) == 0 if per_word == 2 else Boolean(self._chunks > _MOST_LOADED_CHUNKS)
        for first in loop(0, total, WARP * batch):
            tasks = []  # For each word: its place, its source, and the elements left in its row.
            for word in (first + i * WARP + lane_index() for i in range(batch)):
                row, column = divide(word * per_word, self.capacity)
                left = choose(row < rows, n - column, 0)
                tasks.append((self.layout.at(word, WORD), source.at(row * n + column), left))
            with when(by_copy):
                for place, origin, left in tasks:
                    place.set(0, padding, left <= 0)
                    place.start_copy(origin, left > 0)
            with when(~by_copy):
                loaded = [
                    [origin.get(i, left > i, padding) for i in range(per_word)]
                    for _, origin, left in tasks
                ]
                for (place, _, _), parts in zip(tasks, loaded, strict=True):
                    place[0] = parts[0] if per_word == 1 else permute(parts[0], parts[1], 0x5410)
