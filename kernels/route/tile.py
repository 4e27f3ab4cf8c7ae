"""A router for many tokens: a few lanes for each, and the short-row tournament.

    tile   | logits |  ->  | score + bias, or the lowest in a dropped group |  ->  winners

Each lane turns its own segment of the tile into float32 ranking values, in place. The tournament of
kernels/short selects from them exactly, and the winners' logits are read again for the weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.device.collective import lane_index, reduce_lanes, sync_warp
from kernels.device.flow import Vars, choose, when
from kernels.device.kernel import Pointer
from kernels.device.scalar import divide
from kernels.device.views import CHUNK, FLOAT, WORD, View, words
from kernels.encoding import LOWEST_BITS, Format
from kernels.route import TileSpec
from kernels.route.rules import FACTS, NEGATIVE_INFINITY, QUAD, Logits, Rules, unpacked
from kernels.route.scores import SCORES, Across, Total
from kernels.short.kernel import Place, ShortRows
from kernels.short.tile import Tile


class TileRouter(ShortRows):
    def __init__(self, spec: TileSpec, fmt: Format) -> None:
        super().__init__(spec, fmt)
        self.resident_blocks = (768 if self.segment <= 32 else 512) // self.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **FACTS}

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        logits: Pointer,  # (rows, n)
        bias: Pointer,  # (n,) float32, or 0
        weights: Pointer,  # (rows, k) float32
        experts: Pointer,  # (rows, k)
        chosen: Pointer,  # (rows, k): the experts' logits in float32, or 0
        rows: Int64,
        n: Int32,
        k: Int32,
        dtype: Int32,
        score: Int32,
        by_logits: Int32,
        normalize: Int32,
        scale: Float32,
        groups: Int32,
        kept_groups: Int32,
        group_top: Int32,
        group_shift: Int32,
    ) -> None:
        rules = Rules(
            score, by_logits, normalize, scale, groups, kept_groups, group_top, group_shift
        )
        source, across = Logits(logits, dtype), partial(reduce_lanes, lanes=self.spec.lanes)
        for tile, place in self.my_tile(rows):
            self.fill(
                tile,
                place,
                source,
                n,
                choose(by_logits != 0, Int32(LOWEST_BITS), NEGATIVE_INFINITY),
            )
            total = self.rank_in_place(tile, rules, View(bias, WORD), n, across)
            # A 16-bit logit leaves room for its position, so no second selection is needed.
            winners, found = self.select(tile, Int32(0), (by_logits != 0) & ~source.is_wide)

            row, first = divide(lane_index(), self.spec.lanes)[0], self.lane_in_row() * self.slots
            token, real = place.first_row + Int64(row), [first + i < k for i in range(self.slots)]
            stored = [ok & (row < place.rows) for ok in real]
            picked = Vars([winner.bitcast(Float32) for winner in winners])
            with when(by_logits == 0):
                picked.values = [
                    source.one(token * Int64(n) + Int64(it), ok)
                    for it, ok in zip(found, stored, strict=True)
                ]
            results = rules.weights(picked.values, real, total, across)
            self.store(
                place, Int32(0), k, (weights, experts), [it.bitcast(Int32) for it in results], found
            )
            with when(chosen != 0):
                for i, (logit, ok) in enumerate(zip(picked.values, stored, strict=True)):
                    View(chosen, FLOAT).row(token, k).set(first + i, logit, ok)

    def fill(self, tile: Tile, place: Place, source: Logits, n: Int32, padding: Int32) -> None:
        with when(source.is_wide):
            tile.load(View(source.address, WORD).row(place.first_row, n), place.rows, n, padding)
        with when(~source.is_wide):
            quads = View(source.address, words(2)).row(place.first_row, n >> 2)
            whole = (n == tile.capacity) & (place.rows == tile.rows)
            for is_whole in (True, False):
                with when(whole if is_whole else ~whole):
                    self.widen(
                        tile, source, quads, None if is_whole else (place.rows, n >> 2), padding
                    )
        sync_warp()

    def widen(
        self,
        tile: Tile,
        source: Logits,
        quads: View,
        shape: tuple[Int32, Int32] | None,
        padding: Int32,
    ) -> None:
        """Fills the tile from 16-bit logits. `shape` is their rows and quads, if it is not full."""
        tasks = []
        for first, target in tile.layout.across_lanes(tile.rows * tile.capacity // QUAD):
            if shape is None:
                tasks.append((target, Boolean(True), quads.at(lane_index())[first]))
                continue
            row, column = divide(first + lane_index(), tile.capacity // QUAD)
            real = (row < shape[0]) & (column < shape[1])
            tasks.append((target, real, quads.get(row * shape[1] + column, real)))
        for name in source.each_half_dtype():
            for target, real, pairs in tasks:
                target[0] = [
                    choose(real, it.bitcast(Int32), padding) for it in unpacked(pairs, name)
                ]

    def rank_in_place(
        self, tile: Tile, rules: Rules, bias: View, n: Int32, across: Across
    ) -> Total:
        total = Vars([Float32(0)] * 2)
        needs_total = (rules.score == SCORES["softmax"]) & (rules.normalize == 0)
        with when((rules.by_logits == 0) | needs_total):
            segment = lane_index() * self.segment
            logits = [word.bitcast(Float32) for word in tile.read(segment, self.segment)]
            scores, total.values = rules.scores_of(logits, across)
            with when(rules.by_logits == 0):
                ranking = self.with_bias(scores, bias, n)
                kept = rules.is_kept(ranking, self.spec.lanes)
                for i, target in enumerate(tile.layout.run(segment, WORD, self.segment)):
                    target.of(CHUNK).set(
                        0, [it.bitcast(Int32) for it in ranking[QUAD * i : QUAD * (i + 1)]], kept
                    )
                    target.of(CHUNK).set(0, [Int32(LOWEST_BITS)] * QUAD, ~kept)
                sync_warp()
        return Total(*total.values)

    def with_bias(self, scores: list[Float32], bias: View, n: Int32) -> list[Float32]:
        """Unused slots get a bias of -inf."""
        first, has_bias, ranking = (
            self.lane_in_row() * self.segment,
            bias.address != 0,
            Vars(scores),
        )
        full, mine = has_bias & (n == self.spec.n), bias.at(first).of(CHUNK)

        def add(quad: Callable[[int], list[Int32]]) -> None:
            biases = (word for i in range(self.segment // QUAD) for word in quad(i))
            ranking.values = [
                a + b.bitcast(Float32) for a, b in zip(ranking.values, biases, strict=True)
            ]

        def checked(i: int) -> list[Int32]:
            used = first + QUAD * i < n
            return mine.get(i, used & has_bias, choose(used, Int32(0), NEGATIVE_INFINITY))

        with when(full):
            add(mine.get)
        with when(~full):
            add(checked)
        return ranking.values
