"""Keys of packed elements. A 16-bit key is the high half of its word."""

from collections.abc import Callable, Sequence
from functools import reduce

from cutlass import Boolean, Int32, Uint32

from kernels.encoding import INT_MAX, INT_MIN, Format, ordered
from kernels.primitives.dsl.flow import choose
from kernels.primitives.dsl.ptx import on_pairs
from kernels.primitives.dsl.scalar import blend, maximum, minimum, permute

_PAIR_MAGNITUDES = 0x7FFF7FFF


def _negative_halves(pair: Int32) -> Int32:
    return permute(pair, 0, 0xBB99)


def _ordered_pair(pair: Int32) -> Int32:
    return pair ^ (_negative_halves(pair) & _PAIR_MAGNITUDES)


def _reduce_pairs(operation: str, pairs: Sequence[Int32]) -> Int32:
    return reduce(lambda a, b: on_pairs(operation, a, b), pairs)


def element_keys(words: Sequence[Int32], fmt: Format) -> list[Int32]:
    """The key of each element, in memory order."""
    if fmt.size == 4:
        return [ordered(word) for word in words]
    return [key for pair in map(_ordered_pair, words) for key in (pair << 16, pair)]


def group_key(words: Sequence[Int32], fmt: Format) -> Int32:
    """The largest key of the elements.

    Read as signed integers, the largest float is the maximum, or the minimum if all are
    negative. So two reductions over the raw bits replace a conversion of every element.
    """
    if fmt.size == 2 and fmt.paired:
        if len(words) <= 2:
            pair = _reduce_pairs("max", [_ordered_pair(word) for word in words])
        else:
            high, low = _reduce_pairs("max", words), _reduce_pairs("min", words)
            negative = _negative_halves(high)
            pair = blend(negative, low, high)
            pair = pair ^ (negative & _PAIR_MAGNITUDES)
        return maximum(pair, pair << 16)
    if fmt.size == 2:
        words = [*words, *(word << 16 for word in words)]
    high = maximum(*words)
    low = minimum(*words)
    return choose(high >= 0, high, low ^ INT_MAX)


def reaches(key: Int32, flip: Int32) -> Callable[[Int32], Boolean]:
    """A test for elements whose key is at least `key`, which needs no key of theirs.

    Their bit patterns are one unsigned interval. For a positive key it runs from there to the last
    positive NaN. For a negative one it runs from +0, through all the positives, to the key's float.
    """
    start, width = maximum(key, 0) ^ (flip & INT_MIN), key ^ INT_MAX
    return lambda element: Uint32(element - start) <= Uint32(width)
