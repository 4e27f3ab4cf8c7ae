"""Keys of packed elements, in the order that a call asks for. A 16-bit key is a word's high half.

An element becomes its key by an XOR with one of two masks, which its sign bit chooses.

    order        sign clear   sign set
    floats       00000000     7FFFFFFF
    magnitudes   00000000     80000000
    int32        00000000     00000000
    uint32       80000000     80000000        To select the smallest, both masks are complemented.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from cutlass import Boolean, Int32, Uint32

from kernels.encoding import INT_MAX, INT_MIN, Format, ordered
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.ptx import multiply_add, on_pairs
from kernels.primitives.dsl.scalar import and_xor, blend, maximum, minimum, permute

_PAIR_MAGNITUDES = 0x7FFF7FFF


class Interval(NamedTuple):
    """The bit patterns that are from 0 to `width`, unsigned, after a multiply-add."""

    factor: Int32
    offset: Int32
    width: Int32

    def holds(self, element: Int32, shift: int = 0) -> Boolean:
        """A shift of 16 tests the low half of a word."""
        moved = multiply_add(element, self.factor << shift, self.offset)
        return Uint32(moved) <= Uint32(self.width)

    def holds_each(self, words: Sequence[Int32], fmt: Format) -> Iterator[Boolean]:
        """For each packed element, in memory order."""
        shifts = (16, 0) if fmt.size == 2 else (0,)
        return (self.holds(word, shift) for word in words for shift in shifts)


class Order(NamedTuple):
    """The two masks. For 16-bit elements, which are never integers, each holds its half twice."""

    if_clear: Int32
    if_set: Int32

    @classmethod
    def of_floats(cls, fmt: Format) -> "Order":
        return cls(Int32(0), Int32(~fmt.signs))

    @property
    def is_reversed(self) -> Boolean:
        return (self.if_clear & 1) != 0

    @property
    def drops_signs(self) -> Boolean:
        return (self.if_clear ^ self.if_set) < 0

    @property
    def is_of_integers(self) -> Boolean:
        return self.if_clear == self.if_set

    def is_plain(self, fmt: Format) -> Boolean:
        """Whether it selects the largest floats, for which some steps have a shorter form."""
        return (self.if_clear == 0) & (self.if_set == ~fmt.signs)

    def key(self, element: Int32) -> Int32:
        return element ^ self._mask(element >> 31)

    def element(self, key: Int32) -> Int32:
        """The inverse of `key`, except that a magnitude comes back positive."""
        return key ^ self._mask((key ^ self.if_clear) >> 31)

    def last(self, fmt: Format) -> Int32:
        """A word of elements that no other element ranks below."""
        word = self.element(Int32(INT_MIN))
        return word if fmt.size == 4 else permute(word, 0, 0x3232)

    def keys(self, words: Sequence[Int32], fmt: Format) -> list[Int32]:
        """The key of each packed element, in memory order."""
        if fmt.size == 4:
            return list(map(self.key, words))
        pairs = (word ^ self._mask(_negative_halves(word)) for word in words)
        return [key for pair in pairs for key in (pair << 16, pair)]

    def as_floats(self, word: Int32, fmt: Format) -> Int32:
        """Packed floats that have the same keys in the plain order."""
        if fmt.size == 2:
            return self.with_new_signs(word, fmt)
        masks = Order(ordered(self.if_clear), ordered(self.if_set ^ INT_MIN) ^ INT_MIN)
        return masks.key(word)

    def with_new_signs(self, word: Int32, fmt: Format) -> Int32:
        """The same in one instruction, if the elements are not integers."""
        return and_xor(word, self._kept(fmt), self.if_clear & fmt.signs)

    def largest_key(self, words: Sequence[Int32], fmt: Format) -> Int32:
        """`group_key` for any order. Integers become their keys, and floats take new signs."""
        if fmt.size == 2:
            return group_key([self.with_new_signs(word, fmt) for word in words], fmt)
        flipped = choose(self.is_of_integers, self.if_clear, self.if_clear & fmt.signs)
        words = [and_xor(word, self._kept(fmt), flipped) for word in words]
        return choose(self.is_of_integers, maximum(*words), group_key(words, fmt))

    def reaching(self, key: Int32) -> Interval:
        """The elements whose key is at least `key`. A test for them needs no key of theirs.

        Their bit patterns are one unsigned interval. For a positive float it runs from there to the
        last positive NaN. For a negative one it runs from +0, through all the positives, to that
        float. Magnitudes are first doubled, which pushes their signs out.
        """
        start = maximum(key, 0) ^ (self.if_clear & INT_MIN)
        found = Var(Interval(Int32(1), -start, key ^ INT_MAX))
        with when((self.if_clear ^ self.if_set) & 1 == 0):  # Integers or magnitudes.
            start = choose(self.is_reversed, Int32(INT_MAX), key) ^ self.if_clear
            large = -2 * maximum(key, 0), ~(2 * maximum(key, 0))
            small = -Int32(key >= 0), 2 * maximum(~key, 0)  # No double lies from 1 to 1.
            doubled = Int32(2), *choose(self.is_reversed, small, large)
            found.value = choose(self.drops_signs, doubled, (1, -start, INT_MAX - key))
        return found.value

    def _kept(self, fmt: Format) -> Int32:
        """Every bit but the signs of magnitudes."""
        return ~((self.if_clear ^ self.if_set) & fmt.signs)

    def _mask(self, signs: Int32) -> Int32:
        return blend(signs, self.if_set, self.if_clear)


def _negative_halves(pair: Int32) -> Int32:
    return permute(pair, 0, 0xBB99)


def _ordered_pair(pair: Int32) -> Int32:
    return pair ^ (_negative_halves(pair) & _PAIR_MAGNITUDES)


def _reduce_pairs(operation: str, pairs: Sequence[Int32]) -> Int32:
    return reduce(lambda a, b: on_pairs(operation, a, b), pairs)


def element_keys(words: Sequence[Int32], fmt: Format) -> list[Int32]:
    """The key of each packed float in the plain order."""
    if fmt.size == 4:
        return [ordered(word) for word in words]
    return [key for pair in map(_ordered_pair, words) for key in (pair << 16, pair)]


def group_key(words: Sequence[Int32], fmt: Format) -> Int32:
    """The largest key of packed floats in the plain order.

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
