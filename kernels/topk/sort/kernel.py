"""Sorts each row in one block, and writes its best k. The rows are x, or unsorted winners.

    slot      0    1    2    3
    key       3    7    5    3
    word     3|3  7|2  5|1  3|0        a key above a label, which falls as the slot rises
    sorted   7|2  5|1  3|3  3|0        slots 1 2 0 3

Why it is exact. A sorting network orders the words, so ties stay in the order of their slots, which
is index order. For a 16-bit key that is all, and no step depends on the data.

A float32 key leaves no room for a label. So the first sort is of coarser keys, and a few passes
swap the neighbours that those confused. If the true keys then descend, the row is done. Otherwise
it takes two more sorts, by the low half of each key and then by the high half, and never more.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import INT_MIN, Format, ordered, position_of, tag
from kernels.primitives.block.reduce import BlockReduce
from kernels.primitives.block.softmax import in_registers
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, choose, otherwise, repeat, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.keys import Order
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.ranges import Ranges
from kernels.primitives.dsl.scalar import divide, minimum
from kernels.primitives.dsl.threads import (
    WARP,
    block_index,
    lane_index,
    sync_block,
    thread_index,
    warp_index,
)
from kernels.primitives.dsl.views import CHUNK, WORD, View, element
from kernels.primitives.warp.collective import any_lane, shuffle_down, shuffle_from
from kernels.primitives.warp.neighbours import swap_until_sorted
from kernels.topk.sort import SortSpec
from kernels.topk.sort.coarse import coarse_keys
from kernels.topk.sort.network import Slots, sort

Ranked = tuple[list[Int32], list[Int32]]  # The keys of a thread's adjacent ranks, and their slots.

_MOST_PASSES = 3  # Of swaps: fewer would sort ordinary rows three times.
COARSE, LOW, HIGH, DONE = range(4)  # What a float32 row is sorted by next.


class Shared(NamedTuple):
    exchange: Slots
    indices: View
    reducer: BlockReduce
    ends: View  # What each warp knows of its own order.
    keys: View  # By slot, for float32.


class Sort(Kernel):
    def __init__(self, spec: SortSpec, fmt: Format) -> None:
        self.fmt, self.items = fmt, spec.items
        self.threads = spec.slots // spec.items
        self.slots = spec.slots
        self.mask = 0xFFFF if fmt.size == 2 else spec.slots - 1

    def layout(self, arena: Arena) -> Shared:
        exchange = Slots.take(arena, self.threads, self.items)
        indices = arena.take(WORD, self.slots)
        reducer = BlockReduce.take(arena, self.threads, 2)
        ends = arena.take(CHUNK, self.threads // WARP)
        keys = arena.take(WORD, self.slots if self.fmt.size == 4 else 0)
        return Shared(exchange, indices, reducer, ends, keys)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        x: Pointer,  # (rows, n), or unsorted winners in (rows, k). It may be `values`.
        x_indices: Pointer,  # Those winners', or 0 for whole rows. It may be `indices`.
        starts: Pointer,  # (rows,), or 0
        lengths: Pointer,  # (rows,), or 0
        values: Pointer,  # (rows, k)
        indices: Pointer,  # (rows, k)
        n: Int64,
        k: Int32,
        runs: Int32,  # Of winners in a row. Each has a block, and merge.py joins them.
        softmax: Int32,
        order: Order,
        rereads: Int32,  # Whether the values need the signs that their keys dropped.
        missing: Int32,  # The value of a winner that a short range lacks.
    ) -> None:
        self.take_turn()
        shared = self.layout(Arena.of_block())
        row, run = divide(block_index(), runs)
        item = element(self.fmt)
        first, length = Ranges(starts, lengths, n).of(row)
        passed = run * self.slots
        is_whole = x_indices == 0
        origin = Int64(row) * Int64(k) + Int64(passed)
        count = minimum(k - passed, self.slots)
        start = choose(is_whole, Int64(row) * n + Int64(first), origin)
        source = View(x, item, changes=True).at(start)
        given = View(x_indices, WORD).at(origin)
        loaded = choose(is_whole, Int32(length), count)
        elements = self.load(source, loaded, order)
        with when(~is_whole):
            self.fetch_indices(given, count, shared)

        in_order = self.sort_halves if self.fmt.size == 2 else self.sort_floats
        keys, slots = in_order(elements, shared)

        sorted_elements = Var([ordered(it) for it in keys])
        with when(~order.is_plain(self.fmt)):
            sorted_elements.value = list(map(order.element, keys))
            with when(rereads != 0):
                sorted_elements.value = [source.get(slot, slot < loaded) for slot in slots]

        real = Int32(minimum(length, Int64(k))) - passed
        winners = self.with_softmax(sorted_elements.value, real, softmax, shared)
        winners = self.first_of(winners, real, missing)
        ptx.wait_for_copies()
        self.store(View(values, item).at(origin), count, winners, shared.exchange)
        found = Var(slots)
        with when(is_whole):
            found.value = self.first_of([first + slot for slot in slots], real, -1)
        with otherwise():
            found.value = [shared.indices[slot] for slot in slots]
        self.store(View(indices, WORD).at(origin), count, found.value, shared.exchange)

    def load(self, row: View, count: Int32, order: Order) -> list[Int32]:
        """This thread's strided slots, as floats that rank alike in the plain order."""
        mine = row.at(thread_index())
        padding = order.last(self.fmt)
        loaded = Var([padding] * self.items)
        for steps in self.strides_below(count):
            loaded.value = [mine.get(step, where, padding) for step, where in steps]
        with when(~order.is_plain(self.fmt)):
            loaded.value = [order.as_floats(it, self.fmt) for it in loaded.value]
        return loaded.value

    def fetch_indices(self, given: View, count: Int32, shared: Shared) -> None:
        """Starts to copy them to shared memory."""
        source = given.at(thread_index())
        target = shared.indices.at(thread_index())
        for steps in self.strides_below(count):
            for step, where in steps:
                target.at(step).start_copy(source.at(step), where)

    @property
    def strides(self) -> range:
        return range(0, self.slots, self.threads)

    def strides_below(self, count: Int32) -> Iterator[list[tuple[int, Boolean | None]]]:
        """Each stride, and whether its slot is in use. A full row runs a copy with no tests."""
        with when(count == self.slots):
            yield [(step, None) for step in self.strides]
        with otherwise():
            yield [(step, step < count - thread_index()) for step in self.strides]

    def first_of(self, ranked: list[Any], count: Int32, filler: Any) -> list[Any]:
        """This thread's ranks, with `filler` instead of those from `count` on."""
        result = Var(ranked)
        left = count - thread_index() * self.items
        with when(left < self.items):
            result.value = [choose(i < left, it, filler) for i, it in enumerate(ranked)]
        return result.value

    def sort_halves(self, elements: list[Int32], shared: Shared) -> Ranked:
        words = self.labelled(list(map(ordered, elements)), thread_index(), self.threads)
        ranked = sort(words, shared.exchange)
        return ranked, [position_of(word, self.mask) for word in ranked]

    def sort_floats(self, elements: list[Int32], shared: Shared) -> Ranked:
        thread = thread_index()
        exchange = shared.exchange
        for step, it in zip(self.strides, elements, strict=True):
            shared.keys.at(thread)[step] = ordered(it)
        words = Var(self.labelled(coarse_keys(elements, shared.reducer), thread, self.threads))
        keys = Var(words.value)
        slots = Var(words.value)
        stage = Var(Int32(COARSE))
        with repeat(lambda: stage.value != DONE):  # A loop keeps one copy of the network.
            found = Var([position_of(word, self.mask) for word in sort(words.value, exchange)])
            sync_block()
            with when(stage.value == HIGH):
                found.value = self.slots_at(found.value, slots.value, exchange)
            keys.value, slots.value = [shared.keys[it] for it in found.value], found.value
            words.value = self.labelled(keys.value, thread * self.items, 1)  # For HIGH.
            stage.value = stage.value + 1
            with when(stage.value == LOW):
                stage.value = choose(self.repaired(keys, slots, shared), Int32(DONE), LOW)
                with when(stage.value == LOW):
                    lows = [(shared.keys.at(thread)[step] << 16) ^ INT_MIN for step in self.strides]
                    words.value = self.labelled(lows, thread, self.threads)
        return keys.value, slots.value

    def slots_at(self, ranks: list[Int32], slots: list[Int32], exchange: Slots) -> list[Int32]:
        """The slots that the sort before this one gave these ranks."""
        exchange.adjacent()[0] = slots
        sync_block()
        found = [exchange.at(rank).get() for rank in ranks]
        sync_block()
        return found

    def labelled(self, keys: list[Int32], first: Int32, step: int) -> list[Int32]:
        return [tag(key, self.mask - first - i * step, self.mask) for i, key in enumerate(keys)]

    def repaired(self, keys: Var, slots: Var, shared: Shared) -> Boolean:
        """Whether swaps within each warp left the whole block's keys descending."""
        done = swap_until_sorted(keys, slots, WARP, _MOST_PASSES)
        if self.threads == WARP:
            return done
        lane = lane_index()
        warp = warp_index()
        ends = [shuffle_from(keys.value[0], 0), keys.value[-1], Int32(done), Int32(0)]
        shared.ends.set(warp, ends, lane == WARP - 1)
        sync_block()
        first, last, descends, _ = shared.ends[lane & (self.threads // WARP - 1)]
        joins = (lane >= self.threads // WARP - 1) | (last >= shuffle_down(first, 1))
        return ~any_lane((descends == 0) | ~joins)

    def with_softmax(
        self, elements: list[Int32], real: Int32, softmax: Int32, shared: Shared
    ) -> list[Int32]:
        def across(how: str, value: Float32) -> Float32:
            return shared.reducer.alternating(Int32(how == "add")).reduce((how, value))[0]

        masked = partial(self.first_of, count=real, filler=-math.inf)
        return in_registers(elements, softmax, self.fmt, masked, across)

    def store(self, row: View, k: Int32, ranked: list[Int32], exchange: Slots) -> None:
        """Through shared memory, so that adjacent lanes store adjacent ranks."""
        thread = thread_index()
        exchange.adjacent()[0] = ranked
        sync_block()
        found = [slot.get() for slot in exchange.strided()]
        mine = row.at(thread).held()
        sync_block()
        for steps in self.strides_below(k):
            for (step, where), word in zip(steps, found, strict=True):
                mine.set(step, word, where)
