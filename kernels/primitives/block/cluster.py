"""The blocks that share a row: a cluster, whose blocks can read one another's shared memory."""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, cute

from kernels.encoding import CHUNK_BYTES
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.scalar import block_index
from kernels.primitives.dsl.views import View
from kernels.primitives.warp.collective import sync_block

_MOST_SHIFT = 4  # A cluster has at most 16 blocks.


class Team(NamedTuple):
    rank: Int32
    shift: Int32  # The team has 2**shift blocks.
    can_be_several: bool  # False on an architecture with no clusters.

    @classmethod
    def of_block(cls, shift: Int32, can_be_several: bool) -> tuple[Int32, "Team"]:
        """This block's row, and its team."""
        row = block_index() >> shift
        return row, cls(block_index() - (row << shift), shift, can_be_several)

    @property
    def size(self) -> Int32:
        return Int32(1) << self.shift

    def meet(self) -> None:
        """A barrier, after which each block sees what the others wrote to their shared memory."""
        sync_block()
        if self.can_be_several:
            with when(self.size > 1):
                ptx.sync_cluster()

    def read(self, view: View, rank: Int32, where: Boolean) -> Any:
        """A shared item of any block of the team, or 0."""
        if not self.can_be_several:
            return view.get(0, where, 0)
        size = min(view.item.size, CHUNK_BYTES)
        chunks = [ptx.load_from_block(address, size, rank, where) for address in view.chunks()]
        return view.item.from_words([word for chunk in chunks for word in chunk])

    def add_up(self, integer: View) -> tuple[Any, Any]:
        """The sum of this shared integer over the team, and over the blocks before this one."""
        mine = integer.get()
        zero = type(mine)(0)
        if not self.can_be_several:
            return mine, zero

        def others(bit: int) -> Any:
            """Those whose rank first differs in this bit. No two blocks ask one at once."""
            ranks = (self.rank ^ i for i in range(1 << bit, 2 << bit))
            return sum((self.read(integer, rank, self.shift > bit) for rank in ranks), zero)

        halves = Var([zero] * _MOST_SHIFT)
        for shifts in ((1, 2), (3,), (4,)):  # A small team skips the loads that it does not need.
            with when((self.shift >= shifts[0]) & (self.shift <= shifts[-1])):
                halves.value = [others(i) if i < shifts[-1] else zero for i in range(_MOST_SHIFT)]
        earlier = (choose(self.rank & (1 << i) != 0, it, 0) for i, it in enumerate(halves.value))
        return sum(halves.value, mine), sum(earlier, zero)

    def finish_reading(self) -> None:
        if self.can_be_several:
            with when(self.size > 1):
                cute.arch.cluster_arrive_relaxed()

    def wait_for_readers(self) -> None:
        """Call last: a block's shared memory must outlive the others' reads."""
        if self.can_be_several:
            with when(self.size > 1):
                cute.arch.cluster_wait()
