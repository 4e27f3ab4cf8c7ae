"""Bit planes: words in which bit i belongs to element i of 32."""

from collections.abc import Sequence

from cutlass import Int32, cute

from kernels.encoding import Format
from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.ptx import ones_after
from kernels.primitives.dsl.scalar import blend, maximum, permute, shift_right

PLANE = 32  # Elements per plane.


def byte_planes(words: list[Int32], byte: Int32, fmt: Format) -> list[Sequence[Int32]]:
    """The planes of each bit in one byte of the packed elements, from the highest bit down."""
    step = PLANE * fmt.size // 4
    words = words + [Int32(0)] * (-len(words) % step)
    blocks = (_gathered(words[i : i + step], byte, fmt) for i in range(0, len(words), step))
    return list(zip(*(reversed(_transposed(block)) for block in blocks), strict=True))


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


def _transposed(words: list[Int32]) -> list[Int32]:
    """Within each byte, bit i of word j is swapped with bit j of word i."""
    for distance, low in ((4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        for j in (j for j in range(8) if not j & distance):
            a, b = words[j], words[j + distance]
            words[j] = blend(Int32(low), a, b << distance)
            words[j + distance] = blend(Int32(low), shift_right(a, distance), b)
    return words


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


def first_ones(mask: Int32, count: Int32) -> Int32:
    """Keeps the first `count` marked elements. It bisects for the last of them."""
    kept = Int32(0)
    for step in (16, 8, 4, 2, 1):
        wider = (kept << step) + ((1 << step) - 1)
        kept = choose(ones(mask & wider) <= count, wider, kept)
    return choose(ones(mask) <= count, mask, mask & kept)
