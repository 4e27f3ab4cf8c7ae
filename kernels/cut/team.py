"""The blocks that share a row: a cluster, whose blocks can read one another's shared memory."""

from typing import NamedTuple

from cutlass import Int32, cute

from kernels.device import ptx
from kernels.device.collective import sync_block
from kernels.device.flow import Vars, choose, when
from kernels.device.views import View

_MOST_SHIFT = 4  # A cluster has at most 16 blocks.


class Team(NamedTuple):
    rank: Int32
    shift: Int32  # The team has 2**shift blocks.
    can_be_several: bool  # False on an architecture with no clusters.

    @property
    def size(self) -> Int32:
        return Int32(1) << self.shift

    def meet(self) -> None:
        """A barrier, after which each block sees what the others wrote to their shared memory."""
        sync_block()
        if self.can_be_several:
            with when(self.size > 1):
                ptx.sync_cluster()

    def add_up(self, word: View) -> tuple[Int32, Int32]:
        """The sum of this shared word over the team, and over the blocks before this one."""
        if not self.can_be_several:
            return word.get(), Int32(0)

        def others(bit: int) -> Int32:
            """Those whose rank first differs in this bit. No two blocks ask one at once."""
            terms = [
                ptx.load_from_block(word.address, self.rank ^ i, self.shift > bit)
                for i in range(1 << bit, 2 << bit)
            ]
            return sum(terms[1:], terms[0])

        halves = Vars([Int32(0)] * _MOST_SHIFT)
        for shifts in ((1, 2), (3,), (4,)):  # A small team skips the loads that it does not need.
            with when((self.shift >= shifts[0]) & (self.shift <= shifts[-1])):
                halves.values = [
                    others(bit) if bit < shifts[-1] else Int32(0) for bit in range(_MOST_SHIFT)
                ]
        total = sum(halves.values, word.get())
        earlier = sum(
            (choose(self.rank & (1 << bit) != 0, it, 0) for bit, it in enumerate(halves.values)),
            Int32(0),
        )
        return total, earlier

    def finish_reading(self) -> None:
        if self.can_be_several:
            with when(self.size > 1):
                cute.arch.cluster_arrive_relaxed()

    def wait_for_readers(self) -> None:
        """Call last: a block's shared memory must outlive the others' reads."""
        if self.can_be_several:
            with when(self.size > 1):
                cute.arch.cluster_wait()
