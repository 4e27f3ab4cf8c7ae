"""The sampler for short rows, which a few lanes or a block hold in registers.

    item 0    | lane 0 | lane 1 | lane 2 | lane 3 |        indices 0 to 3
    item 1    | lane 0 | lane 1 | lane 2 | lane 3 |        indices 4 to 7

Top-k and top-p each bisect the keys for the highest floor that enough reaches: k logits, or p of
the mass. The draw bisects the items, and then scans the lanes. The masses are the integers of
kernel.py, whose sums do not depend on their order, so the threshold and the token are the same.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import INT_MAX, Format, ordered
from kernels.primitives.block.scan import BlockScan
from kernels.primitives.dsl import floats, ptx
from kernels.primitives.dsl.flow import Var, choose, otherwise, repeat, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import count, divide, minimum, shift_right
from kernels.primitives.dsl.threads import WARP, block_index, sync_block, thread_index
from kernels.primitives.dsl.views import WIDE, View, element
from kernels.primitives.warp.collective import any_lane, reduce_lanes, running_sum
from kernels.sample import ShortSampleSpec
from kernels.sample.candidates import Coding, largest, lowest_kept
from kernels.sample.draw import Drawn
from kernels.sample.settings import Kept, Masses, Operands, Settings
from kernels.spec import FLOATS

_LEAST_THREADS = 128
_RESIDENT_THREADS = 1024  # On an SM. More would spill, and fewer hide less of each row's latency.
_RESIDENT_NARROW = {4: 12, 8: 10, 16: 7}  # Blocks of rows under a warp wide, by their items.
_FIRST_REACH = 1 << 25  # Keys: the four octaves under the peak.
_ALWAYS_IN_USE, _SKIPPED_AT_ONCE = 10, 3  # Of 16 items. Shorter runs cost more in branches.
_DTYPES = {name: code for code, name in enumerate(FLOATS)}
_ZERO_BITS = {"float32": 0, "bfloat16": 16, "float16": 13}  # At the end of each, as a float32.


class Row(NamedTuple):
    """This thread's logits. Past the row's end they are NaN, which reaches no floor."""

    logits: list[Float32]
    n: Int32
    lanes: int
    scanner: BlockScan
    zero_bits: Int32

    def each(self, visit: Callable[[Float32], None]) -> None:
        for items in self.in_use():
            for logit in self.logits[items]:
                visit(logit)

    def masses(self, mass_of: Callable[[Float32], Int64]) -> list[Int64]:
        found = [Var(Int64(0)) for _ in self.logits]
        for items in self.in_use():
            for mass, logit in zip(found[items], self.logits[items], strict=True):
                mass.value = mass_of(logit)
        return [mass.value for mass in found]

    def reduce(self, how: str, value: Any) -> Any:
        """The "add" or the "max" over the row's threads."""
        if self.lanes < WARP:
            return reduce_lanes(value, operator.add if how == "add" else cute.arch.fmax, self.lanes)
        (result,) = self.scanner.reduce((how, value))
        if self.lanes > WARP:
            sync_block()  # It guards the next call.
        return result

    def add_up(self, masses: list[Int64]) -> Int64:
        return self.reduce("add", sum(masses[1:], masses[0]))

    def before(self, mass: Int64) -> Int64:
        if self.lanes <= WARP:
            return running_sum(mass, self.lanes) - mass
        return self.scanner.scan(mass)[0].before()

    def in_use(self) -> Iterator[slice]:
        """Runs of items, of which a wide row skips those past its end."""
        items = len(self.logits)
        if self.lanes < WARP:
            yield slice(items)
            return
        yield slice(_ALWAYS_IN_USE)
        for first in range(_ALWAYS_IN_USE, items, _SKIPPED_AT_ONCE):
            with when(first * self.lanes < self.n):
                yield slice(first, first + _SKIPPED_AT_ONCE)

    def highest_floor(
        self, least: Float32, most: Float32, test: Callable[[Float32], tuple[Boolean, Boolean]]
    ) -> Float32:
        """`test` says whether enough reaches a floor, and whether none of that could be spared.

        Enough must reach `least`. The first trial is near `most`, which saves several as a rule.
        """
        low, high = (Var(ordered(it.bitcast(Int32)) >> self.zero_bits) for it in (least, most))
        reach = Var(Int32(_FIRST_REACH) >> self.zero_bits)
        with repeat(lambda: any_lane(low.value < high.value)):
            is_open = low.value < high.value
            trial = high.value - minimum(shift_right(high.value - low.value, 1), reach.value)
            is_enough, is_exact = test(_floor(trial << self.zero_bits))
            low.value = choose(is_open & is_enough, trial, low.value)
            high.value = choose(is_exact, low.value, choose(is_enough, high.value, trial - 1))
            reach.value = Int32(INT_MAX)
        return _floor(low.value << self.zero_bits)


def _floor(key: Int32) -> Float32:
    """Every logit reaches a key under that of -inf."""
    value = ordered(key).bitcast(Float32)
    return choose(key < 0, cute.arch.fmax(value, -math.inf), value)


def _each_dtype(code: Int32) -> Iterator[Coding]:
    for name, bits in FLOATS.items():
        with when(code == _DTYPES[name]):
            yield Coding(Format(bits), name)


class ShortSampler(Kernel):
    def __init__(self, spec: ShortSampleSpec, fmt: Format) -> None:
        self.fmt, self.lanes, self.items = fmt, spec.lanes, spec.items
        self.threads = spec.lanes if spec.lanes > WARP else _LEAST_THREADS
        is_wide = spec.lanes >= WARP
        self.resident_blocks = (
            _RESIDENT_THREADS // self.threads if is_wide else _RESIDENT_NARROW[spec.items]
        )

    def facts(self) -> dict[str, Any]:
        sizes = {"n": self.lanes * self.items, "rows_per_block": self.threads // self.lanes}
        return {**super().facts(), **sizes, "dtypes": _DTYPES}

    def layout(self, arena: Arena) -> BlockScan:
        return BlockScan.take(arena, max(self.lanes, WARP), 2).unguarded  # See `Row.reduce`.

    @cute.kernel(preprocess=False)
    def kernel(self, operands: Operands, rows: Int64, n: Int32, dtype: Int32) -> None:
        x, *_, bits, result, logprobs = operands
        in_block, lane = divide(thread_index(), self.lanes)
        index = Int64(block_index()) * (self.threads // self.lanes) + Int64(in_block)
        exists = index < rows
        index = minimum(index, rows - 1)  # Spare lanes repeat the last row.
        settings = Settings.of(operands, index, n)
        fraction = View(bits, WIDE).get(index, (bits != 0) & ~settings.greedy, 0)
        row = self.load(x, index * Int64(n) + Int64(lane), n, lane, dtype)

        peak = row.reduce("max", largest(row.each))
        kept = Kept(
            Masses.under(peak, settings, n), top_k_floor(row, settings.k, peak), settings.too_deep
        )
        kept = kept._replace(floor=top_p_floor(row, kept, settings, peak))

        with when(bits != 0):
            masses = row.masses(kept.mass)
            total = row.add_up(masses)
            item, is_mine = draw(row, masses, ptx.high_product(fraction, total))
            with when(exists & is_mine):
                token = item * self.lanes + lane
                logit = self.logit_at(x, index * Int64(n) + Int64(token), dtype, logprobs != 0)
                drawn = Drawn(result, logprobs, index)
                drawn.write(token, logit, kept.masses, total, settings.greedy)
        with otherwise():
            threshold = -row.reduce("max", -lowest_kept(row.each, kept))
            for coding in _each_dtype(dtype):
                found = floats.from_float(threshold, coding.dtype)
                View(result, element(coding.fmt)).set(index, found, exists & (lane == 0))

    def logit_at(self, x: Pointer, offset: Int64, dtype: Int32, wanted: Boolean) -> Float32:
        """Reads a logit again, since the draw has no registers to keep the row in."""
        logit = Var(Float32(0))
        with when(wanted):
            for coding in _each_dtype(dtype):
                logit.value = coding.logit(View(x, element(coding.fmt))[offset])
        return logit.value

    def load(self, x: Pointer, first: Int64, n: Int32, lane: Int32, dtype: Int32) -> Row:
        steps = range(0, self.items * self.lanes, self.lanes)
        left = n - lane
        logits = Var([Float32(0)] * self.items)
        zero_bits = Var(Int32(0))
        for coding in _each_dtype(dtype):
            mine = View(x, element(coding.fmt)).at(first).held()
            logits.value = [coding.logit(mine.get(step, step < left)) for step in steps]
            zero_bits.value = Int32(_ZERO_BITS[coding.dtype])
        real = [choose(i < left, it, math.nan) for i, it in zip(steps, logits.value, strict=True)]
        return Row(real, n, self.lanes, self.layout(Arena.of_block()), zero_bits.value)


def top_k_floor(row: Row, k: Int32, peak: Float32) -> Float32:
    def test(floor: Float32) -> tuple[Boolean, Boolean]:
        mine = Var(Int32(0))
        for items in row.in_use():
            mine.value += count(logit >= floor for logit in row.logits[items])
        reaching = row.reduce("add", mine.value)
        return reaching >= k, reaching == k

    lowest = Float32(-math.inf)
    return row.highest_floor(choose(k == 1, peak, lowest), choose(k == 0, lowest, peak), test)


def top_p_floor(row: Row, kept: Kept, settings: Settings, peak: Float32) -> Float32:
    result = Var(kept.floor)
    with when(any_lane(settings.p < 1)):
        masses = row.masses(lambda it: choose(it >= kept.floor, kept.masses.of(it), 0))
        need = settings.need_of(row.add_up(masses))

        def test(floor: Float32) -> tuple[Boolean, Boolean]:
            """An exact sum may still include logits with no mass, so it never ends the search."""
            mine = Var(Int64(0))
            for items in row.in_use():
                for logit, mass in zip(row.logits[items], masses[items], strict=True):
                    mine.value += choose(logit >= floor, mass, 0)
            return row.reduce("add", mine.value) >= need, Boolean(False)

        result.value = row.highest_floor(kept.floor, choose(settings.p < 1, peak, kept.floor), test)
    return result.value


def draw(row: Row, masses: list[Int64], target: Int64) -> tuple[Int32, Boolean]:
    """The item at which the mass passes the target, and whether it does so in this lane."""
    item = Int32(0)
    while half := len(masses) // 2:
        early = row.add_up(masses[:half])
        is_late = target >= early
        target = target - choose(is_late, early, 0)
        item = item + choose(is_late, Int32(half), 0)
        masses = [choose(is_late, masses[half + i], masses[i]) for i in range(half)]
    before = row.before(masses[0])
    return item, (before <= target) & (target < before + masses[0])
