"""Joins sorted runs in pairs, where a row's winners are too many for one block to sort.

    first run    9 7 | 4 3        The first 3 of the result are 2 of the first run and 1 of the
    second run   8 | 7 2 1        second. A search along that *diagonal* finds the split.
    result       9 8 7 | 7 4 3 2 1

Each block splits the pair at both ends of its span of the result, and loads what lies between. Each
thread then splits that once more, and merges a few winners one by one.

Why it is exact. The first run holds the earlier indices, and every comparison lets it win a tie.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, cute

from kernels.encoding import Format
from kernels.primitives.dsl.flow import Var, choose, repeat, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ptx import wait_for_copies
from kernels.primitives.dsl.scalar import divide, maximum, minimum
from kernels.primitives.dsl.threads import (
    LOG_WARP,
    block_index,
    lane_index,
    sync_block,
    thread_index,
    warp_index,
)
from kernels.primitives.dsl.views import HALF_WORD, WORD, View, element, packed, words
from kernels.topk.sort import MergeSpec


class Pair(NamedTuple):
    """Two sorted runs in one array. The second starts at `middle`."""

    key_at: Callable[[Int32, Boolean], Int32]
    middle: Int32
    end: Int32

    def split(self, diagonal: Int32, as_warp: bool) -> Int32:
        """How many of the result's first `diagonal` come from the first run.

        A whole warp tests 32 places at once, and a lone thread bisects.
        """
        low = Var(maximum(diagonal - (self.end - self.middle), 0))
        high = Var(minimum(diagonal, self.middle))
        with repeat(lambda: low.value < high.value):
            step = ((high.value - low.value) >> (LOG_WARP if as_warp else 1)) + 1
            at = low.value + step * (lane_index() + 1 if as_warp else 1) - 1
            exists = at < high.value
            rival = self.key_at(self.middle + (diagonal - 1 - at), exists)
            is_ahead = exists & (self.key_at(at, exists) >= rival)
            passed = cute.arch.popc(cute.arch.vote_ballot_sync(is_ahead)) if as_warp else is_ahead
            low.value = low.value + step * Int32(passed)
            high.value = minimum(high.value, low.value + step - 1)
        return low.value

    def merge(self, diagonal: Int32, count: int) -> list[Int32]:
        """The slots of the result's next `count` winners. Past its end they mean nothing."""
        first = self.split(diagonal, as_warp=False)
        second = self.middle + diagonal - first
        a, b = (self.key_at(it, it < self.end) for it in (first, second))
        slots = []
        for _ in range(count):
            takes_first = (first < self.middle) & ((second >= self.end) | (a >= b))
            slots.append(choose(takes_first, first, second))
            following = slots[-1] + 1
            key = self.key_at(following, following < self.end)
            first, a, second, b = choose(
                takes_first, (following, key, second, b), (first, a, following, key)
            )
        return slots


class Shared(NamedTuple):
    elements: View
    indices: View
    slots: View  # By rank.
    splits: View


class Merge(Kernel):
    def __init__(self, spec: MergeSpec, fmt: Format) -> None:
        self.fmt, self.threads, self.items = fmt, spec.threads, spec.items
        self.span = spec.threads * spec.items

    def facts(self) -> dict[str, Any]:
        return {**super().facts(), "winners_per_block": self.span}

    def layout(self, arena: Arena) -> Shared:
        elements, indices, slots = (arena.take(it, self.span) for it in (WORD, WORD, HALF_WORD))
        return Shared(elements, indices, slots, arena.take(WORD, 2))

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, k)
        x_indices: Pointer,  # (rows, k)
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        k: Int32,
        order: Order,
        missing: Int32,  # For a winner that a short range lacks. Until then, it ranks last.
        run_shift: Int32,  # A run has 2**run_shift winners, and at least half of a block's.
        blocks_per_row: Int32,
    ) -> None:
        self.take_turn()
        shared, item, thread = self.layout(Arena.of_block()), element(self.fmt), thread_index()
        row, block = divide(block_index(), blocks_per_row)
        start, run = block * self.span, Int32(1) << run_shift
        pair_start = start & -2 * run
        source = View(x, item).row(row, k).at(pair_start).held()
        given = View(x_indices, WORD).row(row, k).at(pair_start).held()
        count = minimum(k - start, self.span)

        def keys_in(elements: View) -> Callable[[Int32, Boolean], Int32]:
            return lambda at, exists: order.key(elements.get(at, exists)) >> self.fmt.low_bits

        # Two warps split the pair, at the two ends of the block's span.
        middle = minimum(k - pair_start, run)
        end = middle + minimum(k - pair_start - middle, run)
        pair = Pair(keys_in(source), middle, end)
        diagonal, warp = start - pair_start, warp_index()
        with when(warp < 2):
            split = pair.split(diagonal + warp * count, as_warp=True)
            shared.splits.set(warp, split, lane_index() == 0)
        sync_block()

        # Load the block's part of the first run, and right after it that of the second.
        first, stop = shared.splits.of(words(2))[0]
        from_first = stop - first
        mine = [thread + step for step in range(0, self.span, self.threads)]
        origins = [it + choose(it < from_first, first, middle + diagonal - stop) for it in mine]
        loaded = [source.get(origin, it < count) for it, origin in zip(mine, origins, strict=True)]
        for slot, origin in zip(mine, origins, strict=True):
            shared.indices.at(slot).start_copy(given.at(origin), slot < count)
        for slot, it in zip(mine, loaded, strict=True):
            shared.elements[slot] = it
        wait_for_copies()
        sync_block()

        pair = Pair(keys_in(shared.elements), from_first, count)
        slots = pair.merge(minimum(thread * self.items, count), self.items)
        shared.slots.of(packed(HALF_WORD, self.items))[thread] = [it << 16 for it in slots]
        sync_block()

        all_values = View(values, item).row(row, k).at(start + thread).held()
        all_indices = View(indices, WORD).row(row, k).at(start + thread).held()
        for step in range(0, self.span, self.threads):
            exists = step < count - thread
            slot = shared.slots.at(thread).get(step, exists, 0)
            index = shared.indices[slot]
            all_values.set(step, choose(index < 0, missing, shared.elements[slot]), exists)
            all_indices.set(step, index, exists)
