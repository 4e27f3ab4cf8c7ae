"""Reads rows of any width and alignment as float32, with a few adjacent lanes to each row."""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.encoding import CHUNK_BYTES, Format
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.floats import to_float
from kernels.primitives.dsl.flow import choose, loop, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.threads import block_index, thread_index
from kernels.primitives.dsl.views import BYTE, CHUNK, WORD, View, element
from kernels.primitives.warp.collective import reduce_run
from kernels.spec import FLOATS


class Subwarp(NamedTuple):
    """The 2**shift adjacent lanes that share a row."""

    shift: Int32

    @property
    def size(self) -> Int32:
        return Int32(1) << self.shift

    @property
    def lane(self) -> Int32:
        return thread_index() & (self.size - 1)

    def number(self, threads: int) -> Int32:
        """Of this subwarp in the grid."""
        return block_index() * (Int32(threads) >> self.shift) + (thread_index() >> self.shift)

    def sum(self, value: Float32 | Int32) -> Float32:
        """Every lane of the warp must take part."""
        return reduce_run(value, operator.add, self.shift)


class Matrix(NamedTuple):
    """Rows of d elements in global memory, with no gaps."""

    address: Pointer
    dtype: str
    d: Int32

    @property
    def _fmt(self) -> Format:
        return Format(FLOATS[self.dtype])

    def from_row(self, index: Int32 | Int64) -> "Matrix":
        return self._replace(address=self._elements.row(index, self.d).address)

    @property
    def _elements(self) -> View:
        return View(self.address, element(self._fmt))

    def element(self, column: Int32) -> Float32:
        """Zero past the row's end."""
        return to_float(self._elements.get(column, column < self.d, 0), self.dtype)

    def pieces(
        self,
        lanes: Subwarp,
        where: Boolean,
        centre: tuple["Matrix", Boolean] | None = None,
        in_flight: int = 4,
    ) -> Iterator[tuple[Int32, list[Float32], list[Float32]]]:
        """Walks this lane's share of the first row, in a fixed order.

        It gives a column, 16 bytes of elements from there on, and those of the `centre` if that
        exists. Past the row's end they are zeros. Loads are as wide as the rows' alignment allows.
        """
        fmt, end = self._fmt, choose(where, self.d, 0)
        step = lanes.size * fmt.per_chunk
        for size in self._by_alignment():
            count = {CHUNK_BYTES: in_flight, 4: 4, 2: 2}[size]  # Halves take a register each.
            for first in loop(lanes.lane * fmt.per_chunk, end, step * count):
                columns = [first + step * i for i in range(count)]
                loaded = [self._load(it, size, end) for it in columns]
                for column, elements in zip(columns, loaded, strict=True):
                    with when(column < end):
                        others: list[Float32] = []
                        if centre:
                            others = centre[0]._load(column, size, choose(centre[1], end, 0))()
                        yield column, elements(), others

    def _by_alignment(self) -> Iterator[int]:
        """Emits the loop's body once for each size of load, under the branch that selects it."""
        row_bytes = self.d * self._fmt.size
        in_chunks, in_words = ((row_bytes & (size - 1)) == 0 for size in (CHUNK_BYTES, 4))
        with when(in_chunks):
            yield CHUNK_BYTES
        with when(in_words & ~in_chunks):
            yield 4
        if self._fmt.size == 2:
            with when(~in_words):
                yield 2

    def _load(self, column: Int32, size: int, end: Int32) -> Callable[[], list[Float32]]:
        """Starts the loads of one piece. The function that it returns converts them."""
        first, each = self._elements.at(column), size // self._fmt.size
        if size == CHUNK_BYTES:
            return partial(unpack, first.of(CHUNK).get(0, column < end, 0), self.dtype)
        offsets = range(0, self._fmt.per_chunk, each)
        if size == 4:
            words = [first.at(i).of(WORD).get(0, column + i < end, 0) for i in offsets]
            return partial(unpack, words, self.dtype)
        halves = [first.get(i, column + i < end, 0) for i in offsets]
        return lambda: [to_float(it, self.dtype) for it in halves]


def add_terms(
    is_l2: bool, query: Sequence[Float32], vector: Sequence[Float32], total: Float32
) -> Float32:
    """Adds to a cost. Every kernel that scores does it in this order, so a pair has one cost."""
    for a, b in zip(query, vector, strict=True):
        total = ptx.fma(a - b, a - b, total) if is_l2 else ptx.fma(-a, b, total)
    return total


def unpack(words: Sequence[Int32], dtype: str) -> list[Float32]:
    """The elements of whole words, in memory order."""
    if FLOATS[dtype] == 16:
        words = [half for word in words for half in (word << 16, word)]
    return [to_float(it, dtype) for it in words]


def first_of_chunk(start: Pointer) -> Int64:
    """The index in its cloud of the first vector that a launch searches. With no buffer, 0."""
    return Int64(View(start, WORD).get(0, start != 0, 0))


def is_allowed(allowed: Pointer, cloud: Int32, n: Int32, index: Int32, exists: Boolean) -> Boolean:
    """By a mask of shape (clouds, n), if there is one."""
    return exists & (View(allowed, BYTE).row(cloud, n).get(index, exists & (allowed != 0), 1) != 0)
