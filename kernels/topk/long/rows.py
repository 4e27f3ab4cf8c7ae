"""A long row as aligned 16-byte chunks, and the pass that takes its group maxima."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from kernels.encoding import Format
from kernels.primitives.dsl.flow import Var, choose, loop, when
from kernels.primitives.dsl.keys import Order, group_key
from kernels.primitives.dsl.scalar import maximum
from kernels.primitives.dsl.threads import LOG_WARP, WARP, lane_index
from kernels.primitives.dsl.views import CHUNK, View
from kernels.primitives.warp.collective import shuffle_xor

MOST_GROUP_SHIFT = LOG_WARP  # A group is at most the chunks that a warp loads at once.


@dataclass(frozen=True)
class Row:
    """Positions count from the 16-byte boundary at or before the row: position = index + skew.

        | . . x x | x x x x | x x x x | x . . . |
          skew      first               end, with a tail of 1

    Chunks `first` up to `end` lie wholly inside the row. The few elements outside them are the
    row's *ends*: group maxima leave them out, and the last selection step adds them.
    """

    fmt: Format
    chunks: View
    skew: Int32
    first: Int32
    end: Int32
    tail: Int32  # Elements after chunk `end - 1`.
    order: Order

    @classmethod
    def at(cls, fmt: Format, elements: View, n: Int64, order: Order) -> "Row":
        skew = elements.misalignment()
        stop = n + Int64(skew)
        end = Int32(stop >> fmt.chunk_shift)
        tail = Int32(stop) & (fmt.per_chunk - 1)
        first = choose(skew > 0, Int32(1), 0)
        return cls(fmt, elements.aligned().of(CHUNK), skew, first, end, tail, order)

    def holds(self, chunk: Int32) -> Boolean:
        return (chunk >= self.first) & (chunk < self.end)

    def load_chunks(self, chunks: Sequence[Int32], where: Sequence[Boolean]) -> list[list[Int32]]:
        """Each chunk, as floats in the plain order. They rank last where `where` is false."""
        fmt, last = self.fmt, self.order.last(self.fmt)
        loaded = Var([self.chunks.get(it, ok, last) for it, ok in zip(chunks, where, strict=True)])
        with when(~self.order.is_plain(fmt)):
            loaded.value = [[self.order.as_floats(it, fmt) for it in its] for its in loaded.value]
        return loaded.value

    def group_maxima(
        self, start: Int32, loads: int, shift: Int32, emit: Callable[[Int32, Int32, Boolean], None]
    ) -> None:
        """One warp reads `32 * loads` chunks from chunk `start`, in groups of 2**shift.

        It calls `emit(group, key, leads)`; `leads` holds in one lane of each group.
        """
        chunks = [start + lane_index() + WARP * i for i in range(loads)]
        keys = Var([Int32(0)] * loads)
        inside = (start >= self.first) & (start + WARP * loads <= self.end)
        is_plain, mine = self.order.is_plain(self.fmt), self.chunks.at(chunks[0])
        for applies, largest in ((is_plain, group_key), (~is_plain, self.order.largest_key)):
            with when(inside & applies):
                loaded = [mine[i * WARP] for i in range(loads)]
                keys.value = [largest(words, self.fmt) for words in loaded]
        with when(~inside):
            last = self.order.last(self.fmt)
            loaded = [self.chunks.get(chunk, self.holds(chunk), last) for chunk in chunks]
            keys.value = [self.order.largest_key(words, self.fmt) for words in loaded]
        for step in loop(0, shift):
            stride = Int32(1) << step
            keys.value = [maximum(key, shuffle_xor(key, stride)) for key in keys.value]
        leads = (lane_index() & ((Int32(1) << shift) - 1)) == 0
        for i, key in enumerate(keys.value):
            emit((chunks[0] >> shift) + i * (WARP >> shift), key, leads)
