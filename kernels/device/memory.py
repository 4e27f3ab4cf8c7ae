"""Loads and stores by byte address: an Int64 is in global memory and an Int32 in shared memory.

An element is held as `kernels.encoding` describes: a 16-bit one in the high half of a word.
"""

from collections.abc import Sequence
from typing import TypeAlias

from cutlass import Boolean, Int32, Int64, cute

from kernels.device.scalar import asm, join, permute, shift_right, split
from kernels.encoding import CHUNK_BYTES, LOWEST_BITS

Address: TypeAlias = Int32 | Int64
LINE_BYTES = 128  # A cache line, and one pass over the banks of shared memory.


def shared_base() -> Int32:
    """The start of the block's dynamic shared memory."""
    return Int32(cute.arch.get_dyn_smem(Int32, alignment=CHUNK_BYTES).toint())


def offset(base: Int64, index: Int32, size: int) -> Int64:
    """The global address of item `index` in an array of `size`-byte items."""
    return base + Int64(index) * size


def _access(address: Address, size: int) -> tuple[str, str, int]:
    """The address space, the type suffix and the register count of one access."""
    space = "shared" if isinstance(address, Int32) else "global"
    return space, {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size], max(size // 4, 1)


def _registers(count: int) -> str:
    names = ", ".join(f"${i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


def load(
    address: Address, size: int, where: Boolean | None = None, default: Int32 | int = LOWEST_BITS
) -> list[Int32]:
    """Reads `size` aligned bytes as words. Global memory must not change during the kernel."""
    if size > CHUNK_BYTES:
        starts = range(0, size, CHUNK_BYTES)
        return [word for i in starts for word in load(address + i, CHUNK_BYTES, where, default)]
    space, suffix, count = _access(address, size)
    space += ".nc" if space == "global" else ""
    text = f"ld.{space}.{suffix} {_registers(count)}, [${count}];"
    if where is None:
        return asm(text, [Int32] * count, [address], pure=False)
    text, defaults = f"@${count + 1} {text}", [Int32(default)] * count
    return asm(text, [Int32] * count, [address, where], initial=defaults, pure=False)


def store(
    address: Address, words: Sequence[Int32], where: Boolean | None = None, size: int = 0
) -> None:
    """Writes aligned words, or the low `size` bytes of one word."""
    if len(words) > 4:
        for i in range(0, len(words), 4):
            store(address + 4 * i, words[i : i + 4], where)
        return
    space, suffix, count = _access(address, size or 4 * len(words))
    text = f"st.{space}.{suffix} [${count}], {_registers(count)};"
    if where is None:
        asm(text, [], [*words, address], pure=False)
    else:
        asm(f"@${count + 1} {text}", [], [*words, address, where], pure=False)


def load_element(address: Address, size: int, where: Boolean) -> Int32:
    return load(address, size, where)[0] << (32 - 8 * size)


def store_elements(
    address: Address, elements: Sequence[Int32], size: int, where: Boolean | None = None
) -> None:
    """Writes adjacent elements with the widest stores; the address is aligned to match."""
    if size == 4:
        store(address, elements, where)
    elif len(elements) == 1:
        store(address, [shift_right(elements[0], 16)], where, size)
    else:
        pairs = zip(elements[::2], elements[1::2], strict=True)
        store(address, [permute(low, high, 0x7632) for low, high in pairs], where)


def load_wide(address: Address, where: Boolean | None = None) -> Int64:
    low, high = load(address, 8, where)
    return join(high, low)


def store_wide(address: Address, value: Int64, where: Boolean | None = None) -> None:
    store(address, split(value)[::-1], where)


def start_copy(destination: Int32, source: Int64, size: int, where: Boolean | None = None) -> None:
    """Copies from global to shared memory, past the registers. A whole chunk skips L1 too."""
    text = f"cp.async.{'cg' if size == CHUNK_BYTES else 'ca'}.shared.global [$0], [$1], {size};"
    if where is None:
        asm(text, [], [destination, source], pure=False)
    else:
        asm(f"@$2 {text}", [], [destination, source, where], pure=False)


def wait_for_copies() -> None:
    asm("cp.async.wait_all;", [], [], pure=False)


def prefetch(address: Int64) -> None:
    """Brings a line into L2."""
    asm("prefetch.global.L2 [$0];", [], [address], pure=False)


def increment(address: Int32) -> None:
    """Adds one to a shared word. The hardware merges lanes that name the same word."""
    asm("red.shared.add.u32 [$0], 1;", [], [address], pure=False)


def fetch_add(address: Int32, value: Int32, where: Boolean) -> Int32:
    """Adds to a shared word and returns what it held."""
    text = "@$3 atom.shared.add.s32 $0, [$1], $2;"
    return asm(text, [Int32], [address, value, where], initial=[Int32(0)], pure=False)[0]
