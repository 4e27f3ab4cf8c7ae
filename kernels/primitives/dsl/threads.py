"""Which thread this is, and the barriers of its warp and its block."""

from cutlass import Int32, cute

WARP, LOG_WARP = 32, 5
sync_warp, sync_block = cute.arch.sync_warp, cute.arch.sync_threads


def thread_index() -> Int32:
    return cute.arch.thread_idx()[0]


def block_index() -> Int32:
    return cute.arch.block_idx()[0]


def lane_index() -> Int32:
    return thread_index() & (WARP - 1)


def warp_index() -> Int32:
    """Read through a shuffle, so that the compiler knows a warp's lanes agree on it."""
    return cute.arch.shuffle_sync(thread_index() >> LOG_WARP, 0)
