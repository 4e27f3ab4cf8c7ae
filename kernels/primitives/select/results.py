"""Where an unsorted selection writes: its winners in index order, or its mask thresholds."""

from typing import NamedTuple

from kernels.primitives.dsl.kernel import Pointer


class Results(NamedTuple):
    values: Pointer  # (rows, k), or 0 if nothing reads them
    indices: Pointer  # (rows, k)
    thresholds: Pointer  # (rows, 2): for a mask, instead of those two; or 0
