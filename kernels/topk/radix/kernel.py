"""Unsorted top-k: find the cut between winners and losers, and write the winners in index order.

    row       3 9 1 4 2 0 7 1 7 8 2 6 4 7 0 3        k = 4
    sample      9     2     1       4                suggests a bound of 4
    list        9   4     7   7 8   6 4 7            what reaches the bound, in index order
    cut       7, and two of its ties                 from histograms of the list
    winners     9         7   7 8

Why it is exact. If the list holds at least k elements and has dropped none that reach the bound,
the k-th is in it. Everything above the k-th key wins, and so do the earliest of its ties. The
sample decides only the time. If it lists too few elements or too many, a better sample follows, and
then the same search and writing run on the row itself. They do so from the start if k is over two
fifths of the row. Where the bound has many ties, only the earliest can win and are listed.

A row belongs to a team: one block, or a cluster. Each block takes a contiguous part of the row and
keeps its own list, and the team adds up its histograms. giant.py spreads a row over more blocks
than a cluster has.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from kernels.encoding import Format
from kernels.primitives.block.cluster import Team
from kernels.primitives.block.compaction import TILE, List, Part, Stream
from kernels.primitives.block.reduce import Meeting
from kernels.primitives.dsl.flow import Var, choose, otherwise, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import touch
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import below
from kernels.primitives.dsl.views import WORD, Item, View, element, raw
from kernels.primitives.select.bound import FACTS, Bound, Shortlist
from kernels.primitives.select.radix import Found, Search
from kernels.primitives.select.sources import Run
from kernels.primitives.warp.collective import WARP, sync_block
from kernels.topk.radix import RadixMaskSpec, RadixSpec
from kernels.topk.radix.row import Row
from kernels.topk.radix.winners import Output


class Shared(NamedTuple):
    tiles: View  # One per warp.
    search: Search
    tallies: Meeting
    peaks: Meeting
    list: List


class RadixRows(Kernel):
    def __init__(self, spec: RadixSpec, fmt: Format) -> None:
        self.fmt, self.threads = fmt, spec.threads
        self.resident_blocks = 1024 // spec.threads
        self.writes_edges = isinstance(spec, RadixMaskSpec)

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), **FACTS}

    def layout(self, arena: Arena, capacity: Int32) -> Shared:
        tiles = arena.take(Item(TILE * self.fmt.size), self.threads // WARP)
        search = Search.take(arena, self.fmt, self.threads)
        tallies, peaks = Meeting.take(arena, self.threads, 2), Meeting.take(arena, self.threads)
        listed = List(
            arena.take(WORD, capacity), arena.take(raw(self.fmt.size), capacity), capacity
        )
        return Shared(tiles, search, tallies, peaks, listed)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n)
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        ks: Pointer,  # (rows,): each row's own k, or 0
        values: Pointer,  # (rows, k), or 0 if nothing reads them
        indices: Pointer,  # (rows, k)
        thresholds: Pointer,  # (rows, 2), in place of those two; or 0
        n: Int64,
        k: Int32,
        smallest: Int32,
        missing: Int32,  # The value of a winner that a short range lacks.
        team_shift: Int32,  # A row has 2**team_shift blocks.
        capacity: Int32,  # Of each block's list: a multiple of four.
        most_listed: Int32,  # The largest k whose list should fit.
        sample_shift: Int32,  # The sample is one part in 2**sample_shift of the row.
    ) -> None:
        row_index, team = Team.of_block(team_shift, self.has_clusters)
        row = Row.of(self.fmt, x, row_index, Ranges(starts, lengths, n), smallest)
        output = Output.of(self.fmt, self.threads, row_index, k, values, indices, thresholds)
        output = output._replace(wants_edge=Boolean(self.writes_edges))
        if self.writes_edges:
            k = View(ks, WORD).get(row_index, ks != 0, k)
        touch(ks, values, indices, thresholds, missing)  # Each of the two kernels reads only some.

        with when(~row.needs_search(k)):
            output.write_without_search(self.fmt, row, k, missing, team)
        with otherwise():
            shared = self.layout(Arena.of_block(held=True), capacity)
            shared = shared._replace(search=shared.search.started())
            part = row.part(team)
            listed = Var(Boolean(False))
            worth_listing = below(k + (k >> 1), row.length - k)  # k is under two fifths of the row.
            with when(worth_listing & (k <= most_listed)):
                cut, run = self.search_list(shared, row, part, k, team, sample_shift)
                listed.value = cut.found
                with when(cut.found):
                    team.finish_reading()
                    output.write(run, shared.list.indices.get, cut, shared.tallies)
            with when(~listed.value):
                run = Run.share(self.fmt, self.threads, part.elements, part.length, row.flip)
                sync_block()
                cut = shared.search.run(run.keys, k, team)
                team.finish_reading()
                output.write(run, lambda place, _: part.first_index + place, cut, shared.tallies)
            team.wait_for_readers()

    def search_list(
        self, shared: Shared, row: Row, part: Part, k: Int32, team: Team, sample_shift: Int32
    ) -> tuple[Found, Run]:
        def in_list(count: Int32) -> Run:
            elements = shared.list.elements.of(element(self.fmt))
            return Run.share(self.fmt, self.threads, elements, count, row.flip)

        def settle(count: Int32, bound: Bound) -> tuple[Found, Int32]:
            sync_block()
            spoiled = count > shared.list.capacity
            keys = in_list(choose(spoiled, Int32(0), count)).keys
            return shared.search.run(keys, k, team, start=bound.start, spoiled=spoiled), count

        stream = Stream(self.fmt, self.threads, part, shared.tiles, shared.tallies)
        shortlist = Shortlist(
            shared.search, stream, row.elements, row.length, row.flip, shared.peaks, shared.list
        )
        cut, count = shortlist.collect(k, sample_shift, team, settle)
        return cut, in_list(count)
