"""One block finds one query's k best vectors, by scoring all that the filter cannot rule out.

    groups' bounds --(within the k-th cost so far?)--> queue --(exact costs)--> pool

The pool's k-th cost can only fall, so a group that it rules out stays ruled out.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.encoding import Format
from kernels.nearest import RefineSpec
from kernels.nearest.bounds import floats
from kernels.nearest.pool import Pool, compact, key_of
from kernels.nearest.rows import Matrix, Subwarp, add_terms
from kernels.nearest.search import Query, rank_of
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl.flow import Var, branches, choose, loop, repeat, when
from kernels.primitives.dsl.kernel import Kernel
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import maximum, minimum
from kernels.primitives.dsl.threads import lane_index, sync_block, thread_index
from kernels.primitives.dsl.views import FLOAT, WIDE, WORD, View
from kernels.primitives.warp.collective import any_lane, shuffle_from

_SCANNED = 8  # Groups that a thread tests at once. More hide more latency, in a longer queue.


class Shared(NamedTuple):
    scanner: BlockScan
    queue: View  # Each group's first member.
    pool: View
    query: View  # As float32, and then zeros for the rest of a piece.


class Refining(Kernel):
    """A kernel whose blocks use a `Refiner`."""

    def __init__(self, spec: RefineSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.threads = spec, fmt, spec.threads
        self.resident_blocks = 768 // spec.threads  # With 64 registers, it would spill.

    def layout(self, arena: Arena, capacity: Any, d: Any) -> Shared:
        scanner = BlockScan.take(arena, self.threads).unguarded
        queue, pool = arena.take(WORD, _SCANNED * self.threads), arena.take(WIDE, capacity)
        return Shared(scanner, queue, pool, arena.take(FLOAT, d + self.fmt.per_chunk))


class Refiner:
    """Every thread of the block must call each method. They own their barriers."""

    def __init__(self, kernel: Refining, shared: Shared, query: Query, is_limited: bool) -> None:
        self.threads, self.shared, self.query = kernel.threads, shared, query
        self.search = search = query.search
        self.pool = Pool(shared.pool, search.capacity, search.k, shared.scanner, self.threads)
        # If it `is_limited`, the budget is how many candidates may yet be scored.
        self.is_limited, self.budget = is_limited, Var(Int32(0))
        by_dtype = branches(search.wide_queries != 0)
        for dtype, branch in zip(("float32", kernel.spec.dtype), by_dtype, strict=True):
            with branch:
                row = Matrix(search.queries, dtype, search.d).from_row(query.number)
                for column in loop(thread_index(), search.d + kernel.fmt.per_chunk, self.threads):
                    shared.query[column] = row.element(column)
        sync_block()

    def has_budget(self) -> Boolean:
        return self.budget.value >= 0

    def visits(self) -> Iterable[Boolean]:
        """For each visit of a group, whether it is for the members other than the tagged one."""
        return (it > 0 for it in loop(0, 2)) if self.query.is_tagged else [Boolean(False)]

    def write(self) -> None:
        for rank in loop(thread_index(), self.search.k, self.threads):
            self.query.write(rank, self.pool.key_at(rank))

    def scan(self, first: Int32, end: Int32, after: Int64) -> None:
        """Visits the groups from `first` to `end` whose `rank_of` is over `after`."""
        least, tile = self.query.bounds(self.search.least), _SCANNED * self.threads
        at, stop, last_found = Var(first), Var(end), Var(first)

        def goes_on() -> Boolean:
            end_group = self.query.end_group(self.pool.limit.value)
            return (at.value < minimum(stop.value, end_group)) & self.has_budget()

        for for_rest in self.visits():
            with repeat(goes_on):
                groups = [at.value + i + thread_index() for i in range(0, tile, self.threads)]
                pairs = [(group, least.get(group, group < end)) for group in groups]
                offers = [(g, bound, (g < end) & (rank_of(bound, g) > after)) for g, bound in pairs]
                queued = self.visit(offers, for_rest, Boolean(True))
                at.value = at.value + tile
                last_found.value = choose(queued > 0, at.value, last_found.value)
            # Only a group that the first visit found can need a second.
            at.value, stop.value = first, minimum(last_found.value, end)

    def visit(
        self, groups: Sequence[tuple[Int32, Float32, Boolean]], for_rest: Boolean, trims: Boolean
    ) -> Int32:
        """Takes each thread's groups, with their least bounds and whether they count.

        It returns how many of them it could not rule out.
        """
        query, members = self.query, []
        may_win = query.may_win(self.pool.limit.value)
        for group, bound, counts in groups:
            is_wanted = counts & may_win(bound)
            if query.is_tagged:
                second = query.bounds(self.search.second).get(group, is_wanted & for_rest)
                is_wanted &= ~for_rest | may_win(second)
            members.append((query.first_member(group, bound), is_wanted))
        queued = compact(self.shared.scanner, self.shared.queue, members)
        self._score_queue(queued, for_rest, trims)
        return queued

    def _score_queue(self, queued: Int32, for_rest: Boolean, trims: Boolean) -> None:
        """In batches, where each thread owns a candidate and its subwarp scores it."""
        lanes, shift = Subwarp(self.search.lane_shift), self.search.group_shift
        each = choose(for_rest, shift, 0) if self.query.is_tagged else shift
        total = queued << each
        if self.is_limited:
            affordable = minimum(total, maximum(self.budget.value, 0))
            self.budget.value, total = self.budget.value - total, affordable
        # Consecutive candidates go to different subwarps, so that a short batch is spread out.
        mine = lanes.lane * (Int32(self.threads) >> lanes.shift) + (thread_index() >> lanes.shift)
        for first in loop(0, maximum(total, Int32(trims & self.pool.is_untrimmed())), self.threads):
            offset = first + mine
            other = offset & ((Int32(1) << each) - 1)
            member = self.shared.queue.get(offset >> each, offset < total) ^ other
            exists = (offset < total) & (~for_rest | (other != 0))
            index = self.query.candidate(member, self.pool.limit.value, exists)
            key = key_of(self._cost(lanes, index), index)
            self.pool.offer(key, index >= 0, trims & (first + self.threads >= total))

    def _cost(self, lanes: Subwarp, index: Int32) -> Float32:
        """Of this thread's vector, or of none for -1."""
        in_flight = 8 if self.threads == 512 else 4  # So wide a block has registers to spare.
        cost = Var(Float32(0))
        for owner in loop(0, choose(any_lane(index >= 0), lanes.size, 0)):
            theirs = shuffle_from(index, lane_index() - lanes.lane + owner)
            with when(any_lane(theirs >= 0)):
                total, vector = Var(Float32(0)), self.query.vectors.from_row(theirs)
                for is_l2 in self.search.by_metric():
                    for column, piece, _ in vector.pieces(lanes, theirs >= 0, None, in_flight):
                        query = self.shared.query.at(column).of(floats(len(piece)))[0]
                        total.value = add_terms(is_l2, query, piece, total.value)
                cost.value = choose(lanes.lane == owner, lanes.sum(total.value), cost.value)
        return cost.value
