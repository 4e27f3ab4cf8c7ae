"""The blocks that work on one row. Those of a cluster can read one another's shared memory."""

from dataclasses import dataclass
from typing import Any, Self

from cutlass import Boolean, Int32, cute

from kernels.encoding import CHUNK_BYTES
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.threads import block_index, sync_block, thread_index
from kernels.primitives.dsl.views import View

_MOST_SHIFT = 4  # A cluster has at most 16 blocks.


@dataclass(frozen=True)
class RowSplit:
    """A row's 2**shift blocks, which need not be a cluster."""

    rank: Int32
    shift: Int32

    @classmethod
    def of_block(cls, shift: Int32, **more: bool) -> tuple[Int32, Self]:
        """This block's row, and that row's blocks."""
        row = block_index() >> shift
        return row, cls(block_index() - (row << shift), shift, **more)

    @property
    def size(self) -> Int32:
        return Int32(1) << self.shift

    @property
    def leads(self) -> Boolean:
        """It holds in one thread of the row."""
        return (thread_index() | self.rank) == 0


@dataclass(frozen=True)
class Cluster(RowSplit):
    is_supported: bool  # On an architecture with no clusters, the size is 1.

    def sync(self) -> None:
        """A barrier, after which each block sees what the others wrote to their shared memory."""
        sync_block()
        if self.is_supported:
            with when(self.size > 1):
                ptx.sync_cluster()

    def read(self, view: View, rank: Int32, where: Boolean) -> Any:
        """A shared item of any block of the cluster, or 0."""
        if not self.is_supported:
            return view.get(0, where, 0)
        size = min(view.item.size, CHUNK_BYTES)
        chunks = [ptx.load_from_block(address, size, rank, where) for address in view.chunks()]
        return view.item.from_words([word for chunk in chunks for word in chunk])

    def add_up(self, integer: View) -> tuple[Any, Any]:
        """The sum of this shared integer over the cluster, and over the blocks before this one."""
        mine = integer.get()
        zero = type(mine)(0)
        if not self.is_supported:
            return mine, zero

        def others(bit: int) -> Any:
            """Those whose rank first differs in this bit. No two blocks ask one at once."""
            ranks = (self.rank ^ i for i in range(1 << bit, 2 << bit))
            return sum((self.read(integer, rank, self.shift > bit) for rank in ranks), zero)

        halves = Var([zero] * _MOST_SHIFT)
        for shifts in (
            (1, 2),
            (3,),
            (4,),
        ):  # A small cluster skips the loads that it does not need.
            with when((self.shift >= shifts[0]) & (self.shift <= shifts[-1])):
                halves.value = [others(i) if i < shifts[-1] else zero for i in range(_MOST_SHIFT)]
        earlier = (choose(self.rank & (1 << i) != 0, it, 0) for i, it in enumerate(halves.value))
        return sum(halves.value, mine), sum(earlier, zero)

    def finish_reading(self) -> None:
        """Says that this block will read no other block's shared memory again."""
        if self.is_supported:
            with when(self.size > 1):
                cute.arch.cluster_arrive_relaxed()

    def wait_for_readers(self) -> None:
        """Call last: a block's shared memory must outlive the others' reads."""
        if self.is_supported:
            with when(self.size > 1):
                cute.arch.cluster_wait()
