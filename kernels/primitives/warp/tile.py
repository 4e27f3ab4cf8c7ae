"""A warp's short rows, staged in shared memory."""

import itertools
from dataclasses import dataclass
from typing import TypeAlias

from cutlass import Boolean, Int32

from kernels.encoding import LOWEST_BITS, Format
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.ptx import ones_after, wait_for_copies
from kernels.primitives.dsl.scalar import below, divide, maximum, minimum, permute
from kernels.primitives.dsl.threads import WARP, lane_index, sync_warp
from kernels.primitives.dsl.views import CHUNK, WORD, View, raw, words
from kernels.primitives.warp.swizzle import Swizzled

Skew: TypeAlias = Int32 | int  # Slots before a row's start. A plain 0 if there never are any.

_LOADS_IN_FLIGHT = 16  # For rows that load by element: more hide latency and cost registers.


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

    def read(self, slot: Int32, count: int) -> list[Int32]:
        """The words that hold `count` elements from `slot` on."""
        item = words(min(count, self.fmt.per_chunk) * self.fmt.size // WORD.size)
        chunks = self.layout.run(slot, raw(self.fmt.size), count)
        return [word for chunk_at in chunks for word in chunk_at.of(item).get()]

    def fill(self, source: View, rows: Int32, n: Int32, flip: Int32, is_last: Boolean) -> Skew:
        """Loads `rows` rows of `n` elements, XORed with `flip`. Returns this lane's row's skew."""
        source = source.of(raw(self.fmt.size))
        whole = (n == self.capacity) & (rows == self.rows)
        with when(whole):
            mine = source.of(CHUNK).at(lane_index())
            for first, chunk_at in self.layout.across_lanes(self._chunks):
                chunk_at.start_copy(mine.at(first))
            wait_for_copies()

        skew = Var(Int32(0))
        with when(~whole):
            skew.value = self._fill_padded(source, rows, n, flip ^ LOWEST_BITS, is_last)
        self._flip(flip)
        return skew.value if self.skews else 0

    def _chunks_for(self, slots: Int32) -> Int32 | int:
        """How many of a row's hold that many slots, after any skew. The rest are padding."""
        per_chunk = self.fmt.per_chunk
        if not (self.skews and self.pads):
            return self._row_chunks
        return minimum(divide(slots + 2 * (per_chunk - 1), per_chunk)[0], self._row_chunks)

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

    def _flip(self, flip: Int32) -> None:
        sync_warp()
        with when(flip != 0):
            mine = self.layout.memory.of(CHUNK).at(lane_index())
            for first in range(0, self._chunks, WARP):
                mine[first] = [word ^ flip for word in mine[first]]
            sync_warp()

    def _fill_padded(
        self, source: View, rows: Int32, n: Int32, padding: Int32, is_last: Boolean
    ) -> Int32:
        per_chunk = self.fmt.per_chunk
        skew = Var(Int32(0))
        most_skew = per_chunk - minimum(n & -n, per_chunk)
        by_chunk = (most_skew == 0) & (rows == self.rows)
        if self.skews:  # But not in the last tile, whose last chunk may end outside the array.
            by_chunk |= (n >= per_chunk) & (n + most_skew <= self.capacity) & ~is_last
        with when(by_chunk):
            self._fill_by_chunk(source, n, padding)
            if self.skews:
                with when(most_skew != 0):
                    start = source.misalignment() + divide(lane_index(), self._lanes)[0] * n
                    skew.value = start & (per_chunk - 1)
                    if self.pads:
                        self._pad_ends(skew.value, n, padding)
        with otherwise():
            fill = self._fill_by_element if self.skews else self._fill_and_spread
            fill(source, rows, n, padding)
        return skew.value

    def _fill_by_chunk(self, source: View, n: Int32, padding: Int32) -> None:
        """Each row takes the aligned chunks that it touches."""
        per_chunk = self.fmt.per_chunk
        aligned = source.aligned().of(CHUNK).held()
        unused = []  # Padded in a second loop, or the assembler would branch on each chunk.
        for first, chunk_at in self.layout.across_lanes(self._chunks):
            row, column = divide(first + lane_index(), self._row_chunks)
            first_chunk, skew = divide(source.misalignment() + row * n, per_chunk)
            real = column * per_chunk - n < skew
            chunk_at.start_copy(aligned.at(first_chunk + column), real)
            unused.append((chunk_at, ~real))
        for chunk_at, where in unused if self.pads else ():
            chunk_at.set(0, [padding] * 4, where)
        wait_for_copies()

    def _pad_ends(self, skew: Int32, n: Int32, padding: Int32) -> None:
        """A row's lanes overwrite what its first and last chunks brought of other rows."""
        per_chunk = self.fmt.per_chunk
        item = raw(self.fmt.size)
        row, lane = divide(lane_index(), self._lanes)
        stop = skew + n
        last = (stop - 1) & -per_chunk
        head, tail = (self.layout.at(row * self.capacity + it, item).at(lane) for it in (0, last))
        sync_warp()
        for i in range(0, per_chunk, self._lanes):
            head.set(i, padding, lane + i < skew)
            tail.set(i, padding, (lane + i >= stop - last) & (lane + i < per_chunk))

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

    def _fill_by_element(self, source: View, rows: Int32, n: Int32, padding: Int32) -> None:
        """For the batch's last tile, and for rows that leave no room for a skew."""
        per_word = WORD.size // self.fmt.size
        total = 4 * self._chunks
        batch = _batch_size(total, _LOADS_IN_FLIGHT // per_word)
        for first in loop(0, total, WARP * batch):
            mine = [first + i * WARP + lane_index() for i in range(batch)]
            loaded = []
            for row, column in (divide(word * per_word, self.capacity) for word in mine):
                origin = source.at(row * n + column)
                left = choose(row < rows, n - column, 0)
                loaded.append([origin.get(i, left > i, padding) for i in range(per_word)])
            for word, halves in zip(mine, loaded, strict=True):
                whole = halves[0] if per_word == 1 else permute(halves[0], halves[1], 0x5410)
                self.layout.at(word, WORD)[0] = whole
