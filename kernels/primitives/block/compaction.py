"""The one pass over a row: lists the elements that reach a bound, in index order.

    a step     | warp 0's tile           | warp 1's tile           | ...
    a tile     | lane 0's 32 | lane 1's 32 | ...      copied to shared memory, past the registers
    its hits     0010...01     0000...10              one word per lane

A running sum of the hits, over the lanes and then over the warps, gives each its place in the list.
"""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64, Uint32, cute

from kernels.encoding import INT_MAX, Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, loop, otherwise, repeat, when
from kernels.primitives.dsl.keys import group_key, reaches
from kernels.primitives.dsl.scalar import below, maximum, shift_right, unsigned_minimum
from kernels.primitives.dsl.views import CHUNK, WORD, View, raw
from kernels.primitives.warp.collective import WARP, any_lane, lane_index, sync_warp, warp_index
from kernels.primitives.warp.ends import Ends
from kernels.primitives.warp.swizzle import Swizzled

_SEGMENT = 32  # Elements per lane, so that its hits fill a word.
TILE = WARP * _SEGMENT
_TILE_SHIFT = TILE.bit_length() - 1


class List(NamedTuple):
    indices: View
    elements: View
    capacity: Int32


class Part(NamedTuple):
    """A block's share of its row: whole tiles from a chunk boundary, but for the row's two ends."""

    elements: View
    first_index: Int32
    length: Int32  # Unsigned.

    @classmethod
    def of(cls, row: View, first_index: Int32, length: Int32, team: Team) -> "Part":
        skew = row.misalignment()
        share = (shift_right(skew + length - 1, _TILE_SHIFT + team.shift) + 1) * TILE
        first, stop = (
            unsigned_minimum(it * share - skew, length) for it in (team.rank, team.rank + 1)
        )
        first = choose(team.rank == 0, Int32(0), first)
        elements = row.at(Int64(Uint32(first))).held()
        return cls(elements, first_index + first, stop - first)


@dataclass(frozen=True)
class Stream:
    fmt: Format
    threads: int
    part: Part
    tiles: View
    tallies: Meeting  # Its records' two words take turns, so that a step needs one barrier.

    def start(self) -> None:
        """Starts the first loads, which then run behind the search for a bound."""
        self._load(warp_index())

    def collect(self, bound: Int32, flip: Int32, output: List, quota: Int32) -> Int32:
        """Returns how many elements it listed, or some count over the list's capacity.

        Unless `quota` is 0, it lists only the earliest ties of the bound: that many, or a few more.
        """
        warp = warp_index()
        warps = self.threads // WARP
        first_tile, total, turn = (Var(Int32(0)) for _ in range(3))
        least, ties_left = Var(bound), Var(quota)
        with repeat(
            lambda: (first_tile.value < self._tile_count) & (total.value <= output.capacity)
        ):
            tile = first_tile.value + warp
            hits = Var(self._hits(tile, least.value, flip))
            with when(ties_left.value > 0):
                above = self._hits(tile, bound + 1, flip)
                before, ties = self._tally(hits.value ^ above, turn)
                hits.value = choose(before < ties_left.value, hits.value, above)
                ties_left.value = ties_left.value - ties
                least.value = bound + Int32(ties_left.value <= 0)
            self._list(hits.value, tile, total, turn, output)
            first_tile.value = first_tile.value + warps
        ptx.wait_for_copies()
        return total.value

    def collect_between(
        self, low: Int32, high: Int32, ceiling: Int32, has_crowd: Boolean, flip: Int32, output: List
    ) -> tuple[Int32, Int32, Int32]:
        """Lists and counts the keys from `low` to `high`. It also counts this thread's above them,
        and with `has_crowd` its ties of the key just under `low`.

        Keys over `ceiling` count as none of these. Such a ceiling needs a `flip` of 0.
        """
        warps = self.threads // WARP
        highest = INT_MAX >> self.fmt.low_bits
        total, above, crowd, turn = (Var(Int32(0)) for _ in range(4))
        for first_tile in loop(0, self._tile_count, warps):
            tile = first_tile + warp_index()
            hits, higher = Var(self._hits(tile, low, flip)), Var(Int32(0))
            with when(has_crowd):
                crowd.value += Int32(cute.arch.popc(self._hits(tile, low - 1, flip) ^ hits.value))
            with when(high != highest):
                higher.value = self._hits(tile, high + 1, flip)
                hits.value = hits.value ^ higher.value
            with when((ceiling != highest) & (tile < self._tile_count)):
                peak = group_key(self._segment(), self.fmt) >> self.fmt.low_bits
                with when(any_lane(peak > ceiling)):
                    higher.value = higher.value ^ self._hits(tile, ceiling + 1, flip)
            above.value += Int32(cute.arch.popc(higher.value))
            self._list(hits.value, tile, total, turn, output)
        return total.value, above.value, crowd.value

    def _list(self, hits: Int32, tile: Int32, total: Var, turn: Var, output: List) -> None:
        """Ends a step: appends the block's hits if they fit, and starts to load the next tiles."""
        before, count = self._tally(hits, turn)
        slot, total.value = total.value + before, total.value + count
        self._append(choose(below(total.value, output.capacity + 1), hits, 0), tile, slot, output)
        sync_warp()
        self._load(tile + self.threads // WARP)

    def _tally(self, hits: Int32, turn: Var) -> tuple[Int32, Int32]:
        """The hits of the threads before this one, and those of the whole block."""
        meeting = self.tallies.at_word(turn.value)
        turn.value = turn.value ^ 1
        (scan,) = meeting.scan(Int32(cute.arch.popc(hits)))
        return scan.before(), scan.total()

    @property
    def _skew(self) -> Int32:
        return self.part.elements.misalignment()

    @property
    def _tile_count(self) -> Int32:
        return shift_right(self._skew + self.part.length + (TILE - 1), _TILE_SHIFT)

    @property
    def _staged(self) -> Swizzled:
        return Swizzled(self.tiles.at(warp_index()), _SEGMENT * self.fmt.size)

    def _extent(self, tile: Int32) -> tuple[Int32, Int32]:
        """Where the part's elements start and stop within one of its tiles."""
        left = self._skew + self.part.length - tile * TILE
        return choose(tile == 0, self._skew, 0), choose(below(left, TILE), left, TILE)

    def _load(self, tile: Int32) -> None:
        per_chunk = self.fmt.per_chunk
        lane = lane_index()
        staged = self._staged
        with when(tile < self._tile_count):
            source = self.part.elements.aligned().row(tile, TILE)
            start, stop = self._extent(tile)
            mine = source.of(CHUNK).at(lane)
            with when(stop - start == TILE):
                for first, place in staged.across_lanes(TILE // per_chunk):
                    place.start_copy(mine.at(first))
            with otherwise():
                for first, place in staged.across_lanes(TILE // per_chunk):
                    at = (first + lane) * per_chunk
                    place.start_copy(mine.at(first), (at >= start) & (at + per_chunk <= stop))
                place, exists = Ends.of(start, stop - start, per_chunk).taken_by(lane)
                with when(exists):
                    item = raw(self.fmt.size)
                    staged.at(start + place, item)[0] = source.of(item)[start + place]

    def _segment(self) -> list[Int32]:
        places = self._staged.run(lane_index() * _SEGMENT, raw(self.fmt.size), _SEGMENT)
        return [word for place in places for word in place.of(CHUNK).get()]

    def _hits(self, tile: Int32, bound: Int32, flip: Int32) -> Int32:
        """A bit for each of this lane's elements that reaches the bound, the first one highest."""
        hits = Var(Int32(0))
        mine = lane_index() * _SEGMENT
        with when(tile < self._tile_count):
            ptx.wait_for_copies()
            sync_warp()
            elements = self._segment()
            if self.fmt.size == 2:
                elements = [half for word in elements for half in (word << 16, word)]
            found = Int32(0)
            passes = reaches(bound << self.fmt.low_bits, flip)
            for i, element in enumerate(elements):
                found = ptx.add_where(passes(element), found, 1 << (_SEGMENT - 1 - i))
            hits.value = found
            with when((tile == 0) | (tile == self._tile_count - 1)):
                first, stop = (ptx.ones_after(maximum(end - mine, 0)) for end in self._extent(tile))
                hits.value = found & first & ~stop
        return hits.value

    def _append(self, hits: Int32, tile: Int32, slot: Int32, output: List) -> None:
        item = raw(self.fmt.size)
        mine = lane_index() * _SEGMENT
        last_index = self.part.first_index - self._skew + tile * TILE + mine + (_SEGMENT - 1)
        # Tiles start on a line, so an XOR steps back from the lane's last element as well.
        last = self._staged.at(mine + (_SEGMENT - 1), item).address
        left = Var(hits)
        places = Var([view.at(slot).address for view in (output.elements, output.indices)])
        with repeat(lambda: left.value != 0):
            back = ptx.highest_bit(left.value)
            element_at, index_at = places.value
            View(element_at, item)[0] = View(last ^ (back * item.size), item).get()
            View(index_at, WORD)[0] = last_index - back
            left.value = left.value ^ (Int32(1) << back)
            places.value = [element_at + item.size, index_at + WORD.size]
