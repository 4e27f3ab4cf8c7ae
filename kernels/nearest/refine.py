"""A block takes a query, and scores the groups that `topk` listed as having the least bounds.

That gives a k-th cost. If it rules out the worst listed group, it rules out all the unlisted ones,
and the query is done. Otherwise the block scans the other groups' bounds too. If more candidates
turn up than its budget allows, it marks the query as *hard* and leaves it to rescue.py.
"""

from cutlass import Int32, Int64, cute

from kernels.encoding import INT_MIN
from kernels.nearest.pool import cost_of, key_of
from kernels.nearest.refiner import Refiner, Refining
from kernels.nearest.search import BEFORE_ALL, Query, Search, rank_of
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.floats import reciprocal
from kernels.primitives.dsl.flow import Var, choose, loop, repeat, when
from kernels.primitives.dsl.kernel import Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import maximum, minimum
from kernels.primitives.dsl.threads import block_index, sync_block, thread_index
from kernels.primitives.dsl.views import FLOAT, WORD, View


class Refine(Refining):
    @cute.kernel(preprocess=False)
    def kernel(
        self,
        search: Search,
        listed_bounds: Pointer,  # (clouds, count, listed), in any order.
        listed_groups: Pointer,
        listed: Int32,
        budget: Int32,
    ) -> None:
        query = Query(self.spec, search, block_index())
        bounds = View(listed_bounds, FLOAT).row(query.number, listed)
        numbers = View(listed_groups, WORD).row(query.number, listed)
        shared = self.layout(Arena.of_block(), search.capacity, search.d)
        refiner = Refiner(self, shared, query, is_limited=True)
        pool = refiner.pool
        worst = self._worst(refiner, bounds, numbers, listed)

        # Whole groups would flood the pool. So it first admits only the costs that would rule out
        # every unlisted group. If fewer than k are that good, the block starts again without that.
        limit = first_limit = query.first_limit()
        if not self.spec.tagged:
            guess = (cost_of(worst) - query.line.offset) * reciprocal(query.line.slope)
            has_groups = search.group_shift > 0
            limit = choose(has_groups, minimum(key_of(guess, Int32(-1)), limit), limit)
        attempts = Var(1 + Int32(limit < first_limit))
        with repeat(lambda: (attempts.value > 0) & (pool.size.value < search.k)):
            pool.clear(choose(attempts.value == 2, limit, first_limit))
            attempts.value, refiner.budget.value = attempts.value - 1, budget
            for for_rest in refiner.visits():
                for first in loop(0, listed, self.threads):
                    offset = first + thread_index()
                    exists = (offset < listed) & refiner.has_budget()
                    group = numbers.get(offset, exists), bounds.get(offset, exists), exists
                    refiner.visit([group], for_rest, first + self.threads >= listed)

        # A listed NaN says nothing about the other groups, because a negative one ranks first.
        bound, groups = cost_of(worst), search.groups
        with when((listed < groups) & (query.may_win(pool.limit.value)(bound) | ~(bound == bound))):
            refiner.scan(Int32(0), groups, worst)
        refiner.write()
        query.flag(~refiner.has_budget(), thread_index() == 0)

    def _worst(self, refiner: Refiner, bounds: View, numbers: View, listed: Int32) -> Int64:
        """The greatest `rank_of` a listed group."""
        mine = Var(Int64(BEFORE_ALL))
        for offset in loop(thread_index(), listed, self.threads):
            mine.value = maximum(mine.value, rank_of(bounds[offset], numbers[offset]))
        group, order = ptx.split(mine.value)
        scanner = refiner.shared.scanner
        (worst_order,) = scanner.reduce(("max", order))
        sync_block()
        (worst_group,) = scanner.reduce(("max", choose(order == worst_order, group, INT_MIN)))
        sync_block()
        return ptx.join(worst_order, worst_group)
