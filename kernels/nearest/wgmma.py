"""The filter on Hopper's warpgroup product: the two least bounds of each group of vectors.

    copier --(a ring of four stages)--> two multipliers --> least, second
                      \\--> measurer --(a ring of terms)--^

A block is persistent, and takes tiles of 128 queries by 256 vectors. A stage holds 128 bytes of
each row. Each multiplier takes 64 of the queries. They run half a ring apart, so that one
finds its minima while the other keeps the tensor cores busy.

The copier also brings the vectors' terms, if they were prepared. For raw vectors a measurer works
them out from the same stages, so the vectors are read only once.

A lane ends with each of two queries' bounds for two *strands*: the vectors of a tile whose indices
are equal modulo 8. A group is both strands, one, or half of one, so it needs no shuffle. Adjacent
vectors, which are often alike, thus fall into different groups.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby, product
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from kernels.encoding import CHUNK_BYTES, Format
from kernels.nearest import WgmmaSpec
from kernels.nearest.bounds import ALWAYS, UNDERFLOW, bias_of, floats
from kernels.nearest.rows import add_terms, first_of_chunk, is_allowed, unpack
from kernels.primitives.dsl import ptx
from kernels.primitives.dsl.flow import Var, branches, choose, loop, when
from kernels.primitives.dsl.kernel import Kernel, Pointer
from kernels.primitives.dsl.layout import Arena
from kernels.primitives.dsl.scalar import blend, divide, minimum
from kernels.primitives.dsl.threads import (
    WARP,
    block_index,
    lane_index,
    sync_block,
    sync_warp,
    thread_index,
    warp_index,
)
from kernels.primitives.dsl.views import BYTE, CHUNK, WIDE, Item, View
from kernels.primitives.warp import hopper
from kernels.primitives.warp.collective import any_lane, shuffle_from
from kernels.primitives.warp.hopper import BOX_BYTES, MAP_BYTES, TILE_ALIGNMENT, WARPGROUP, Barrier

QUERIES, VECTORS = 128, 256  # Of a tile.
_HALF = QUERIES // 2  # One multiplier's.
_STRAND = VECTORS // 8
_STAGES = 4
_STAGE = Item((QUERIES + VECTORS) * BOX_BYTES)
_TERM_SLOTS = 2 * _STAGES  # The terms can be a whole ring of tiles ahead of the multipliers.
_TERMS = Item(VECTORS * 8)
_LEAD = 2  # Stages.
_WARPS = WARPGROUP // WARP
_MEASURERS = WARPGROUP - WARP  # Threads.
_BOX_CHUNKS = BOX_BYTES // CHUNK_BYTES


class Ring(NamedTuple):
    """Buffers that are used in turn. Use number n has slot n % size."""

    buffers: View
    barriers: View  # Each slot is filled once for each phase of its barrier.
    size: int

    def buffer(self, use: Int32) -> View:
        return self.buffers.at(use & (self.size - 1))

    def barrier(self, use: Int32 | int) -> Barrier:
        return Barrier(self.barriers.at(use & (self.size - 1)).address)

    def wait(self, use: Int32) -> View:
        self.barrier(use).wait((use >> (self.size.bit_length() - 1)) & 1)
        return self.buffer(use)


class Shared(NamedTuple):
    full: Ring  # The stages, with barriers that the copies complete.
    empty: Ring  # The same stages, with barriers at which each warp that has read one arrives.
    terms: Ring
    drafts: View  # Of the two tensor maps.


class Tile(NamedTuple):
    number: Int32  # Among this block's.
    cloud: Int32
    first_query: Int32  # In the cloud.
    first_vector: Int32


class Sizes(NamedTuple):
    clouds: Int32
    count: Int32
    n: Int32
    row_bytes: Int32
    blocks: Int32

    @property
    def steps(self) -> Int32:
        return divide(self.row_bytes + BOX_BYTES - 1, BOX_BYTES)[0]

    @property
    def padded(self) -> Int32:
        return (self.n + VECTORS - 1) & -VECTORS

    def tiles(self) -> Iterator[Tile]:
        """Blocks that run together share a tile of the longer side, which is thus read once."""
        across, _ = divide(self.count + QUERIES - 1, QUERIES)
        down, _ = divide(self.padded, VECTORS)
        by_vectors = self.count <= self.n
        number = Var(Int32(0))
        for tile in loop(block_index(), self.clouds * across * down, self.blocks):
            cloud, rest = divide(tile, across * down)
            slow, fast = divide(rest, choose(by_vectors, across, down))
            query, vector = choose(by_vectors, fast, slow), choose(by_vectors, slow, fast)
            yield Tile(number.value, cloud, query * QUERIES, vector * VECTORS)
            number.value = number.value + 1


class Wgmma(Kernel):
    threads = 3 * WARPGROUP  # Two multipliers. The third has the copier's warp and the measurer.
    resident_blocks = 1  # Without a cap, the assembler ignores `set_registers`.

    def __init__(self, spec: WgmmaSpec, fmt: Format) -> None:
        self.spec, self.fmt, self.measures = spec, fmt, spec.vectors == "raw"

    def facts(self) -> dict[str, Any]:
        facts = super().facts()
        return {
            **facts,
            "shared_bytes": facts["shared_bytes"] + TILE_ALIGNMENT,
            "queries_per_block": QUERIES,
            "tile": VECTORS,
            "map_bytes": MAP_BYTES,
        }

    def layout(self, arena: Arena) -> Shared:
        stages, terms = arena.take(_STAGE, _STAGES), arena.take(_TERMS, _TERM_SLOTS)
        drafts = arena.take(Item(MAP_BYTES), 2)
        full, empty = (Ring(stages, arena.take(WIDE, _STAGES), _STAGES) for _ in range(2))
        return Shared(full, empty, Ring(terms, arena.take(WIDE, _TERM_SLOTS), _TERM_SLOTS), drafts)

    @cute.kernel(preprocess=False)
    def kernel(
        self,
        queries: Pointer,  # (clouds, count, row_bytes), prepared.
        lines: Pointer,  # (clouds, count)
        vectors: Pointer,  # (clouds, pitch, row_bytes)
        start: Pointer,  # (1,), or 0
        terms: Pointer,  # (clouds, n in whole tiles), unless the vectors are raw.
        centre: Pointer,  # (clouds, row_bytes), or 0. Only raw vectors need it, and `allowed`.
        allowed: Pointer,  # (clouds, n), or 0
        least: Pointer,  # (clouds, count, groups)
        second: Pointer,
        scratch: Pointer,  # Two tensor maps for each block, and room to align them.
        clouds: Int32,
        count: Int32,
        pitch: Int32,
        n: Int32,
        row_bytes: Int32,  # In whole chunks.
        blocks: Int32,
        by_square: Float32,  # For raw vectors, as in prepare.py.
        is_l2: Int32,
    ) -> None:
        ptx.touch(terms, centre, allowed, by_square.bitcast(Int32), is_l2)
        unaligned = Arena.of_block().take(BYTE, 0).address
        shared = self.layout(Arena((unaligned + TILE_ALIGNMENT - 1) & -TILE_ALIGNMENT))
        sizes = Sizes(clouds, count, n, row_bytes, blocks)
        multipliers = 1 + Int32(count > _HALF)
        with when(thread_index() == 0):
            for slot in range(_STAGES):
                shared.full.barrier(slot).init(1)
                shared.empty.barrier(slot).init(multipliers * _WARPS + self.measures * (_WARPS - 1))
            for slot in range(_TERM_SLOTS):
                shared.terms.barrier(slot).init(_MEASURERS if self.measures else 1)
            hopper.publish_barriers()
        sync_block()

        # The shuffle shows the assembler that a warp has one role, so it uses uniform registers.
        role = shuffle_from(divide(thread_index(), WARPGROUP)[0], 0)
        multiplier, other = branches(role < 2)
        with multiplier:
            hopper.set_registers(216 if self.measures else 232, more=True)
            with when(role < multipliers):
                self._multiply(shared, sizes, role, multipliers > 1, lines, [least, second])
        with other:
            hopper.set_registers(72 if self.measures else 40, more=False)
            copier, measurer = branches(warp_index() == 2 * _WARPS)
            with copier:
                first = vectors + first_of_chunk(start) * Int64(row_bytes)
                self._copy(shared, sizes, queries, first, pitch, terms, scratch)
            with measurer:
                if self.measures:
                    self._measure(shared, sizes, centre, allowed, by_square, is_l2 != 0)

    def _copy(
        self,
        shared: Shared,
        sizes: Sizes,
        queries: Pointer,
        vectors: Pointer,
        pitch: Int32,
        terms: Pointer,
        scratch: Pointer,
    ) -> None:
        """The warp builds the tensor maps, and its first lane then starts every copy."""
        maps = View((scratch + MAP_BYTES - 1) & -MAP_BYTES, Item(MAP_BYTES)).at(2 * block_index())
        query_rows = minimum(sizes.count, QUERIES)  # Filling the rest with zeros would be slow.
        sides = (
            (queries, sizes.clouds * sizes.count, query_rows),
            (vectors, (sizes.clouds - 1) * pitch + sizes.n, VECTORS),
        )
        for i, (matrix, rows, box) in enumerate(sides):
            targets = maps.at(i).address, shared.drafts.at(i).address
            hopper.build_map(*targets, matrix, rows, sizes.row_bytes, box)
        with when(lane_index() == 0):
            use = Var(Int32(0))
            for tile in sizes.tiles():
                query = tile.cloud * sizes.count + tile.first_query
                vector = tile.cloud * pitch + tile.first_vector
                for step in loop(0, sizes.steps):
                    # A new barrier counts the phase before its first as ended.
                    stage = shared.empty.wait(use.value - _STAGES).address
                    full, byte = shared.full.barrier(use.value), step * BOX_BYTES
                    full.arrive_and_expect((query_rows + VECTORS) * BOX_BYTES)
                    hopper.copy_box(stage, maps.address, byte, query, full)
                    stage += QUERIES * BOX_BYTES
                    hopper.copy_box(stage, maps.at(1).address, byte, vector, full)
                    use.value = use.value + 1
                    if not self.measures:
                        with when(step == 0):
                            self._copy_terms(shared.terms, terms, sizes, tile)

    def _copy_terms(self, ring: Ring, terms: Pointer, sizes: Sizes, tile: Tile) -> None:
        source = View(terms, floats(2)).row(tile.cloud, sizes.padded).at(tile.first_vector)
        done = ring.barrier(tile.number)
        done.arrive_and_expect(_TERMS.size)
        hopper.copy_bytes(ring.buffer(tile.number).address, source.address, _TERMS.size, done)

    def _measure(
        self,
        shared: Shared,
        sizes: Sizes,
        centre: Pointer,
        allowed: Pointer,
        by_square: Float32,
        is_l2: Boolean,
    ) -> None:
        """A thread sums the squares of three vectors. The swizzle keeps the lanes' banks apart."""
        thread = thread_index() - (self.threads - _MEASURERS)
        rows = [thread + first for first in range(0, VECTORS, _MEASURERS)]
        use = Var(Int32(0))
        for tile in sizes.tiles():
            indices = [tile.first_vector + row for row in rows]
            exist = [is_allowed(allowed, tile.cloud, sizes.n, it, it < sizes.n) for it in indices]
            origin = View(centre, BYTE).row(tile.cloud, sizes.row_bytes).of(CHUNK)
            chunks = choose(centre != 0, divide(sizes.row_bytes, CHUNK_BYTES)[0], 0)
            squares = Var([Float32(0)] * len(rows))
            for step in loop(0, sizes.steps):
                columns = [step * _BOX_CHUNKS + chunk for chunk in range(_BOX_CHUNKS)]
                centres = [origin.get(it, it < chunks, 0) for it in columns]
                stage = shared.full.wait(use.value).of(CHUNK).at(QUERIES * _BOX_CHUNKS)
                totals = squares.value
                for chunk, (i, row) in product(range(_BOX_CHUNKS), enumerate(rows)):
                    source = stage.at(thread * _BOX_CHUNKS + ((thread & 7) ^ chunk))
                    words = source.get(
                        i * _MEASURERS * _BOX_CHUNKS, row < VECTORS if i == 2 else None
                    )
                    mine, theirs = (unpack(it, self.spec.dtype) for it in (words, centres[chunk]))
                    totals[i] = add_terms(True, mine, theirs, totals[i])
                squares.value = totals
                sync_warp()
                shared.empty.barrier(use.value).arrive(lane_index() == 0)
                use.value = use.value + 1
            terms = shared.terms.buffer(tile.number).of(floats(2))
            for row, square, exists in zip(rows, squares.value, exist, strict=True):
                bias = bias_of(square, by_square * square + UNDERFLOW, is_l2, exists)
                terms.set(row, [bias, Float32(1)], row < VECTORS)
            shared.terms.barrier(tile.number).arrive(Boolean(True))

    def _multiply(
        self,
        shared: Shared,
        sizes: Sizes,
        role: Int32,
        has_partner: Boolean,
        lines: Pointer,
        outputs: Sequence[Pointer],
    ) -> None:
        lane, group = lane_index(), self.spec.group
        groups, _ = divide(sizes.padded, group)
        lead = choose(has_partner, minimum(sizes.steps, _LEAD), 0)
        sums, use = Var([Float32(0)] * (VECTORS // 2)), Var(Int32(0))
        hopper.signal(Int32(1), role == 1)  # The first multiplier starts.
        for tile in sizes.tiles():
            first = tile.first_query + divide(thread_index(), WARP)[0] * 16 + divide(lane, 4)[0]
            rows = [(tile.cloud * sizes.count + it, it < sizes.count) for it in (first, first + 8)]
            factors = [View(lines, floats(4)).at(it).of(floats(1)).get(0, x)[0] for it, x in rows]

            hopper.wait_for_signal(1 + role, has_partner)
            for step in loop(0, sizes.steps):
                stage = shared.full.wait(use.value).address
                sides = stage + role * (_HALF * BOX_BYTES), stage + QUERIES * BOX_BYTES
                sums.value = hopper.start_product(self.spec.dtype, sums.value, *sides, step > 0)
                hopper.signal(2 - role, step + 1 == lead)
                hopper.wait_for_products(1)  # The stage before this one has been read.
                shared.empty.barrier(use.value - 1).arrive((step > 0) & (lane == 0))
                use.value = use.value + 1
            products = hopper.wait_for_products(0, sums.value)
            shared.empty.barrier(use.value - 1).arrive(lane == 0)

            terms = shared.terms.wait(tile.number).of(floats(4))
            unbounded = self._has_unbounded(terms)
            slot = divide(tile.first_vector, VECTORS // 4)[0] + (lane & 3)
            by_query = self._ends(terms, products, factors)
            for (row, exists), pairs in zip(rows, by_query, strict=True):
                for output, ends in zip(outputs, zip(*pairs, strict=True), strict=True):
                    values = [choose(unbounded, Float32(ALWAYS), it) for it in ends]
                    mine = View(output, floats(1)).row(row, groups).of(floats(len(values)))
                    mine.set(slot, values, exists)

    def _has_unbounded(self, terms: View) -> Boolean:
        """Such a vector's products may be NaNs, which hide its bias, unless a copy zeroed it."""
        if self.spec.vectors == "copied":
            return Boolean(False)
        pairs = [terms[first + lane_index()] for first in range(0, VECTORS // 2, WARP)]
        return any_lane(_least([bias for pair in pairs for bias in pair[::2]]) <= ALWAYS)

    def _ends(
        self, terms: View, products: Sequence[Float32], factors: Sequence[Float32]
    ) -> list[list[tuple[Float32, Float32]]]:
        """For each of this lane's queries, `_two_least` of each of its groups."""
        span = min(self.spec.group, _STRAND)
        ends: list[dict[int, Any]] = [{}, {}]
        for first in range(0, _STRAND, span):
            sync_warp()  # Or else the assembler loads all the terms at once, and spills.
            loaded = {n: terms.at(lane_index() & 3)[4 * n] for n in range(first, first + span)}
            for r, factor in enumerate(factors):
                bounds = {}
                for c, n in product(range(2), loaded):  # `hopper.start_product` has the layout.
                    bias, scale = loaded[n][2 * c : 2 * c + 2]
                    value = products[4 * n + 2 * r + c]
                    value = ptx.times(value, scale) if self.spec.vectors == "copied" else value
                    bounds[c * _STRAND + n] = ptx.fma(-factor, value, bias)
                for group, members in groupby(bounds, lambda it: it // self.spec.group):
                    ends[r][group] = _two_least([bounds[it] for it in members])
        return [[mine[group] for group in sorted(mine)] for mine in ends]


def _least(bounds: Sequence[Float32]) -> Float32:
    return reduce(ptx.lower_number, bounds)


def _two_least(bounds: Sequence[Float32]) -> tuple[Float32, Float32]:
    """The least, with its member's number in the low bits, and a bound for all the other members.

    Laid out as a grid, every other member is in another row or another column than the least.
    So only the minima of the rows and of the columns need tags.
    """
    side = 8 if len(bounds) > 16 else 4

    def tagged(members: Sequence[Float32], number: int) -> Float32:
        bits = blend(Int32(len(bounds) - 1), Int32(number), _least(members).bitcast(Int32))
        return bits.bitcast(Float32)

    rows = [tagged(bounds[i : i + side], i) for i in range(0, len(bounds), side)]
    columns = [tagged(bounds[i::side], i) for i in range(side)]
    (row, next_row), (column, next_column) = _first_two(rows), _first_two(columns)
    least = (row.bitcast(Int32) | column.bitcast(Int32)).bitcast(Float32)
    return least, ptx.lower_number(next_row, next_column)


def _first_two(values: Sequence[Float32]) -> tuple[Float32, Float32]:
    """A NaN ranks last: the minimum ignores it, and the maximum keeps it."""
    if len(values) == 2:
        return ptx.lower_number(*values), ptx.higher_or_nan(*values)
    (a, after_a), (b, after_b) = _first_two(values[::2]), _first_two(values[1::2])
    return ptx.lower_number(a, b), _least([ptx.higher_or_nan(a, b), after_a, after_b])
