"""Writes a row's winners in index order, where a cluster's blocks have listed alternate stripes.

    stripes             | block 0 | block 1 | block 0 | block 1 |
    their winners            2         3         1         4
    other blocks' before     0         2         3         3          by a prefix sum over rounds

A winner's slot is the number of winners before it in its own list, plus those of the other blocks
before its stripe. Ties of the k-th are counted apart, because only the earliest of them win.
"""

from dataclasses import replace

from cutlass import Boolean, Int32, Int64

from kernels.primitives.block.cluster import Cluster
from kernels.primitives.block.compaction import TILE, Compactor, List, Partition, Stripes
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl.flow import Var, choose, when
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import wait_for_copies
from kernels.primitives.dsl.scalar import below, bit_length, count, divide, unsigned_minimum
from kernels.primitives.dsl.threads import sync_block, sync_warp, thread_index
from kernels.primitives.dsl.views import WIDE, WORD, View, words
from kernels.primitives.select.radix import State
from kernels.primitives.select.sources import Entry, Row, Run
from kernels.primitives.warp.collective import reduce_warp
from kernels.topk.radix.winners import Output, number

_ROUNDS = 256  # At most. Each takes a thread, and more would make the stripes of long rows finer.
_PAIR = words(2)  # The keys above the k-th, and its ties.


def deal(row: Row, cluster: Cluster) -> Stripes:
    """The finest stripes whose rounds cover the row and any skew."""
    tiles, _ = divide(row.length + (TILE - 1), TILE)
    shift = bit_length(divide(tiles >> cluster.shift, _ROUNDS)[0])
    return Stripes(Partition(row.elements, row.first, row.length), cluster, shift)


def by_stripes(compactor: Compactor, stripes: Stripes) -> Compactor:
    """Makes a compactor drop what it has prefetched, and prefetch its stripes."""
    wait_for_copies()
    sync_warp()
    compactor = replace(compactor, partition=stripes.row, tile=stripes.tile)
    compactor.prefetch()
    return compactor


def write(
    output: Output,
    run: Run,
    listed: List,
    kth: State,
    stripes: Stripes,
    cluster: Cluster,
    space: View,  # Shared memory that the block has finished with.
) -> None:
    arena = Arena(space.address)
    own, others = arena.take(WIDE, _ROUNDS + 1, whole_chunks=True), arena.take(WIDE, _ROUNDS)
    by_round, by_warp = (BlockScan.take(arena, it, 2) for it in (_ROUNDS, output.threads))

    def classify(entry: Entry) -> tuple[Boolean, Boolean, Int32]:
        key = run.order.key(entry.element) >> run.fmt.low_bits
        index = listed.indices.get(entry.offset, entry.real)
        return entry.real & (key > kth.high), entry.real & kth.holds(key), index

    # Count the block's winners and ties in each round, and this thread's in all.
    own.set(thread_index(), Int64(0), thread_index() < _ROUNDS)
    sync_block()
    above, ties = Var(Int32(0)), Var(Int32(0))
    for batch in run.in_order():
        for is_above, is_tie, index in map(classify, batch):
            word = 2 * stripes.round_of(index) + Int32(is_tie)
            own.of(WORD).increment(choose(is_above | is_tie, word, 2 * _ROUNDS))
            above.value, ties.value = count([is_above], above.value), count([is_tie], ties.value)

    _sum_other_blocks(own, others, cluster, by_round)
    before = by_warp.before_warp(*(reduce_warp(it.value, "add") for it in (above, ties)))
    above.value, ties.value = before

    for batch in run.in_order():
        for entry, (is_above, is_tie, index) in zip(batch, map(classify, batch), strict=True):
            theirs = others.of(_PAIR).get(stripes.round_of(index), entry.real)
            ties_before = number(is_tie, ties) + theirs[1]
            slot = number(is_above, above) + theirs[0] + unsigned_minimum(ties_before, kth.need)
            wins = ~output.is_mask & (is_above | (is_tie & below(ties_before, kth.need)))
            output.indices.set(slot, index, wins)
            output.values.set(slot, entry.element, wins & output.wants_values)
            with when(output.is_mask & is_tie & (ties_before == kth.need - 1)):
                output.threshold[0] = [kth.low, index]


def _sum_other_blocks(own: View, others: View, cluster: Cluster, scanner: BlockScan) -> None:
    """Both counts of a pair go through the sums as one wide integer."""
    has_round = thread_index() < _ROUNDS
    cluster.sync()
    sums = Var([Int64(0)] * 2)
    with when(has_round):
        total, earlier = cluster.add_up(own.at(thread_index()))
        sums.value = [total - own[thread_index()], earlier]
    cluster.finish_reading()
    in_round, earlier = sums.value
    (scan,) = scanner.scan(in_round, among=has_round)
    with when(has_round):
        others[thread_index()] = scan.before() + earlier
