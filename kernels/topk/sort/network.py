"""A bitonic sort of a block's 32-bit keys, a few in each thread.

A merge compares slots that differ in one bit of their number, from its top bit down. The block
deals the keys out through shared memory, so that each thread holds a *window* of those bits.

    slot bits   10 9 8 7 6 5 4 3 2 1 0        2048 slots, 16 in each thread
    last merge  [  window ]
                       [ window  ]
                                 [adjacent]

With few keys per thread the windows would be many, so the bits within a warp use shuffles.
"""

from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.threads import LOG_WARP, WARP, sync_block, sync_warp, thread_index
from kernels.primitives.dsl.views import WORD, View, words
from kernels.primitives.warp import networks
from kernels.primitives.warp.comparators import WarpOps

_OFFLOAD = 60  # See `WarpOps`.
_LEAST_FOR_WINDOWS = 16  # Keys per thread. With fewer, shuffles cost less than a warp's windows.
_FIRST_LANES = 4  # So few lanes merge with one or two shuffles per key, which no window beats.


def _padded(slot: Any) -> Any:
    """Spare words, which keep every window free of bank conflicts."""
    return slot + (slot >> 5) * 4 + (slot >> 8) * 16


@dataclass(frozen=True)
class Slots:
    """A shared word per slot. A thread's slots are *adjacent*, or *strided* by the thread count."""

    memory: View
    threads: int
    items: int

    @classmethod
    def take(cls, arena: Arena, threads: int, items: int) -> "Slots":
        return cls(arena.take(WORD, _padded(threads * items)), threads, items)

    def at(self, slot: Int32) -> View:
        return self.memory.at(_padded(slot))

    def adjacent(self) -> View:
        return self.at(thread_index() * self.items).of(words(self.items))

    def strided(self) -> list[View]:
        return self.window(self.threads.bit_length() - 1)

    def window(self, low: int, mirrored: bool = False) -> list[View]:
        """This thread's slots that differ from bit `low` up. A mirror flips the bits below."""
        thread = thread_index()
        below = (1 << low) - 1
        first = self.at(
            (thread & ~below) * self.items + ((~thread if mirrored else thread) & below)
        )
        return [first.at(_padded(i << low)) for i in range(self.items)]


def sort(keys: list[Int32], exchange: Slots) -> list[Int32]:
    """Returns the keys of this thread's adjacent ranks, the largest first."""
    ops = WarpOps(_OFFLOAD)
    items = exchange.items
    first_lanes, last_lanes = (_FIRST_LANES, 1) if items >= _LEAST_FOR_WINDOWS else (WARP, WARP)
    first, last = (networks.LaneTopK(ops, it, it * items) for it in (first_lanes, last_lanes))
    keys = first(keys, sort=True)
    width = items.bit_length() - 1
    for level in range(first.k.bit_length(), (exchange.threads * items).bit_length()):
        exchange.adjacent()[0] = keys
        top = max(level - width, LOG_WARP)  # No window needs to start above this bit.
        _meet(top)
        for low in reversed(range(last.k.bit_length() - 1, level, width)):
            _merge_window(exchange, min(low, top), range(low, min(low + width, level)), level, ops)
            _meet(min(low, top))
        keys = last.merge(exchange.adjacent()[0])
    return keys


def _meet(start: int) -> None:
    """Waits for the threads that share the slots of a window."""
    if start > LOG_WARP:
        sync_block()
    else:
        sync_warp()


def _merge_window(exchange: Slots, start: int, bits: range, level: int, ops: WarpOps) -> None:
    """A merge opens on two descending lists, so it reads the second from its far end."""
    opens = bits.stop == level
    run, least = 1 << (bits.stop - start), 1 << (bits.start - start)
    steps = [(i, j) for i, j in networks.bitonic_merger(run) if j - i >= least]
    forward, backward = exchange.window(start), exchange.window(start, mirrored=opens)
    for first in range(0, exchange.items, run):
        lower = forward[first : first + run // 2]
        upper = backward[first + run // 2 : first + run]
        keys = [slot.get() for slot in (*lower, *(reversed(upper) if opens else upper))]
        for slot, key in zip(lower + upper, networks.apply(steps, keys, ops.exchange), strict=True):
            slot[0] = key
