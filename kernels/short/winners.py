"""Writes the winners of a warp's short rows, which its lanes hold a few each."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32

from kernels.device.collective import WARP, lane_index, sync_warp
from kernels.device.flow import when
from kernels.device.scalar import divide
from kernels.device.swizzle import Swizzled
from kernels.device.views import CHUNK, WORD, View, packed, raw
from kernels.encoding import CHUNK_BYTES


class Output(NamedTuple):
    rows: View  # In global memory.
    mine: list[Int32]

    @property
    def lane_bytes(self) -> int:
        return len(self.mine) * self.rows.item.size


def staging_bytes(slots: int) -> int:
    """The shared memory that `store_winners` takes for two outputs."""
    return 2 * WARP * slots * WORD.size


def store_winners(
    outputs: Sequence[Output], capacity: int, rows: Int32, k: Int32, staging: View
) -> None:
    """Writes the first k of each row's `capacity` winners, so that adjacent lanes store adjacent
    bytes. Where the registers are not laid out that way, they pass through `staging`.
    """
    lane, slots = lane_index(), len(outputs[0].mine)
    staged = [
        (output, Swizzled(staging.of(WORD).at(i * WARP * slots), output.lane_bytes))
        for i, output in enumerate(outputs)
    ]
    with when(k == capacity):
        _stage([pair for pair in staged if pair[0].lane_bytes > CHUNK_BYTES])
        real_lanes = rows * (capacity // slots)
        for output, layout in staged:
            if output.lane_bytes <= CHUNK_BYTES:
                by_lane = output.rows.of(packed(output.rows.item, slots))
                by_lane.set(lane, output.mine, lane < real_lanes)
                continue
            lane_chunks, mine = output.lane_bytes // CHUNK_BYTES, output.rows.of(CHUNK).at(lane)
            for first, place in layout.across_lanes(WARP * lane_chunks):
                mine.set(first, place.get(), first + lane < real_lanes * lane_chunks)
    with when(k != capacity):
        _stage(staged)
        for slot in (lane + WARP * i for i in range(slots)):
            row, rank = divide(slot, capacity)
            for output, layout in staged:
                item, real = raw(output.rows.item.size), (row < rows) & (rank < k)
                output.rows.of(item).set(row * k + rank, layout.at(slot, item).get(), real)


def _stage(staged: Sequence[tuple[Output, Swizzled]]) -> None:
    if not staged:
        return
    sync_warp()
    for output, layout in staged:
        item, slots = output.rows.item, len(output.mine)
        step = min(CHUNK_BYTES // item.size, slots)
        for i, place in enumerate(layout.run(lane_index() * slots, item, slots)):
            place.of(packed(item, step))[0] = output.mine[i * step : (i + 1) * step]
    sync_warp()
