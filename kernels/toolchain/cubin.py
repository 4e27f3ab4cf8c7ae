"""Reads a kernel's parameter sizes, resource use and assembler from its cubin, an ELF file."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

_INFO_SECTION = 0x70000000
_SIZED_VALUE = 4
_FRAME_SIZE, _PARAMETER, _REGISTER_COUNT = 0x11, 0x17, 0x2F


@dataclass(frozen=True)
class Resources:
    parameter_sizes: list[int]
    registers: int
    stack_bytes: int  # Spills and local arrays.


def _attributes(cubin: bytes) -> Iterator[tuple[int, bytes]]:
    """The (kind, payload) records of every `.nv.info` section."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_size, count = struct.unpack_from("<HH", cubin, 0x3A)
    for header in range(table, table + count * entry_size, entry_size):
        _, section_type, _, _, at, size = struct.unpack_from("<IIQQQQ", cubin, header)
        stop = at + size if section_type == _INFO_SECTION else at
        while at < stop:
            form, kind, length = struct.unpack_from("<BBH", cubin, at)
            at += 4
            if form == _SIZED_VALUE:
                yield kind, cubin[at : at + length]
                at += length


def resources(cubin: bytes) -> Resources:
    """The resources of a cubin that holds one kernel."""
    sizes = {}
    counts = {}
    for kind, payload in _attributes(cubin):
        if kind == _PARAMETER:
            _, ordinal, _, flags = struct.unpack("<IHHI", payload)
            sizes[ordinal] = flags >> 18
        elif kind in (_FRAME_SIZE, _REGISTER_COUNT):
            _, counts[kind] = struct.unpack("<II", payload)
    ordered_sizes = [sizes[ordinal] for ordinal in sorted(sizes)]
    return Resources(ordered_sizes, counts[_REGISTER_COUNT], counts[_FRAME_SIZE])


def assembler_release(cubin: bytes) -> tuple[int, int]:
    """The CUDA release of the ptxas that made it, such as (12, 6)."""
    if note := re.search(rb"ptxas\0Cuda compilation tools, release (\d+)\.(\d+)", cubin):
        return int(note[1]), int(note[2])
    (version,) = struct.unpack_from("<I", cubin, 0x14)  # Older cubins have it as the ELF version.
    return divmod(version, 10)
