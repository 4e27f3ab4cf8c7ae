"""Unsorted top-k: find the cut between winners and losers, and write the winners in index order.

    row       3 9 1 4 2 0 7 1 7 8 2 6 4 7 0 3        k = 4
    sample      9     2     1       4                suggests a bound of 4
    list        9   4     7   7 8   6 4 7            what reaches the bound, in index order
    cut       7, and two of its ties                 from histograms of the list
    winners     9         7   7 8

Why it is exact. If the list holds at least k elements and has dropped none that reach the bound,
the k-th is in it. Everything above the k-th key wins, and so do the earliest of its ties. The
sample decides only the time: when its bound lists too few elements or too many, the same search and
the same writing run on the row itself, which needs no list.

A row belongs to a team: one block, or a cluster. Each block takes a contiguous part of the row and
keeps its own list, and the team adds up its histograms.
"""

from typing import Any, NamedTuple

from cutlass import Int32, Int64, cute

from kernels.cut import CutSpec
from kernels.cut.search import Search
from kernels.cut.sources import Run, Sample
from kernels.cut.stream import TILE, List, Part, Stream
from kernels.cut.team import MOST_BLOCKS, Team
from kernels.cut.winners import Output
from kernels.device.collective import WARP, sync_block
from kernels.device.flow import Vars, choose, when
from kernels.device.kernel import Kernel, Pointer
from kernels.device.layout import Arena
from kernels.device.ranges import Ranges
from kernels.device.scalar import block_index, divide
from kernels.device.views import WORD, Item, View, element, raw, words
from kernels.encoding import Format

_LIST_LOADS, _ROW_LOADS = 4, 8  # Elements that a thread has in flight: more waste a last batch.
_SAMPLE_SLACK_SHIFT = 3  # The bound may pass an eighth more of the sample, which saves a pass.


class Shared(NamedTuple):
    tiles: View  # One per warp.
    search: Search
    tallies: View  # Two words per warp.
    list: List


class Cut(Kernel):
    def __init__(self, spec: CutSpec, fmt: Format) -> None:
        self.fmt, self.threads, self.resident_blocks = fmt, spec.threads, 1024 // spec.threads

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "tile": TILE, "most_cluster": MOST_BLOCKS}

    def layout(self, arena: Arena, capacity: Int32) -> Shared:
        tiles = arena.take(Item(TILE * self.fmt.size), self.threads // WARP)
        search, tallies = Search.take(arena, self.fmt, self.threads), arena.take(words(2), WARP)
        listed = List(
            arena.take(WORD, capacity), arena.take(raw(self.fmt.size), capacity), capacity
        )
        return Shared(tiles, search, tallies, listed)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        values: Pointer,  # (rows, k), or 0 if nothing reads them
        indices: Pointer,  # (rows, k)
        n: Int64,
        k: Int32,
        smallest: Int32,
        missing: Int32,  # The value of a winner that a short range lacks.
        cluster: Int32,  # Blocks per row.
        capacity: Int32,  # Of each block's list.
        sample_shift: Int32,  # The sample is one part in 2**sample_shift of the row.
        sample_rank: Int32,  # The bound is this far down the sample.
        ahead: Int32,  # Tiles between a load and its prefetch, or 0.
    ) -> None:
        fmt, item = self.fmt, element(self.fmt)
        row_index, rank = divide(block_index(), cluster)
        team = Team(rank, cluster, self.has_clusters)
        first, length = Ranges(starts, lengths, n).of(row_index)
        row = View(x, item).row(row_index, n).at(first)
        rows = View(values, item).row(row_index, k), View(indices, WORD).row(row_index, k)
        output = Output(*rows, values != 0, self.threads)

        with when(length <= Int64(k)):
            output.write_all(row, first, Int32(length), k, missing, team)
        with when(length > Int64(k)):
            shared, flip = self.layout(Arena.of_block(held=True), capacity), smallest * fmt.signs
            search, part = shared.search.started(), Part.of(row, first, length, team)
            stream = Stream(fmt, self.threads, part, shared.tiles, shared.tallies, ahead)
            stream.start()
            sync_block()

            sample = Sample.of(fmt, self.threads, row, length, sample_shift, flip)
            bound, shift = self.estimate(search, sample, sample_rank)
            count = stream.collect(bound, flip, shared.list)
            sync_block()

            overflowed = count > capacity
            count = choose(overflowed, Int32(0), count)
            listed = Run(fmt, self.threads, shared.list.elements.of(item), count, flip, _LIST_LOADS)
            cut = search.run(listed.keys, k, team, start=(bound, shift), spoiled=overflowed)
            with when(cut.found):
                output.write(listed, shared.list.indices.get, cut, shared.tallies)
            with when(~cut.found):
                whole = Run(fmt, self.threads, part.elements, part.length, flip, _ROW_LOADS)
                cut = search.run(whole.keys, k, team)
                output.write(whole, lambda i, _: part.first_index + i, cut, shared.tallies)
            team.part()

    def estimate(self, search: Search, sample: Sample, rank: Int32) -> list[Int32]:
        """A key that a little over k elements reach, and a bin width that suits those above it.

        Every block of a team takes the same sample, so they agree without a word.
        """
        start = Vars(search.everything)
        with when(sample.size > rank):
            cut = search.run(sample.keys, rank, slack=rank >> _SAMPLE_SLACK_SHIFT)
            start.values = [cut.low, cut.shift]
        return start.values
