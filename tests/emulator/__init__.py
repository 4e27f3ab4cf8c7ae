"""Runs the kernels' PTX on the CPU, so that their logic is tested where there is no GPU.

It checks bounds, alignment and barriers. Threads run in lockstep, so it cannot find a race.
"""

import numpy as np

from jax_topk import _program
from kernels.cache import CACHE
from tests.emulator.block import Block, Memory, parse


def run(plan, operands, result_shapes, arch="sm_90"):
    """Does what the bridge would. `result_shapes` has a (columns, dtype) for each result."""
    rows = len(operands[0])
    if plan.scratch:
        result_shapes = [*result_shapes, (plan.scratch, operands[0].dtype)]
    memory = Memory()
    addresses = [memory.add(np.ascontiguousarray(array).view(np.uint8)) for array in operands]
    for columns, dtype in result_shapes:
        addresses.append(memory.add_garbage(rows * columns * np.dtype(dtype).itemsize))

    def resolve(value):
        if not isinstance(value, _program.Late):
            return int(value)
        return rows if value == _program.ROWS else addresses[value.value]

    for launch in plan.launches:
        kernel = launch.kernel
        code = parse(CACHE / arch / f"{kernel.name}.ptx")
        arguments = [resolve(launch.arguments[name]) for name, _ in kernel["parameters"]]
        for index in range(-(-rows // launch.rows_per_block) * launch.blocks_per_row):
            Block(code, arguments, memory, index, kernel["threads"], launch.shared_bytes).run()
    return [
        memory.contents(address).view(dtype).reshape(rows, columns)
        for address, (columns, dtype) in zip(addresses[len(operands) :], result_shapes, strict=True)
    ]
