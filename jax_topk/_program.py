"""A plan of launches, and its encoding as the custom call's `program` attribute.

Exported programs store the encoding. docs/architecture.md specifies it; csrc/program.h reads it.
"""

import hashlib
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_topk._manifest import Kernel, broken

_CONSTANT, _BUFFER, _ROWS = range(3)


class Late(NamedTuple):
    """An argument that only the bridge knows."""

    kind: int
    value: int


Arguments = Mapping[str, int | Late]
ROWS = Late(_ROWS, 0)


def buffer(index: int) -> Late:
    """The address of an operand or, counting on from the operands, of a result."""
    return Late(_BUFFER, index)


@dataclass(frozen=True)
class Launch:
    """Runs ceil(rows / rows_per_block) * blocks_per_row blocks."""

    kernel: Kernel
    arguments: Arguments
    extra_shared_bytes: int = 0
    rows_per_block: int = 1
    blocks_per_row: int = 1

    @property
    def shared_bytes(self) -> int:
        return self.kernel["shared_bytes"] + self.extra_shared_bytes


@dataclass(frozen=True)
class Plan:
    launches: Sequence[Launch]
    scratch: int = 0  # Elements a row in one more result, if any.


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _string(data: bytes) -> bytes:
    return _integers(len(data)) + data


def _list(items: Sequence[bytes]) -> bytes:
    return _integers(len(items)) + b"".join(items)


def _image(kernel: Kernel, arch: str) -> bytes:
    facts = kernel["cubins"][arch]
    strings = facts["sha256"].encode(), facts["symbol"].encode(), kernel.cubin(arch)
    return _integers(int(arch.removeprefix("sm_"))) + b"".join(map(_string, strings))


def _launch(launch: Launch, archs: Sequence[str]) -> bytes:
    kernel = launch.kernel
    names = [name for name, _ in kernel["parameters"]]
    if set(names) != set(launch.arguments):
        raise broken(f"the manifest is stale: {kernel.name} takes other parameters than planned")
    values = [launch.arguments[name] for name in names]
    arguments = [value if isinstance(value, Late) else (_CONSTANT, value) for value in values]
    geometry = kernel["threads"], launch.shared_bytes, launch.rows_per_block, launch.blocks_per_row
    return (
        _string(kernel.name.encode())
        + _integers(*geometry)
        + _list([_integers(*argument) for argument in arguments])
        + _list([_image(kernel, arch) for arch in archs])
    )


def encode(plan: Plan, row_bytes: Sequence[int], archs: Sequence[str]) -> bytes:
    """`row_bytes` has the size of one row of each operand and then of each result."""
    body = _list([_integers(size) for size in row_bytes])
    body += _list([_launch(launch, archs) for launch in plan.launches])
    body = hashlib.sha256(body).digest() + body
    return _integers(zlib.crc32(body)) + body
