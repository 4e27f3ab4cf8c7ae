"""Bit planes: words in which bit i belongs to element i of 32."""

import operator
from collections.abc import Iterator, Sequence
from functools import reduce

from cutlass import Int32, cute

from kernels.encoding import Format
from kernels.primitives.dsl.flow import Var, choose, repeat
from kernels.primitives.dsl.ptx import bits_below, highest_bit, ones_after
from kernels.primitives.dsl.scalar import blend, maximum, permute, shift_right
from kernels.primitives.dsl.views import View

PLANE = 32  # Elements per plane.
_LISTED_PER_PASS = 2  # From each mask: more save branches, and waste work on the last pass.


def byte_planes(words: list[Int32], byte: Int32, fmt: Format) -> Iterator[Sequence[Int32]]:
    """The planes of each bit in one byte of the packed elements, from the highest bit down.

    Some instructions are emitted only when their plane is taken, so that a branch can skip them.
    """
    step = PLANE * fmt.size // 4
    words = words + [Int32(0)] * (-len(words) % step)
    blocks = (_gathered(words[i : i + step], byte, fmt) for i in range(0, len(words), step))
    return zip(*map(_transposed, blocks), strict=True)


def _gathered(words: list[Int32], byte: Int32, fmt: Format) -> list[Int32]:
    """Word j gets that byte of elements j, j + 8, j + 16 and j + 24."""
    quarter = len(words) // 4
    result = []
    interleave = 0x6240 + 0x1111 * byte  # From two words: of their low halves, then their high.
    for j in range(quarter):
        a, b, c, d = words[j::quarter]
        early, late = permute(a, b, interleave), permute(c, d, interleave)
        result.append(permute(early, late, 0x5410))
        if fmt.size == 2:
            result.append(permute(early, late, 0x7632))
    return result


def _transposed(words: list[Int32]) -> Iterator[Int32]:
    """Within each byte, bit i of word j is swapped with bit j of word i. The last comes first."""
    half = len(words) // 2
    if not half:
        yield from words
        return
    low = Int32({4: 0x0F0F0F0F, 2: 0x33333333, 1: 0x55555555}[half])
    pairs = list(zip(words[:half], words[half:], strict=True))
    earlier = [blend(low, a, b << half) for a, b in pairs]
    yield from _transposed([blend(low, shift_right(a, half), b) for a, b in pairs])
    yield from _transposed(earlier)


def having(masks: Sequence[Int32], planes: Sequence[Int32], inverse: Int32) -> list[Int32]:
    """`mask & (plane ^ inverse)` of each, in one instruction."""
    pairs = zip(masks, planes, strict=True)
    return [Int32(cute.arch.lop3(mask, plane, inverse, 0x60)) for mask, plane in pairs]


def ones(*masks: Int32) -> Int32:
    """How many elements the masks mark."""
    return sum(map(cute.arch.popc, masks), Int32(0))


def low_ones(count: Int32) -> Int32:
    """The mask of the first `count` elements, where `count` may be any number."""
    return ones_after(maximum(PLANE - count, 0))


def first_ones(masks: Sequence[Int32], count: Int32) -> list[Int32]:
    """Keeps the first `count` marked elements, where `count` may be any number."""
    rooms = [count - ones(*masks[:i]) for i in range(len(masks) + 1)]
    crossing, room = masks[0], count  # The last mask that has any room, which may not all fit.
    for mask, left in zip(masks[1:], rooms[1:], strict=False):
        crossing, room = choose(left > 0, (mask, left), (crossing, room))
    kept = Int32(0)
    for step in (16, 8, 4, 2, 1):  # Bisects for the last element that fits.
        wider = (kept << step) + ((1 << step) - 1)
        kept = choose(ones(crossing & wider) <= room, wider, kept)
    return [
        choose(after >= 0, mask, choose(before > 0, mask & kept, 0))
        for mask, before, after in zip(masks, rooms, rooms[1:], strict=False)
    ]


def list_marked(masks: Sequence[Int32], output: View, pitch: int, first: Int32, step: int) -> None:
    """Writes `first + step * i` for each marked element i, in order, `pitch` items apart.

    Each mask's entries are written backward, from its highest bit.
    """
    waiting = [Var(mask) for mask in masks]
    ends = [Var(output.at(ones(*masks[: i + 1]) * pitch).address) for i in range(len(masks))]
    with repeat(lambda: reduce(operator.or_, (mask.value for mask in waiting)) != 0):
        for i, (mask, end) in enumerate(zip(waiting, ends, strict=True)):
            entries = View(end.value, output.item).at(-_LISTED_PER_PASS * pitch)
            end.value = entries.address
            for entry in reversed(range(_LISTED_PER_PASS)):
                bit = highest_bit(mask.value)
                entries.set(entry * pitch, first + step * (i * PLANE + bit), mask.value != 0)
                mask.value = bits_below(mask.value, bit)
