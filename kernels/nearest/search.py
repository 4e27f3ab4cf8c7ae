"""What the kernels that refine know of a search, and of one query in it.

A filter gives the least bound of each group. wgmma.py also *tags* it with its member's number, in
the low bits, and gives the second least, which bounds the group's other members. A tagged group is
visited twice: first for that member, and then for the rest. Any other is scored whole.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.encoding import ordered
from kernels.nearest import RefineSpec
from kernels.nearest.bounds import Line, floats
from kernels.nearest.pool import NO_KEY, cost_of, index_of, key_of
from kernels.nearest.rows import Matrix, first_of_chunk, is_allowed
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import branches, choose
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.scalar import divide, minimum, unsigned_minimum
from kernels.primitives.dsl.views import FLOAT, WORD, View

_TILE = 256  # The vectors among which a tagged group's members lie.
BEFORE_ALL = -NO_KEY - 1  # No group's rank is lower.


class Search(NamedTuple):
    """The parameters of the kernels that refine."""

    queries: Pointer  # (clouds, count, d), as float32 or in the vectors' dtype.
    vectors: Pointer  # (clouds, pitch, d)
    start: Pointer  # (1,), or 0
    allowed: Pointer  # (clouds, n), or 0
    lines: Pointer  # (clouds, count), or 0 if the bounds are exact squared distances.
    least: Pointer  # (clouds, count, groups)
    second: Pointer  # The same, if the bounds are tagged.
    to_beat: Pointer  # (clouds, count), or 0. Only better scores win, unless it is a NaN.
    scores: Pointer  # (clouds, count, k)
    indices: Pointer  # The same. They count from `start`.
    scratch: Pointer  # It starts with a word for each query, which is 0 unless the query is hard.
    count: Int32
    pitch: Int64
    n: Int32
    d: Int32
    k: Int32
    groups: Int32
    group_shift: Int32
    lane_shift: Int32  # A candidate is scored by 2**lane_shift lanes.
    capacity: Int32  # Of the pool: at least k and two keys for each thread.
    is_l2: Int32
    wide_queries: Int32

    def by_metric(self) -> Iterator[bool]:
        """Emits the loop's body for "l2" and for "dot", under the branch that selects it."""
        for is_l2, branch in zip((True, False), branches(self.is_l2 != 0), strict=True):
            with branch:
                yield is_l2


def rank_of(bound: Float32, group: Int32) -> Int64:
    """The order in which `topk` lists the groups."""
    return ptx.join(ordered(bound.bitcast(Int32)), group)


class Query:
    """A *limit* is the key (pool.py) that a candidate must be under in order to win."""

    def __init__(self, spec: RefineSpec, search: Search, number: Int32) -> None:
        ptx.touch(search.second)
        self.search, self.number, self.is_tagged = search, number, spec.tagged
        self.cloud, _ = divide(number, search.count)
        first = Int64(self.cloud) * search.pitch + first_of_chunk(search.start)
        self.vectors = Matrix(search.vectors, spec.dtype, search.d).from_row(first)
        self.sign = choose(search.is_l2 != 0, Float32(1), -1.0)  # From a cost to a score.
        line = Line(*View(search.lines, floats(4)).get(number, search.lines != 0, 0))
        self.line = line._replace(slope=choose(search.lines != 0, line.slope, 1.0))

    def bounds(self, address: Pointer) -> View:
        return View(address, FLOAT).row(self.number, self.search.groups)

    def first_limit(self) -> Int64:
        """Vectors that tie with an earlier chunk's k-th lose to it."""
        score = View(self.search.to_beat, FLOAT).get(self.number, self.search.to_beat != 0)
        return choose(score == score, key_of(score * self.sign, Int32(0)), NO_KEY)

    def may_win(self, limit: Int64) -> Callable[[Float32], Boolean]:
        """A test of bounds."""
        most = self.line.bound_of(cost_of(limit))
        rules_out_none = ~(most == most)
        return lambda bound: (bound <= most) | rules_out_none

    def _end(self, limit: Int64) -> Int32:
        """Once the limit's cost is the least possible, only a lower index can beat it."""
        is_least = limit <= key_of(self.line.least_cost, Int32(-1))
        return choose(is_least, unsigned_minimum(index_of(limit), self.search.n), self.search.n)

    def end_group(self, limit: Int64) -> Int32:
        """No group from this one on can hold a winner."""
        end = (self._end(limit) + _TILE - 1) & -_TILE
        return minimum(end >> self.search.group_shift, self.search.groups)

    def first_member(self, group: Int32, bound: Float32) -> Int32:
        """The tagged one, if there are tags. An XOR with 1, 2 and so on gives the others."""
        shift = self.search.group_shift
        tag = bound.bitcast(Int32) & ((Int32(1) << shift) - 1) if self.is_tagged else 0
        return (group << shift) | tag

    def candidate(self, member: Int32, limit: Int64, exists: Boolean) -> Int32:
        """The index of a member's vector, or -1 if that cannot win."""
        index = member
        if self.is_tagged:  # wgmma.py numbers a tile's vectors strand by strand.
            index = (member & -_TILE) | ((member & 31) << 3) | ((member >> 5) & 7)
        exists &= index < self._end(limit)
        is_open = is_allowed(self.search.allowed, self.cloud, self.search.n, index, exists)
        return choose(is_open, index, -1)

    def _results(self) -> list[View]:
        arrays = View(self.search.scores, FLOAT, True), View(self.search.indices, WORD, True)
        return [it.row(self.number, self.search.k) for it in arrays]

    def write(self, rank: Int32 | int, key: Int64) -> None:
        scores, indices = self._results()
        cost = choose(key == NO_KEY, Float32(float("inf")), cost_of(key))
        scores[rank], indices[rank] = ptx.fma(cost, self.sign, 0.0), index_of(key)

    def limit_reached(self) -> Int64:
        """By the results that were written. It lets their k-th vector in again."""
        score, index = (it[self.search.k - 1] for it in self._results())
        return choose(index >= 0, key_of(score * self.sign, index + 1), self.first_limit())

    def flag(self, is_hard: Boolean, where: Boolean) -> None:
        View(self.search.scratch, WORD).set(self.number, Int32(is_hard), where)
