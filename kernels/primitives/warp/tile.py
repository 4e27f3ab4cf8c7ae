"""A warp's short rows, staged in shared memory."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from cutlass import Boolean, Int32, Int64

from kernels.encoding import LOWEST_BITS, Format
from kernels.primitives.dsl.flow import Var, choose, loop, when
from kernels.primitives.dsl.ptx import ones_after, wait_for_copies
from kernels.primitives.dsl.scalar import below, divide, maximum, minimum, permute
from kernels.primitives.dsl.threads import WARP, lane_index, sync_warp
from kernels.primitives.dsl.views import CHUNK, SECTOR_BYTES, WORD, View, raw, words
from kernels.primitives.warp.collective import shuffle_from
from kernels.primitives.warp.swizzle import Swizzled

Skew: TypeAlias = Int32 | int  # Slots before a row's start. A plain 0 if there never are any.

_CONVERTED_AT_ONCE = 4  # Chunks per lane: more hide latency and cost registers.
_LEAST_COPY_WIDTH = 4  # Adjacent chunks: fewer touch too many lines with one instruction.


def _batch_size(total: int, most: int) -> int:
    """The most items per lane that divide a warp's `total` evenly."""
    return max(size for size in range(1, most + 1) if total % (WARP * size) == 0)


def _chunk_from(pair: list[Int32], byte: Int32) -> list[Int32]:
    """The words of a chunk that starts at an even byte of the first of two."""
    for step, count in ((2, 6), (1, 5)):
        pair = [choose(byte & (4 * step) != 0, pair[i + step], pair[i]) for i in range(count)]
    return [permute(a, b, 0x3210 + 0x1111 * (byte & 2)) for a, b in itertools.pairwise(pair)]


@dataclass(frozen=True)
class Tile:
    """`rows` rows of `capacity` slots. Unused slots hold the lowest value, and lose every tie.

    Rows arrive in aligned chunks whatever their length, in one of two forms:

        x          | a a a a | a a b b | b b b b |
        skewed     | a a a a | a a _ _ |    | _ _ b b | b b b b |     each row takes its own chunks
        spread     | a a a a | a a _ _ |    | b b b b | b b _ _ |     lanes move tiny rows apart

    A skewed row must be at least a chunk long, and leave room for a skew from a chunk's start.
    """

    fmt: Format
    layout: Swizzled
    rows: int
    capacity: int
    skews: bool  # Or else it spreads.
    pads: bool  # If not, unused slots may hold anything, for a reader that masks them itself.

    @property
    def _row_chunks(self) -> int:
        return self.capacity // self.fmt.per_chunk

    @property
    def _chunks(self) -> int:
        return self.rows * self._row_chunks

    @property
    def _segment(self) -> int:
        """Slots per lane and batch."""
        return self.layout.segment_bytes // self.fmt.size

    @property
    def _lanes(self) -> int:
        return self.capacity // self._segment

    @property
    def _copy_width(self) -> int:
        """The lanes that copy one row: the most that take no more steps than a few would."""
        least = min(_LEAST_COPY_WIDTH, 1 << (self._row_chunks - 1).bit_length())
        widths = [it for it in (32, 16, 8, 4, 2, 1) if it >= least and it * self.rows % WARP == 0]
        return min(widths, key=lambda it: -self._row_chunks % it)

    def read(self, slot: Int32, count: int) -> list[Int32]:
        """The words that hold `count` elements from `slot` on."""
        item = words(min(count, self.fmt.per_chunk) * self.fmt.size // WORD.size)
        chunks = self.layout.run(slot, raw(self.fmt.size), count)
        return [word for chunk_at in chunks for word in chunk_at.of(item).get()]

    def fill(self, x: View, first_row: Int64, all_rows: Int64, n: Int32, padding: Int32) -> Skew:
        """Loads the rows of `x` from `first_row` on. Returns the skew of this lane's row."""
        source = x.of(raw(self.fmt.size)).row(first_row, n)
        rows = Int32(minimum(all_rows - first_row, self.rows))
        whole = (n == self.capacity) & (rows == self.rows)
        with when(whole):
            mine = source.of(CHUNK).at(lane_index())
            for first, chunk_at in self.layout.across_lanes(self._chunks):
                chunk_at.start_copy(mine.at(first))
            wait_for_copies()

        skew = Var(Int32(0))
        if self.skews:
            with when(~whole):
                start = Int32(first_row) * n  # Only its low bits matter.
                is_last = first_row + self.rows >= all_rows
                skew.value = self._fill_skewed(source, start, rows, n, padding, is_last)
        else:
            is_aligned = n & (self.fmt.per_chunk - 1) == 0
            with when(~whole & is_aligned):
                self._fill_by_chunk(source, Int32(0), Int32(0), rows * n, n, padding)
            with when(~is_aligned):
                self._fill_and_spread(source, rows, n, padding)
        sync_warp()
        return skew.value if self.skews else 0

    def convert(self, function: Callable[[Int32], Int32]) -> None:
        """Replaces each word of the tile."""
        mine = self.layout.memory.of(CHUNK).at(lane_index())
        batch = _batch_size(self._chunks, _CONVERTED_AT_ONCE)
        for first in loop(0, self._chunks, WARP * batch):
            chunks = [mine.at(first).at(WARP * i) for i in range(batch)]
            for chunk_at, loaded in [(it, it.get()) for it in chunks]:
                chunk_at[0] = list(map(function, loaded))
        sync_warp()

    @property
    def most_skew(self) -> int:
        return SECTOR_BYTES // self.fmt.size - 1 if self.skews else 0

    def _chunks_for(self, slots: Int32) -> Int32 | int:
        """How many of a row's hold that many slots, after any skew. The rest are padding."""
        per_chunk = self.fmt.per_chunk
        if not (self.skews and self.pads):
            return self._row_chunks
        return minimum(
            divide(slots + self.most_skew + per_chunk - 1, per_chunk)[0], self._row_chunks
        )

    def move_to_front(self, row: Int32, start: Int32, length: Int32, n: Int32) -> None:
        """Moves a range of this lane's row, which has n elements, to the row's first slots."""
        per_chunk = self.fmt.per_chunk
        passed, skew = divide(start, per_chunk)
        for step in loop(0, self._chunks_for(n), self._lanes):
            column = step + (lane_index() & (self._lanes - 1))
            chunk = row * self._row_chunks + column
            left = minimum(length - column * per_chunk, per_chunk)
            found = self.layout.at(chunk + passed, CHUNK).get(0, left > 0)
            found += self.layout.at(chunk + passed + 1, CHUNK).get(0, left + skew > per_chunk)
            sync_warp()
            self.layout.at(chunk, CHUNK)[0] = _chunk_from(found, skew * self.fmt.size)
        sync_warp()

    def pad_from(self, row: Int32, slot: Int32, n: Int32) -> None:
        """Pads this lane's row, which had n elements, from that slot to its end."""
        per_chunk = self.fmt.per_chunk
        column, kept = divide(slot, per_chunk)
        lane = lane_index() & (self._lanes - 1)
        with when((lane == 0) & (column < self._row_chunks)):
            last = self.layout.at(row * self._row_chunks + column, CHUNK)
            last[0] = [
                word | ~ones_after(maximum(32 * (i + 1) - kept * self.fmt.bits, 0))
                for i, word in enumerate(last[0])
            ]
        for later in loop(column + 1 + lane, self._chunks_for(n), self._lanes):
            self.layout.at(row * self._row_chunks + later, CHUNK)[0] = [Int32(LOWEST_BITS)] * 4
        sync_warp()

    def _fill_skewed(
        self, source: View, start: Int32, rows: Int32, n: Int32, padding: Int32, is_last: Boolean
    ) -> Int32:
        """A row is skewed from a sector if there is room, since a split sector is fetched twice."""
        per_chunk, per_sector = self.fmt.per_chunk, self.most_skew + 1
        has_room = n + per_sector - minimum(n & -n, per_sector) <= self.capacity
        in_unit = choose(has_room, Int32(per_sector - 1), per_chunk - 1)
        first = start & in_unit
        origin, stop = source.at(-first).held(), first + rows * n
        whole = choose(is_last, stop & -per_chunk, stop)  # The array may end inside a chunk.
        self._fill_by_chunk(origin, first, in_unit, whole, n, padding)
        with when(whole != stop):
            sync_warp()
            at, last_origin = whole + lane_index(), (stop - n) & ~in_unit
            with when(at < stop):
                slot = (rows - 1) * self.capacity + at - last_origin
                self.layout.at(slot, origin.item)[0] = origin[at]
        skew = (start + divide(lane_index(), self._lanes)[0] * n) & in_unit
        if self.pads:
            with when(n & (per_chunk - 1) != 0):
                self._pad_ends(skew, n, padding)
        return skew

    def _fill_by_chunk(
        self, origin: View, first: Int32, in_unit: Int32, stop: Int32, n: Int32, padding: Int32
    ) -> None:
        """Each row takes the aligned chunks that it touches, `width` adjacent ones at a time.

        The rows start at element `first` from the origin, and no chunk starts at `stop` or later.
        """
        per_chunk, width = self.fmt.per_chunk, self._copy_width
        my_row, my_column = divide(lane_index(), width)
        slot = my_column * per_chunk
        unused = []  # Padded in a second loop, or the assembler would branch on each chunk.
        for first_row in range(0, self.rows, WARP // width):
            position = first + (first_row + my_row) * n
            mine = (position & ~in_unit) + slot
            left = minimum(position + n, stop) - mine
            for column in range(0, self._row_chunks, width):
                real = column * per_chunk < left
                if self.skews and not column:
                    real &= mine + per_chunk > position
                chunk = first_row * self._row_chunks + column
                chunk_at = self.layout.chunk(chunk, my_row * self._row_chunks + my_column)
                chunk_at.start_copy(origin.at(mine).of(CHUNK).at(column), real)
                unused.append((chunk_at, ~real & (my_column < self._row_chunks - column)))
        if self.pads:
            # Shuffles make four registers of it, which the assembler would refill for each store.
            filler = [shuffle_from(padding, i) for i in range(4)]
            for chunk_at, where in unused:
                chunk_at.set(0, filler, where)
        wait_for_copies()

    def _pad_ends(self, skew: Int32, n: Int32, padding: Int32) -> None:
        """A row's lanes overwrite what its first and last chunks brought of other rows."""
        per_chunk = self.fmt.per_chunk
        item = raw(self.fmt.size)
        row, lane = divide(lane_index(), self._lanes)
        stop = skew + n
        first, last = skew & -per_chunk, (stop - 1) & -per_chunk
        head, tail = (self.layout.at(row * self.capacity + it, item) for it in (first, last))
        sync_warp()
        for i in range(0, per_chunk, self._lanes):
            head.at(lane).set(i, padding, lane + i < skew - first)
            tail.at(lane).set(i, padding, (lane + i >= stop - last) & (lane + i < per_chunk))

    def _fill_and_spread(self, source: View, rows: Int32, n: Int32, padding: Int32) -> None:
        """Copies the rows as they lie. Each lane then moves its segments, from the last."""
        per_chunk = self.fmt.per_chunk
        lane = lane_index()
        packed = self.layout.memory.of(source.item)
        total = rows * n
        mine = source.of(CHUNK).at(lane).held()
        for first in range(0, self._chunks, WARP):
            inside = first < (total >> self.fmt.chunk_shift) - lane
            packed.of(CHUNK).at(lane).at(first).start_copy(mine.at(first), inside)
        at = (total & -per_chunk) + lane
        with when(at < total):
            packed[at] = source[at]
        wait_for_copies()
        sync_warp()
        row, column = divide(lane * self._segment, self.capacity)
        for first_row in reversed(range(0, self.rows, WARP // self._lanes)):
            start = (first_row + row) * n + column
            left = choose(first_row + row < rows, n - column, 0)
            found = self._packed_words(start, left, padding)
            sync_warp()
            slot = first_row * self.capacity + lane * self._segment
            for i, chunk_at in enumerate(self.layout.run(slot, source.item, self._segment)):
                chunk_at.of(CHUNK)[0] = found[4 * i : 4 * i + 4]
            if self.fmt.size == 2:  # The last word may have brought one element too many.
                self.layout.at(slot + left, source.item).set(0, padding, below(left, self._segment))

    def _packed_words(self, start: Int32, count: Int32, padding: Int32) -> list[Int32]:
        """A segment from element `start` of the packed rows, with padding after `count`."""
        memory = self.layout.memory.of(WORD)
        if self.fmt.size == 4:
            return [memory.at(start).get(i, i < count, padding) for i in range(self._segment)]
        first = memory.at(start >> 1)
        odd = start & 1
        found = [first.get(i, 2 * i < count + odd, padding) for i in range(self._segment // 2 + 1)]
        return [permute(a, b, 0x3210 + 0x2222 * odd) for a, b in itertools.pairwise(found)]
