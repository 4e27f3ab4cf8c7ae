"""Plans for kernels/topk/radix/giant.py, which spreads a few long rows over the whole GPU."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jax_topk._plans.forcing import forced
from jax_topk._plans.problem import Problem, last_infinity, last_nan
from jax_topk._plans.target import Target
from jax_topk._runtime.manifest import Kernel
from jax_topk._runtime.program import SCRATCH, Arguments, Launch, Plan

_LEAST_ROW_BYTES = 1 << 20  # A tenth of it holds the workspaces, and some lists.
_LEAST_PARTITION = 8192  # Elements per block.
_BLOCKS_PER_SM = 4
_PROBE_BITS = 13, 14, 15, 16  # A larger probe takes longer, and narrows the bracket.
# Of the lists' capacity that the bracket should fill, since partitions differ.
_LIST_FRACTION = 0.8
_TREND = 16  # A trend in the row gives some partitions this many times their share of the bracket.
_NEARLY = 1.3  # A probe is large enough if the largest would shorten the lists no more than this.


class Work(NamedTuple):
    """What spreading a call's rows would take."""

    launches: int
    passes: int  # Over the rows.
    most_rows: int  # That are ever spread.


def pays(
    target: Target, rows: int, row_bytes: int, cluster: int, passes: float, work: Work
) -> bool:
    """Whether that work beats clusters that read their rows this many times."""
    if (most_rows := forced().most_spread_rows) is not None:
        return rows <= most_rows
    rates = target.rates
    reading = rows * row_bytes / rates["gpu_bytes_per_us"]
    by_clusters = passes * max(row_bytes / (cluster * rates["sm_bytes_per_us"]), reading)
    by_all = work.launches * rates["launch_us"] + work.passes * reading
    return row_bytes >= _LEAST_ROW_BYTES and rows <= work.most_rows and by_all < by_clusters


@dataclass(frozen=True)
class Spread:
    """How each row and its scratch are divided."""

    problem: Problem
    target: Target
    partitions: int
    lists_at: int

    @classmethod
    def of(cls, problem: Problem, target: Target, rows: int, workspace_bytes: int = 0) -> "Spread":
        """A sampler's workspace is longer than the select's own."""
        kernel = target.manifest.only("giant", problem.bits)
        resident = _BLOCKS_PER_SM * target.multiprocessors // rows
        least = forced().least_partition or _LEAST_PARTITION
        most = min(resident, problem.n // least, kernel["most_partitions"])
        partitions = 1 << max(most.bit_length() - 1, 0)
        return cls(problem, target, partitions, max(workspace_bytes, kernel["workspace_bytes"]))

    @property
    def _entry_bytes(self) -> int:
        return 4 + self.problem.element_bytes

    @property
    def capacity(self) -> int:
        """Of each partition's list, within a tenth of the row."""
        list_bytes = (self.problem.row_bytes // 10 - self.lists_at) // self.partitions
        return forced().list_capacity or (list_bytes // self._entry_bytes) & -8

    @property
    def scratch_bytes(self) -> int:
        return self.lists_at + self.partitions * self.capacity * self._entry_bytes

    def kernel(self, step: str) -> Kernel:
        return self.target.manifest.only("giant", self.problem.bits, step=step)

    def launch(self, step: str, for_sampler: bool = False, index: int = 0) -> Launch:
        problem, kernel = self.problem, self.kernel(step)
        blocks = 2 if step == "bracket" else self.partitions
        is_open, probe_bits = self.bracket(may_be_open=not problem.mask and not for_sampler)
        highest = last_infinity(problem.dtype, True) if for_sampler else last_nan(True)
        arguments: Arguments = {
            **problem.radix_arguments(),
            **({"ks": 0} if for_sampler else {}),
            "scratch": SCRATCH,
            "scratch_pitch": self.scratch_bytes,
            "split_shift": blocks.bit_length() - 1,
            "lists_at": self.lists_at,
            "capacity": self.capacity,
            "for_sampler": for_sampler,
            "ceiling": highest >> (32 - problem.bits),
            "probe_bits": probe_bits,
            "is_open": is_open,
            "index": index,
        }
        taken = dict(kernel["parameters"])
        arguments = {name: it for name, it in arguments.items() if name in taken}
        return Launch(kernel, arguments, blocks_per_row=blocks)

    def bracket(self, may_be_open: bool) -> tuple[bool, int]:
        """Whether it is open, so that the lists hold the winners too, and its probe's bits."""
        sizes = [bits] if (bits := forced().probe_bits) else _PROBE_BITS
        room = _LIST_FRACTION * self.partitions * self.capacity
        is_open = may_be_open and self._listed(True, sizes[-1]) <= room
        shortest = self._listed(is_open, sizes[-1])
        enough = max(min(_NEARLY * shortest, room), room / _TREND, shortest)
        return is_open, next(it for it in sizes if self._listed(is_open, it) <= enough)

    def select(self, for_sampler: bool = False) -> list[Launch]:
        """The launches that leave the k-th key in the workspace."""
        passes = range(1, self.kernel("narrow")["passes"] + 1)
        return [
            *(self.launch(step, for_sampler) for step in ("bracket", "split")),
            *(self.launch("narrow", for_sampler, index) for index in passes),
        ]

    def _listed(self, is_open: bool, probe_bits: int) -> float:
        """About how many elements the bracket holds. An unknown k is taken for the median."""
        n = self.problem.n
        kernel = self.kernel("bracket")
        k = n // 2 if self.problem.has_ks else min(self.problem.k, n)
        step = 2 ** ((n - 1).bit_length() - probe_bits)
        reach = kernel["deviations"] * (math.sqrt(k / step * (1 - k / n)) + 1) + kernel["burst"]
        return reach * step + (k if is_open else reach * step)


def launches(problem: Problem, target: Target) -> int:
    return 3 + target.manifest.only("giant", problem.bits)["passes"]


def work(problem: Problem, target: Target, rows: int) -> Work:
    """Winners that the lists cannot hold are written in a second pass."""
    is_open, _ = Spread.of(problem, target, rows).bracket(may_be_open=True)
    passes = 1 if problem.mask or is_open else 2
    return Work(launches(problem, target), passes, target.multiprocessors)


def plan(problem: Problem, target: Target, rows: int) -> Plan:
    spread = Spread.of(problem, target, rows)
    return Plan([*spread.select(), spread.launch("finish")], spread.scratch_bytes)
