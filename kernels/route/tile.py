"""A router for many tokens: a few lanes for each, and the short-row tournament.

    tile   | logits |  ->  | score + bias, or the lowest in a dropped group |  ->  winners

Each lane turns its own segment of the tile into float32 ranking values, in place. The tournament of
kernels/short selects from them exactly, and the winners' logits are read again for the weights.
"""

from functools import partial
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.device.collective import WARP, lane_index, reduce_lanes, sync_warp
from kernels.device.flow import Vars, choose, when
from kernels.device.kernel import Pointer
from kernels.device.ptx import touch, wait_for_copies
from kernels.device.scalar import divide
from kernels.device.swizzle import Swizzled
from kernels.device.views import CHUNK, FLOAT, LINE_BYTES, WORD, View, words
from kernels.encoding import LOWEST_BITS, Format
from kernels.route import TileSpec
from kernels.route.rules import NEGATIVE_INFINITY, QUAD, Logits, Rules, facts, fitted, unpacked
from kernels.route.scores import SCORES, Across, Total
from kernels.short.kernel import Place, ShortRows
from kernels.short.tile import Tile


class TileRouter(ShortRows):
    def __init__(self, spec: TileSpec, fmt: Format) -> None:
        super().__init__(spec, fmt)
        self.fit, self.resident_blocks = (
            spec.fit,
            (768 if self.segment <= 32 else 512) // self.threads,
        )
        if spec.fit:
            self.resident_blocks = (1024 if self.segment <= 32 else 640) // self.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **facts(self.fit)}

    @property
    def spare_bytes(self) -> int:
        return -(-self.spec.n * WORD.size // LINE_BYTES) * LINE_BYTES  # For the biases.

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
        ruling = score, by_logits, normalize, groups, kept_groups, group_top, group_shift
        dtype, n, k, *settings = fitted(self.fit, dtype, n, k, *ruling)
        rules, by_logits = Rules(scale, *settings), settings[1]
        source, across = Logits(logits, dtype), partial(reduce_lanes, lanes=self.spec.lanes)
        touch(bias)  # A fit may have no use for it.
        for tile, place in self.my_tile(rows):
            with when(by_logits == 0):
                self.start_biases(tile, View(bias, CHUNK), n)
            self.fill(
                tile,
                place,
                source,
                n,
                choose(by_logits != 0, Int32(LOWEST_BITS), NEGATIVE_INFINITY),
            )
            total = self.rank_in_place(tile, rules, across)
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
            wait_for_copies()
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

    def start_biases(self, tile: Tile, bias: View, n: Int32) -> None:
        """Copies them to shared memory. Unused slots get -inf."""
        for quad in (first + lane_index() for first in range(0, tile.capacity // QUAD, WARP)):
            used, target = QUAD * quad < n, self.biases(tile).at(quad, CHUNK)
            copies = used & (bias.address != 0)
            target.start_copy(bias.at(quad), copies)
            padding = [choose(used, Int32(0), NEGATIVE_INFINITY)] * QUAD
            target.set(0, padding, ~copies & (QUAD * quad < tile.capacity))

    def biases(self, tile: Tile) -> Swizzled:
        """They are one more row, after the tile's."""
        return Swizzled(
            tile.layout.memory.of(FLOAT).at(tile.rows * tile.capacity), tile.layout.segment_bytes
        )

    def rank_in_place(self, tile: Tile, rules: Rules, across: Across) -> Total:
        total, grouped = Vars([Float32(0)] * 2), rules.kept_groups < rules.groups
        needs_total = (rules.score == SCORES["softmax"]) & (rules.normalize == 0)
        with when((rules.by_logits == 0) | grouped | needs_total):
            segment = lane_index() * self.segment
            logits = [word.bitcast(Float32) for word in tile.read(segment, self.segment)]
            scores, total.values = rules.scores_of(logits, across)
            ranking, targets = (
                Vars(scores),
                [it.of(CHUNK) for it in tile.layout.run(segment, WORD, self.segment)],
            )
            with when(rules.by_logits == 0):
                quads = self.biases(tile).run(self.lane_in_row() * self.segment, WORD, self.segment)
                biases = [word.bitcast(Float32) for quad in quads for word in quad.of(CHUNK).get()]
                ranking.values = [a + b for a, b in zip(scores, biases, strict=True)]
                for i, target in enumerate(targets):
                    target[0] = [
                        it.bitcast(Int32) for it in ranking.values[QUAD * i : QUAD * (i + 1)]
                    ]
            with when(~rules.is_kept(ranking.values, self.spec.lanes)):
                for target in targets:
                    target[0] = [Int32(LOWEST_BITS)] * QUAD
            sync_warp()
        return Total(*total.values)
