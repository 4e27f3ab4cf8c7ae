"""Where a block finds candidates: in its first maxima, or in the listed groups of a row.

A candidate's low word is its *label*: the complement of its position, shifted to the top of the
word. A group's position is counted in groups, so its label equals that of its last element, and
one bound applies at every level of the tournament.
"""

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, Uint32

from kernels.encoding import INT_MIN
from kernels.primitives.dsl.flow import Var, choose, loop, when
from kernels.primitives.dsl.keys import element_keys, group_key
from kernels.primitives.dsl.ptx import join
from kernels.primitives.dsl.scalar import maximum, shift_right
from kernels.primitives.dsl.threads import WARP, lane_index, thread_index, warp_index
from kernels.primitives.dsl.views import CHUNK, View, element
from kernels.primitives.warp.ends import Ends
from kernels.topk.long.candidates import Source, Visitor
from kernels.topk.long.rows import Row

_CHUNK_LOADS = 4  # Chunks that a thread has in flight for their maxima: more cost registers.


def _adjacent(keys: list[Int32], position: Int32, align: Int32) -> list[Int64]:
    """Candidates from `position` on, with labels shifted by `align`."""
    label, step = ~position << align, Int32(1) << align
    return [join(key, label - i * step) for i, key in enumerate(keys)]


@dataclass(frozen=True)
class SharedKeys:
    """A multiple of four keys in shared memory."""

    keys: View
    count: Int32
    align: Int32
    threads: int

    def each(self, visit: Visitor) -> None:
        for position in loop(4 * thread_index(), self.count, 4 * self.threads):
            four = self.keys.at(position).of(CHUNK).get()
            visit(_adjacent(four, position, self.align), [Boolean(True)] * 4)

    def columns(self) -> Source:
        """The best candidate of each of `4 * threads` columns. Neighbours are in different ones."""
        first = 4 * thread_index()
        best, at = Var([Int32(INT_MIN)] * 4), Var([first] * 4)
        for position in loop(first, self.count, 4 * self.threads):
            four = self.keys.at(position).of(CHUNK).get()
            rivals = zip(four, best.value, at.value, strict=True)
            at.value = [choose(key > old, position, it) for key, old, it in rivals]
            best.value = list(map(maximum, four, best.value))
        pairs = zip(best.value, at.value, strict=True)
        found = [_adjacent([key], it + i, self.align)[0] for i, (key, it) in enumerate(pairs)]
        return lambda visit: visit(found, [first < self.count] * 4)


@dataclass(frozen=True)
class Listed:
    """The groups of `row`, each of 2**shift chunks, that `count` candidates in `groups` name."""

    row: Row
    align: Int32  # Of the labels of the row's elements.
    groups: View
    count: Int32
    shift: Int32
    threads: int

    @property
    def _chunk_align(self) -> Int32:
        return self.align + self.row.fmt.chunk_shift

    def _chunk(self, task: Int32) -> tuple[Int32, Boolean]:
        """The task-th listed chunk, and whether there is one and it lies inside the row."""
        listed = task < (self.count << self.shift)
        label = self.groups.get(task >> self.shift, listed).label
        group = shift_right(~label, self._chunk_align + self.shift)
        chunk = (group << self.shift) | (task & ((Int32(1) << self.shift) - 1))
        return chunk, listed & self.row.holds(chunk)

    def chunk_maxima(self, visit: Visitor) -> None:
        batch = WARP * _CHUNK_LOADS
        low_bits = self.row.fmt.low_bits
        stop = self.count << self.shift
        step = self.threads * _CHUNK_LOADS
        for first in loop(warp_index() * batch, stop, step):
            tasks = (first + lane_index() + i for i in range(0, batch, WARP))
            chunks, real = zip(*map(self._chunk, tasks), strict=True)
            loaded = self.row.load_chunks(chunks, real)
            keys = [group_key(words, self.row.fmt) for words in loaded]
            labels = [~chunk << self._chunk_align for chunk in chunks]
            visit([join(a >> low_bits, b) for a, b in zip(keys, labels, strict=True)], real)

    def elements(self, visit: Visitor) -> None:
        """The listed groups' elements, and the row's ends."""
        row, fmt = self.row, self.row.fmt
        for first in loop(warp_index() * WARP, self.count << self.shift, self.threads):
            chunk, real = self._chunk(first + lane_index())
            (words,) = row.load_chunks([chunk], [real])
            keys = [key >> fmt.low_bits for key in element_keys(words, fmt)]
            visit(_adjacent(keys, chunk * fmt.per_chunk, self.align), [real] * fmt.per_chunk)
        with when((warp_index() == self.threads // WARP - 1) & ((row.skew | row.tail) != 0)):
            length = row.end * fmt.per_chunk + row.tail - row.skew
            index, real = Ends.of(row.skew, length, fmt.per_chunk).taken_by(lane_index())
            position = index + row.skew
            bits = row.chunks.of(element(fmt)).get(Int64(Uint32(position)), real)
            key = row.order.key(bits) >> fmt.low_bits
            visit(_adjacent([key], position, self.align), [real])
