"""The filter for narrow vectors, on any GPU: the least bound in each group of consecutive vectors.

                  a band of 16 groups
                 g0  g1  g2  ...  g15
    member 0   |  0   G  2G       15G |  one step: a warp's queries against these 16 vectors
    member 1   |  1  G+1 ...          |
    ...        |                      |  one batch: four steps, from one stage of shared memory
    member G-1 |                      |
                 min min min ...  min    so a minimum runs down a column, within one thread

A warp keeps its queries in registers, and the block streams vectors past them. products.py and
differences.py say what a bound is. A minimum ignores NaNs, which is what padding gives. Narrow
vectors are cheap to score, so a group's least has no tag, and the group is refined whole.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from kernels.encoding import CHUNK_BYTES, QUAD
from kernels.nearest.bounds import NAN, floats
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, loop, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import divide, minimum
from kernels.primitives.dsl.threads import (
    WARP,
    block_index,
    lane_index,
    sync_block,
    thread_index,
    warp_index,
)
from kernels.primitives.dsl.views import BYTE, CHUNK, FLOAT, Item, View

BAND = 16  # Groups. It is two tiles of the tensor cores, which gives a lane a whole chunk to write.
ACROSS = BAND // QUAD  # Adjacent lanes share their queries, and each has a quad of the groups.
DOWN = WARP // ACROSS  # A lane's queries are this far apart.
_STEPS = 4  # In a batch. More would save barriers, but no group can be smaller.
_SLOTS = _STEPS * BAND
_TERMS = Item(8)
Bounds = Sequence[Sequence[Float32]]  # For each of a lane's queries, those of its four vectors.


class Cloud(NamedTuple):
    """One set of vectors, in global memory."""

    vectors: View
    terms: View
    group_shift: Int32


class Step(NamedTuple):
    """A band's vectors in shared memory. Each is cut into pieces, which have a plane each."""

    planes: list[View]
    terms: View  # This lane's four vectors' biases and scales.


class Minima(Kernel):
    """A subclass sets the sizes below, and has `hold` and `bounds`."""

    threads = 128
    lane_queries: int
    piece_bytes: int  # Up to 64, so that the lanes that read together use different banks.
    pieces: int  # Of a vector or a query.
    unrolled: bool  # Whether a step is so short that a loop would show.
    has_terms: bool

    def hold(self, query: View, line: View) -> Any:
        """What this lane needs of a query, from views of its pieces and of its `Line`."""
        raise NotImplementedError

    def bounds(self, queries: Sequence[Any], step: Step) -> Bounds:
        raise NotImplementedError

    @property
    def _piece(self) -> Item:
        return Item(self.piece_bytes)

    @property
    def _block_queries(self) -> int:
        return self.threads // ACROSS * self.lane_queries

    def facts(self) -> dict[str, Any]:
        return {
            **super().facts(),
            "queries_per_block": self._block_queries,
            "row_bytes": self.pieces * self.piece_bytes,
            "band": BAND,
        }

    def layout(self, arena: Arena) -> tuple[View, View]:
        """Two stages of each: one is read while the other fills."""
        return arena.take(self._piece, 2 * self.pieces * _SLOTS), arena.take(_TERMS, 2 * _SLOTS)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        queries: Pointer,  # (clouds, count, row_bytes)
        lines: Pointer,  # (clouds, count), if the kernel has terms.
        vectors: Pointer,  # (clouds, groups << group_shift, row_bytes)
        terms: Pointer,  # (clouds, groups << group_shift), if the kernel has terms.
        least: Pointer,  # (clouds, count, groups)
        count: Int32,
        groups: Int32,  # In whole bands.
        group_shift: Int32,
        spans: Int32,  # Blocks that share the same queries.
        span_bands: Int32,  # The bands of each.
    ) -> None:
        # Blocks that run together share a span, so its vectors come from memory once.
        tiles, _ = divide(count + self._block_queries - 1, self._block_queries)
        rest, tile = divide(block_index(), tiles)
        which, span = divide(rest, spans)
        ptx.touch(lines, terms)
        n = groups << group_shift
        cloud = Cloud(
            View(vectors, self._piece).row(which, Int64(n) * self.pieces),
            View(terms, _TERMS).row(which, n),
            group_shift,
        )
        first_band = span * span_bands
        end_band = minimum(first_band + span_bands, divide(groups, BAND)[0])
        band_batches, _ = divide(Int32(1) << group_shift, _STEPS)
        stages = self.layout(Arena.of_block())
        self._fetch(cloud, first_band * band_batches, stages)

        down, across = divide(lane_index(), ACROSS)
        first_row = tile * self._block_queries + warp_index() * (DOWN * self.lane_queries) + down
        rows = [first_row + i * DOWN for i in range(self.lane_queries)]
        held = [
            self.hold(View(queries, self._piece).row(it, self.pieces), View(lines, CHUNK).at(it))
            for it in (which * count + minimum(row, count - 1) for row in rows)
        ]

        output = View(least, FLOAT).row(which, Int64(count) * Int64(groups))
        for band in loop(first_band, end_band):
            minima = [Var([Float32(NAN)] * QUAD) for _ in rows]
            for batch in loop(band * band_batches, (band + 1) * band_batches):
                ptx.wait_for_copies()
                sync_block()  # This batch's stage is full, and nobody still reads the other.
                with when(batch + 1 < end_band * band_batches):
                    self._fetch(cloud, batch + 1, stages)
                for step in range(_STEPS) if self.unrolled else loop(0, _STEPS):
                    bounds = self.bounds(held, self._step(stages, batch, step))
                    for best, new in zip(minima, bounds, strict=True):
                        best.value = list(map(ptx.lower_number, best.value, new))
            for row, best in zip(rows, minima, strict=True):
                quads = output.row(row, groups).of(floats(QUAD))
                quads.set(band * ACROSS + across, best.value, row < count)

    def _stage(self, stages: tuple[View, View], batch: Int32) -> tuple[list[View], View]:
        """A batch's planes and its terms, each with a slot for each step and group."""
        pieces, terms = stages
        planes = pieces.at((batch & 1) * (self.pieces * _SLOTS))
        return [planes.at(i * _SLOTS) for i in range(self.pieces)], terms.at((batch & 1) * _SLOTS)

    def _step(self, stages: tuple[View, View], batch: Int32, step: Any) -> Step:
        planes, terms = self._stage(stages, batch)
        mine = terms.at(step * BAND).at((lane_index() & (ACROSS - 1)) * QUAD)
        return Step([plane.at(step * BAND) for plane in planes], mine)

    def _fetch(self, cloud: Cloud, batch: Int32, stages: tuple[View, View]) -> None:
        """Starts to copy a batch's vectors and terms."""
        planes, terms = self._stage(stages, batch)
        members = batch * _STEPS
        first_group = (members >> cloud.group_shift) * BAND
        first_member = members & ((Int32(1) << cloud.group_shift) - 1)

        def vector_in(slot: Int32) -> Int32:
            step, column = divide(slot, BAND)
            return ((first_group + column) << cloud.group_shift) + first_member + step

        thread = thread_index()
        piece_chunks = self.piece_bytes // CHUNK_BYTES
        if self.has_terms:
            terms.at(thread).start_copy(cloud.terms.at(vector_in(thread)), thread < _SLOTS)
        for first in range(0, _SLOTS * piece_chunks, self.threads):
            slot, chunk = divide(thread + first, piece_chunks)
            vector = cloud.vectors.row(vector_in(slot), self.pieces)
            source = vector.of(CHUNK).at(chunk).of(BYTE)
            exists = slot < _SLOTS if _SLOTS * piece_chunks < self.threads else None
            for i, plane in enumerate(planes):
                target = plane.of(CHUNK).at(thread + first)
                target.start_copy(source.at(i * self.piece_bytes), exists)
