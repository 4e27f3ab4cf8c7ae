"""All that needs inline PTX.

The DSL has no predicated memory access, and no way to keep the compiler from rewriting an
instruction. Its `inline_ptx` cannot replace `asm`: it returns no operand that is both read and
written, as the result of a predicated load is, and allows none in a pure instruction.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from cutlass import Boolean, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm

from kernels.encoding import CHUNK_BYTES
from kernels.primitives.dsl.tracing import traced

Address: TypeAlias = Int32 | Int64  # In shared memory, or in global memory.
_CONSTRAINTS = {Boolean: "b", Int32: "r", Int64: "l", Float32: "f"}


def asm(
    text: str,
    results: Sequence[type],
    operands: Sequence[Any],
    *,
    initial: Sequence[Any] = (),
    pure: bool = True,
) -> list[Any]:
    """`$0` onward are the results, then the operands. The results start as `initial`."""
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[type(operand)] for operand in operands]
    constraints += [str(i) for i in range(len(initial))]
    types = [kind.mlir_type for kind in results]  # type: ignore[attr-defined]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else next(iter(types), None)
    values = [traced(value) for value in (*operands, *initial)]
    result = llvm.inline_asm(packed, values, text, ",".join(constraints), has_side_effects=not pure)
    if len(results) > 1:
        return [kind(llvm.extractvalue(types[i], result, [i])) for i, kind in enumerate(results)]
    return [kind(result) for kind in results]


def _instruction(name: str, result: type, *operands: Any) -> Any:
    values = [Int32(value) if isinstance(value, int) else value for value in operands]
    registers = ", ".join(f"${i}" for i in range(len(values) + 1))
    return asm(f"{name} {registers};", [result], values)[0]


def _access(
    text: str, operands: Sequence[Any], where: Boolean | None, defaults: Sequence[Int32] = ()
) -> list[Int32]:
    """A memory instruction. Its results keep their `defaults` where it is skipped."""
    results = [Int32] * len(defaults)
    if where is None:
        return asm(text, results, operands, pure=False)
    guarded = f"@${len(results) + len(operands)} {text}"
    return asm(guarded, results, [*operands, where], initial=defaults, pure=False)


# Memory.


def _form(address: Address, size: int) -> tuple[str, str, int, str]:
    """The address space, the type suffix, the register count and the registers of one access."""
    space = "shared" if isinstance(address, Int32) else "global"
    count = max(size // 4, 1)
    suffix = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]
    names = ", ".join(f"${i}" for i in range(count))
    return space, suffix, count, f"{{{names}}}" if count > 1 else names


def load(
    address: Address, size: int, where: Boolean | None, default: Int32 | int, changes: bool
) -> list[Int32]:
    """Reads up to 16 aligned bytes as words. Global memory that never `changes` is read faster."""
    space, suffix, count, registers = _form(address, size)
    cache = ".nc" if space == "global" and not changes else ""
    text = f"ld.{space}{cache}.{suffix} {registers}, [${count}];"
    return _access(text, [address], where, [Int32(default)] * count)


def store(address: Address, size: int, words: Sequence[Int32], where: Boolean | None) -> None:
    """Writes up to 16 aligned bytes: whole words, or the low bytes of one."""
    space, suffix, count, registers = _form(address, size)
    _access(f"st.{space}.{suffix} [${count}], {registers};", [*words, address], where)


def start_copy(destination: Int32, source: Int64, size: int, where: Boolean | None) -> None:
    """Copies from global to shared memory, past the registers. A whole chunk skips L1 too."""
    text = f"cp.async.{'cg' if size == CHUNK_BYTES else 'ca'}.shared.global [$0], [$1], {size};"
    _access(text, [destination, source], where)


def wait_for_copies() -> None:
    _access("cp.async.wait_all;", [], None)


def prefetch(address: Int64) -> None:
    """Brings a line into L2."""
    _access("prefetch.global.L2 [$0];", [address], None)


def increment(address: Int32) -> None:
    """Adds one to a shared word. The hardware merges lanes that name the same word."""
    _access("red.shared.add.u32 [$0], 1;", [address], None)


def add_to(address: Int64, value: Int32 | Int64, where: Boolean | None) -> None:
    """Adds to a global integer, for a later launch to read."""
    _access(f"red.global.add.u{type(value).width} [$0], $1;", [address, value], where)


def fetch_add(address: Address, value: Int32, where: Boolean | None) -> Int32:
    """Adds to a word and returns what it held."""
    text = f"atom.{_form(address, 4)[0]}.add.s32 $0, [$1], $2;"
    return _access(text, [address, value], where, [Int32(0)])[0]


def fence_for_other_blocks() -> None:
    """CUDA's `__threadfence`."""
    _access("fence.acq_rel.gpu;", [], None)


def follow_previous_launch() -> None:
    """Waits until the launch before this one has ended."""
    _access("griddepcontrol.wait;", [], None)


def leave() -> None:
    """Ends the thread."""
    _access("exit;", [], None)


# Clusters.


def load_from_block(address: Int32, size: int, rank: Int32, where: Boolean) -> list[Int32]:
    """Reads the shared memory of any block of the cluster. Where it is skipped, it gives zeros."""
    theirs = _instruction("mapa.shared::cluster.u32", Int32, address, rank)
    _, suffix, count, registers = _form(address, size)
    text = f"ld.shared::cluster.{suffix} {registers}, [${count}];"
    return _access(text, [theirs], where, [Int32(0)] * count)


def sync_cluster() -> None:
    """A barrier that orders shared memory alone, which spares it a fence on global memory."""
    steps = (
        "fence.release.sync_restrict::shared::cta.cluster",
        "barrier.cluster.arrive.relaxed",
        "barrier.cluster.wait",
    )
    _access("".join(f"{step};" for step in steps), [], None)


# Integers.


def ones_after(count: Int32) -> Int32:
    """All ones but the highest `count` bits. Unlike the DSL's shift, it allows 32 and more."""
    return _instruction("shr.u32", Int32, -1, count)


def highest_bit(value: Int32) -> Int32:
    """The DSL derives it from `clz`, and the compiler then keeps both."""
    return _instruction("bfind.u32", Int32, value)


def sign_mask(value: Int32) -> Int32:
    """-1 if the value is negative, or else 0. The compiler would select on a comparison."""
    return _instruction("shr.s32", Int32, value, 31)


def bits_below(value: Int32, bit: Int32) -> Int32:
    """Clears `bit` and all above it. A bit past the word clears none."""
    return _instruction("szext.clamp.u32", Int32, value, bit)


def add_where(condition: Boolean, value: Int32, amount: int) -> Int32:
    """One predicated add, where the compiler would select and then add."""
    return asm(f"@$1 add.s32 $0, $0, {amount};", [Int32], [condition], initial=[value])[0]


def add_from_lane_below(value: Int32, distance: int) -> Int32:
    """Adds the value of the lane `distance` before this one, if there is such a lane."""
    text = f"shfl.sync.up.b32 t|p, $0, {distance}, 0, -1; @p add.s32 $0, $0, t;"
    block = f"{{.reg .b32 t; .reg .pred p; {text}}}"
    return asm(block, [Int32], [], initial=[value], pure=False)[0]


def join(high: Int32, low: Int32 | int) -> Int64:
    return asm("mov.b64 $0, {$2, $1};", [Int64], [high, Int32(low)])[0]


def split(value: Int64) -> list[Int32]:
    """The low word, then the high word."""
    return asm("mov.b64 {$0, $1}, $2;", [Int32, Int32], [value])


def on_pairs(operation: str, a: Int32, b: Int32) -> Int32:
    """The `min` or `max` of each signed 16-bit half."""
    return _instruction(f"{operation}.s16x2", Int32, a, b)


def opaque(value: Int64) -> Int64:
    """The same value, which the compiler then cannot take apart."""
    return _instruction("mov.b64", Int64, value)


def fresh(value: Int32) -> Int32:
    """The same value, of which the compiler computes nothing ahead of this point."""
    return asm("mov.b32 $0, $1;", [Int32], [value], pure=False)[0]


def touch(*parameters: Int32 | Int64) -> None:
    """Counts as a read, so that the DSL keeps them."""
    for parameter in parameters:
        asm("", [], [parameter], pure=False)


def opaque_one() -> Int32:
    """A 1 that the compiler cannot see through."""
    return asm("mov.u32 $0, %lanemask_eq; popc.b32 $0, $0;", [Int32], [])[0]


def high_product(a: Int64, b: Int64) -> Int64:
    """The high half of the unsigned product."""
    return _instruction("mul.hi.u64", Int64, a, b)


def multiply_add(a: Int32, b: Int32 | int, c: Int32) -> Int32:
    return _instruction("mad.lo.s32", Int32, a, b, c)


def keep_by_multiplying(mine: Int32, theirs: Int32, smaller: Boolean, one: Int32) -> Int32:
    """The larger, or if `smaller` the smaller. The move is a product with `one`."""
    text = "{.reg .pred p; setp.gt.xor.s32 p, $1, $0, $2; @p mul.lo.s32 $0, $1, $3;}"
    return asm(text, [Int32], [theirs, smaller, one], initial=[mine])[0]


# Floats.


def high_float16(word: Int32) -> Float32:
    text = "{.reg .b16 low, high; mov.b32 {low, high}, $1; cvt.f32.f16 $0, high;}"
    return asm(text, [Float32], [word])[0]


def round_to_halves(high: Float32, low: Float32 | float, dtype: str) -> Int32:
    name = {"float16": "f16x2", "bfloat16": "bf16x2"}[dtype]
    return _instruction(f"cvt.rn.{name}.f32", Int32, high, Float32(low))


def exp2(value: Float32) -> Float32:
    """Within a few ulp. Results below 2**-126 become zero."""
    return _instruction("ex2.approx.ftz.f32", Float32, value)


def log2(value: Float32) -> Float32:
    return _instruction("lg2.approx.f32", Float32, value)


def nearest_integer(value: Float32) -> Int64:
    return _instruction("cvt.rni.s64.f32", Int64, value)


def square_root(value: Float32) -> Float32:
    return _instruction("sqrt.approx.ftz.f32", Float32, value)


def times(a: Float32, b: Float32 | float) -> Float32:
    """A product that is rounded on its own, and never fused with a sum."""
    return _instruction("mul.rn.f32", Float32, a, Float32(b))


def fma(a: Float32, b: Float32 | float, c: Float32 | float) -> Float32:
    return _instruction("fma.rn.f32", Float32, a, Float32(b), Float32(c))


def lower_or_nan(a: Float32, b: Float32) -> Float32:
    return _instruction("min.NaN.f32", Float32, a, b)


def higher_or_nan(a: Float32, b: Float32) -> Float32:
    return _instruction("max.NaN.f32", Float32, a, b)


def lower_number(a: Float32, b: Float32) -> Float32:
    """It ignores a NaN. Two give the positive NaN with every bit set."""
    return _instruction("min.f32", Float32, a, b)


def multiply_tiles(
    rows: Sequence[Sequence[Int32]],
    column: Sequence[Int32],
    sums: Sequence[Sequence[Float32]],
) -> tuple[list[Float32], list[Float32]]:
    """A warp adds the product of a 16 x 16 and a 16 x 8 matrix of float16 to `sums`.

    Lane 4i + j has two words of each of rows i and i + 8, and the matching words of column i. Its
    sums are those of the same two rows, in columns 2j and 2j + 1.
    """
    text = (
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    left = [word for words in zip(*rows, strict=True) for word in words]
    results = asm(text, [Float32] * 4, [*left, *column, *sums[0], *sums[1]], pure=False)
    return results[:2], results[2:]
