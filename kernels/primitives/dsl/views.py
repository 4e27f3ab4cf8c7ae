"""Typed views of shared and global memory.

A view is an address and a kind of item. `view[i]` reads item i, `view[i] = value` writes it, and
`view.at(i)` is the view that starts there. `get` and `set` do the same under a condition.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.encoding import CHUNK_BYTES, LOWEST_BITS, Format
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.scalar import permute, shift_right

SECTOR_BYTES = 32  # What L2 serves at once.
LINE_BYTES = 128  # A cache line, and one pass over the banks of shared memory.


class Item(NamedTuple):
    """A size in bytes, and the conversions between the words in memory and a value."""

    size: int
    from_words: Callable[[list[Int32]], Any] = lambda words: words[0]
    to_words: Callable[[Any], Sequence[Int32]] = lambda value: [value]


BYTE, HALF_WORD, WORD = Item(1), Item(2), Item(4)
FLOAT = Item(4, lambda words: words[0].bitcast(Float32), lambda value: [value.bitcast(Int32)])
WIDE = Item(8, lambda words: ptx.join(words[1], words[0]), ptx.split)


def words(count: int) -> Item:
    """Adjacent words, as a list."""
    return Item(4 * count, list, list)


CHUNK = words(CHUNK_BYTES // 4)


def record(like: Sequence[Any]) -> Item:
    """Scalars of these types, side by side, in a power of two of words."""
    items = [{Int32: WORD, Float32: FLOAT, Int64: WIDE}[type(value)] for value in like]
    *starts, used = accumulate((item.size // 4 for item in items), initial=0)
    count = 1 << (used - 1).bit_length()

    def from_words(loaded: list[Int32]) -> list[Any]:
        return [item.from_words(loaded[at:]) for item, at in zip(items, starts, strict=True)]

    def to_words(values: Sequence[Any]) -> list[Int32]:
        stored = [
            word for item, it in zip(items, values, strict=True) for word in item.to_words(it)
        ]
        return stored + [Int32(0)] * (count - used)

    return Item(4 * count, from_words, to_words)


def raw(size: int) -> Item:
    """One element as it lies in memory, in the low bits of a word."""
    return WORD if size == 4 else HALF_WORD


def element(fmt: Format) -> Item:
    """One element as `kernels.encoding` holds it: a 16-bit one in the high half of a word."""
    if fmt.size == 4:
        return WORD
    return Item(2, lambda words: words[0] << 16, lambda value: [shift_right(value, 16)])


def packed(item: Item, count: int) -> Item:
    """For writing a list of `count` adjacent words or elements with the widest stores."""

    def to_words(values: Sequence[Int32]) -> Sequence[Int32]:
        if item.size == 4 or count == 1:
            return [word for value in values for word in item.to_words(value)]
        return [permute(a, b, 0x7632) for a, b in zip(values[::2], values[1::2], strict=True)]

    return Item(item.size * count, list, to_words)


@dataclass(frozen=True)
class View:
    address: Any  # An Int32 in shared memory, or an Int64 in global memory.
    item: Item
    changes: bool = False  # Whether the launch writes what it reads of this global memory.

    def at(self, index: Any) -> "View":
        if isinstance(index, int) and index == 0:  # The DSL would trace the sum all the same.
            return self
        if isinstance(self.address, Int64) and isinstance(index, Int32):
            index = Int64(index)
        offset = index if self.item.size == 1 else index * self.item.size
        return replace(self, address=self.address + offset)

    def row(self, index: Int32 | Int64, pitch: Int32 | Int64) -> "View":
        """The start of a row of a global array."""
        return self.at(Int64(index) * Int64(pitch))

    def held(self) -> "View":
        """This global view, with an address that is computed once and not for each access."""
        return replace(self, address=ptx.opaque(self.address))

    def of(self, item: Item) -> "View":
        """The same memory, as another kind of item."""
        return replace(self, item=item)

    def get(
        self, index: Any = 0, where: Boolean | None = None, default: Int32 | int = LOWEST_BITS
    ) -> Any:
        """Each word is `default` where the condition fails."""
        size = min(self.item.size, CHUNK_BYTES)
        chunks = [
            ptx.load(it, size, where, default, self.changes) for it in self.at(index).chunks()
        ]
        return self.item.from_words([word for chunk in chunks for word in chunk])

    def set(self, index: Any, value: Any, where: Boolean | None = None) -> None:
        size = min(self.item.size, CHUNK_BYTES)
        stored = self.item.to_words(value)
        for i, address in enumerate(self.at(index).chunks()):
            ptx.store(address, size, stored[4 * i : 4 * i + 4], where)

    def chunks(self) -> list[Any]:
        """The address of each access that the first item takes."""
        return [self.of(BYTE).at(it).address for it in range(0, self.item.size, CHUNK_BYTES)]

    def __getitem__(self, index: Any) -> Any:
        return self.get(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.set(index, value)

    def start_copy(self, source: "View", where: Boolean | None = None) -> None:
        """Starts to fill this shared item from a global one. `ptx.wait_for_copies` ends it.

        A sector whose two chunks go to different sectors of shared memory is fetched twice.
        """
        ptx.start_copy(self.address, source.address, self.item.size, where)

    def increment(self, index: Int32) -> None:
        ptx.increment(self.at(index).address)

    def add(self, index: Int32 | int, value: Int32 | Int64) -> None:
        ptx.add_to(self.at(index).address, value, value != 0)

    def fetch_add(self, index: Int32 | int, value: Int32, where: Boolean | None = None) -> Int32:
        return ptx.fetch_add(self.at(index).address, value, where)

    def prefetch(self, index: Int32 | Int64) -> None:
        ptx.prefetch(self.at(index).address)

    def misalignment(self, unit: int = CHUNK_BYTES) -> Int32:
        """How many items lie between the boundary of `unit` bytes before the view and its start."""
        return shift_right(Int32(self.address) & (unit - 1), self.item.size.bit_length() - 1)

    def aligned(self, unit: int = CHUNK_BYTES) -> "View":
        """The view from that boundary."""
        return replace(self, address=self.address & -unit)
