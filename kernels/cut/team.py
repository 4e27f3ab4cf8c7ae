"""The blocks that share a row: a cluster, whose blocks can read one another's shared memory."""

from typing import NamedTuple

from cutlass import Int32, cute

from kernels.device import ptx
from kernels.device.collective import sync_block
from kernels.device.flow import choose, when
from kernels.device.views import View

MOST_BLOCKS = 16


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
        ranks = [self.rank ^ i for i in range(1, MOST_BLOCKS)]  # So no two ask one block at once.
        terms = [
            ptx.load_from_block(word.address, it, i < self.size) for i, it in enumerate(ranks, 1)
        ]
        total, earlier = word.get(), Int32(0)
        for bit in range(MOST_BLOCKS.bit_length() - 1):  # The ranks that first differ in this bit.
            half = sum(terms[(1 << bit) - 1 : (2 << bit) - 1], Int32(0))
            total, earlier = total + half, earlier + choose(self.rank & (1 << bit) != 0, half, 0)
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
