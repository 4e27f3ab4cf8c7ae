"""Writes the winners of a warp's short rows, which its lanes hold a few each."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, cute

from kernels.encoding import CHUNK_BYTES
from kernels.primitives.dsl.flow import choose, loop, when
from kernels.primitives.dsl.scalar import divide
from kernels.primitives.dsl.threads import WARP, lane_index, sync_warp
from kernels.primitives.dsl.views import CHUNK, WORD, View, packed, raw
from kernels.primitives.warp.swizzle import Swizzled

_MOST_PACKING_LANES = 4  # Per row. More leave a warp too few rows to fill whole chunks.
_LEAST_BY_CHUNK = 6  # Winners per lane. With fewer, other ways cost little even at their worst.


class Output(NamedTuple):
    rows: View  # In global memory.
    mine: list[Int32]

    @property
    def lane_bytes(self) -> int:
        return len(self.mine) * self.rows.item.size


Staged = Sequence[tuple[Output, Swizzled]]


def staging_bytes(slots: int) -> int:
    """The shared memory that `store_winners` takes for two outputs."""
    return 2 * WARP * slots * WORD.size


def store_winners(
    outputs: Sequence[Output], capacity: int, rows: Int32, k: Int32, staging: View
) -> None:
    """Writes the first k of each row's `capacity` winners, so that adjacent lanes store adjacent
    bytes. Where the registers are not laid out like that, they pass through `staging`.
    """
    lane = lane_index()
    slots = len(outputs[0].mine)
    staged = [
        (output, Swizzled(staging.of(WORD).at(i * WARP * slots), output.lane_bytes))
        for i, output in enumerate(outputs)
    ]
    whole = Boolean(False)
    if slots.bit_count() == 1:  # Or else a lane's winners do not divide into chunks.
        whole = k == capacity
        with when(whole):
            _store_whole(staged, rows * (capacity // slots))
    per_chunk = CHUNK_BYTES // min(it.rows.item.size for it in outputs)
    if slots >= _LEAST_BY_CHUNK and capacity % per_chunk == 0:
        by_chunk = ~whole & (k & (per_chunk - 1) == 0)
        with when(by_chunk):
            _store_by_chunk(staged, capacity, rows, k)
        whole |= by_chunk
    with when(~whole):
        if slots == 1:
            row, rank = divide(lane, capacity)
            for output in outputs:
                output.rows.set(row * k + rank, output.mine[0], (row < rows) & (rank < k))
        elif capacity // slots <= _MOST_PACKING_LANES:
            _store_packed(staged, capacity, rows, k)
        else:
            _store_one_by_one(staged, capacity, rows, k)


def _store_whole(staged: Staged, real_lanes: Int32) -> None:
    lane = lane_index()
    _stage([pair for pair in staged if pair[0].lane_bytes > CHUNK_BYTES])
    for output, layout in staged:
        if output.lane_bytes <= CHUNK_BYTES:
            by_lane = output.rows.of(packed(output.rows.item, len(output.mine)))
            by_lane.set(lane, output.mine, lane < real_lanes)
            continue
        lane_chunks = output.lane_bytes // CHUNK_BYTES
        mine = output.rows.of(CHUNK).at(lane)
        for first, chunk_at in layout.across_lanes(WARP * lane_chunks):
            mine.set(first, chunk_at.get(), first + lane < real_lanes * lane_chunks)


def _store_by_chunk(staged: Staged, capacity: int, rows: Int32, k: Int32) -> None:
    """For a k of whole chunks, at which packed rows would start in the same few banks."""
    _stage(staged)
    for output, layout in staged:
        per_chunk = CHUNK_BYTES // output.rows.item.size
        width, _ = divide(k, per_chunk)
        per_row = cute.arch.rcp_approx(Float32(width))
        for chunk in loop(lane_index(), rows * width, WARP):
            row = Int32((Float32(chunk) + 0.5) * per_row)
            found = layout.at(chunk + row * (capacity // per_chunk - width), CHUNK).get()
            output.rows.of(CHUNK)[chunk] = found


def _store_packed(staged: Staged, capacity: int, rows: Int32, k: Int32) -> None:
    """Lays the winners out as they will lie in memory, where they start on a chunk boundary."""
    lane = lane_index()
    slots = len(staged[0][0].mine)
    row, first = divide(lane * slots, capacity)
    sync_warp()
    for output, layout in staged:
        mine = layout.memory.of(output.rows.item).at(row * k + first)
        for i, winner in enumerate(output.mine):
            mine.set(i, winner, i < k - first)
    sync_warp()
    for output, layout in staged:
        item = raw(output.rows.item.size)
        total = rows * k
        whole, _ = divide(total * item.size, CHUNK_BYTES)
        source = layout.memory.of(CHUNK).at(lane)
        target = output.rows.of(CHUNK).at(lane).held()
        for step in range(0, WARP * output.lane_bytes // CHUNK_BYTES, WARP):
            with when(step < whole - lane):
                target[step] = source[step]
        rest = whole * (CHUNK_BYTES // item.size) + lane
        with when(rest < total):
            output.rows.of(item)[rest] = layout.memory.of(item)[rest]


def _store_one_by_one(staged: Staged, capacity: int, rows: Int32, k: Int32) -> None:
    _stage(staged)
    width = math.gcd(capacity, WARP)  # This many adjacent lanes store one row's ranks.
    my_row, my_rank = divide(lane_index(), width)
    for first_row in range(0, WARP * len(staged[0][0].mine) // capacity, WARP // width):
        row = first_row + my_row
        left = choose(row < rows, k - my_rank, 0)
        for output, layout in staged:
            item = raw(output.rows.item.size)
            target = output.rows.of(item).at(row * k + my_rank).held()
            for first in range(0, capacity, width):
                slot = row * capacity + my_rank + first
                target.set(first, layout.at(slot, item).get(), first < left)


def _stage(staged: Staged) -> None:
    if not staged:
        return
    sync_warp()
    for output, layout in staged:
        item = output.rows.item
        slots = len(output.mine)
        step = math.gcd(CHUNK_BYTES // item.size, slots)
        for i, chunk_at in enumerate(layout.run(lane_index() * slots, item, slots, step)):
            chunk_at.of(packed(item, step))[0] = output.mine[i * step : (i + 1) * step]
    sync_warp()
