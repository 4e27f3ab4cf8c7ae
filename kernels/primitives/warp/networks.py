"""Sorting networks, and a top-k network whose keys are spread over the lanes of a warp.

Plain Python: the kernels run it on DSL values and the tests on NumPy arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, Protocol, TypeVar

Key = TypeVar("Key")
Network = list[tuple[int, int]]  # Comparators (i, j), i < j: the larger key goes to i.


def sorter(size: int) -> Network:
    """Batcher's odd-even merge sort, for any size."""
    network = []
    run = 1
    while run < size:
        stride = run
        while stride:
            for start in range(stride % run, size - stride, 2 * stride):
                for i in range(start, min(start + stride, size - stride)):
                    if i // (2 * run) == (i + stride) // (2 * run):
                        network.append((i, i + stride))
            stride //= 2
        run *= 2
    return network


def bitonic_merger(size: int) -> Network:
    """Sorts a bitonic sequence: halves it while its pieces are even, and then sorts each."""
    odd = size // (size & -size)
    strides = [size >> step for step in range(1, (size // odd).bit_length())]
    halving = [(i, i + stride) for stride in strides for i in range(size) if not i // stride % 2]
    return halving + [(at + i, at + j) for at in range(0, size, odd) for i, j in sorter(odd)]


def apply(
    network: Network, keys: Sequence[Key], exchange: Callable[[Key, Key], tuple[Key, Key]]
) -> list[Key]:
    """Runs a network. `exchange` returns the larger key, then the smaller."""
    keys = list(keys)
    for i, j in network:
        keys[i], keys[j] = exchange(keys[i], keys[j])
    return keys


class LaneOps(Protocol[Key]):
    """What `LaneTopK` needs from a warp. A key stands for one register in every lane."""

    def lowest(self) -> Key:
        """A key that no other is below."""

    def exchange(self, a: Key, b: Key) -> tuple[Key, Key]:
        """The larger key, then the smaller."""

    def contest(self, a: Key, b: Key) -> Key:
        """The larger key. The smaller leaves the selection."""

    def shuffle(self, key: Key, mask: int) -> Key:
        """The key of lane `lane ^ mask`."""

    def keep(self, mine: Key, theirs: Key, bit: int) -> Key:
        """The larger key in lanes where `lane & bit` is zero, the smaller in the others."""


@dataclass(frozen=True)
class _Lists(Generic[Key]):
    """Lists of keys that are spread over lanes, and that may still need a merge to be sorted."""

    keys: list[Key]  # This lane's.
    sort: Callable[[list[Key]], list[Key]]
    bits: list[int]  # The lane bits that one list spans, most significant first.

    def mirror(self, bit: int) -> int:
        """The XOR that leads to the opposite slot in the list that differs in `bit`."""
        return bit + sum(self.bits)


class LaneTopK(Generic[Key]):
    """Selects the k largest keys of each run of `lanes` lanes, a power of two that divides k.

    Of two descending lists a and b, max(a[i], b[k-1-i]) is the best k and is bitonic. Each lane
    first reduces its own keys like that. Two phases follow, here for k = 8 and 4 keys per lane:

        lane         0      1      2      3
        at first   [aaaa] [bbbb] [cccc] [dddd]    four lists of 4, one in each lane
        grow       [AAAA] [BBBB] [AAAA] [BBBB]    two lists of 8: lanes 0 and 2, lanes 1 and 3
        halve      [WW]   [WW]   [WW]   [WW]      their best 8, over all the lanes

    Halving leaves each lane fewer keys, so no lane repeats another's work.
    """

    def __init__(self, ops: LaneOps[Key], lanes: int, k: int) -> None:
        self.ops, self.lanes, self.k = ops, lanes, k

    def __call__(self, keys: Sequence[Key], *, sort: bool) -> list[Key]:
        """Returns k / lanes keys per lane; if `sort`, descending by lane and then by slot."""
        lists = self._reduce_in_lane(keys)
        count = self.lanes * len(lists.keys) // self.k  # Of lists that are k long.
        lists = self._halve(self._grow(lists, count), count)
        return lists.sort(lists.keys) if sort else lists.keys

    def merge(self, keys: list[Key]) -> list[Key]:
        """Sorts one bitonic list that lies over all the lanes, by lane and then by slot."""
        return self._merge(keys, [self.lanes >> step for step in range(1, self.lanes.bit_length())])

    def _reduce_in_lane(self, keys: Sequence[Key]) -> _Lists[Key]:
        size = self.k // self.lanes
        while size < min(self.k, len(keys)):
            size *= 2
        runs = [keys[i : i + size] for i in range(0, len(keys), size)]
        padding = [self.ops.lowest()] * (size - len(runs[0]))
        lists = _Lists(self._sort(runs[0]) + padding, list, [])
        for run in runs[1:]:
            best = lists.sort(lists.keys)
            for rank, key in enumerate(self._sort(run)):
                best[-1 - rank] = self.ops.contest(best[-1 - rank], key)
            lists = _Lists(best, partial(self._merge, bits=[]), [])
        return lists

    def _grow(self, lists: _Lists[Key], count: int) -> _Lists[Key]:
        """Joins lists in pairs, keeping every key, until `count` of them are left."""
        bit = count
        while bit < self.lanes:
            keys = self._meet_reversed(lists.sort(lists.keys), lists.mirror(bit), bit)
            lists = _Lists(keys, partial(self._merge, bits=lists.bits), [bit, *lists.bits])
            bit *= 2
        return lists

    def _halve(self, lists: _Lists[Key], count: int) -> _Lists[Key]:
        """Lets `count` lists merge in pairs, keeping the better half of each pair, down to one."""
        bit = count // 2
        while bit:
            keys = lists.sort(lists.keys)
            half = len(keys) // 2
            theirs = [self.ops.shuffle(key, lists.mirror(bit)) for key in reversed(keys[half:])]
            keys = [self.ops.contest(a, b) for a, b in zip(keys[:half], theirs, strict=True)]
            merge = partial(self._merge, bits=lists.bits, mirrored_bit=bit)
            lists = _Lists(keys, merge, [*lists.bits, bit])
            bit //= 2
        return lists

    def _sort(self, keys: Sequence[Key]) -> list[Key]:
        return apply(sorter(len(keys)), keys, self.ops.exchange)

    def _meet_reversed(self, keys: list[Key], mask: int, bit: int) -> list[Key]:
        theirs = [self.ops.shuffle(key, mask) for key in reversed(keys)]
        return [self.ops.keep(a, b, bit) for a, b in zip(keys, theirs, strict=True)]

    def _merge(self, keys: list[Key], bits: list[int], mirrored_bit: int = 0) -> list[Key]:
        """Sorts a bitonic list. Lanes with `mirrored_bit` set hold their slots in reverse."""
        for bit in bits:
            keys = [self.ops.keep(key, self.ops.shuffle(key, bit), bit) for key in keys]
        if mirrored_bit:
            keys = self._meet_reversed(keys, mirrored_bit, mirrored_bit)
        return apply(bitonic_merger(len(keys)), keys, self.ops.exchange)
