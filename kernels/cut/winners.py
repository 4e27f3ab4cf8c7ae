"""Writes a row's winners in index order."""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from kernels.cut.search import Found
from kernels.cut.sources import Entry, Run
from kernels.cut.team import Team
from kernels.device.collective import lane_index, reduce_warp, sync_block, warp_index
from kernels.device.flow import Vars, choose, loop
from kernels.device.ptx import add_where
from kernels.device.scalar import below, thread_index, unsigned_minimum
from kernels.device.views import View


class Output(NamedTuple):
    values: View
    indices: View
    wants_values: Boolean
    threads: int

    def write_all(
        self, row: View, first: Int32, length: Int32, k: Int32, missing: Int32, team: Team
    ) -> None:
        """For a range of at most k elements, which all win."""
        for slot in loop(team.rank * self.threads + thread_index(), k, team.size * self.threads):
            real = slot < length
            self.indices[slot] = choose(real, first + slot, -1)
            value = choose(real, row.get(slot, real & self.wants_values), missing)
            self.values.set(slot, value, self.wants_values)

    def write(
        self, run: Run, index_of: Callable[[Int32, Boolean], Int32], cut: Found, tallies: View
    ) -> None:
        """A winner's slot is the number of winners before it: those above the cut, and ties."""

        def kinds(entry: Entry) -> list[Boolean]:
            above = entry.real & (entry.key > cut.high)
            return [above, entry.real & (entry.key >= cut.low) & ~above]

        mine, lane, warp = Vars([Int32(0)] * 2), lane_index(), warp_index()
        for entry in run.entries():
            mine.values = [
                add_where(*pair, 1) for pair in zip(kinds(entry), mine.values, strict=True)
            ]
        tallies.set(warp, [reduce_warp(count, "add") for count in mine.values], lane == 0)
        sync_block()
        above, ties = (reduce_warp(count, "add") for count in tallies.get(lane, lane < warp, 0))

        passed = Vars([cut.above_before + above, cut.inside_before + ties])
        earlier_lanes = (Int32(1) << lane) - 1
        for entry in run.entries():
            is_above, is_tie = kinds(entry)
            votes = [Int32(cute.arch.vote_ballot_sync(kind)) for kind in (is_above, is_tie)]
            pairs = list(zip(passed.values, votes, strict=True))
            above, ties = (count + Int32(cute.arch.popc(it & earlier_lanes)) for count, it in pairs)
            passed.values = [count + Int32(cute.arch.popc(it)) for count, it in pairs]
            wins, slot = (
                is_above | (is_tie & below(ties, cut.need)),
                above + unsigned_minimum(ties, cut.need),
            )
            self.indices.set(slot, index_of(entry.place, wins), wins)
            self.values.set(slot, entry.element, wins & self.wants_values)
