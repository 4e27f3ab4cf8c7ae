"""Writes the winners of a warp's short rows, which its lanes hold a few each."""

from collections.abc import Sequence
from typing import NamedTuple

from cutlass import Int32, Int64

from kernels.device.collective import WARP, lane_index, sync_warp
from kernels.device.flow import when
from kernels.device.memory import load, offset, store, store_elements
from kernels.device.scalar import divide
from kernels.device.swizzle import Swizzled
from kernels.encoding import CHUNK_BYTES


class Output(NamedTuple):
    address: Int64
    items: list[Int32]
    size: int

    @property
    def lane_bytes(self) -> int:
        return len(self.items) * self.size


def space_bytes(slots: int) -> int:
    """The shared memory that `store_winners` takes for two outputs."""
    return 2 * WARP * slots * 4


def store_winners(
    outputs: Sequence[Output], capacity: int, rows: Int32, k: Int32, space: Int32
) -> None:
    """Writes the first k of each row's `capacity` winners, so that adjacent lanes store adjacent
    bytes. Where the registers are not laid out that way, they pass through `space`.
    """
    lane, slots = lane_index(), len(outputs[0].items)
    staged = [
        (output, Swizzled(space + i * WARP * slots * 4, output.lane_bytes))
        for i, output in enumerate(outputs)
    ]
    with when(k == capacity):
        wide = [pair for pair in staged if pair[0].lane_bytes > CHUNK_BYTES]
        _stage(wide)
        for output, layout in staged:
            stop = rows * (capacity * output.size)
            if output.lane_bytes <= CHUNK_BYTES:
                at = lane * output.lane_bytes
                store_elements(offset(output.address, at, 1), output.items, output.size, at < stop)
                continue
            mine = offset(output.address, lane, CHUNK_BYTES)
            for first, address in layout.across_lanes(WARP * output.lane_bytes):
                real = (first + lane) * CHUNK_BYTES < stop
                store(mine + first * CHUNK_BYTES, load(address, CHUNK_BYTES), real)
    with when(k != capacity):
        _stage(staged)
        for slot in (lane + WARP * i for i in range(slots)):
            row, rank = divide(slot, capacity)
            for (address, _, size), layout in staged:
                item, real = load(layout.address(slot * size), size), (row < rows) & (rank < k)
                store(offset(address, row * k + rank, size), item, real, size)


def _stage(staged: Sequence[tuple[Output, Swizzled]]) -> None:
    if not staged:
        return
    sync_warp()
    for output, layout in staged:
        step = CHUNK_BYTES // output.size
        addresses = layout.run(lane_index() * output.lane_bytes, output.lane_bytes)
        for i, address in enumerate(addresses):
            store_elements(address, output.items[i * step : (i + 1) * step], output.size)
    sync_warp()
