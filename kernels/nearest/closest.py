"""Refines for a tiny k among few groups, as in a vector quantizer. A subwarp takes each query.

It visits the groups in the order of their bounds, until the next one is ruled out, and keeps the
best keys in registers. It thus needs no list from `topk`, no pool and no barrier. A query that
takes too many visits is left to rescue.py.
"""

from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import QUAD, Format
from kernels.nearest import ClosestSpec
from kernels.nearest.bounds import floats
from kernels.nearest.pool import NO_KEY, cost_of, index_of, key_of
from kernels.nearest.rows import Matrix, Subwarp, add_terms
from kernels.nearest.search import BEFORE_ALL, Query, Search, rank_of
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, loop, repeat, when
from kernels.primitives.dsl.kernel import Kernel
from kernels.primitives.dsl.scalar import maximum, minimum
from kernels.primitives.warp.collective import any_lane, reduce_run

_MOST_K = 2  # Until k are scored, each group is scored whole. For more, refine.py is faster.
_SPARE_VISITS = 7  # Each reads all the bounds again, and holds up the warp's other queries.
_IN_FLIGHT = 4  # Adjacent quads of bounds that a lane loads at once.


class Best:
    """The least keys so far, ascending. Those that are still `first_limit` stand for no winner."""

    def __init__(self, first_limit: Int64, k: Int32) -> None:
        self.keys, self.k = Var([first_limit] * _MOST_K), k

    def insert(self, key: Int64) -> None:
        kept = []
        for old in self.keys.value:
            kept.append(minimum(old, key))
            key = maximum(old, key)
        self.keys.value = kept

    @property
    def limit(self) -> Int64:
        limit, *others = self.keys.value
        for rank, key in enumerate(others, 1):
            limit = choose(rank < self.k, key, limit)
        return limit


class Closest(Kernel):
    def __init__(self, spec: ClosestSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "most_k": _MOST_K}

    @cute.kernel(preprocess=False)
    def kernel(self, search: Search, clouds: Int32) -> None:
        lanes, count, k = Subwarp(search.lane_shift), search.count, search.k
        ptx.touch(search.capacity, search.wide_queries)  # The queries have the vectors' dtype.
        number = lanes.number(self.threads)
        exists = number < clouds * count
        query = Query(self.spec, search, minimum(number, clouds * count - 1))
        first_limit = query.first_limit()
        best, visits = Best(first_limit, k), Var(Int32(0))
        rank = Var(self._next(query, lanes, Int64(BEFORE_ALL)))

        def is_open() -> Boolean:
            # A NaN says nothing about the later groups if it is negative, and so ranks first.
            bound = cost_of(rank.value)
            may_win = query.may_win(best.limit)(bound) | (~(bound == bound) & (rank.value < 0))
            return exists & (rank.value != NO_KEY) & may_win

        with repeat(lambda: any_lane(is_open()) & (visits.value < k + _SPARE_VISITS)):
            self._visit(query, lanes, rank.value, is_open(), best)
            rank.value, visits.value = self._next(query, lanes, rank.value), visits.value + 1
        writes = exists & (lanes.lane == 0)
        query.flag(is_open(), writes)
        for slot, key in enumerate(best.keys.value):
            with when(writes & (slot < k)):
                query.write(slot, choose(key < first_limit, key, NO_KEY))

    def _next(self, query: Query, lanes: Subwarp, after: Int64) -> Int64:
        """The least `rank_of` a group that is over `after`, or else `NO_KEY`."""
        quads, least = query.bounds(query.search.least).of(floats(QUAD)), Var(Int64(NO_KEY))
        end = query.search.groups >> 2
        for first in loop(lanes.lane * _IN_FLIGHT, end, lanes.size * _IN_FLIGHT):
            loaded = [quads.get(first + i, first + i < end) for i in range(_IN_FLIGHT)]
            for i, quad in enumerate(loaded):
                for j, bound in enumerate(quad):
                    rank = rank_of(bound, QUAD * (first + i) + j)
                    is_next = (first + i < end) & (rank > after) & (rank < least.value)
                    least.value = choose(is_next, rank, least.value)
        return reduce_run(least.value, minimum, lanes.shift)

    def _visit(
        self, query: Query, lanes: Subwarp, rank: Int64, is_open: Boolean, best: Best
    ) -> None:
        """Scores a group's first member, and then the others for as long as they may win."""
        search, group, bound = query.search, index_of(rank), cost_of(rank)
        row = Matrix(search.queries, self.spec.dtype, search.d).from_row(query.number)
        others = query.bounds(search.second).get(group, is_open) if query.is_tagged else bound
        other, goes_on = Var(Int32(0)), Var(is_open)
        with repeat(lambda: any_lane(goes_on.value)):
            member = query.first_member(group, bound) ^ other.value
            index, total = query.candidate(member, best.limit, goes_on.value), Var(Float32(0))
            vector = query.vectors.from_row(index)
            for is_l2 in search.by_metric():
                for _, theirs, mine in vector.pieces(lanes, index >= 0, (row, Boolean(True))):
                    total.value = add_terms(is_l2, mine, theirs, total.value)
            key = key_of(lanes.sum(total.value), index)
            best.insert(choose(index >= 0, key, NO_KEY))
            other.value = other.value + 1
            has_more = (other.value >> search.group_shift) == 0
            goes_on.value = goes_on.value & has_more & query.may_win(best.limit)(others)
