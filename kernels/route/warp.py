"""A router with a warp for each token: the least latency, and any shape.

    lane             0        1        2        3       two groups of two lanes, one kept; k = 3
    score + bias   .2 .9    .7 .1    .8 .3    .4 .6
    groups         .9 + .7 is kept   .8 + .6 is not
    sorted         .9 .2    .7 .1      -        -
    pops           .9 from lane 0, .7 from lane 1, .2 from lane 0

Why it is exact. Lanes hold the experts in index order, each pop takes the largest of the lanes'
best keys in all their 32 bits, and of equal ones the first lane's. Lane r records the r-th pop, and
afterwards looks up which of that lane's experts had the key.
"""

import math
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import INT_MIN, QUAD, Format, ordered
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, steps, when
from kernels.primitives.dsl.kernel import Kernel
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import add_where, highest_bit, touch
from kernels.primitives.dsl.scalar import maximum, minimum
from kernels.primitives.dsl.threads import WARP, block_index, lane_index, sync_warp, warp_index
from kernels.primitives.dsl.views import FLOAT, HALF_WORD, WORD, Item, View, words
from kernels.primitives.warp import networks
from kernels.primitives.warp.collective import (
    Combine,
    any_lane,
    over_warp,
    reduce_lanes,
    reduce_warp,
    shuffle_from,
    shuffle_up,
    shuffle_xor,
)
from kernels.route import WarpSpec
from kernels.route.rules import NEGATIVE_INFINITY, Call, Logits, Rules, facts, fitted, unpacked
from kernels.route.scores import fmax

_WARPS = 4  # Tokens per block: more would leave SMs idle on a small batch.


class Shared(NamedTuple):
    """An item per thread."""

    keys: View  # In index order.
    queues: View  # The same keys in descending order, and then the lowest.


class Experts(NamedTuple):
    """The experts that a lane holds."""

    first: Int32
    count: Int32
    in_quads: Boolean  # Whether every lane's are whole, aligned quads.


class WarpRouter(Kernel):
    def __init__(self, spec: WarpSpec, fmt: Format) -> None:
        self.fmt = fmt
        self.threads = _WARPS * WARP
        self.per_lane = spec.per_lane
        self.fit = spec.constants()

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **facts(self.fit), "rows_per_block": _WARPS}

    def layout(self, arena: Arena) -> Shared:
        item = Item(WORD.size * (self.per_lane + QUAD))
        return Shared(arena.take(item, self.threads), arena.take(item, self.threads))

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        call: Call,
        per_lane: Int32,  # Experts per lane. A group's last lanes may have fewer.
        rules: Rules,
    ) -> None:
        call, rules = fitted(self.fit, call), fitted(self.fit, rules)
        logits, bias, weights, experts, chosen, rows, n, k, dtype, group_size = call
        touch(per_lane)
        per_lane = Int32(self.fit.get("per_lane", per_lane))
        groups, group_shift = rules.groups, rules.group_shift
        lane = lane_index()
        token = Int64(block_index()) * _WARPS + Int64(warp_index())
        shared = Shared(*(it.at(warp_index() * WARP) for it in self.layout(Arena.of_block())))
        group = lane >> group_shift
        passed = (lane & ((Int32(1) << group_shift) - 1)) * per_lane
        count = choose(group < groups, minimum(group_size - passed, per_lane), 0)
        is_full = n == WARP * self.per_lane  # A fit then has a constant count.
        count = choose(is_full, Int32(self.per_lane), count)
        first = group * group_size + passed
        mine = Experts(first, count, ((group_size | per_lane) & (QUAD - 1)) == 0)

        with when(token < rows):
            source = Logits(logits, dtype)
            row_start = token * Int64(n)
            values, biases = self.load(source, row_start, View(bias, WORD), mine)
            values, total = rules.with_softmax(values, partial(reduce_lanes, lanes=WARP))
            ranking = rules.ranking(values, biases)
            # The lowest key marks what cannot win, so no real key may equal it.
            keys = [maximum(ordered(value.bitcast(Int32)), INT_MIN + 1) for value in ranking]
            keys = [choose(mine.count > i, key, INT_MIN) for i, key in enumerate(keys)]
            key, owner = self.pop(keys, rules.is_kept(ranking, WARP), k, shared)

            real = lane < k
            offset = token * Int64(k) + Int64(lane)
            expert = shuffle_from(mine.first, owner) + self.slot_of(key, owner, real, shared)
            View(experts, WORD).set(offset, expert, real)
            logit = source.one(row_start + Int64(expert), real)
            View(chosen, FLOAT).set(offset, logit, real & (chosen != 0))
            (weight,) = rules.weights([logit], [real], total, partial(_across_winners, k))
            View(weights, FLOAT).set(offset, weight, real)

    def load(
        self, source: Logits, row_start: Int64, bias: View, mine: Experts
    ) -> tuple[list[Float32], list[Float32]]:
        """This lane's logits and biases, with -inf for both in unused slots."""
        start = row_start + Int64(mine.first)
        has_bias = bias.address != 0
        bias = bias.at(mine.first)
        used = [mine.count > i for i in range(self.per_lane)]
        no_bias = [choose(ok, Int32(0), NEGATIVE_INFINITY) for ok in used]
        values, biases = Var([Float32(0)] * self.per_lane), Var(no_bias)

        def quads(view: View, size: int, where: Boolean, defaults: list[Int32]) -> list[Int32]:
            firsts = range(0, self.per_lane, QUAD)
            return [
                word
                for i in firsts
                for word in view.at(i).of(words(size)).get(0, used[i] & where, defaults[i])
            ]

        with when(mine.in_quads):
            biases.value = quads(bias, 4, has_bias, no_bias)
            with when(source.is_wide):
                loaded = quads(View(source.address, WORD).at(start), 4, Boolean(True), no_bias)
                values.value = [word.bitcast(Float32) for word in loaded]
            for name in source.each_half_dtype():
                pairs = quads(View(source.address, HALF_WORD).at(start), 2, Boolean(True), no_bias)
                values.value = unpacked(pairs, name)
        with otherwise():
            biases.value = [bias.get(i, ok & has_bias, no_bias[i]) for i, ok in enumerate(used)]
            values.value = [source.one(start + i, ok) for i, ok in enumerate(used)]
        padded = [
            choose(ok, value, -math.inf) for ok, value in zip(used, values.value, strict=True)
        ]
        return padded, [word.bitcast(Float32) for word in biases.value]

    def pop(
        self, keys: list[Int32], kept: Boolean, k: Int32, shared: Shared
    ) -> tuple[Int32, Int32]:
        """In lane r, the r-th best key and the lane that held it."""
        lane = lane_index()
        queue = networks.apply(
            networks.sorter(self.per_lane), keys, lambda a, b: (maximum(a, b), minimum(a, b))
        )
        shared.keys.at(lane).of(words(self.per_lane))[0] = keys
        shared.queues.at(lane).of(words(self.per_lane + QUAD))[0] = queue + [Int32(INT_MIN)] * QUAD
        sync_warp()
        head, following = Var(choose(kept, queue[0], INT_MIN)), Var(queue[1])
        cursor = Var(shared.queues.at(lane).of(WORD).at(1).address)  # Of the following key.
        recorded = Var([Int32(0), Int32(1)])
        my_bit = Int32(1) << lane
        for rank in steps(k):
            best = reduce_warp(head.value, "max")
            holders = Int32(cute.arch.vote_ballot_sync(head.value == best))
            pops = (holders & (my_bit + my_bit - 1)) == my_bit
            head.value = choose(pops, following.value, head.value)
            cursor.value = add_where(pops, cursor.value, WORD.size)
            following.value = View(cursor.value, WORD).get()
            recorded.value = [
                choose(lane == rank, new, old)
                for new, old in zip((best, holders), recorded.value, strict=True)
            ]
        key, holders = recorded.value
        return key, highest_bit(holders & -holders)

    def slot_of(self, key: Int32, owner: Int32, real: Boolean, shared: Shared) -> Int32:
        """Which of the owner's slots a pop took. Equal keys of one lane pop in a row, in order."""
        lane = lane_index()
        theirs = shared.keys.at(owner).of(words(self.per_lane)).get()

        def next_after(slot: Int32) -> Int32:
            found = slot
            for i in reversed(range(self.per_lane)):
                found = choose((theirs[i] == key) & (slot < i), Int32(i), found)
            return found

        slot = Var(next_after(Int32(-1)))
        repeats = real & (lane > 0) & (shuffle_up(key, 1) == key) & (shuffle_up(owner, 1) == owner)
        with when(any_lane(repeats)):
            firsts = Int32(cute.arch.vote_ballot_sync(~repeats))
            for _ in loop(highest_bit(firsts & ((Int32(2) << lane) - 1)), lane):
                slot.value = next_after(slot.value)
        return slot.value


def _across_winners(k: Int32, value: Any, combine: Combine) -> Any:
    """Over the first k lanes. The later ones hold what changes nothing."""
    if combine is fmax:  # One step. A NaN can upset it, but then every weight is NaN anyway.
        return over_warp(value, "max")
    total = Var(value)
    for bits, needed in (((0, 1, 2), Boolean(True)), ((3, 4), k > 8)):
        with when(needed):
            for step in bits:
                total.value = combine(total.value, shuffle_xor(total.value, 1 << step))
    return total.value
