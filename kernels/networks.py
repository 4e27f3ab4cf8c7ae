"""Sorting networks, and a top-k network whose keys are spread over the lanes of a warp.

Plain Python: the kernels run it on DSL values and the tests on NumPy arrays.
"""

from collections.abc import Callable, Sequence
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
    """Sorts a bitonic sequence whose size is a power of two."""
    strides = [size >> step for step in range(1, size.bit_length())]
    return [(i, i + stride) for stride in strides for i in range(size) if not i & stride]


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


class LaneTopK(Generic[Key]):
    """Selects the k largest keys of each run of `lanes` adjacent lanes; both are powers of two.

    Of two descending lists a and b, max(a[i], b[k-1-i]) is the best k and is bitonic. Each
    lane first reduces its own keys that way. Lists shorter than k then grow across lanes, and
    full lists meet in pairs, halving the keys a lane holds, so no lane repeats another's work.
    """

    def __init__(self, ops: LaneOps[Key], lanes: int, k: int) -> None:
        self.ops, self.lanes, self.k = ops, lanes, k

    def __call__(self, keys: Sequence[Key], *, ordered: bool) -> list[Key]:
        """Returns k / lanes keys a lane; if `ordered`, descending by lane and then by slot."""
        best, settle = self._reduce_in_lane(keys)
        full_lists = self.lanes * len(best) // self.k
        bits: list[int] = []  # The lane bits that one list spans, most significant first.

        bit = full_lists
        while bit < self.lanes:
            best = self._meet_reversed(settle(best), bit + sum(bits), bit)
            settle = partial(self._merge, bits=bits)
            bits = [bit, *bits]
            bit *= 2

        bit = full_lists // 2
        while bit:
            best = settle(best)
            half = len(best) // 2
            theirs = [self.ops.shuffle(key, bit + sum(bits)) for key in reversed(best[half:])]
            best = [self.ops.contest(a, b) for a, b in zip(best[:half], theirs, strict=True)]
            settle = partial(self._merge, bits=bits, mirrored_bit=bit)
            bits = [*bits, bit]
            bit //= 2

        return settle(best) if ordered else best

    def _reduce_in_lane(
        self, keys: Sequence[Key]
    ) -> tuple[list[Key], Callable[[list[Key]], list[Key]]]:
        """Returns a lane's best keys and the step that is still needed to sort them."""
        size = min(self.k, 1 << (len(keys) - 1).bit_length())
        runs = [keys[i : i + size] for i in range(0, len(keys), size)]
        best = self._sort(runs[0]) + [self.ops.lowest()] * (size - len(runs[0]))
        settle: Callable[[list[Key]], list[Key]] = list
        for run in runs[1:]:
            best = settle(best)
            for rank, key in enumerate(self._sort(run)):
                best[-1 - rank] = self.ops.contest(best[-1 - rank], key)
            settle = partial(self._merge, bits=[])
        return best, settle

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
