"""Hopper's asynchronous copies and products, as inline PTX. They need the target sm_90a."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64

from kernels.primitives.dsl.flow import when
from kernels.primitives.dsl.ptx import asm
from kernels.primitives.dsl.threads import lane_index, sync_warp
from kernels.primitives.dsl.views import WORD, View

MAP_BYTES = 128  # Of a tensor map, and its alignment.
BOX_BYTES = 128  # Of each row that one copy brings, which is the span of the swizzle.
TILE_ALIGNMENT = 8 * BOX_BYTES  # The swizzle repeats after eight rows.
WARPGROUP = 128


def _do(text: str, *operands: Any) -> None:
    asm(text, [], [Int32(it) if isinstance(it, int) else it for it in operands], pure=False)


def set_registers(count: int, more: bool) -> None:
    """For a warpgroup. The assembler obeys only if each role is a branch of one if/else."""
    _do(f"setmaxnreg.{'inc' if more else 'dec'}.sync.aligned.u32 {count};")


# Barriers.


class Barrier(NamedTuple):
    """An mbarrier. A phase ends when its arrivals, and any bytes that it expects, have come."""

    address: Int32

    def init(self, arrivals: Int32 | int) -> None:
        _do("mbarrier.init.shared::cta.b64 [$0], $1;", self.address, arrivals)

    def arrive(self, where: Boolean) -> None:
        _do("@$1 mbarrier.arrive.shared::cta.b64 _, [$0];", self.address, where)

    def arrive_and_expect(self, size: Int32 | int) -> None:
        _do("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", self.address, size)

    def wait(self, parity: Int32) -> None:
        """For the phase of this parity to end. The braces make the label local."""
        attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
        _do(f"{{.reg .pred p; again: {attempt} @!p bra again;}}", self.address, parity)


def publish_barriers() -> None:
    """Makes new barriers visible to the copy engine."""
    _do("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;")


def wait_for_signal(name: Int32, where: Boolean) -> None:
    """A warpgroup waits at a named barrier, until one other warpgroup signals it."""
    _do(f"@$1 bar.sync $0, {2 * WARPGROUP};", name, where)


def signal(name: Int32, where: Boolean) -> None:
    _do(f"@$1 bar.arrive $0, {2 * WARPGROUP};", name, where)


# Copies.


def build_map(
    target: Int64, draft: Int32, matrix: Int64, rows: Int32, row_bytes: Int32, box_rows: Int32 | int
) -> None:
    """A warp drafts the tensor map of a matrix of bytes in shared memory, and then publishes it.

    A box has `box_rows` swizzled rows of `BOX_BYTES`. What lies outside the matrix reads as zeros.
    """

    def replace(field: str, value: Any, axis: int | None = None) -> None:
        bits = 64 if isinstance(value, Int64) else 32
        target = "[$0]" if axis is None else f"[$0], {axis}"
        name = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits}"
        if isinstance(value, int):
            _do(f"{name} {target}, {value};", draft)
        else:
            _do(f"{name} {target}, $1;", draft, value)

    View(draft, WORD)[lane_index()] = Int32(0)
    View(target, WORD)[lane_index()] = Int32(0)  # Publishing exchanges it, which reads it.
    sync_warp()
    with when(lane_index() == 0):
        replace("global_address", matrix)
        replace("global_stride", Int64(row_bytes), 0)
        replace("rank", 1)  # It counts from zero.
        for axis, (size, box) in enumerate([(row_bytes, BOX_BYTES), (rows, box_rows)]):
            replace("global_dim", size, axis)
            replace("box_dim", box, axis)
            replace("element_stride", 1, axis)
        replace("swizzle_mode", 3)  # Over 128 bytes.
        for field in ("elemtype", "interleave_layout", "fill_mode"):  # Bytes, none, and zeros.
            replace(field, 0)
    sync_warp()
    publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu"
    _do(f"{publish}.sync.aligned [$0], [$1], {MAP_BYTES};", target, draft)
    _do(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};", target)
    _do("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
    sync_warp()


def copy_box(target: Int32, tensor_map: Int64, byte: Int32, row: Int32, done: Barrier) -> None:
    name = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
    _do(f"{name} [$0], [$1, {{$2, $3}}], [$4];", target, tensor_map, byte, row, done.address)


def copy_bytes(target: Int32, source: Int64, size: int, done: Barrier) -> None:
    name = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    _do(f"{name} [$0], [$1], {size}, [$2];", target, source, done.address)


# Products.

_DEPTH_BYTES = 32  # Of one instruction.
_FORMS = {  # The name, and then the scales and transposes. float32 is read as TF32.
    "bfloat16": ("k16.f32.bf16.bf16", "1, 1, 0, 0"),
    "float16": ("k16.f32.f16.f16", "1, 1, 0, 0"),
    "float32": ("k8.f32.tf32.tf32", "1, 1"),
}


def _descriptor(tile: Int32) -> Int64:
    """The address and the strides in chunks, and the swizzle."""
    return Int64((tile & 0x3FFFF) >> 4) | (1 << 16 | TILE_ALIGNMENT >> 4 << 32 | 1 << 62)


def start_product(
    dtype: str, sums: Sequence[Float32], a: Int32, b: Int32, adds: Boolean
) -> list[Float32]:
    """A warpgroup multiplies a box of 64 rows by one of 256, and `adds` to the sums or sets them.

    In lane 4i + j of warp w, sum 4n + 2r + c is that of row 16w + 8r + i and column 8n + 2j + c.
    Nothing may touch the sums until `wait_for_products`.
    """
    name, settings = _FORMS[dtype]
    count, steps = len(sums), BOX_BYTES // _DEPTH_BYTES
    registers = ", ".join(f"${i}" for i in range(count))
    sides = [_descriptor(it) + i * (_DEPTH_BYTES >> 4) for i in range(steps) for it in (a, b)]
    lines = [
        f"wgmma.mma_async.sync.aligned.m64n256{name} {{{registers}}}, ${count + 2 * i}, "
        f"${count + 2 * i + 1}, {1 if i else f'${count + 2 * steps}'}, {settings};"
        for i in range(steps)
    ]
    text = "\n".join(["wgmma.fence.sync.aligned;", *lines, "wgmma.commit_group.sync.aligned;"])
    return asm(text, [Float32] * count, [*sides, adds], initial=sums, pure=False)


def wait_for_products(pending: int, sums: Sequence[Float32] = ()) -> list[Float32]:
    """Until at most `pending` still run. The sums pass through, so that no use moves before it."""
    text = f"wgmma.wait_group.sync.aligned {pending};"
    return asm(text, [Float32] * len(sums), [], initial=sums, pure=False)
