"""A long row as aligned 16-byte chunks, and the pass that takes its group maxima."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64

from kernels.device.collective import WARP, lane_index, shuffle
from kernels.device.flow import Vars, loop, select, when
from kernels.device.keys import group_key
from kernels.device.memory import load, offset
from kernels.device.scalar import maximum, shift_right
from kernels.encoding import CHUNK_BYTES, LOWEST_BITS, Format


@dataclass(frozen=True)
class Row:
    """Positions count from the 16-byte boundary at or before the row: position = index + skew.

    Chunks `first` up to `end` lie wholly inside the row. The few elements outside them are the
    row's *ends*: group maxima leave them out, and the last selection step adds them.
    """

    fmt: Format
    base: Int64
    skew: Int32
    first: Int32
    end: Int32
    tail: Int32  # Elements after chunk `end - 1`.
    flip: Int32  # XORed into every word, to reverse the order.

    @classmethod
    def at(cls, fmt: Format, address: Int64, n: Int64, flip: Int32) -> "Row":
        skew = shift_right(Int32(address) & (CHUNK_BYTES - 1), fmt.size // 2)
        stop = n + Int64(skew)
        end = Int32(stop >> (fmt.per_chunk.bit_length() - 1))
        first, tail = select(skew > 0, Int32(1), 0), Int32(stop) & (fmt.per_chunk - 1)
        return cls(fmt, address & -CHUNK_BYTES, skew, first, end, tail, flip)

    def holds(self, chunk: Int32) -> Boolean:
        return (chunk >= self.first) & (chunk < self.end)

    def load_chunks(self, chunks: Sequence[Int32], where: Sequence[Boolean]) -> list[list[Int32]]:
        """The words of each chunk; the lowest value where `where` is false."""
        loaded = [
            load(offset(self.base, chunk, CHUNK_BYTES), CHUNK_BYTES, ok, self.flip ^ LOWEST_BITS)
            for chunk, ok in zip(chunks, where, strict=True)
        ]
        return [[word ^ self.flip for word in words] for words in loaded]

    def group_maxima(
        self, start: Int32, loads: int, shift: Int32, emit: Callable[[Int32, Int32, Boolean], None]
    ) -> None:
        """One warp reads `32 * loads` chunks from chunk `start`, in groups of 2**shift <= 32.

        It calls `emit(group, key, leads)`; `leads` holds in one lane of each group.
        """
        chunks = [start + lane_index() + WARP * i for i in range(loads)]
        keys = Vars([Int32(0)] * loads)
        plain = (start >= self.first) & (start + WARP * loads <= self.end) & (self.flip == 0)
        with when(plain):
            mine = offset(self.base, chunks[0], CHUNK_BYTES)
            loaded = [load(mine + i * WARP * CHUNK_BYTES, CHUNK_BYTES) for i in range(loads)]
            keys.values = [group_key(words, self.fmt) for words in loaded]
        with when(~plain):
            loaded = self.load_chunks(chunks, [self.holds(chunk) for chunk in chunks])
            keys.values = [group_key(words, self.fmt) for words in loaded]
        for step in loop(0, shift):
            stride = Int32(1) << step
            keys.values = [maximum(key, shuffle("bfly", key, stride)) for key in keys.values]
        leads = (lane_index() & ((Int32(1) << shift) - 1)) == 0
        for i, key in enumerate(keys.values):
            emit((chunks[0] >> shift) + i * (WARP >> shift), key, leads)
