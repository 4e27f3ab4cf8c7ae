"""A router for many tokens: a few lanes for each, and the short-row tournament.

    tile   | score + bias |  ->  | the same, or the lowest in a dropped group |  ->  winners

The warp scores the logits as it loads them, or for a softmax, once their rows are in the tile.
Each lane then judges the group of its own segment, so every group starts on a lane of its own:

    slots   | 0 1 2 3 | 4 5 _ _ | 6 7 8 9 | 10 11 _ _ |        two groups of six, in two lanes each

A tiny token has one lane, which judges all its groups. The tournament selects exactly, and
the winners' logits are read again for the weights.
"""

import math
import operator
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import LOWEST_BITS, QUAD, Format
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, when
from kernels.primitives.dsl.ptx import times, touch
from kernels.primitives.dsl.scalar import divide, maximum, minimum, permute
from kernels.primitives.dsl.threads import WARP, lane_index, sync_warp
from kernels.primitives.dsl.views import CHUNK, FLOAT, HALF_WORD, WORD, Item, View, words
from kernels.primitives.warp.collective import reduce_lanes
from kernels.primitives.warp.tile import Tile
from kernels.primitives.warp.tiled import TiledKernel, Window
from kernels.primitives.warp.tournament import Tournament
from kernels.route import TileSpec
from kernels.route.rules import Call, Logits, Rules, facts, fitted, unpacked
from kernels.route.scores import Across, Total, softmax_terms

_MOST_IN_LANE = 16  # Slots whose groups one lane judges. It compares every pair of them.


class Ranks(NamedTuple):
    """Those of its token's winners that a lane holds."""

    token: Int64
    first: Int32
    real: list[Boolean]  # Under k.
    stored: list[Boolean]  # And of a token that exists.


class ExpertLayout(NamedTuple):
    """Where a token's experts lie among its slots."""

    segment: int
    is_full: Boolean  # Whether every slot has one.
    group_size: Int32  # Experts that lie side by side, with no unused slot between them.
    rules: Rules

    def _group(self, slot: Int32) -> Int32:
        return divide(slot, self.segment)[0] >> self.rules.group_shift

    def expert(self, slot: Int32) -> Int32:
        gap = (self.segment << self.rules.group_shift) - self.group_size
        return slot - self._group(slot) * gap

    def left(self, slot: Int32) -> Int32:
        """How many of its group's experts lie in this slot and after it, or at least a segment."""
        group = self._group(slot)
        left = (group + 1) * self.group_size - self.expert(slot)
        return choose(self.is_full, Int32(self.segment), choose(group < self.rules.groups, left, 0))

    @property
    def in_quads(self) -> Boolean:
        return self.group_size & (QUAD - 1) == 0


class TileRouter(TiledKernel):
    def __init__(self, spec: TileSpec, fmt: Format) -> None:
        super().__init__(spec, fmt)
        self.fit = spec.constants()
        narrow = self.segment <= 32
        # The most threads per SM at which these compile without spills.
        resident = 768 if narrow else 512
        if spec.fit:
            resident = 1024 if narrow or spec.fit.dtype != "float32" else 896
        self.resident_blocks = self.resident_blocks or resident // self.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **facts(self.fit), "lane_holds_groups": self.lane_holds_groups}

    @property
    def lane_holds_groups(self) -> bool:
        return self.spec.lanes == 1 and self.segment <= _MOST_IN_LANE and not self.fit

    @cute.kernel(preprocess=False)
    def kernel(self, call: Call, rules: Rules) -> None:
        call, rules = fitted(self.fit, call), fitted(self.fit, rules)
        source, bias = Logits(call.logits, call.dtype), View(call.bias, WORD)
        across = partial(reduce_lanes, lanes=self.spec.lanes)
        adjacent = call.n if self.lane_holds_groups else call.group_size
        layout = ExpertLayout(self.segment, call.n == self.spec.n, adjacent, rules)
        touch(call.bias)  # A fit may have no use for it.
        with self.my_tile(call.rows) as (tile, window):
            # 1. Fill the tile with score + bias, or with logits that rank or await a softmax.
            biases = partial(self.load_biases, bias, layout, ~rules.ranks_softmax)
            early = biases() if self.fit else None  # Only a fit has the registers to load ahead.
            loaded = self.load_logits(window, source, call.n, layout)
            self.fill(tile, rules.ranking(loaded, early or biases()), layout)

            # 2. Take any softmax, which needs whole rows, and then rule out the losing groups.
            total = self.take_softmax(tile, bias, layout, across, call.group_size)
            self.drop_groups(tile, rules, call.group_size)

            # 3. Select. A 16-bit logit leaves room for its position, which spares a second round.
            has_room = (rules.by_logits != 0) & ~source.is_wide
            winners, slots = Tournament(self.spec, self.fmt).select(tile, Int32(0), 0, has_room)
            experts = list(map(layout.expert, slots))

            # 4. Compute the weights from the winners' logits, and save those for the gradient.
            ranks = self.my_ranks(window, call.k)
            picked = self.chosen_logits(winners, experts, ranks, source, call.n, rules)
            weights = [it.bitcast(Int32) for it in rules.weights(picked, ranks.real, total, across)]
            self.store(window, Int32(0), call.k, (call.weights, call.experts), weights, experts)
            with when(call.chosen != 0):
                for i, (logit, ok) in enumerate(zip(picked, ranks.stored, strict=True)):
                    chosen = View(call.chosen, FLOAT).row(ranks.token, call.k)
                    chosen.set(ranks.first + i, logit, ok)

    def my_ranks(self, window: Window, k: Int32) -> Ranks:
        row = divide(lane_index(), self.spec.lanes)[0]
        first = self.lane_in_row() * self.slots
        token = window.first_row + Int64(row)
        real = [first + i < k for i in range(self.slots)]
        return Ranks(token, first, real, [ok & (row < window.rows) for ok in real])

    def chosen_logits(
        self,
        winners: list[Int32],
        experts: list[Int32],
        ranks: Ranks,
        source: Logits,
        n: Int32,
        rules: Rules,
    ) -> list[Float32]:
        """If the logits rank, the winners are logits. Otherwise the logits are read again."""
        picked = Var([winner.bitcast(Float32) for winner in winners])
        with when(rules.by_logits == 0):
            pairs = zip(experts, ranks.stored, strict=True)
            picked.value = [source.one(ranks.token * Int64(n) + Int64(it), ok) for it, ok in pairs]
        return picked.value

    def my_quads(self) -> list[tuple[Int32, Int32]]:
        """The row and the slot of each quad that this lane loads. Lanes take adjacent ones."""
        row_quads = self.spec.n // QUAD
        lane = lane_index()
        period = math.lcm(WARP, row_quads)  # The slots repeat, which the compiler cannot tell.
        periodic = {first: divide(first + lane, row_quads) for first in range(0, period, WARP)}

        def locate(first: int) -> tuple[Int32, Int32]:
            row, quad = periodic[first % period]
            return row + (first - first % period) // row_quads, QUAD * quad

        return [locate(first) for first in range(0, self.tile_rows * row_quads, WARP)]

    def quads_in(self, tile: Tile) -> list[View]:
        return [it for _, it in tile.layout.across_lanes(tile.rows * tile.capacity // QUAD)]

    def my_segment(self, tile: Tile) -> list[View]:
        quads = tile.layout.run(lane_index() * self.segment, WORD, self.segment)
        return [quad.of(CHUNK) for quad in quads]

    def load_biases(self, bias: View, layout: ExpertLayout, wanted: Boolean) -> list[Float32]:
        period = math.lcm(WARP, self.spec.n // QUAD) // WARP
        loaded = Var([Int32(0)] * QUAD * period)
        with when(wanted & (layout.rules.by_logits == 0) & (bias.address != 0)):
            quads = [(layout.expert(it), layout.left(it)) for _, it in self.my_quads()[:period]]
            loaded.value = _load_quads(bias, quads, layout.in_quads)
        return [word.bitcast(Float32) for word in islice(cycle(loaded.value), self.segment)]

    def load_logits(
        self, window: Window, source: Logits, n: Int32, layout: ExpertLayout
    ) -> list[Float32]:
        whole = layout.is_full & (window.rows == self.tile_rows)

        def load(item: Item) -> list[Int32]:
            rows = View(source.address, item).row(window.first_row, n)
            loaded = Var([Int32(0)] * (self.segment * item.size // WORD.size))
            with when(whole):
                mine = rows.of(words(item.size)).at(lane_index())
                loaded.value = [it for i in range(self.segment // QUAD) for it in mine[WARP * i]]
            with otherwise():
                quads = [
                    (
                        row * n + layout.expert(slot),
                        choose(row < window.rows, layout.left(slot), 0),
                    )
                    for row, slot in self.my_quads()
                ]
                loaded.value = _load_quads(rows, quads, layout.in_quads)
            return loaded.value

        logits = Var([Float32(0)] * self.segment)
        with when(source.is_wide):
            logits.value = [word.bitcast(Float32) for word in load(WORD)]
        with otherwise():
            pairs = load(HALF_WORD)
            for name in source.each_half_dtype():
                logits.value = unpacked(pairs, name)
        return logits.value

    def fill(self, tile: Tile, ranking: list[Float32], layout: ExpertLayout) -> None:
        """Stores this lane's quads. Unused slots get the lowest value, and lose every tie."""
        _store_quads(self.quads_in(tile), ranking)
        with when(~layout.is_full):
            sync_warp()
            first = lane_index() * self.segment
            left = self.in_segment(layout)
            for i, quad in enumerate(self.my_segment(tile)):
                quad.set(0, [Int32(LOWEST_BITS)] * QUAD, left <= QUAD * i)
            for slot in loop(maximum(left, 0), minimum((left + QUAD - 1) & -QUAD, self.segment)):
                tile.layout.at(first + slot, WORD)[0] = Int32(LOWEST_BITS)
        sync_warp()

    def in_segment(self, layout: ExpertLayout) -> Int32:
        return layout.left(self.lane_in_row() * self.segment)

    def take_softmax(
        self, tile: Tile, bias: View, layout: ExpertLayout, across: Across, group_size: Int32
    ) -> Total:
        """The softmax's total. If the softmax ranks, score + bias replaces the tile's logits."""
        total = Var(Total(Float32(0), Float32(0)))
        with when(layout.rules.needs_softmax):
            logits = Var(_read_quads(self.my_segment(tile)))
            with when(~layout.is_full):
                left = self.in_segment(layout)
                found = enumerate(logits.value)
                logits.value = [choose(i < left, it, -math.inf) for i, it in found]
            in_lane = None
            if self.lane_holds_groups:
                in_lane = choose(layout.rules.groups > 1, group_size, QUAD)
            powers, total.value = softmax_terms(logits.value, across, in_lane)
            with when(layout.rules.ranks_softmax):
                inverse = total.value.inverse
                _store_quads(self.my_segment(tile), [times(it, inverse) for it in powers])
                sync_warp()
                biases = self.load_biases(bias, layout, Boolean(True))
                scores = _read_quads(self.quads_in(tile))
                self.fill(tile, list(map(operator.add, scores, biases)), layout)
        return total.value

    def drop_groups(self, tile: Tile, rules: Rules, group_size: Int32) -> None:
        """Gives the lowest value to every expert of a group that is not kept."""
        with when(rules.kept_groups < rules.groups):
            segment = self.my_segment(tile)
            lowest = Int32(LOWEST_BITS).bitcast(Float32)
            ranking = _read_quads(segment)
            if self.lane_holds_groups:
                pairs = zip(rules.are_kept(ranking, group_size), ranking, strict=True)
                _store_quads(segment, [choose(kept, it, lowest) for kept, it in pairs])
            else:
                with when(~rules.is_kept(ranking, self.spec.lanes)):
                    _store_quads(segment, [lowest] * self.segment)
            sync_warp()


def _load_quads(source: View, quads: list[tuple[Int32, Int32]], aligned: Boolean) -> list[Int32]:
    """The packed words of each (offset, how many exist from there). The others are zero."""
    size = source.item.size
    loaded = Var([Int32(0)] * (size * len(quads)))
    with when(aligned):
        found = [source.at(at).of(words(size)).get(0, left > 0, 0) for at, left in quads]
        loaded.value = [word for quad in found for word in quad]
    with otherwise():
        starts = [(source.at(at), left) for at, left in quads]
        singly = [start.get(i, left > i, 0) for start, left in starts for i in range(QUAD)]
        pairs = zip(singly[::2], singly[1::2], strict=True)
        loaded.value = singly if size == 4 else [permute(a, b, 0x5410) for a, b in pairs]
    return loaded.value


def _read_quads(quads: list[View]) -> list[Float32]:
    return [word.bitcast(Float32) for quad in quads for word in quad.get()]


def _store_quads(quads: list[View], values: list[Float32]) -> None:
    for i, quad in enumerate(quads):
        quad[0] = [it.bitcast(Int32) for it in values[QUAD * i : QUAD * (i + 1)]]
