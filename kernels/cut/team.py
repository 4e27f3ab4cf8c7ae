"""The blocks that share a row: a cluster, whose blocks can read one another's shared memory."""

from typing import NamedTuple

from cutlass import Int32, cute

from kernels.device import ptx
from kernels.device.collective import sync_block
from kernels.device.flow import when
from kernels.device.views import View

MOST_BLOCKS = 16


class Team(NamedTuple):
    rank: Int32
    size: Int32
    can_be_several: bool  # False on an architecture with no clusters.

    def meet(self) -> None:
        """A barrier, after which each block sees what the others wrote to their shared memory."""
        sync_block()
        if self.can_be_several:
            with when(self.size > 1):
                ptx.sync_cluster()

    def gather(self, word: View) -> list[Int32]:
        """This shared word in each block, and then zeros."""
        ranks = map(Int32, range(MOST_BLOCKS))
        return [ptx.load_from_block(word.address, rank, rank < self.size) for rank in ranks]

    def part(self) -> None:
        """Call last: a block's shared memory must outlive the others' reads."""
        if self.can_be_several:
            with when(self.size > 1):
                cute.arch.cluster_arrive_relaxed()
                cute.arch.cluster_wait()
